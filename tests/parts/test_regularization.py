import copy

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.func import functional_call, jacrev
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from cambium.engine.batches import Batch
from cambium.engine.step import Gradients
from cambium.nets.vit import ViT
from cambium.parts.per_sample_gradients import PerSampleGradients
from cambium.parts.regularization import (
    PathIntegral,
    QuadraticPenalty,
    importances,
    log_likelihoods,
)


def twice():
    layer = nn.Linear(4, 4)
    return [layer, nn.Tanh(), layer]


BODIES = {
    "linear": lambda: [nn.Linear(4, 4), nn.ReLU()],
    "in place": lambda: [nn.Linear(4, 4), nn.ReLU(inplace=True)],
    "used twice": twice,
    "tokens": lambda: [nn.Unflatten(1, (2, 2)), nn.Linear(2, 2), nn.Flatten()],
    "convolution": lambda: [
        nn.Unflatten(1, (1, 4)),
        nn.Conv1d(1, 2, 3),
        nn.BatchNorm1d(2),
        nn.Flatten(),
    ],
}


def as_image(*layers):
    return [nn.Linear(4, 3 * 16), nn.Unflatten(1, (3, 4, 4)), *layers]


def vit():
    shape = {"img_size": 4, "patch_size": 2, "embed_dim": 4, "depth": 2, "num_heads": 2}
    return as_image(ViT(VisionTransformer(**shape, num_classes=0, init_values=0.5)))


def convolutions(groups):
    first, norm = nn.Conv2d(3, 6, 3, 2, 1, groups=groups), nn.BatchNorm2d(6)
    norm.running_mean.normal_()
    last = [nn.GroupNorm(2, 6), nn.Conv2d(6, 4, 2, bias=False), nn.Flatten()]
    return as_image(first, norm, nn.ReLU(inplace=True), *last)


BODIES |= {"vit": vit, "resnet": lambda: convolutions(1), "grouped": lambda: convolutions(3)}


class Hidden(nn.Module):
    """It uses its weight where no mode of torch can see it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            return x * self.weight


def test_a_use_that_cannot_be_watched_still_counts():
    net, data = nn.Sequential(Hidden(), nn.Linear(4, 1)), example("linear")[1]
    found = importances(net, lambda batch: [net(batch.pixels)[:, 0]], [data])
    assert_close(found["0.weight"], (data.pixels * net[1].weight).square().mean(0))


def example(body):
    net = nn.Sequential(*BODIES[body](), nn.Linear(4, 3))
    return net, Batch(torch.randn(6, 4), torch.tensor([0, 1, 2, 2, 1, 0]))


def jacobians(net, function, inputs):
    net = copy.deepcopy(net).eval()
    with sdpa_kernel(SDPBackend.MATH), torch.device("cpu"):  # under a mode, plain operators
        return jacrev(lambda p: function(functional_call(net, p, inputs)))(
            dict(net.named_parameters())
        )


@pytest.mark.parametrize("body", BODIES)
def test_usual_nets_need_one_backward_pass_for_a_batch(body):
    net, data = example(body)
    with PerSampleGradients(dict(net.named_parameters()), len(data)) as uses:
        net.eval()(data.pixels)
    assert uses.understood == (body not in ("used twice", "convolution", "grouped"))


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("which", ["every", "true", "predicted", "true-weighted"])
def test_fisher_is_the_mean_of_single_examples_squares_at_any_batch_size(body, which):
    net, data = example(body)
    shares = net.eval()(data.pixels).softmax(1).detach()
    true, best = (torch.eye(3)[labels] for labels in (data.labels, shares.argmax(1)))
    weights = {"every": shares, "true": true, "predicted": best, "true-weighted": true * shares}
    expected = {
        name: torch.einsum("nc,nc...->...", weights[which], jacobian**2) / 6
        for name, jacobian in jacobians(net, lambda z: z.log_softmax(1), data.pixels).items()
    }
    net.train()
    state = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    for batches in ([data], [data[:1], data[1:]]):
        found = importances(net, lambda b: log_likelihoods(net(b.pixels), b.labels, which), batches)
        assert_close(found, expected)
    assert_close(net.state_dict(), state)  # BatchNorm's statistics too


def test_sampled_labels_are_unbiased_and_masked_classes_count_for_nothing():
    net, data = example("linear")

    def fisher(which, batch):
        mask = torch.tensor([0, 0, -torch.inf])
        return importances(
            net, lambda b: log_likelihoods(net(b.pixels) + mask, b.labels, which), [batch]
        )

    many = Batch(data.pixels.repeat(3000, 1), data.labels.repeat(3000))
    assert_close(fisher("sampled", many), fisher("every", data), rtol=0.05, atol=1e-5)
    assert fisher("every", data)["2.bias"].bool().tolist() == [True, True, False]


@pytest.mark.parametrize("body", ["linear", "convolution"])
def test_absolute_values_are_taken_per_example(body):
    net, data = example(body)
    each = jacobians(net, lambda z: z.square().sum(1), data.pixels)
    found = importances(net, lambda b: [net(b.pixels).square().sum(1)], [data], power=1)
    assert_close(found, {name: jacobian.abs().mean(0) for name, jacobian in each.items()})


def test_one_anchor_equals_the_sum_over_stages_and_spares_new_rows():
    stages = [
        (torch.randn(rows, 3), torch.rand(rows, 3).round(decimals=0) * rows) for rows in (2, 2, 4)
    ]
    anchor, weight = QuadraticPenalty(), torch.randn(5, 3, requires_grad=True)
    for place, importance in stages:
        live = place.clone()
        anchor.add({"w": live}, {"w": importance})
        live += 1  # the anchor must not follow
    penalty = 0.7 * sum((f * (weight[: len(f)] - place) ** 2).sum() for place, f in stages)
    found = anchor.penalised(Gradients({"w": torch.ones(5, 3)}, {}, 1), {"w": weight}, 0.7)
    assert_close(found.terms["penalty"], penalty.detach())
    assert_close(found.tensors["w"], 1 + torch.autograd.grad(penalty, weight)[0])


def test_an_online_anchor_decays_and_moves():
    anchor = QuadraticPenalty()
    for place, importance in ((1.0, 4.0), (2.0, 1.0)):
        anchor.move({"w": torch.tensor([place])}, {"w": torch.tensor([importance])}, decay=0.5)
    found = anchor.penalised(Gradients({}, {}, 1), {"w": torch.tensor([5.0])}, 1)
    assert (found.terms["penalty"], found.tensors["w"]) == (3 * 3**2, 2 * 3 * 3)


def test_the_path_integral_adds_up_to_the_fall_of_the_loss_under_adam():
    weight = torch.tensor([3.0, -2.0], requires_grad=True)
    optimiser, path = torch.optim.Adam([weight], 0.01), PathIntegral({"w": weight.detach()})
    for _ in range(100):
        weight.grad = 2 * weight.detach()
        optimiser.step()
        path.extend({"w": weight.grad})
    ((_, gain, distance),) = path.finish()
    assert_close(gain, torch.tensor([9.0, 4]) - weight.detach() ** 2, rtol=0.01, atol=0)
    assert_close(distance, weight.detach() - torch.tensor([3.0, -2]))
