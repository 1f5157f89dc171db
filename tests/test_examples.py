"""The commands and code in the docs, run as they stand."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import typer
from helpers import PILOT, TINY_VIT, digits, renamed, write_folders

import cambium
from cambium import defaults, parts
from cambium.cli.main import app
from cambium.model.options import ModelOptions

ROOT = Path(__file__).parents[1]
PAGES = [f"docs/{page.name}" for page in ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_a_method_a_dataset_and_a_backbone_from_outside(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    programs = {"python": [sys.executable], "cambium": [sys.executable, "-m", "cambium"]}
    for line in blocks("docs/extending.md", "sh")[-1].replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        subprocess.run([*programs[program], *arguments], cwd=tmp_path, check=True)
    (results,) = tmp_path.glob("runs/*/results.json")
    result = json.loads(results.read_text())
    assert (result["settings"]["backbone"]["depth"], result["settings"]["method"]) == (
        6,
        "tuned-means",
    )
    assert result["final_accuracy"] > 30  # chance is 10


def test_the_tutorials_methods_keep_the_contract(tmp_path):
    """They run in a process of their own, since they register their names."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    *definitions, use, checks = blocks("docs/extending.md", "python")
    (tmp_path / "my_methods.py").write_text("\n".join(definitions), "utf-8")
    write_folders(tmp_path / "north", digits([0, 1], slice(3)))
    write_folders(tmp_path / "south", digits([1, 2], slice(3, 5)))
    program = [sys.executable, "-c", use + checks]
    printed = subprocess.run(program, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert printed.stdout == "{'1': 5, '2': 2}\n"
    imported = re.findall(r"^(?:from|import) (cambium\S*)", "".join(definitions), re.M)
    assert set(imported) == {"cambium", "cambium.parts"}


def test_the_tutorial_lists_every_exported_part():
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    for name in parts.__all__:
        assert "Example:" in getattr(parts, name).__doc__, name
        assert re.search(rf"`{name}\b", page), name


@pytest.fixture
def follow(cli, monkeypatch, capsys):
    """Runs a page's `cambium` commands, then its Python, with a small default backbone."""
    parse = ModelOptions.parse.__func__

    def with_small_default(kind, values, owner):
        small = {"backbone": TINY_VIT, "image_size": 64}
        return parse(
            kind, values | small if values.get("backbone") == defaults.BACKBONE else values, owner
        )

    monkeypatch.setattr(ModelOptions, "parse", classmethod(with_small_default))

    def run(page, languages=("sh", "python")):
        printed = []
        for line in "".join(blocks(page, "sh") * ("sh" in languages)).splitlines():
            if line:
                status, output = cli(*shlex.split(line, comments=True)[1:])
                assert status == 0, f"{line}\n{output}"
                printed.append(output)
        for code in blocks(page, "python"):
            exec(code, {})
            printed.append(capsys.readouterr().out)
        return printed

    return run


def photos(folder, rows, **classes):
    write_folders(Path(folder), renamed(digits(classes.values(), rows), *classes))


def photo(name, digit):
    digits([digit], slice(5, 6)).sources[0].open().save(name, quality=100)


def test_the_readmes_python(follow):
    photos("photos/pets", slice(5), cat=0, dog=1)
    photos("photos/big-cats", slice(9), tiger=4, lion=7)
    photo("zoo.jpg", 4)
    assert "Prediction(label='tiger'" in follow("README.md", ["python"])[0]


def test_the_guide_to_comparing_methods(follow):
    Path("study.toml").write_text(blocks("docs/guide-research.md", "toml")[0])
    printed = follow("docs/guide-research.md")
    assert "9 finished" in printed[2]
    assert Path("report/report.html").exists()
    assert printed[4].startswith("[")


@pytest.mark.parametrize("page", ["README.md", *sorted(PAGES)])
def test_every_other_command_is_valid(page, cli):
    """Those that would take hours or a GPU: their flags parse, and a run's settings resolve."""
    Path("exps").mkdir()
    for name in ("l2p", "icarl"):
        Path(f"exps/{name}.json").write_text(json.dumps(PILOT))
    group = typer.main.get_command(app)
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").replace("&&", "\n").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "cambium" and "--plugin" not in arguments:
            _, command, flags = group.resolve_command(typer.Context(group), arguments)
            command.make_context("cambium", flags)
            assert arguments[0] != "run" or cli(*arguments, "--dry-run")[0] == 0, line
    for recipe in blocks(page, "toml") if page == "docs/running.md" else ():
        Path("recipe.toml").write_text(recipe)
        assert cli("run", "--config", "recipe.toml", "--dry-run")[0] == 0
    assert not blocks(page, "python") or f'"{page}"' in Path(__file__).read_text("utf-8")


def test_the_page_on_the_api_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(cambium.__all__) <= set(listed)


def test_the_diagnosis_of_the_page_on_choosing(follow):
    assert "strayed into another stage" in follow("docs/choosing.md")[1]


def test_the_page_on_streams(follow):
    printed = follow("docs/streams.md")
    assert "CL score" in printed[0]
    assert printed[1] == "5\n"


def test_the_page_on_agents(follow):
    assert follow("docs/rl.md")[0].splitlines()[1] in ("0", "1")


def test_the_page_on_timescales(follow):
    assert "random_blocks2, S = 100, 1 repeat" in follow("docs/ultrametric.md")[2]


def test_the_shops_guide(follow):
    photos("photos", slice(20), apples=0, milk=1, cola=4)
    photos("checks", slice(20, 30), apples=0, milk=1, cola=4)
    photos("delivery", slice(20), **{"oat-milk": 6})
    photo("till.jpg", 6)
    printed = follow("docs/guide-shop.md")
    assert "Check passed" in printed[3]
    assert printed[4].splitlines()[1].split()[:2] == ["till.jpg", "oat-milk"]
    assert cambium.load("till-model").classes == ["apple-gala", "milk", "oat-milk"]
    assert printed[-2].startswith("oat-milk")
    assert "Prediction(label='oat-milk'" in printed[-1]


def test_the_classifiers_guide(follow):
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    torch.save(net.state_dict(), "pets.pth")
    Path("labels.txt").write_text("cat\ndog\n")
    photos("big-cats", slice(9), tiger=4, lion=7)
    photo("zoo.jpg", 4)
    printed = follow("docs/guide-classifier.md")
    assert printed[1].split()[4] in ("cat", "dog")
    assert printed[3].splitlines()[1].split()[1] == "tiger"
    assert "Prediction(label='tiger'" in printed[4]


def test_the_sites_guide(follow):
    photos("photos-north", slice(5), fern=0, moss=1)
    photos("photos-south", slice(5, 9), moss=1, reed=2)
    printed = follow("docs/guide-sites.md")
    assert "3 classes, 18 photos" in printed[4]
    assert printed[-1] == "{'fern': 5, 'moss': 9, 'reed': 4}\n"
