import json
import subprocess
import sys

import pytest
from helpers import SMALL_FLAGS as SMALL
from PIL import Image


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cambium", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--init-cls" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "matplotlib"}


def test_a_run_prints_its_table_and_saves_its_files(cli, digit_folders, tmp_path):
    status, output = cli("run", "--data", digit_folders, "--increment", 4, *SMALL)
    (folder,) = (tmp_path / "runs").iterdir()
    result = json.loads((folder / "results.json").read_text())
    assert status == 0
    assert [len(stage["classes"]) for stage in result["stages"]] == [4, 2]
    assert f"Final accuracy        {result['final_accuracy']:.2f}" in output
    assert result["final_accuracy"] > 70
    with Image.open(folder / "accuracy.png") as plot:
        assert plot.size == (900, 600)


def test_flags_override_the_config(cli, digit_folders, tmp_path):
    recipe = "method = 'simplecil'\r\nstage_sizes = [6]\r\nseed = 5\r\n[settings]\r\nscale = 2\r\n"
    (tmp_path / "r.toml").write_bytes(f"\ufeffdata = '{digit_folders}'\r\n{recipe}".encode())
    flags = ["--increment", 1, "--seed", "1,2", "--class-order", "5, 3", "--set", "scale=3"]
    _, output = cli("run", "--config", "r.toml", "--format", "json", *flags, *SMALL)
    first, second = (json.loads(line)["settings"] for line in output.splitlines())
    assert (first["method"], first["hyperparameters"]) == ("simplecil", {"scale": 3})
    assert (first["stage_sizes"], first["class_order"], second["seed"]) == ([1, 1], ["5", "3"], 2)


def test_a_method_comes_from_a_users_file(cli, digit_folders, tmp_path):
    (tmp_path / "mine.py").write_text("from cambium.methods.lda import LDA\nclass Mine(LDA): ...")
    status, output = cli("run", "--method", "mine.py:Mine", "--data", digit_folders, *SMALL)
    assert (status, output.split()[0]) == (0, "user.Mine")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "nowhere"], "'nowhere' is no folder"),
        (["--config", "gone.toml"], "no config file"),
        (["--data", "digits", "--increment", "0"], "increment = 0"),
        (["--data", "digits", "--seed", "x"], "seed = 'x'"),
        (["--data", "digits", "--seed", "1,1"], "different seeds"),
        (["--data", "digits", "--precision", "fp8"], "'auto', 'fp32' or 'bf16'"),
        (["--data", "digits", "--set", "lr=1"], "whitened-cosine has no setting 'lr'"),
        (["--data", "digits", "--stage-sizes", "5,5", "--increment", "2"], "either"),
    ],
)
def test_bad_input_ends_with_one_message(cli, tmp_path, arguments, cause):
    message, output = cli("run", *SMALL, *arguments)
    assert message.startswith("Error: ")
    assert cause in message
    assert (output, list(tmp_path.iterdir())) == ("", [])


def test_the_catalogues(cli, digit_folders, empty_cache):
    assert "simplecil" in cli("methods")[1]
    assert "shrinkage = null" in cli("methods", "lda")[1]
    assert "fashion-mnist" in cli("datasets")[1]
    cli("run", "--data", digit_folders, *SMALL)
    assert list(empty_cache.rglob("*.safetensors"))
    assert cli("cache", "--clear")[0] == 0
    assert not list(empty_cache.rglob("*.safetensors"))
