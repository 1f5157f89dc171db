"""Replicas that take their steps together. Each has the arithmetic that it would have alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.loss_output import Named
from cambium.engine.optimising import Optimiser, Training
from cambium.engine.state import VariableState
from cambium.engine.step import Gradients
from cambium.errors import CambiumError
from cambium.experiments.ultrametric.options import Learning
from cambium.experiments.ultrametric.stacked_nets import StackedNet
from cambium.parts.anchors import Anchor

MOMENTUM = 0.5
TESTED_VALUES = 2**20  # of input at a time


class Stack(nn.Module):
    def __init__(self, net: StackedNet, initial: Named, count: int, options: Learning) -> None:
        super().__init__()
        self.net, self.options = net, options
        self.device = next(iter(initial.values())).device
        copies = {name: t.expand(count, *t.shape).clone() for name, t in initial.items()}
        self.weights = VariableState(**copies)
        self.optimiser = Optimiser(Training(optimizer=options.optimizer, momentum=MOMENTUM))
        self.anchor = Anchor().to(self.device)
        self.keep(count)

    def keep(self, count: int) -> None:
        """Drops all but the first replicas. After loading, it also puts the state in place."""
        for part in self.modules():
            if isinstance(part, VariableState):
                part.tensors = {
                    name: t.detach()[:count].to(self.device) if t.ndim else t
                    for name, t in part.tensors.items()
                }
        self.trained = {n: self.weights.tensors[n].requires_grad_() for n in self.net.trained()}

    def step(self, x: Tensor, labels: Tensor) -> None:
        """`labels` is (replicas, batch). The replicas' mean losses are summed."""
        options, trained = self.options, self.trained
        logits = self.net(self.weights.tensors, x, training=True).mT
        if options.loss_fn in ("cross_entropy", "nll"):
            total = F.cross_entropy(logits, labels, reduction="sum")
        else:
            errors = logits - F.one_hot(labels, logits.shape[1]).mT
            total = (errors.abs() if options.loss_fn == "l1" else errors.square()).mean(1).sum()
        found = torch.autograd.grad(total / labels.shape[1], list(trained.values()))
        gradients = Gradients(dict(zip(trained, found, strict=True)), {}, labels.shape[1])
        gradients = self.anchor.penalised(gradients, trained, options.ewc_lambda / 2)
        self.optimiser.step(trained, gradients.tensors, options.lr)
        if options.ewc:
            self._consolidate(x[:, : options.fisher_n], labels[:, : options.fisher_n])

    def _consolidate(self, x: Tensor, labels: Tensor) -> None:
        """Each batch leaves an anchor of its own. One that moved along would never pull."""

        def log_likelihood(logits: Tensor, rows: slice) -> Tensor:
            chosen = labels[:, rows] if self.options.emp_fi else logits.argmax(2)
            return logits.log_softmax(2).gather(2, chosen[..., None]).sum()

        sums = self.net.squared_gradients(self.weights.tensors, x, log_likelihood)
        fisher = {name: total.div_(labels.shape[1]) for name, total in sums.items()}
        self.anchor.add(self.trained, fisher, self.options.gamma)

    @torch.no_grad()
    def predict(self, replica: int, x: Tensor) -> Tensor:
        own = {name: t[replica : replica + 1] for name, t in self.weights.tensors.items()}
        parts = x.split(max(1, TESTED_VALUES // x[0].numel()))
        logits = torch.cat([self.net(own, part[None])[0] for part in parts])
        if not logits.isfinite().all():
            raise CambiumError("The net's outputs are no longer finite. Lower --lr or --lambda.")
        return logits.argmax(1).cpu()
