"""What is trained in a module and what is frozen.

This runs in every step, where torch's own iterators and setters would cost a small net more than
its arithmetic does.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Parts:
    trained: dict[str, nn.Parameter]
    """The parameters that require gradients, named as by `named_parameters`."""
    batch_norms: list[nn.Module]
    """Those that are not frozen. Splitting a batch would change their statistics."""

    def __init__(self, module: nn.Module) -> None:
        self._found: dict[int, tuple[str, nn.Parameter]] = {}
        self._modes: list[tuple[nn.Module, bool]] = []
        self._visit(module, "")
        self.trained = dict(self._found.values())
        kind = nn.modules.batchnorm._BatchNorm
        self.batch_norms = [part for part, mode in self._modes if mode and isinstance(part, kind)]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Frozen parts are in evaluation mode, so that their statistics cannot drift."""
        before = [part.training for part, _ in self._modes]
        for part, mode in self._modes:
            vars(part)["training"] = mode
        try:
            yield
        finally:
            for (part, _), mode in zip(self._modes, before, strict=True):
                vars(part)["training"] = mode

    def _visit(self, module: nn.Module, prefix: str) -> bool | None:
        """Whether any parameter in or below the module is trained; None if it has none."""
        start, trains = len(self._modes), None
        self._modes.append((module, True))
        for name, parameter in module._parameters.items():
            if parameter is not None:
                trains = trains or parameter.requires_grad
                if parameter.requires_grad:
                    self._found.setdefault(id(parameter), (prefix + name, parameter))
        for name, child in module._modules.items():
            if child is not None and (below := self._visit(child, f"{prefix}{name}.")) is not None:
                trains = trains or below
        if trains is False:
            self._modes[start:] = [(part, False) for part, _ in self._modes[start:]]
        return trains
