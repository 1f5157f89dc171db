"""What a loss function returns: terms to minimise, values to log and per-image outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor

from cambium.engine.batches import Batch
from cambium.errors import CambiumError

Named = dict[str, Tensor]


@dataclass(frozen=True)
class LossOutput:
    """The result of a loss function that has more to return than its terms.

    Args:
        terms: Scalars whose sum is minimised. Each is a mean over the batch, or does not depend
            on the batch.
        logged: Means over the batch that go to the history and TensorBoard. They are never
            optimised.
        outputs: Tensors with a row for each image. They come back, detached, in
            `Gradients.outputs`.

    Example:
        ```python
        LossOutput({"ce": ce}, logged={"accuracy": right.mean()}, outputs={"logits": logits})
        ```
    """

    terms: Mapping[str, Tensor]
    logged: Mapping[str, Tensor | float] = field(default_factory=dict)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)


Loss = Callable[[Batch], Tensor | Mapping[str, Tensor] | LossOutput]
"""A function from a batch to one scalar, to named scalar terms, or to a `LossOutput`.

It must have no side effects, because a CPU calls it for several micro-batches at once.
"""


def unpack(result: object, batch: Batch) -> tuple[Named, Named, Named]:
    """Check a loss function's result, and return its terms, logged values and outputs."""
    if isinstance(result, Tensor | Real):
        result = {"loss": result}
    if isinstance(result, Mapping):
        result = LossOutput(result)
    if not isinstance(result, LossOutput):
        raise CambiumError(
            "A loss function returns a scalar tensor, a dict of named scalar tensors or a "
            f"LossOutput, but this one returned {type(result).__name__}."
        )
    for name, entries in vars(result).items():
        if not isinstance(entries, Mapping):
            raise CambiumError(f"LossOutput's {name} must be a dict, not {type(entries).__name__}.")
    if not result.terms:
        raise CambiumError("The loss function returned no term to minimise.")
    if both := result.terms.keys() & result.logged.keys():
        raise CambiumError(f"{min(both)!r} names both a loss term and a logged value. Rename one.")
    return (
        {name: _term(name, value, batch) for name, value in result.terms.items()},
        {name: _logged(name, value, batch) for name, value in result.logged.items()},
        {name: _output(name, value, batch) for name, value in result.outputs.items()},
    )


def _term(name: str, value: object, batch: Batch) -> Tensor:
    term = _tensor(f"The loss term {name!r}", value, batch)
    if term.ndim:
        raise CambiumError(
            f"The loss term {name!r} has the shape {tuple(term.shape)}, but a term is a scalar. "
            "To minimise it, call .mean(). To get its rows back, return "
            f"LossOutput(terms, outputs={{{name!r}: ...}})."
        )
    if term.requires_grad:
        return term
    if term != 0:  # a constant zero is the usual way to switch a term off
        raise CambiumError(
            f"The loss term {name!r} has no gradient, so it would train nothing. To minimise it, "
            "compute it from the trained parameters, without .item(), .detach() or no_grad. To "
            f"log it, return LossOutput(terms, logged={{{name!r}: ...}})."
        )
    return term.float()


def _logged(name: str, value: object, batch: Batch) -> Tensor:
    logged = _tensor(f"The logged value {name!r}", value, batch)
    if logged.ndim:
        raise CambiumError(
            f"The logged value {name!r} has the shape {tuple(logged.shape)}, but only scalars are "
            "logged. Call .mean()."
        )
    return logged.detach().float()


def _output(name: str, value: object, batch: Batch) -> Tensor:
    if not (isinstance(value, Tensor) and value.shape[:1] == (len(batch),)):
        raise CambiumError(f"The output {name!r} must be a tensor with a row for each image.")
    return value.detach()


def _tensor(subject: str, value: object, batch: Batch) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Real):
        return torch.full((), float(value), device=batch.pixels.device)
    raise CambiumError(f"{subject} must be a scalar tensor, not {type(value).__name__}.")
