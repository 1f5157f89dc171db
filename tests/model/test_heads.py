"""What a model can do follows from its head, and from whether its encoder is trained."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import TINY, digits, learnt
from torch.nn import functional as F
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.errors import UnsuitableError

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEST = digits(range(4), slice(40, 44))
ACIL = {"method": "acil", "settings": {"width": 200}}


class SumsHead(cambium.Head):
    def grow(self, classes):
        old = getattr(self, "sums", torch.zeros(0, self.width))
        self.register_buffer("sums", F.pad(old, (0, 0, 0, classes - len(old))))

    def add(self, features, labels):
        self.sums.index_add_(0, torch.tensor(labels), features)

    def forward(self, features):
        return features @ F.normalize(self.sums).T


class MergingSumsHead(SumsHead):
    def merge(self, other, labels):
        self.sums.index_add_(0, labels, other.sums)


class Sums(cambium.FrozenMethod):
    head_class = SumsHead


class MergingSums(cambium.FrozenMethod):
    head_class = MergingSumsHead


def assert_same_scores(model, expected):
    assert model.photos == expected.photos
    columns = [*map(model.classes.index, expected.classes)]
    ours, theirs = model.scores(TEST)["head"][:, columns], expected.scores(TEST)["head"]
    assert_close(ours, theirs, atol=1e-3 * float(theirs.abs().max()), rtol=0)


def test_a_head_with_a_merge_method_merges_and_one_without_declines():
    sites = digits([0, 1]), digits([1, 2], slice(10, 20))
    merged = cambium.merge([learnt(site, method=MergingSums) for site in sites])
    assert_same_scores(merged, learnt(*sites, method=MergingSums))
    assert (Sums.offers, MergingSums.offers) == (set(), {"merging"})
    with pytest.raises(UnsuitableError, match="cannot be merged"):
        cambium.merge([learnt(site, method=Sums) for site in sites])
    with pytest.raises(UnsuitableError, match="cannot remove"):
        merged.remove("0")
    with pytest.raises(UnsuitableError, match="cannot count once a photo"):
        cambium.merge([merged, learnt(sites[0], method=MergingSums)])


def test_acil_merges_and_removes_as_if_it_had_learnt_in_one_place(tmp_path):
    north, south = digits([0, 1]), digits([1, 2, 3], slice(5, 15))
    merged = cambium.merge([learnt(north, **ACIL), learnt(south, **ACIL)])
    assert_same_scores(merged, learnt(north, south, **ACIL))
    merged.remove("2")
    merged.save(tmp_path)
    assert_same_scores(cambium.load(tmp_path), learnt(north, south.of_classes([1, 3]), **ACIL))
    with pytest.raises(CambiumError, match="--seed"):
        cambium.merge([learnt(north, **ACIL), learnt(south, seed=1, **ACIL)])


def test_a_head_on_a_trained_encoder_neither_merges_nor_removes():
    settings = {"adaptation": "finetune", "epochs": 1}
    model = cambium.Model("adapted", settings=settings, **TINY)
    model.learn(digits([0, 1]))
    for action in (lambda: model.remove("0"), lambda: cambium.merge([model, model])):
        with pytest.raises(UnsuitableError, match="trained into its weights"):
            action()


def test_a_predictor_answers_as_the_model_did_while_the_model_changes():
    model = learnt(digits([0, 1]))
    predictor, expected = model.predictor(), model.predict(TEST)
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(predictor.predict, TEST) for _ in range(6)]
        model.learn(digits([2, 3]))
        model.remove("0")
    assert all(answer.result() == expected for answer in answers)
    assert predictor.predict(TEST) == expected != model.predict(TEST)


@pytest.mark.parametrize("command", ["info", "history"])
def test_a_record_is_read_without_torch(command):
    code = "import sys; sys.modules['torch'] = None; from cambium.cli.main import main; main()"
    arguments = [sys.executable, "-c", code, command, FIXTURES / "format-2/default"]
    assert "16" in subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
