"""The reading options reach a run by every way, and what was found is printed once."""

import json
from pathlib import Path

import pytest
from helpers import MLP, digits, write_folders

import cambium
from cambium.experiments.sweeps.jobs import run_job
from cambium.progress import console

NET = ["--backbone", MLP, "--image-size", 8, "--no-progress", "--format", "json"]
RECIPE = f'data = "table.csv"\nlabel_column = "parity"\nbackbone = "{MLP}"\nimage_size = 8\n'


@pytest.fixture
def printed(cli, monkeypatch):
    """Writes a table with two columns of classes, and collects the lines about data."""
    files = sorted(write_folders(Path("photos"), digits(range(4), slice(5))).glob("*/*"))
    rows = [f"{f},d{f.parent.name},{['even', 'odd'][int(f.parent.name) % 2]}" for f in files]
    Path("table.csv").write_text("\n".join(["path,label,parity", *rows]))
    Path("test.csv").write_text("\n".join(["path,label,parity", *rows[::5]]))
    lines = []
    monkeypatch.setattr(console, "print", lambda line, **_: lines.append(line))
    return lines


def test_a_flag_chooses_the_column_of_the_data_and_the_test_data(cli, printed):
    data = ["--data", "table.csv", "--test-data", "test.csv", "--label-column", "parity"]
    status, output = cli("run", *data, *NET, "--seed", "1,2")
    assert not status
    assert set(json.loads(output.splitlines()[0])["per_class"]) == {"even", "odd"}
    assert [sum(name in line for line in printed) for name in ("table.csv", "test.csv")] == [1, 1]


def test_a_recipe_and_a_sweep_choose_it_too(printed, monkeypatch):
    monkeypatch.setattr(
        "cambium.experiments.sweeps.runner.run_locally", lambda jobs, *_: map(run_job, jobs)
    )
    Path("grid.toml").write_text(RECIPE)
    assert set(cambium.run("grid.toml", progress=False).per_class) == {"even", "odd"}
    Path("grid.toml").write_text(RECIPE + '[grid]\nmethod = ["lda", "simplecil"]\nseed = [1, 2]')
    models = [cambium.load(run.folder / "model") for run in cambium.sweep("grid.toml").runs]
    assert [sorted(model.classes) for model in models] == [["even", "odd"]] * 4
    assert sum("table.csv" in line for line in printed) == 1


def test_folders_of_domains_are_described(cli, printed):
    for domain in ("day", "night"):
        write_folders(Path("domains", domain), digits(range(3), slice(5)))
    assert not cli("run", "--data", "domains", "--scenario", "domain", *NET)[0]
    layout = "2 domains (day, night) of class folders"
    assert f"Read domains as {layout}: 3 classes (0, 1, 2), 30 photos." in printed
