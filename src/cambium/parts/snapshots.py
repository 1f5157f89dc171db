"""Copies of modules: frozen as teachers, or trainable as new branches."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def frozen_copy(module: Module) -> Module:
    """Copy a module as it is now, to serve as a teacher.

    Args:
        module: Any module.

    Returns:
        A deep copy in evaluation mode, whose parameters require no gradients.

    Example:
        ```python
        teacher = frozen_copy(nn.Sequential(self.net, self.head))
        ```
    """
    return copy.deepcopy(module).requires_grad_(False).eval()


def trainable_copy(module: Module) -> Module:
    """Copy a module, to be trained apart from the original.

    Args:
        module: Any module, which may be frozen.

    Returns:
        A deep copy whose parameters all require gradients.

    Example:
        ```python
        self.branches.append(trainable_copy(self.branches[-1]))
        ```
    """
    return copy.deepcopy(module).requires_grad_(True)
