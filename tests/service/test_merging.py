import pytest
from helpers import assert_same_model, digits, learnt, renamed, snapshot

import cambium
from cambium import CambiumError


def shared(model, folder, **options):
    model.save(folder / "own")
    cambium.share(folder / "own", folder / "share", **options)
    return folder / "share"


@pytest.mark.parametrize("method", ["whitened-cosine", "lda", "simplecil"])
def test_merging_equals_learning_everything_in_one_place(method):
    sets = [digits([2, 0], slice(8)), digits([0, 1], slice(5, 12)), digits([3])]
    parts = [learnt(images, method=method) for images in sets]
    together = learnt(sets[2] + sets[1] + sets[0], method=method)
    assert_same_model(cambium.merge(parts), together)
    assert_same_model(cambium.merge([parts[2], cambium.merge(parts[:2]), parts[0]]), together)
    assert parts[0].photos == {"0": 8, "2": 8}


def test_shares_hold_no_single_feature_and_still_merge_exactly(tmp_path):
    sets = [digits([0, 1]), digits([1, 2], slice(10, 25))]
    parts = [learnt(images) for images in sets]
    shares = [shared(part, tmp_path / str(number)) for number, part in enumerate(parts)]
    block = parts[0].ledger.blocks[0].tensors
    for secret in (block["ids"][0], block["features"][0]):
        assert not any(secret.numpy().tobytes() in file for file in snapshot(shares[0]).values())
    merged = cambium.merge(shares)
    assert_same_model(merged, learnt(*sets))
    assert (merged.calibration.basis, len(merged.calibration.tops)) == ("carried over", 50)
    with pytest.raises(CambiumError, match="without a trace"):
        merged.remove("0")
    assert merged.remove("0", inexact=True).classes == ["0"]
    assert merged.classes == ["1", "2"]


def test_statistics_are_never_merged_twice(tmp_path):
    site = learnt(digits([0, 1]))
    merged = cambium.merge([shared(site, tmp_path / "old"), learnt(digits([2]))])
    site.learn(digits([3]))
    for newer in (site, shared(site, tmp_path / "new")):
        with pytest.raises(CambiumError, match="descend from the same model"):
            cambium.merge([merged, newer])


def test_renames_removed_photos_and_disputes_carry_into_a_merge(caplog):
    first = learnt(digits([0, 1]))
    second = learnt(digits([0, 1]), digits([0], slice(12)), renamed(digits([1], slice(2)), "7"))
    first.rename("0", "zero")
    first.remove(photos=digits([0], slice(1)))
    for parts in ([first, second], [second, first]):
        assert cambium.merge(parts).photos == {"zero": 11, "1": 8}
    assert "2 photos that the models label differently" in caplog.text
    stranger = learnt(digits([0], slice(20, 23)))
    assert cambium.merge([first, stranger]).photos == {"zero": 9, "1": 10, "0": 3}


def test_learning_into_a_share_says_what_it_cannot_know(tmp_path):
    report = cambium.learn(shared(learnt(digits([0, 1])), tmp_path), digits([1, 2]))
    assert "photos of 1 came as statistics only" in report.update.notes[0]
    assert [found.recall is None for found in report.classes] == [True, False]
    assert [gap.partition(":")[0] for gap in report.not_estimated] == [
        "Recall of 1",
        "The change for 1",
        "The effect on 0",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "lda"}, r"method \(whitened-cosine and lda\)"),
        ({"backbone": "resnet18.a1_in1k"}, r"backbone \(vit_tiny.* and resnet18"),
        ({"image_size": 32}, r"view size \(64 and 32\)"),
        ({"settings": {"shrinkage": 0.2}}, "setting shrinkage"),
        ({"method": "finetune"}, "finetune cannot be merged"),
    ],
)
def test_different_models_are_refused_by_their_difference(options, cause):
    with pytest.raises(CambiumError, match=cause):
        cambium.merge([learnt(), learnt(**options)])


def test_stored_photos_are_shared_only_when_asked(tmp_path):
    model = learnt(digits([0, 1], slice(2)), method="icarl", settings={"epochs": 0})
    with pytest.raises(CambiumError, match="keeps photos inside"):
        shared(model, tmp_path)
    assert cambium.load(shared(model, tmp_path, with_ledger=True)).photos == {"0": 2, "1": 2}


def test_a_self_contained_model_needs_no_hub(tmp_path, monkeypatch):
    model = learnt(digits([0, 1]))
    share = shared(model, tmp_path, self_contained=True)
    monkeypatch.setenv("CAMBIUM_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(
        "cambium.nets.locating._download", lambda *_: pytest.fail("it went to the hub")
    )
    cambium.learn(share, digits([2]))
    assert [p.label for p in cambium.load(share).predict(digits(range(3), slice(1)))] == list("012")


def test_merge_replaces_only_a_model_that_it_was_given(cli, tmp_path):
    for name, digit in zip("abc", range(3), strict=True):
        learnt(digits([digit])).save(tmp_path / name)
    assert "another model" in cli("merge", "a", "b", "--out", "c")[0]
    assert "more than a share" in cli("share", "a", "c", "--overwrite")[0]
    statuses = [cli("share", "a", "d", *flags)[0] for flags in ([], [], ["--overwrite"])]
    assert [status == 0 for status in statuses] == [True, False, True]
    assert cli("merge", "a", "b", "--out", "a") == (
        0,
        "Saved a as version 2: 2 classes, 20 photos.\n",
    )
