"""Flags are derived from the typed options, and only for the command that is called."""

import json
import subprocess
import sys
from typing import Literal

import pytest
import typer
from typer.testing import CliRunner

from cambium.cli import flags
from cambium.experiments.options import RunOptions
from cambium.experiments.rl.options import RLOptions
from cambium.settings import Settings


class Toy(Settings):
    depth: int = 3
    """Layers, unless `stage_widths` is given."""
    stage_widths: tuple[int, ...] | None = None
    """Units."""
    mode: Literal["fast", "slow"] = "fast"
    """Pace."""
    bias: bool = True
    """Add one."""
    extra: dict[str, object] | None = None
    """More."""


def test_a_field_becomes_a_flag_with_its_help_and_default(monkeypatch):
    monkeypatch.setattr(flags, "Toy", Toy, raising=False)
    received = []

    @flags.with_flags("cambium.cli.flags:Toy")
    def command(**options):
        received.append(options)

    app = typer.Typer(rich_markup_mode=None)
    app.command()(flags.add_derived_flags(command))
    shown = " ".join(CliRunner().invoke(app, "--help").output.split())
    assert "--depth N Layers, unless --stage-widths is given. [default: 3]" in shown
    assert "--mode fast|slow" in shown
    CliRunner().invoke(app, "")
    CliRunner().invoke(app, "--stage-widths '4, 8' --no-bias --extra a=[1] --extra b=c --depth 0")
    nothing, given = received
    assert nothing == {}
    assert Toy(**given) == Toy(depth=0, stage_widths=(4, 8), bias=False, extra={"a": [1], "b": "c"})


@pytest.mark.parametrize(("command", "options"), [("run", RunOptions), ("rl", RLOptions)])
def test_every_option_has_a_documented_flag(cli, command, options):
    words = cli(command, "--help")[1].split()
    for name in options.model_fields:
        assert "--" + flags.REPEATED.get(name, name).replace("_", "-") in words
        assert options.describe(name)


def test_a_flag_that_is_not_given_leaves_the_recipe_alone(cli, tmp_path):
    (tmp_path / "recipe.toml").write_text("data = 'digits'\nshuffle = false\ntest_share = 0.3")
    resolved = json.loads(cli("run", "--config", "recipe.toml", "--dry-run", "--no-cache")[1])
    assert (resolved["shuffle"], resolved["test_share"], resolved["cache"]) == (False, 0.3, False)


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [("--help", "pydantic"), ("rl --help", "gymnasium"), ("learn --help", "numpy")],
)
def test_help_needs_no_heavy_library(arguments, absent):
    code = f"import sys; sys.modules['{absent}'] = None; from cambium.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
