"""Each part against its formula, calculated the slow and literal way."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from torch.nn import functional as F
from torch.testing import assert_close

from cambium.parts import losses
from cambium.parts.adapters import Adapter, ScaleShift
from cambium.parts.exemplars import class_centres, herd
from cambium.parts.head_init import transport_rows
from cambium.parts.heads import CosineHead, LinearHead
from cambium.parts.prompts import PromptComponents, PromptPool, majority_vote


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_distillation_has_no_factor_for_the_temperature():
    student, teacher = torch.randn(2, 5, 4)
    expected = -(softmax(teacher / 2, 1) * log_softmax(student / 2, 1)).sum(1).mean()
    assert losses.distillation(student, teacher, 2).item() == pytest.approx(expected)


def test_local_cross_entropy_ignores_other_classes():
    logits, labels = torch.randn(3, 6, requires_grad=True), torch.tensor([3, 5, 4])
    loss = losses.local_cross_entropy(logits, labels, [3, 4, 5])
    assert_close(loss, F.cross_entropy(logits[:, 3:], labels - 3))
    assert not torch.autograd.grad(loss, logits)[0][:, :3].any()


def test_auxiliary_targets():
    assert losses.old_or_which_new(torch.arange(5), known=3).tolist() == [0, 0, 0, 1, 2]


def test_class_balance_gives_fosters_weights():
    weights = losses.class_balance(torch.tensor([20] * 10 + [500] * 10), 0.96)
    assert weights[[0, -1]].tolist() == pytest.approx([1.284, 0.716], abs=5e-4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(3, 15), st.integers(1, 20))
def test_herding_equals_its_definition(seed, images, count):
    features = np.random.default_rng(seed).normal(1, 1, (images, 6))
    v, picks = unit(features), []
    for k in range(1, min(count, images) + 1):
        distances = np.linalg.norm(v.mean(0) - (v + v[picks].sum(0)) / k, axis=1)
        distances[picks] = np.inf
        picks.append(distances.argmin())
    assert herd(torch.tensor(features), count) == picks


def test_class_centres_are_normalised_twice():
    x, labels = torch.randn(5, 3), np.array([1, 0, 1, 1, 0])
    expected = [unit(unit(x.numpy())[labels == c].mean(0)) for c in (0, 1)]
    np.testing.assert_allclose(class_centres(x, labels, 2), expected, atol=1e-6)


@pytest.mark.parametrize(("sources", "targets"), [(6, 2), (2, 18)])
def test_transport_equals_sinkhorns_iteration_for_any_ratio_of_classes(sources, targets):
    rows, source, target = torch.randn(sources, 5), torch.rand(sources, 4), torch.rand(targets, 4)
    cost = ((source[:, None] - target).abs() ** 3).sum(2).numpy() ** (1 / 3)
    plan = np.exp(-cost / 0.464)
    for _ in range(200):
        plan /= sources * plan.sum(1, keepdims=True)
        plan /= targets * plan.sum(0)
    found = transport_rows(rows, source, target, 0.464, 3)
    np.testing.assert_allclose(found, plan.T @ unit(rows.numpy()), atol=1e-6)


def test_heads_keep_what_they_had_when_they_grow():
    linear, cosine, x = LinearHead(4, 2), CosineHead(4, 2), torch.randn(3, 4)
    linear.bias.data += 1
    cosine.scale.data += 1
    before = linear(x), cosine(x)
    linear.grow(5, width=8)
    cosine.grow(5)
    assert_close((linear(F.pad(x, (0, 4)))[:, :2], cosine(x)[:, :2]), before)
    assert_close(cosine(x), 2 * F.cosine_similarity(x[:, None], cosine.weight, dim=2))


def test_alignment_equalises_the_mean_row_norms():
    head = LinearHead(4, 5)
    head.align(known=2, factor=3)
    norms = head.weight.norm(dim=1)
    assert_close(norms[2:].mean(), 3 * norms[:2].mean())


def test_an_adapter_starts_at_zero_and_scale_shift_is_affine():
    x, layer = torch.randn(2, 3, 8), ScaleShift(8)
    assert not Adapter(8, 2, 0.1, 0.1)(x).any()
    assert_close(layer(x), layer.scale * x + layer.shift)


def test_the_vote_takes_the_most_named_indices():
    assert majority_vote(torch.tensor([[4, 1], [4, 2], [2, 7]])).tolist() == [[2, 4]] * 3


def test_a_pool_chooses_by_cosine_and_sums_the_pull_over_choices():
    pool = PromptPool(3, 2, (1, 2), "uniform")
    pool.keys.data = torch.tensor([[5.0, 0], [0, 1], [3, 4]])
    queries = torch.tensor([[1.0, 0], [0, 2]])
    choices = pool.nearest(queries)
    assert choices.tolist() == [[0, 2], [1, 2]]
    assert pool.similarity(queries, choices).item() == pytest.approx((1.6 + 1.8) / 2)
    assert_close(pool(choices), pool.prompts[choices])
    assert [pool.slots(stage) for stage in (-1, 0, 1)] == [None, slice(0, 2), None]


def test_components_start_orthonormal_and_only_the_newest_train():
    components = PromptComponents(sets=2, width=16)
    components.grow(3)
    components.grow(2)
    assert_close(components() @ components().mT, torch.eye(5).expand(2, 5, 5))
    assert [p.requires_grad for p in components.parameters()] == [False, True]
    components.stages[1].data *= 2  # two diagonal entries become 4, in each of two sets
    assert components.penalty().item() == pytest.approx(2 * 2 * 3**2 / 25, rel=1e-4)
