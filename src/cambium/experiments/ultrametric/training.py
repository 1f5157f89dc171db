"""Training replicas and testing them: what any way must offer, and the plain net's, in stacks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.engine import randomness
from cambium.engine.batches import decode_batch
from cambium.engine.hardware import Hardware, keep_freed_memory
from cambium.engine.loss_output import Named
from cambium.experiments.ultrametric import stacked_nets
from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.protocol import ORIGINAL, Protocol, Replica
from cambium.experiments.ultrametric.stack import Stack

# Weights in a stack. On a CPU, they stay in the cache with their gradients and momenta.
CPU_WEIGHTS, GPU_WEIGHTS = 600_000, 2**27
STREAM_POSITIONS = 2**27  # of all its replicas together


@dataclass
class Progress:
    """Yielded at least after each stride."""

    steps: int
    """Since the last, over all replicas."""
    tested: dict[Replica, np.ndarray] = field(default_factory=dict)
    """Predictions for the test examples."""
    checkpoint: Named | None = None
    """At the end of a stride: the live state, from which `train` can go on."""


class Training(ABC):
    initial: Named
    """The first weights, unless they follow from the seed."""

    @abstractmethod
    def untrained(self) -> np.ndarray: ...

    @abstractmethod
    def train(self, replicas: list[Replica], checkpoint: Named | None = None) -> Iterator[Progress]:
        """`replicas` are sorted, the longest first."""


class StackedTraining(Training):
    def __init__(self, protocol: Protocol, examples: Examples, initial: Named | None) -> None:
        self.protocol, options = protocol, protocol.options
        device = Hardware.choose("cuda" if options.gpu else "cpu", "fp32").device
        keep_freed_memory()

        def tensor(images: ImageSet) -> Tensor:
            pixels = images.view.normalise(decode_batch(images).to(device)).contiguous()
            flat = examples.positions and options.nnarchi != "ResNet"
            return pixels.flatten(2)[..., : examples.positions].contiguous() if flat else pixels

        self.x, self.test = tensor(examples.train), tensor(examples.test)
        self.labels = torch.tensor(examples.train.labels, device=device)
        with randomness.torch_seeded(randomness.generator(options.seed, "weights"), device):
            self.net = stacked_nets.create(options, self.x.shape[1:], len(examples.train.classes))
        self.initial = {name: t.to(device) for name, t in (initial or self.net.initial()).items()}
        weights = sum(t.numel() for t in self.initial.values())
        room = (GPU_WEIGHTS if options.gpu else CPU_WEIGHTS) // weights
        self.size = max(1, min(room, STREAM_POSITIONS // len(protocol.labels)))

    def untrained(self) -> np.ndarray:
        return self._stack(1).predict(0, self.test).numpy()

    def train(self, replicas: list[Replica], checkpoint: Named | None = None) -> Iterator[Progress]:
        if checkpoint:
            state = dict(checkpoint)
            live = [Replica(*row) for row in state.pop("live").tolist()]
            done = int(state.pop("done"))
            stack = self._stack(len(live))
            stack.load_state_dict(state)
            stack.keep(len(live))
            yield Progress(self.protocol.steps([Replica(0, done)] * len(live)))
            yield from self._together(stack, live, done)
            replicas = [replica for replica in replicas if replica not in live]
        stacks = -(-len(replicas) // self.size)
        for start, end in pairwise(np.linspace(0, len(replicas), stacks + 1).astype(int)):
            yield from self._together(self._stack(end - start), replicas[start:end], 0)

    def _stack(self, count: int) -> Stack:
        return Stack(self.net, self.initial, count, self.protocol.options)

    def _together(self, stack: Stack, live: list[Replica], done: int) -> Iterator[Progress]:
        """The shortest replicas are the last, so those that are left are always a slice."""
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
                stack.step(x.unflatten(0, (len(live), -1)), labels[:, start:end])
                yield Progress(len(live))
            done += 1
            tested = {
                Replica(replica.block, done): stack.predict(row, self.test).numpy()
                for row, replica in enumerate(live)
                if replica.strides == done or replica.block == ORIGINAL
            }
            live = [replica for replica in live if replica.strides > done]
            stack.keep(len(live))
            place = {"live": torch.tensor(live), "done": torch.tensor(done)}
            yield Progress(0, tested, stack.state_dict() | place if live else {})
