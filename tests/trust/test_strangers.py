"""Files from someone else can run no code, and reach nothing outside their folder."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import MINI_VIT, TINY, digits, forgeries, snapshot, write_folders

import cambium
from cambium.store import fingerprints

NET = ["--backbone", "scratch:mlp-16", "--image-size", 8]
RUN = ["run", "--data", "photos", *NET, "--out", "theirs", "--overwrite", "--increment", 3]
STREAM = ["--dataset", "artificial", "--seqlength", 100, "--nbrtest", 2, "--blocksz", 1]
TRAP = "open('ran', 'w').close()\nfrom cambium.methods.lda import LDA\n"
HOSTILE = ["trap.py:LDA", "../trap.py", "trap", "hf-hub:../../trap", -1, None, [], {"x": 1}]


def forge(folder, content):
    """A manifest with a checksum that fits."""
    signed = {key: value for key, value in content.items() if key != "checksum"}
    signed["checksum"] = fingerprints.of_json(signed)
    (folder / "versions/000001.json").write_text(json.dumps(signed))


@pytest.mark.parametrize("method", ["whitened-cosine", "icarl"])
def test_no_value_in_a_manifest_runs_code_or_gives_a_traceback(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("trap.py").write_text(TRAP)
    model = cambium.Model(method, **TINY, settings={"epochs": 1} if method == "icarl" else {})
    model.learn(digits([0, 1], slice(2)))
    model.save("model")
    original, opened = json.loads(Path("model/versions/000001.json").read_bytes()), 0
    for content in forgeries(original, HOSTILE):
        forge(Path("model"), content)
        with suppress(cambium.CambiumError):
            cambium.history("model")
            cambium.info("model")
        with suppress(cambium.CambiumError):
            opened += len(cambium.load("model", progress=False).predict(digits([0], slice(1))))
    assert opened
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        {"pretrained": True, "pretrained_cfg_overlay": {"file": "secret"}},
        {"checkpoint_path": "secret"},
        {"norm_layer": "trap.LDA"},
        {"block_fn": "trap.LDA"},
    ],
)
def test_an_architectures_arguments_open_no_file(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("trap.py").write_text(TRAP)
    cambium.Model(backbone=MINI_VIT, image_size=32).save("model")
    content = json.loads(Path("model/versions/000001.json").read_bytes())
    content["record"]["backbone"]["architecture"] |= {"name": "test_vit", "arguments": arguments}
    forge(Path("model"), content)
    with pytest.raises(cambium.CambiumError, match="cannot build"):
        cambium.load("model")
    assert not Path("ran").exists()


@pytest.mark.skipif(os.name != "posix", reason="makes links and pipes")
@pytest.mark.parametrize(
    ("making", "using", "more"),
    [
        (["learn", "theirs", "photos", *NET], ["remove", "theirs", "1", "--purge"], []),
        (RUN, RUN, [".checkpoint", ".checkpoint/model"]),
        ([*RUN, "--seed", "1,2"], None, []),
        (["ultrametric", *STREAM, "--out", "theirs"], None, []),
    ],
)
def test_no_link_in_a_folder_leads_a_write_outside(cli, making, using, more):
    write_folders(Path("photos"), digits(range(3), slice(3)))
    assert cli(*making)[0] == 0
    original = shutil.move("theirs", "original")
    found = [path.relative_to(original) for path in Path(original).rglob("*")]
    locks = [path for path in found if path.name == ".lock"]
    folders = [path for path in found if (original / path).is_dir()]
    for name in [*locks, *folders, *map(Path, more)]:
        shutil.copytree(original, "theirs")
        link, outside = "theirs" / name, Path("outside/target").resolve()
        outside.parent.mkdir()
        shutil.move(link, outside) if link.exists() else outside.mkdir()
        if outside.is_file():
            outside.write_text("mine")
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(outside)
        before = {path: path.stat().st_mtime_ns for path in outside.parent.rglob("*")}
        assert "is a link out of its folder" in cli(*(using or making))[0], name
        assert {path: path.stat().st_mtime_ns for path in outside.parent.rglob("*")} == before, name
        for folder in ("theirs", "outside"):
            shutil.rmtree(folder)


@pytest.mark.skipif(os.name != "posix", reason="makes links and pipes")
def test_a_pipe_in_a_files_place_is_refused_and_not_waited_for(cli):
    write_folders(Path("photos"), digits(range(3), slice(3)))
    assert cli(*RUN)[0] == 0
    for name, command in (
        ("model/versions/000001.json", ["info", "theirs/model"]),
        ("results.json", ["report", "theirs"]),
    ):
        Path("theirs", name).unlink()
        os.mkfifo(Path("theirs", name))
        assert "is not a plain file" in cli(*command)[0]


@pytest.mark.skipif(os.name != "posix", reason="makes links")
def test_a_link_in_the_cache_leads_nowhere(cli, empty_cache, tmp_path):
    write_folders(Path("photos"), digits(range(3), slice(3)))
    assert cli(*RUN)[0] == 0
    for table in (empty_cache / "features").iterdir():
        table.symlink_to(shutil.move(table, tmp_path / "outside" / table.name))
    before = snapshot(tmp_path / "outside")
    write_folders(Path("photos"), digits(range(3), slice(3, 9)))
    assert (cli(*RUN)[0], cli("cache", "--clear")[0]) == (0, 0)
    assert snapshot(tmp_path / "outside") == before != {}
