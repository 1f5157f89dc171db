import pytest
import torch

from cambium import CambiumError
from cambium.store import versions


def commit(folder, value):
    groups = {"state": {"x": torch.tensor([value])}, "same": {"y": torch.ones(3)}}
    return versions.commit(folder, {"value": value}, groups)


def test_the_last_versions_are_kept_and_share_chunks(tmp_path):
    assert [commit(tmp_path, value) for value in range(7)] == [1, 2, 3, 4, 5, 6, 7]
    assert versions.versions(tmp_path) == [3, 4, 5, 6, 7]
    assert len(list((tmp_path / "chunks").iterdir())) == 5 + 1
    record, groups = versions.read(tmp_path, 3)
    assert (record, groups["state"]["x"]) == ({"value": 2}, 2)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_save_that_fails_leaves_the_last_version(tmp_path, monkeypatch, failing):
    commit(tmp_path, 1)
    writes, write = iter(range(9)), versions.write_atomically

    def full_disk(path, content):
        if next(writes) == failing:
            raise OSError("No space left on device")
        write(path, content)

    monkeypatch.setattr(versions, "write_atomically", full_disk)
    with pytest.raises(OSError, match="No space"):
        commit(tmp_path, 2)
    assert versions.read(tmp_path)[1]["state"]["x"] == 1


def test_a_damaged_chunk_is_named_and_saving_again_repairs_it(tmp_path):
    commit(tmp_path, 1)
    chunk = next((tmp_path / "chunks").iterdir())
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"\7")
    with pytest.raises(CambiumError, match=chunk.name):
        versions.read(tmp_path)
    commit(tmp_path, 1)
    assert versions.read(tmp_path)[1]["state"]["x"] == 1


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ('{"format": 2}', "format 2.*Upgrade"),
        ('{"format": 1, "record": {}, "chunks": {"state": ["../../secret"]}}', "damaged"),
        ("[", "damaged"),
    ],
)
def test_foreign_manifests_are_refused(tmp_path, manifest, cause):
    commit(tmp_path, 1)
    (tmp_path / "versions/000002.json").write_text(manifest)
    with pytest.raises(CambiumError, match=cause):
        versions.read(tmp_path)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(CambiumError, match="other files"):
        commit(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
