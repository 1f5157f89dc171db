"""Training the plain net's replicas together, as the first axis of each tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.engine import randomness
from cambium.engine.batches import decode_batch
from cambium.engine.hardware import Hardware, keep_freed_memory
from cambium.engine.loss_output import Named
from cambium.engine.optimising import Optimiser, Training
from cambium.engine.state import VariableState
from cambium.engine.step import Gradients
from cambium.errors import CambiumError
from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.options import LearnerOptions
from cambium.experiments.ultrametric.streams import ORIGINAL, Replica, ShuffleProtocol
from cambium.nets import scratch
from cambium.nets.kernels import full_float32
from cambium.parts.regularization import QuadraticPenalty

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
MOMENTUM = 0.5
TESTED_VALUES = 2**20  # of input at a time
# Weights in a stack. On a CPU, they stay in the cache with their gradients and momenta.
CPU_WEIGHTS, GPU_WEIGHTS = 600_000, 2**27
STREAM_POSITIONS = 2**27  # of all its replicas together


class StackedNet:
    """Runs many copies of any module at once, through `vmap`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def initial(self) -> Named:
        """Return the first weights of one copy."""
        return self.module.state_dict()

    def trained(self) -> list[str]:
        """Return the names of the weights that are trained."""
        return [name for name, _ in self.module.named_parameters()]

    def __call__(self, weights: Weights, x: Tensor, training: bool = False) -> Tensor:
        """Map inputs (replicas, batch, ...) to logits (replicas, batch, classes)."""
        call = partial(torch.func.functional_call, self.module.train(training))
        if len(x) == 1:
            return call({name: tensor[0] for name, tensor in weights.items()}, x[0])[None]
        return torch.vmap(call)(dict(weights), x)

    def squared_gradients(self, weights: Weights, x: Tensor, objective: Objective) -> Named:
        """Return the sum over the examples of each one's squared gradient."""
        sums = {name: torch.zeros_like(weights[name]) for name in self.trained()}
        for rows in (slice(row, row + 1) for row in range(x.shape[1])):
            value = objective(self(weights, x[:, rows]), rows)
            gradients = torch.autograd.grad(value, [weights[name] for name in sums])
            for total, gradient in zip(sums.values(), gradients, strict=True):
                total.addcmul_(gradient, gradient)
        return sums


class StackedLayers(StackedNet):
    """The FCL as batched products, which cost a tenth of a pass through `vmap` to start."""

    def __init__(self, widths: list[int], nonlinearity: str, on_logits: bool) -> None:
        super().__init__(nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths)))
        self.layers = len(widths) - 1
        self.activate = NONLINEARITIES[nonlinearity]
        self.on_logits = on_logits

    def initial(self) -> Named:
        """Return the first weights of one copy, with the biases as columns."""
        return {name: t.view(len(t), -1) for name, t in super().initial().items()}

    def __call__(self, weights: Weights, x: Tensor, training: bool = False) -> Tensor:
        return self._forward(weights, x)[0]

    def squared_gradients(self, weights: Weights, x: Tensor, objective: Objective) -> Named:
        """Take one pass: an example's gradient is a layer's input times its output's slope."""
        logits, inputs, outputs = self._forward(weights, x)
        slopes = torch.autograd.grad(objective(logits, slice(None)), outputs)
        sums = {}
        for layer, (entering, slope) in enumerate(zip(inputs, slopes, strict=True)):
            sums[f"{layer}.weight"] = slope.square() @ entering.detach().square().mT
            sums[f"{layer}.bias"] = slope.square().sum(2, keepdim=True)
        return sums

    def _forward(self, weights: Weights, x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the logits, and each layer's inputs and outputs.

        Examples are columns inside: for narrow layers, those products are far quicker.
        """
        x = x.flatten(2).mT
        inputs, outputs = [], []
        for layer in range(self.layers):
            inputs.append(x)
            outputs.append(torch.baddbmm(weights[f"{layer}.bias"], weights[f"{layer}.weight"], x))
            x = outputs[-1]
            x = self.activate(x) if self.on_logits or layer + 1 < self.layers else x
        return x.mT, inputs, outputs


def create_net(options: LearnerOptions, shape: torch.Size, classes: int) -> StackedNet:
    """Return the net for examples of this shape, channels first, with torch's first weights."""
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


class Stack(nn.Module):
    """Replicas that take their steps together. Each has the arithmetic that it would have alone."""

    def __init__(
        self, net: StackedNet, initial: Named, count: int, options: LearnerOptions
    ) -> None:
        super().__init__()
        self.net = net
        self.options = options
        self.device = next(iter(initial.values())).device
        copies = {name: t.expand(count, *t.shape).clone() for name, t in initial.items()}
        self.weights = VariableState(**copies)
        self.optimiser = Optimiser(Training(optimizer=options.optimizer, momentum=MOMENTUM))
        self.anchor = QuadraticPenalty().to(self.device)
        self.keep(count)

    def keep(self, count: int) -> None:
        """Drop all but the first replicas. After loading, this also puts the state in place."""
        for part in self.modules():
            if isinstance(part, VariableState):
                part.tensors = {
                    name: t.detach()[:count].to(self.device) if t.ndim else t
                    for name, t in part.tensors.items()
                }
        self.trained = {n: self.weights.tensors[n].requires_grad_() for n in self.net.trained()}

    def step(self, x: Tensor, labels: Tensor) -> None:
        """Update each replica on its own batch. `labels` is (replicas, batch)."""
        options = self.options
        trained = self.trained
        logits = self.net(self.weights.tensors, x, training=True).mT
        if options.loss_fn in ("cross_entropy", "nll"):
            total = F.cross_entropy(logits, labels, reduction="sum")
        else:
            errors = logits - F.one_hot(labels, logits.shape[1]).mT
            total = (errors.abs() if options.loss_fn == "l1" else errors.square()).mean(1).sum()
        slopes = torch.autograd.grad(total / labels.shape[1], list(trained.values()))
        gradients = Gradients(dict(zip(trained, slopes, strict=True)), {}, labels.shape[1])
        gradients = self.anchor.penalised(gradients, trained, options.ewc_lambda / 2)
        self.optimiser.step(trained, gradients.tensors, options.lr)
        if options.ewc:
            self._consolidate(x[:, : options.fisher_n], labels[:, : options.fisher_n])

    def _consolidate(self, x: Tensor, labels: Tensor) -> None:
        """Add an EWC penalty for this batch. One that moved with the weights would never pull."""

        def log_likelihood(logits: Tensor, rows: slice) -> Tensor:
            chosen = labels[:, rows] if self.options.emp_fi else logits.argmax(2)
            return logits.log_softmax(2).gather(2, chosen[..., None]).sum()

        sums = self.net.squared_gradients(self.weights.tensors, x, log_likelihood)
        fisher = {name: total.div_(labels.shape[1]) for name, total in sums.items()}
        self.anchor.add(self.trained, fisher, self.options.gamma)

    @torch.no_grad()
    def predict(self, replica: int, x: Tensor) -> Tensor:
        """Return one replica's predicted labels."""
        weights = {name: t[replica : replica + 1] for name, t in self.weights.tensors.items()}
        parts = x.split(max(1, TESTED_VALUES // x[0].numel()))
        with full_float32:
            logits = torch.cat([self.net(weights, part[None])[0] for part in parts])
        if not logits.isfinite().all():
            raise CambiumError("The net's outputs are no longer finite. Lower lr or lambda.")
        return logits.argmax(1).cpu()


@dataclass
class TrainingEvent:
    """What a trainer yields as it goes, at least after each stride."""

    steps: int
    """The updates since the last event, over all replicas."""
    tested: dict[Replica, np.ndarray] = field(default_factory=dict)
    """Predictions for the test examples."""
    checkpoint: Named | None = None
    """At the end of a stride: the live state, from which `train` can go on."""


class ReplicaTrainer(ABC):
    """Trains replicas on their streams, and tests them."""

    initial: Named
    """The first weights, unless they follow from the seed."""

    @abstractmethod
    def untrained(self) -> np.ndarray:
        """Return the predictions for the test examples before any training."""

    @abstractmethod
    def train(
        self, replicas: list[Replica], checkpoint: Named | None = None
    ) -> Iterator[TrainingEvent]:
        """Train the replicas, which are sorted with the longest first."""


class StackedTrainer(ReplicaTrainer):
    """Trains the plain net's replicas in stacks that fit the device."""

    def __init__(
        self, protocol: ShuffleProtocol, examples: Examples, initial: Named | None
    ) -> None:
        self.protocol = protocol
        options = protocol.options
        device = Hardware.choose("cuda" if options.gpu else "cpu", "fp32").device
        keep_freed_memory()

        def tensor(images: ImageSet) -> Tensor:
            pixels = images.view.normalise(decode_batch(images).to(device)).contiguous()
            flat = examples.positions and options.nnarchi != "ResNet"
            return pixels.flatten(2)[..., : examples.positions].contiguous() if flat else pixels

        self.x, self.test = tensor(examples.train), tensor(examples.test)
        self.labels = torch.tensor(examples.train.labels, device=device)
        with randomness.torch_seeded(randomness.generator(options.seed, "weights"), device):
            self.net = create_net(options, self.x.shape[1:], len(examples.train.classes))
        self.initial = {name: t.to(device) for name, t in (initial or self.net.initial()).items()}
        weights = sum(t.numel() for t in self.initial.values())
        room = (GPU_WEIGHTS if options.gpu else CPU_WEIGHTS) // weights
        self.size = max(1, min(room, STREAM_POSITIONS // len(protocol.labels)))

    def untrained(self) -> np.ndarray:
        return self._stack(1).predict(0, self.test).numpy()

    def train(
        self, replicas: list[Replica], checkpoint: Named | None = None
    ) -> Iterator[TrainingEvent]:
        if checkpoint:
            state = dict(checkpoint)
            live = [Replica(*row) for row in state.pop("live").tolist()]
            done = int(state.pop("done"))
            stack = self._stack(len(live))
            stack.load_state_dict(state)
            stack.keep(len(live))
            yield TrainingEvent(self.protocol.steps([Replica(0, done)] * len(live)))
            yield from self._train_stack(stack, live, done)
            replicas = [replica for replica in replicas if replica not in live]
        stacks = -(-len(replicas) // self.size)
        for start, end in pairwise(np.linspace(0, len(replicas), stacks + 1).astype(int)):
            yield from self._train_stack(self._stack(end - start), replicas[start:end], 0)

    def _stack(self, count: int) -> Stack:
        return Stack(self.net, self.initial, count, self.protocol.options)

    def _train_stack(self, stack: Stack, live: list[Replica], done: int) -> Iterator[TrainingEvent]:
        """Train one stack. The shortest replicas are last, so the rest are always a slice."""
        streams = np.empty((len(live), live[0].strides * self.protocol.stride), np.int32)
        for row, replica in zip(streams, live, strict=True):
            row[: replica.strides * self.protocol.stride] = self.protocol.stream(replica)
        while live:
            batches = self.protocol.batches(done)
            chosen = torch.from_numpy(streams[: len(live)].take(np.concatenate(batches), 1))
            chosen = chosen.to(self.x.device, torch.int64)
            labels = self.labels[chosen]
            for start, end in pairwise(accumulate(map(len, batches), initial=0)):
                x = self.x.index_select(0, chosen[:, start:end].flatten())
                with full_float32:
                    stack.step(x.unflatten(0, (len(live), -1)), labels[:, start:end])
                yield TrainingEvent(len(live))
            done += 1
            tested = {
                Replica(replica.block, done): stack.predict(row, self.test).numpy()
                for row, replica in enumerate(live)
                if replica.strides == done or replica.block == ORIGINAL
            }
            live = [replica for replica in live if replica.strides > done]
            stack.keep(len(live))
            place = {"live": torch.tensor(live), "done": torch.tensor(done)}
            yield TrainingEvent(0, tested, stack.state_dict() | place if live else {})
