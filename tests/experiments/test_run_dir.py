"""The rules that the folders of all kinds of experiment share."""

import json

import pytest

from cambium import CambiumError
from cambium.experiments.run_dir import UNKNOWN_IDENTITY, RunDir


class ToyDir(RunDir):
    outputs = ("results.json",)

    def checkpoint_identity(self):
        checkpoint = self.path / "checkpoint"
        return checkpoint.read_text() if checkpoint.exists() else None


@pytest.mark.parametrize(
    ("checkpoint", "results", "outcome"),
    [
        (None, None, "start"),
        (None, "ours", "start"),
        (None, "theirs", "refuse"),
        ("ours", None, "resume"),
        ("ours", "theirs", "resume"),  # it was stopped while overwriting them
        ("theirs", "ours", "refuse"),
        (UNKNOWN_IDENTITY, None, "refuse"),
    ],
)
def test_a_run_starts_resumes_or_is_refused(tmp_path, checkpoint, results, outcome):
    if checkpoint:
        (tmp_path / "checkpoint").write_text(checkpoint)
    if results:
        settings = {"cambium": "0", "identity": results}
        (tmp_path / "results.json").write_text(json.dumps({"settings": settings}))
    folder = ToyDir(tmp_path, "ours")
    if outcome == "refuse":
        with pytest.raises(CambiumError, match=r"--overwrite .*overwrite=True"), folder.claim():
            pass
    else:
        with folder.claim() as resume:
            assert resume == (outcome == "resume")
    with folder.claim(overwrite=True) as resume:
        assert not resume
