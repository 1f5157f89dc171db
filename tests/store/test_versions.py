import pytest
import torch

from cambium import CambiumError
from cambium.store import chunks, versions
from cambium.tensors import TensorChunk, join_chunks, split_into_chunks


def commit(folder, value):
    groups = {"state": {"x": torch.tensor([value])}, "same": {"y": torch.ones(3)}}
    split = {name: split_into_chunks(tensors) for name, tensors in groups.items()}
    return versions.commit(folder, {"value": value}, split).number


def state(folder, version=None):
    return join_chunks(versions.read_version(folder, TensorChunk, version).groups["state"])["x"]


def test_the_last_versions_are_kept_and_share_chunks(tmp_path):
    assert [commit(tmp_path, value) for value in range(7)] == [1, 2, 3, 4, 5, 6, 7]
    assert versions.versions(tmp_path) == [3, 4, 5, 6, 7]
    assert len(list((tmp_path / "chunks").iterdir())) == 5 + 1
    assert (
        versions.read_version(tmp_path, TensorChunk, 3).manifest.record,
        state(tmp_path, 3),
    ) == (
        {"value": 2},
        2,
    )


@pytest.mark.parametrize("failing", [chunks, versions])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failing):
    commit(tmp_path, 1)
    before = sorted(tmp_path.rglob("*"))

    def full_disk(path, content):
        raise OSError("No space left on device")

    monkeypatch.setattr(failing, "write_atomically", full_disk)
    with pytest.raises(OSError, match="No space"):
        commit(tmp_path, 2)
    assert (state(tmp_path), sorted(tmp_path.rglob("*"))) == (1, before)


def test_a_damaged_chunk_is_named_and_saving_again_repairs_it(tmp_path):
    commit(tmp_path, 1)
    chunk = next((tmp_path / "chunks").iterdir())
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"\7")
    with pytest.raises(CambiumError, match=chunk.name):
        versions.read_version(tmp_path, TensorChunk)
    commit(tmp_path, 1)
    assert state(tmp_path) == 1


def test_a_reader_whose_version_is_dropped_gets_the_newest(tmp_path, monkeypatch):
    commit(tmp_path, 0)
    read = chunks.read_chunks

    def overtaken(folder, digests, kind):
        monkeypatch.setattr(chunks, "read_chunks", read)
        for value in range(1, 7):
            commit(tmp_path, value)
        return read(folder, digests, kind)

    monkeypatch.setattr(chunks, "read_chunks", overtaken)
    assert state(tmp_path) == 6


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ('{"format": 4}', "format 4.*Upgrade"),
        ('{"format": 1, "record": {}, "chunks": {"state": ["../../secret"]}}', "damaged"),
        ("[", "damaged"),
    ],
)
def test_foreign_manifests_are_refused(tmp_path, manifest, cause):
    commit(tmp_path, 1)
    (tmp_path / "versions/000002.json").write_text(manifest)
    with pytest.raises(CambiumError, match=cause):
        versions.read_version(tmp_path, TensorChunk)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(CambiumError, match="other files"):
        commit(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
