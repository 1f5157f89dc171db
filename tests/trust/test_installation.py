"""The package as users get it: outside the checkout, without extras, on other systems."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path, PureWindowsPath

import pytest
from helpers import digits, write_folders

import cambium

ROOT = Path(__file__).parents[2]
EXTRAS = {
    "onnx": ("onnx", ["export", "model", "model.onnx"]),
    "rl": ("gymnasium", ["rl"]),
    "slurm": ("submitit", ["sweep", "study.toml", "--slurm"]),
    "tensorboard": ("tensorboard", ["run", "--data", "digits", "--tensorboard"]),
    "synbols": ("h5py", ["run", "--data", "empty.h5"]),
    "synbols-stand-in": ("synbols", ["run", "--data", "synbols-stand-in", "--data-dir", "data"]),
}
# As on Windows or macOS: no fork, no `resource`, and a warning for text in the locale's encoding.
ELSEWHERE = """
import os, sys, warnings
import cambium.experiments.runner, cambium.report.comparison.page, cambium.report.plots, loky
assert "site-packages" not in cambium.__file__ and sys.argv[1] in cambium.__file__
warnings.filterwarnings("error", category=EncodingWarning, module="cambium")
del os.fork
sys.modules["resource"] = None
cambium.experiments.machine.sys = type("Windows", (), {"platform": "win32"})
from cambium.cli.main import main
for line in sys.argv[2:]:
    sys.argv = ["cambium", *line.split()]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, stop.code
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files of the checkout that a distribution is made from."""
    copy = tmp_path_factory.mktemp("project")
    for name in ("src", "recipes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(project, folder):
    python("-m", "build", "--no-isolation", "--outdir", folder, project)  # by way of an sdist
    return next(folder.glob("*.whl"))


def as_git_url(project, folder):
    git = ["git", "-C", shutil.copytree(project, folder), "-c", "user.name=x", "-c", "user.email=x"]
    for command in (["init"], ["add", "."], ["commit", "-m", "x"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("distribute", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_recipe_and_reports_on_it(distribute, project, tmp_path):
    site, work = tmp_path / "site", tmp_path / "with spaces, é"
    alone = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    python("-m", "pip", "install", *alone, distribute(project, tmp_path / "source"))
    write_folders(work / "photos", digits(range(4), slice(5)))
    net = "--backbone scratch:mlp-16 --data photos"
    commands = [
        f"run --config recipes/demo.toml {net}",
        "report runs",
        f"learn m photos {net[:25]}",
    ]
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONWARNDEFAULTENCODING": "1"}
    printed = python("-c", ELSEWHERE, site, *commands, "recipes", cwd=work, env=environment)
    assert "Final accuracy" in printed
    assert len(re.findall(r"^recipes/", printed, re.M)) == len([*ROOT.glob("recipes/**/*.toml")])
    assert "<table" in (work / "report/report.html").read_text("utf-8")
    assert (site / "cambium/py.typed").exists()
    for path in work.rglob("*"):
        assert not re.search(r'[<>:"|?*\\]|[. ]$', path.name), path
        assert len(str(PureWindowsPath(path.relative_to(work)))) < 200  # of Windows's 260


def test_a_recipe_may_extend_a_shipped_one(cli):
    Path("mine.toml").write_text("extends = 'recipes/cifar100/l2p.toml'\nincrement = 5")
    assert '"method": "l2p"' in cli("run", "--config", "mine.toml", "--dry-run")[1]
    assert "'recipes/cifar100/l2p.toml'" in cli("run", "--config", "recipes/cifar100/l2.toml")[0]
    assert 'method = "l2p"' in cli("recipes", "recipes/cifar100/l2p.toml")[1]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_names_its_install_command(extra, cli, monkeypatch):
    module, command = EXTRAS[extra]
    assert (
        extra
        in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    )
    Path("study.toml").write_text("data = 'digits'\nbackbone = 'scratch:mlp-8'")
    Path("empty.h5").touch()
    importers = (
        "cambium.service.export",
        "cambium.experiments.rl",
        "cambium.experiments.sweeps.slurm",
    )
    for name in [name for name in sys.modules if name.startswith(importers)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("cambium.experiments.sweeps.slurm", raising=False)
    monkeypatch.delitem(vars(cambium), "export", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'cambium[{extra}]'" in cli(*command)[0]


def test_the_version_is_the_same_everywhere(cli):
    assert cli("--version") == (0, f"cambium {cambium.__version__}\n")
    assert f"\nversion: {cambium.__version__}\n" in (ROOT / "CITATION.cff").read_text()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("pre", "predict"), ("run --incr", "--increment"), ("run --method coda", "coda-prompt")],
)
def test_the_shell_completes_commands_flags_and_methods(typed, offered):
    asking = {"_CAMBIUM_COMPLETE": "complete_bash", "COMP_WORDS": f"cambium {typed}"}
    environment = os.environ | asking | {"COMP_CWORD": str(len(typed.split()))}
    assert python("-m", "cambium", env=environment).split() == [offered]
