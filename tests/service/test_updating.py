import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import SMALL, SMALL_FLAGS, digits, renamed, snapshot, write_folders
from scipy.stats import binomtest

import cambium
from cambium import CambiumError, RejectedError
from cambium.encoders import cache_files
from cambium.service.estimates import Recall

HOLDOUT = digits(range(4), slice(30, 40))
RIVAL = renamed(digits([1], slice(10, 30)), "also one")


@pytest.fixture
def folder(tmp_path):
    cambium.learn(tmp_path / "model", digits([0, 1]), **SMALL)
    return tmp_path / "model"


def classes(folder):
    return list(cambium.info(folder)["classes"])


@pytest.mark.parametrize(("right", "photos"), [(0, 3), (5, 5), (17, 20)])
def test_the_interval_is_wilsons(right, photos):
    expected, found = (
        binomtest(right, photos).proportion_ci(method="wilson"),
        Recall.of(right, photos),
    )
    assert (found.low / 100, found.high / 100) == pytest.approx(tuple(expected), abs=1e-4)


def test_the_report_finds_the_confusion_and_the_harm(folder):
    report = cambium.learn(folder, RIVAL)
    (rival,) = report.classes
    assert (rival.is_new, rival.photos, list(rival.confused_with), report.version) == (
        True,
        20,
        ["1"],
        2,
    )
    assert rival.recall.low < rival.recall.value < rival.recall.high
    assert (report.effect.before, report.effect.photos, list(report.effect.harmed)) == (
        100,
        20,
        ["1"],
    )
    assert report.effect.after < 100


def test_what_cannot_be_estimated_is_said_to_be_so(folder, tmp_path):
    report = cambium.learn(
        folder, digits([2], slice(1)) + digits([4], slice(3)) + digits([7], slice(20))
    )
    assert [(c.recall is None, c.needs_more_photos) for c in report.classes] == [
        (1, 1),
        (0, 1),
        (0, 0),
    ]
    assert "Recall of 2" in report.not_estimated[0]
    assert "effect on 2" in cambium.learn(folder, digits([5])).not_estimated[0]
    trained = {"method": "finetune", "settings": {"epochs": 1}}
    report = cambium.learn(tmp_path / "trained", digits([0, 1], slice(2)), **trained, **SMALL)
    assert (report.effect, "finetune" in report.not_estimated[0]) == (None, True)


def test_a_harmful_update_a_dry_run_and_a_repeat_change_nothing(folder, tmp_path):
    before = snapshot(folder)
    with pytest.raises(RejectedError, match="would fall") as rejected:
        cambium.learn(folder, RIVAL, check=HOLDOUT, max_drop=5)
    check = rejected.value.report.check
    assert (check.photos, check.left_out, check.before - check.after > 5) == (20, 20, True)
    assert cambium.learn(folder, digits([2]), dry_run=True).update.new_classes == ["2"]
    assert cambium.learn(folder, digits([0, 1]), **SMALL).version is None
    assert snapshot(folder) == before
    cambium.learn(tmp_path / "new", digits([2]), dry_run=True, **SMALL)
    assert not (tmp_path / "new").exists()
    worst = max(loss.before - loss.after for loss in check.losses)
    assert cambium.learn(folder, RIVAL, check=HOLDOUT, max_drop=worst).version == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"check": digits([0, 1])}, "that it has not learnt"),
        ({"max_drop": 1}, "goes with --check"),
        ({"method": "lda"}, "learnt with whitened-cosine, not lda"),
        ({"image_size": 96}, r"view size \(64 and 96\)"),
        ({"whole_frame": True}, "view squash|view resize"),
        ({"view": {"resize": 10**5}}, "resize = 100000"),
        ({"settings": {"shrinkage": 0.5}}, r"setting shrinkage \(None and 0.5\)"),
        ({"backbone": "resnet18.a1_in1k"}, "differ in backbone"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(folder, options, cause):
    with pytest.raises(CambiumError, match=cause):
        cambium.learn(folder, digits([2]), **options)
    assert classes(folder) == ["0", "1"]


def test_a_failed_first_update_leaves_no_folder(tmp_path):
    with pytest.raises(CambiumError, match="cannot be read"):
        cambium.learn(tmp_path / "model", ([b"broken"], ["cat"]), **SMALL)
    assert not list(tmp_path.iterdir())


def test_updates_at_once_take_turns_and_readers_see_whole_versions(folder):
    with ThreadPoolExecutor(3) as pool:
        updates = [pool.submit(cambium.learn, folder, digits([digit])) for digit in (2, 3, 4)]
        while not all(update.done() for update in updates):
            assert set(cambium.load(folder).photos.values()) == {10}
    assert sorted(update.result().version for update in updates) == [2, 3, 4]
    assert sorted(classes(folder)) == list("01234")


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_rolling_back_undoes_one_change_after_another(folder):
    cambium.learn(folder, digits([2]))
    with cambium.editing(folder, "tidied") as model:
        model.remove("0")
    assert (cambium.rollback(folder), classes(folder)) == (2, list("012"))
    assert (cambium.rollback(folder), classes(folder)) == (1, list("01"))
    with pytest.raises(CambiumError, match="no version from before"):
        cambium.rollback(folder)
    assert (cambium.rollback(folder, 3), classes(folder)) == (3, list("12"))
    assert [entry.note for entry in cambium.history(folder)][2:4] == [
        "tidied",
        "rolled back to version 2",
    ]


def test_any_damaged_file_is_named_and_can_be_rolled_back(folder, tmp_path):
    for digit in range(2, 6):
        first = set(snapshot(folder))
        cambium.learn(folder, digits([digit], slice(digit)))
        written = sorted(set(snapshot(folder)) - first)
        assert len(written) == 4
        path = written[digit - 2]
        path.write_bytes(path.read_bytes().replace(b"0", b"1"))
        with pytest.raises(CambiumError, match=f"{path.name} is missing or damaged"):
            cambium.load(folder)
        cambium.rollback(folder)
        assert (classes(folder), bool(cambium.history(folder))) == (["0", "1"], True)


def test_purging_leaves_no_feature_of_a_removed_photo(tmp_path, empty_cache):
    folder = tmp_path / "model"
    cambium.learn(folder, digits([0, 1]), **SMALL)
    with cambium.editing(folder) as model:
        feature = model.ledger.blocks[0].tensors["features"][0].numpy().tobytes()
        model.remove("0")
    assert any(feature in content for content in snapshot(folder).values())
    assert (cambium.purge(folder).versions, cache_files.chunk_files()) == (1, [])
    assert not any(feature in content for content in snapshot(folder).values())
    assert classes(folder) == ["1"]


def test_the_commands_print_what_programs_read(cli, digit_folders, tmp_path):
    write_folders(tmp_path / "more", renamed(digits([8], slice(4)), "=SUM(A1)"))
    assert "New: 60 photos, 6 classes" in cli("learn", "m", digit_folders, *SMALL_FLAGS)[1]
    assert "Nothing new" in cli("learn", "m", digit_folders)[1]
    assert json.loads(cli("learn", "m", "more", "--format", "json")[1])["version"] == 2
    lines = cli("predict", "m", "more", "--format", "json", "--top-k", 2)[1].splitlines()
    first = json.loads(lines[0])
    assert (len(lines), first["path"], first["label"]) == (4, "more/=SUM(A1)/000.png", "=SUM(A1)")
    assert first["top"][0] == {"label": first["label"], "confidence": first["confidence"]}
    assert ",'=SUM(A1)," in cli("predict", "m", "more", "--format", "csv")[1]
    rejecting = cli("predict", "m", digit_folders / "test", "--format", "json", "--unknown", 0.95)
    assert '"label": null' in rejecting[1]
    found = json.loads(cli("evaluate", "m", digit_folders, "--format", "json")[1])
    assert found["accuracy"] == pytest.approx(sum(found["per_class"].values()) / 6)
    assert not list(tmp_path.glob("*.png"))
    assert "30 photos" in cli("calibrate", "m", digit_folders)[1]
    assert json.loads(cli("info", "m", "--format", "json")[1])["calibration"] == "holdout"
    assert [e["version"] for e in json.loads(cli("history", "m", "--format", "json")[1])] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    "command",
    [
        "predict m x.png",
        "evaluate m digits",
        "remove m cat",
        "rename m a b",
        "info m",
        "history m",
        "rollback m",
        "purge m",
        "share m n",
        "merge m n --out o",
        "calibrate m digits",
    ],
)
def test_a_missing_model_is_an_error_that_leaves_nothing(cli, command, tmp_path):
    assert cli(*command.split()) == ("Error: There is no Cambium model in m.", "")
    assert not list(tmp_path.iterdir())
