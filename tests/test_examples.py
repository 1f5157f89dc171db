"""The commands and code in the docs, run as they stand."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import TINY_VIT, digits, write_folders

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_a_method_a_dataset_and_a_backbone_from_outside(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    programs = {"python": [sys.executable], "cambium": [sys.executable, "-m", "cambium"]}
    for line in blocks("docs/extending.md", "sh")[0].replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        subprocess.run([*programs[program], *arguments], cwd=tmp_path, check=True)
    (results,) = tmp_path.glob("runs/*/results.json")
    result = json.loads(results.read_text())
    assert (result["settings"]["backbone"]["depth"], result["settings"]["method"]) == (
        6,
        "tuned-means",
    )
    assert result["final_accuracy"] > 30  # chance is 10
    check = blocks("docs/extending.md", "python")[0]
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_the_readmes_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path / "photos/pets", digits([0, 1], slice(5)))
    write_folders(tmp_path / "photos/big-cats", digits([4, 7], slice(5)))
    digits([4], slice(1)).sources[0].open().save("zoo.jpg", quality=100)
    code = blocks("README.md", "python")[0]
    exec(code.replace("vit_base_patch16_224.augreg_in21k", TINY_VIT), {})
    assert "Prediction(label='4'" in capsys.readouterr().out
