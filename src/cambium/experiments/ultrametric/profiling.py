"""ReplicaTrainer any method that needs no boundaries on the ultrametric benchmark's streams."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cambium.engine.loss_output import Named
from cambium.errors import CambiumError
from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.streams import ORIGINAL, Replica, ShuffleProtocol
from cambium.experiments.ultrametric.training import MOMENTUM, ReplicaTrainer, TrainingEvent
from cambium.methods.base import registry
from cambium.methods.base.method import Method, StreamMethod
from cambium.model.model import Model
from cambium.nets import scratch


class MethodTrainer(ReplicaTrainer):
    """Trains a fresh model of the method on each replica's stream, one after the other."""

    def __init__(self, protocol: ShuffleProtocol, examples: Examples) -> None:
        self.protocol = protocol
        self.examples = examples
        self.initial = {}
        options = protocol.options
        kind = registry.resolve(options.method)
        kind.require_streams()
        backbone = options.backbone or _usual_backbone(options)
        data_view = examples.train.view if scratch.is_scratch(backbone) else None
        self.model = Model(
            kind,
            backbone,
            settings=_settings(kind, options),
            preprocess=data_view,
            image_size=options.image_size,
            seed=options.seed,
            device="cuda" if options.gpu else "cpu",
            progress=False,
        )
        self._load = self.model.stream_loader(examples.train)

    def untrained(self) -> np.ndarray:
        return self._predict(self._fresh())

    def train(
        self, replicas: list[Replica], checkpoint: Named | None = None
    ) -> Iterator[TrainingEvent]:
        protocol = self.protocol
        # Where the order cannot matter, neither can the size of the batches.
        cuts = [] if "order-independence" in self.model.method.offers else protocol.cuts
        for replica in replicas:
            model = self._fresh()
            for done, rows in enumerate(protocol.stream(replica).reshape(replica.strides, -1), 1):
                for _ in model.learn_stream(self._load, [np.split(rows.astype(np.int64), cuts)]):
                    yield TrainingEvent((len(protocol.cuts) + 1) // (len(cuts) + 1))
                if done == replica.strides or replica.block == ORIGINAL:
                    yield TrainingEvent(0, {Replica(replica.block, done): self._predict(model)}, {})

    def _fresh(self) -> Model:
        """Return an empty model. A net gets all its outputs, so that all replicas start alike."""
        model = self.model.empty_copy()
        if isinstance(model.method, StreamMethod):
            model.add_classes(self.examples.train.classes)
        return model

    def _predict(self, model: Model) -> np.ndarray:
        classes, test = self.examples.train.classes, self.examples.test
        if not model.classes:
            return np.zeros(len(test), np.int64)
        labels = np.array(list(map(classes.index, model.classes)))
        scores = model.scores(test).prediction.numpy()
        return np.sort(labels)[scores[:, labels.argsort()].argmax(1)]  # a tie ignores the order too


def _usual_backbone(options: UltrametricOptions) -> str:
    if options.nnarchi == "ResNet":
        return f"{scratch.SCRATCH_PREFIX}cifar-resnet{options.resnettype}"
    if not options.hidden_sizes:
        raise CambiumError("A method needs a --backbone, or at least one hidden layer.")
    return scratch.SCRATCH_PREFIX + "-".join(map(str, ["mlp", *options.hidden_sizes]))


def _settings(kind: type[Method], options: UltrametricOptions) -> dict[str, Any]:
    """Return the benchmark's flags, as far as the method has such settings, and then its own."""
    flags = {"lr": options.lr, "optimizer": options.optimizer, "momentum": MOMENTUM}
    flags |= {"batch_size": options.batch_sz, "memory_size": options.memory_sz}
    known = {
        name: value for name, value in flags.items() if value and name in kind.Settings.model_fields
    }
    if "batch_size" in options.settings:
        raise CambiumError("The stream's batches are sized by --batch_sz.")
    return known | options.settings
