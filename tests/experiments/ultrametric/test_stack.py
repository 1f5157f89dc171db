"""Stacked replicas against plain torch, one replica at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium.experiments.ultrametric import training
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.training import Stack

OPTIMISERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.5),
    "adam": lambda p: torch.optim.Adam(p, 0.01),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.01),
}


def alone(options, module, xs, ys):
    optimiser, anchors = OPTIMISERS[options.optimizer](module.parameters()), []
    for x, y in zip(xs, ys, strict=True):
        logits = module.train()(x)
        distance = {"mse": F.mse_loss, "l1": F.l1_loss}.get(options.loss_fn)
        loss = (
            distance(logits, torch.eye(4)[y].double()) if distance else F.cross_entropy(logits, y)
        )
        for age, anchor in enumerate(reversed(anchors)):
            for p, (fisher, place) in zip(module.parameters(), anchor, strict=True):
                weight = options.ewc_lambda / 2 * options.gamma**age
                loss = loss + weight * (fisher * (p - place) ** 2).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if options.ewc:
            logs = module.eval()(x).log_softmax(1)
            chosen = logs[range(len(y)), y] if options.emp_fi else logs.amax(1)
            each = [
                torch.autograd.grad(v, list(module.parameters()), retain_graph=True) for v in chosen
            ]
            fishers = [torch.stack(g).square().mean(0) for g in zip(*each, strict=True)]
            places = [p.detach().clone() for p in module.parameters()]
            anchors.append(list(zip(fishers, places, strict=True)))
    return module.eval()


def as_module(net, options):
    if options.nnarchi != "FCL":
        return copy.deepcopy(net.module)
    after = {"none": nn.Identity(), "celu": nn.CELU(), "leakyrelu": nn.LeakyReLU(0.03)}[
        options.nonlin
    ]
    layers = [part for layer in copy.deepcopy(net.module) for part in (layer, after)]
    return nn.Sequential(nn.Flatten(), *layers[: None if options.nonlin_logits else -1])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 20), {}),
        ((1, 20), {"optimizer": "adam", "nonlin": "celu", "nonlin_logits": True}),
        ((3, 4, 4), {"optimizer": "adagrad", "nonlin": "leakyrelu", "hidden_sizes": [7, 5]}),
        ((1, 20), {"loss_fn": "mse", "hidden_sizes": []}),
        ((1, 20), {"loss_fn": "l1"}),
        ((1, 20), {"ewc": True, "ewc_lambda": 30, "gamma": 0.8, "nonlin": "celu"}),
        ((1, 20), {"nnarchi": "CNN", "ewc": True, "ewc_lambda": 300, "emp_fi": True}),
        ((3, 16, 16), {"nnarchi": "CNN"}),
        ((1, 9, 9), {"nnarchi": "ResNet", "resnettype": 18}),
    ],
)
def test_stacked_replicas_equal_one_at_a_time(shape, options):
    options, lengths = (
        UltrametricOptions(**options),
        (2, 1) if "resnettype" in options else (6, 4, 2),
    )
    net = training.create_net(options, torch.Size(shape), 4)
    net.module.double()
    xs = torch.randn(lengths[0], len(lengths), 3, *shape, dtype=torch.float64)
    ys, test = torch.randint(4, xs.shape[:3]), torch.randn(5, *shape, dtype=torch.float64)
    stack = Stack(net, net.initial(), len(lengths), options)
    for step in range(lengths[0]):
        live = sum(length > step for length in lengths)
        stack.keep(live)
        stack.step(xs[step, :live], ys[step, :live])
        if lengths[live - 1] == step + 1:
            own = alone(
                options, as_module(net, options), xs[: step + 1, live - 1], ys[: step + 1, live - 1]
            )
            found = net(stack.weights.tensors, test.expand(live, *test.shape))[-1]
            assert_close(found, own(test), atol=1e-7, rtol=1e-6)
            assert not torch.allclose(found, as_module(net, options).eval()(test), atol=1e-4)
