"""Learning again, relabelling, removing and renaming."""

import numpy as np
import pytest
import torch
from helpers import assert_same_model, digits, learnt, renamed
from hypothesis import given, settings
from hypothesis import strategies as st

import cambium
from cambium import CambiumError
from cambium.data.photo_ids import PhotoKey
from cambium.model import ledger
from cambium.model.update_plan import Move

SUMS = ["whitened-cosine", "lda", "simplecil"]


def test_photos_are_never_counted_twice():
    model = learnt(digits([0, 1], slice(5)))
    update = model.learn(digits([0, 1, 2]) + digits([2], slice(3)))
    assert (update.added, update.already_learnt) == ({"0": 5, "1": 5, "2": 10}, 10)
    assert model.learn(digits([0, 1, 2])).images == 0
    assert_same_model(model, learnt(digits([2, 1, 0])))


@pytest.mark.parametrize("method", SUMS)
def test_a_moved_photo_is_relabelled(method):
    model = learnt(
        digits([0, 1], slice(2, 10)), renamed(digits([0, 1], slice(2)), "1", "typo"), method=method
    )
    update = model.learn(digits([0, 1]))
    assert (update.relabelled, update.emptied) == (
        [Move("1", "0", 2), Move("typo", "1", 2)],
        ["typo"],
    )
    assert_same_model(model, learnt(digits([0, 1]), method=method))


def test_a_photo_under_two_classes_is_left_out_and_named():
    images = digits([0, 1], slice(4))
    model = learnt()
    update = model.learn(
        [s.open() for s in [*images.sources, images.sources[0]]], list("aaaabbbbb")
    )
    assert model.photos == {"a": 3, "b": 4}
    assert "image 0 (a), image 8 (b)" in update.notes[0]


@pytest.mark.parametrize("method", SUMS)
def test_removing_equals_never_having_learnt(method):
    model = learnt(digits([3, 0]), digits([1, 2]), method=method)
    removal = model.remove("0", photos=digits([1], slice(8, 12)))
    assert (removal.classes, removal.photos, len(removal.not_learnt)) == (["0"], 12, 2)
    assert_same_model(model, learnt(digits([2, 3]), digits([1], slice(8)), method=method))


def test_what_was_removed_or_renamed_comes_back_only_when_asked(tmp_path):
    model = learnt(digits(range(3), slice(4)))
    model.rename("0", "nought")
    model.rename("NOUGHT", "zero")
    model.remove("1", photos=digits([2], slice(1)))
    model.save(tmp_path / "model")
    model = cambium.load(tmp_path / "model")
    assert len(model.learn(digits(range(3), slice(5))).notes) == 3
    assert model.photos == {"zero": 5, "2": 4}
    model.learn(digits(range(3), slice(5)), restore=["0", "1", "2"])
    assert model.photos == {"0": 5, "1": 5, "2": 5}


def test_a_renamed_class_stays_removed_under_its_former_name():
    model = learnt(digits([0, 1], slice(3)))
    model.rename("0", "zero")
    model.remove("zero")
    assert (model.learn(digits([0], slice(4))).images, model.classes) == (0, ["1"])


def test_a_removed_class_does_not_return_into_one_that_took_its_name():
    model = learnt(digits([0, 1], slice(3)))
    model.remove("0")
    model.rename("1", "0")
    assert model.learn(digits([0, 1], slice(3))).images == 0


def test_swapped_names_survive_learning_the_old_folders_again():
    model = learnt(digits([0, 1], slice(3)))
    for old, new in (("0", "spare"), ("1", "0"), ("spare", "1")):
        model.rename(old, new)
    assert model.learn(digits([0], slice(4))).added == {"1": 1}


def test_a_name_that_looks_like_another_is_pointed_out():
    model = learnt(renamed(digits([0], slice(2)), "Café Noir"))
    assert model.learn(renamed(digits([0], slice(2, 3)), " cafe\u0301  NOIR")).new_classes == []
    assert (
        "looks like 'Café Noir'" in model.learn(renamed(digits([1], slice(2)), "CaféNoir")).notes[0]
    )


def test_removing_every_class_leaves_nothing_of_them(tmp_path):
    model = learnt(digits([0, 1]))
    model.remove(["0", "1"])
    assert not any(tensor.any() for tensor in model.method.state_dict().values())
    model.save(tmp_path / "model")
    model = cambium.load(tmp_path / "model")
    model.learn(digits([2, 3]))
    assert_same_model(model, learnt(digits([2, 3])))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda model: model.remove(["0", "11"]), "no class '11'. Did you mean '1'"),
        (lambda model: model.remove("0", photos=digits([5], slice(1))), "does not hold"),
        (lambda model: model.rename("0", "1"), "already is a class"),
        (lambda model: model.rename("0", " "), "is empty"),
        (lambda model: model.learn(digits([2]), restore="cat"), "no class 'cat' to restore"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, cause):
    model = learnt(digits([0, 1]))
    with pytest.raises(CambiumError, match=cause):
        edit(model)
    assert model.photos == {"0": 10, "1": 10}


def test_a_trained_method_skips_known_photos_and_says_what_it_cannot_do():
    model = learnt(digits([0, 1], slice(2)), method="finetune", settings={"epochs": 1})
    assert model.learn(digits([0, 1], slice(3))).images == 2
    with pytest.raises(CambiumError, match="finetune cannot relabel"):
        model.learn(renamed(digits([0], slice(1)), "1"))
    with pytest.raises(CambiumError, match="finetune cannot remove"):
        model.remove("0")
    assert (model.photos, model.calibration.basis) == ({"0": 3, "1": 3}, "none")


def key(number):
    return PhotoKey((1000 + number).to_bytes(16), number.to_bytes(16))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_a_ledger_in_blocks_behaves_as_a_list(seed):
    rng, kept, book = np.random.default_rng(seed), [], ledger.Ledger()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "BLOCK_ROWS", 4)
        for step in range(6):
            new = [10 * step + number for number in range(rng.integers(1, 10))]
            # These ids agree in their first eight bytes, which is all that a first search compares.
            book = book.added([key(n) for n in new], np.array(new), torch.tensor(new)[:, None])
            gone = np.flatnonzero(rng.random(len(book))[1:] < 0.3)
            book, kept = book.without(gone), np.delete(kept + new, gone).tolist()
    rows = rng.permutation(len(kept))
    assert (
        book.features(rows)[:, 0].tolist() == book.labels[rows].tolist() == [kept[r] for r in rows]
    )
    assert book.rows_of([key(kept[-1]), key(255)]) == {kept[-1].to_bytes(16): [len(kept) - 1]}


def test_another_spelling_of_a_known_number_is_no_new_class_unless_asked():
    model, images = learnt(digits([7])), [source.open() for source in digits([1]).sources]
    for spelling in ("007", "7.0"):
        with pytest.raises(CambiumError, match="the same number"):
            model.learn(images, [spelling] * 10)
    assert model.learn(images, ["007"] * 10, literal_labels=True).new_classes == ["007"]
