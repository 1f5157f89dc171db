"""Many copies of one net, whose weights and inputs have the replicas as their first axis."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.loss_output import Named
from cambium.errors import CambiumError
from cambium.experiments.ultrametric.options import Learning
from cambium.nets import scratch

Weights = Mapping[str, Tensor]
Objective = Callable[[Tensor, slice], Tensor]
"""From the logits (R, n, C) of these examples of a batch to the sum of their log-likelihoods."""

NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "leakyrelu": partial(F.leaky_relu, negative_slope=0.03),
    "celu": lambda x: x.relu() + x.clamp(max=0).exp() - 1,  # in half the time of torch's own
    "tanh": torch.tanh,
}


class StackedNet:
    """Any module, through `vmap`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def initial(self) -> Named:
        return self.module.state_dict()

    def trained(self) -> list[str]:
        return [name for name, _ in self.module.named_parameters()]

    def __call__(self, weights: Weights, x: Tensor, training: bool = False) -> Tensor:
        """(R, B, ...) to (R, B, classes)."""
        call = partial(torch.func.functional_call, self.module.train(training))
        if len(x) == 1:
            return call({name: tensor[0] for name, tensor in weights.items()}, x[0])[None]
        return torch.vmap(call)(dict(weights), x)

    def squared_gradients(self, weights: Weights, x: Tensor, objective: Objective) -> Named:
        """Summed over the examples, each squared on its own."""
        sums = {name: torch.zeros_like(weights[name]) for name in self.trained()}
        for rows in (slice(row, row + 1) for row in range(x.shape[1])):
            value = objective(self(weights, x[:, rows]), rows)
            found = torch.autograd.grad(value, [weights[name] for name in sums])
            for total, gradient in zip(sums.values(), found, strict=True):
                total.addcmul_(gradient, gradient)
        return sums


class StackedLayers(StackedNet):
    """The FCL as batched products, which cost a tenth of a pass through `vmap` to start."""

    def __init__(self, widths: list[int], nonlinearity: str, on_logits: bool) -> None:
        super().__init__(nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths)))
        self.layers, self.activate = len(widths) - 1, NONLINEARITIES[nonlinearity]
        self.on_logits = on_logits

    def initial(self) -> Named:
        """Biases are columns."""
        return {name: t.view(len(t), -1) for name, t in super().initial().items()}

    def __call__(self, weights: Weights, x: Tensor, training: bool = False) -> Tensor:
        return self._through(weights, x)[0]

    def squared_gradients(self, weights: Weights, x: Tensor, objective: Objective) -> Named:
        """In one pass: an example's gradient is the outer product of a layer's input and slope."""
        logits, inputs, outputs = self._through(weights, x)
        slopes, sums = torch.autograd.grad(objective(logits, slice(None)), outputs), {}
        for layer, (entering, slope) in enumerate(zip(inputs, slopes, strict=True)):
            sums[f"{layer}.weight"] = slope.square() @ entering.detach().square().mT
            sums[f"{layer}.bias"] = slope.square().sum(2, keepdim=True)
        return sums

    def _through(self, weights: Weights, x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Examples are columns inside: for narrow layers, those products are far quicker."""
        x, inputs, outputs = x.flatten(2).mT, [], []
        for layer in range(self.layers):
            inputs.append(x)
            outputs.append(torch.baddbmm(weights[f"{layer}.bias"], weights[f"{layer}.weight"], x))
            x = outputs[-1]
            x = self.activate(x) if self.on_logits or layer + 1 < self.layers else x
        return x.mT, inputs, outputs


def create(options: Learning, shape: torch.Size, classes: int) -> StackedNet:
    """For examples of this shape, channels first, with torch's usual first weights."""
    if options.nnarchi == "FCL":
        widths = [shape.numel(), *options.hidden_sizes, classes]
        scratch.require_feasible(widths)
        return StackedLayers(widths, options.nonlin, options.nonlin_logits)
    if options.nnarchi == "ResNet":
        body: Any = scratch.small_resnet(options.resnettype, shape[0])
        return StackedNet(nn.Sequential(body, nn.Linear(body.num_features, classes)))
    convolution, pool = (nn.Conv1d, nn.MaxPool1d) if len(shape) == 2 else (nn.Conv2d, nn.MaxPool2d)
    if (side := ((shape[-1] - 4) // 2 - 4) // 2) < 1:
        raise CambiumError(f"The CNN needs examples at least 16 long or wide, not {shape[-1]}.")
    layers: list[nn.Module] = []
    for inputs, outputs in ((shape[0], 6), (6, 16)):
        layers += [convolution(inputs, outputs, 5), nn.ReLU(), pool(2)]
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise((16 * side ** (len(shape) - 1), 120, 84, classes)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return StackedNet(nn.Sequential(*layers[:-1]))
