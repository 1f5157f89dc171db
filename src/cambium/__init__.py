"""Continual learning: teach a classifier new classes without forgetting the old."""

import importlib
from typing import TYPE_CHECKING, Any

from cambium.errors import CambiumError

if TYPE_CHECKING:
    from cambium.data.named import register_dataset
    from cambium.data.view import View
    from cambium.experiments.runner import run, run_seeds
    from cambium.methods.base import Method, StreamMethod
    from cambium.methods.registry import register
    from cambium.model import Model, Prediction, load

__version__ = "0.1.0"
__all__ = [
    "CambiumError",
    "Method",
    "Model",
    "Prediction",
    "StreamMethod",
    "View",
    "load",
    "register",
    "register_dataset",
    "run",
    "run_seeds",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Method": "methods.base",
    "Model": "model",
    "Prediction": "model",
    "StreamMethod": "methods.base",
    "View": "data.view",
    "load": "model",
    "register": "methods.registry",
    "register_dataset": "data.named",
    "run": "experiments.runner",
    "run_seeds": "experiments.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cambium' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cambium.{_HOMES[name]}"), name)
