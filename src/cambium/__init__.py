"""Continual learning: teach a classifier new classes without forgetting the old."""

import importlib
from typing import TYPE_CHECKING, Any

from cambium.errors import CambiumError, RejectedError

if TYPE_CHECKING:
    from cambium.data.named import register_dataset
    from cambium.data.view import View
    from cambium.experiments.challenge import challenge
    from cambium.experiments.rl.agent import load_agent
    from cambium.experiments.rl.runner import rl
    from cambium.experiments.runner import run, run_seeds
    from cambium.experiments.sweeps.runner import sweep
    from cambium.methods.base import Method, StreamMethod
    from cambium.methods.registry import register
    from cambium.model import Model, Prediction, load
    from cambium.report.comparison.page import write_report
    from cambium.report.ultrametric import plot_ultrametric, ultrametric
    from cambium.service.evaluating import calibrate, evaluate
    from cambium.service.exporting import export
    from cambium.service.history import history, info, purge, rollback
    from cambium.service.importing import from_classifier
    from cambium.service.merging import merge, share
    from cambium.service.updating import editing, learn

__version__ = "0.1.0"
__all__ = [
    "CambiumError",
    "Method",
    "Model",
    "Prediction",
    "RejectedError",
    "StreamMethod",
    "View",
    "calibrate",
    "challenge",
    "editing",
    "evaluate",
    "export",
    "from_classifier",
    "history",
    "info",
    "learn",
    "load",
    "load_agent",
    "merge",
    "plot_ultrametric",
    "purge",
    "register",
    "register_dataset",
    "rl",
    "rollback",
    "run",
    "run_seeds",
    "share",
    "sweep",
    "ultrametric",
    "write_report",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Method": "methods.base",
    "Model": "model",
    "Prediction": "model",
    "StreamMethod": "methods.base",
    "View": "data.view",
    "calibrate": "service.evaluating",
    "challenge": "experiments.challenge",
    "editing": "service.updating",
    "evaluate": "service.evaluating",
    "export": "service.exporting",
    "from_classifier": "service.importing",
    "history": "service.history",
    "info": "service.history",
    "learn": "service.updating",
    "load": "model",
    "load_agent": "experiments.rl.agent",
    "merge": "service.merging",
    "plot_ultrametric": "report.ultrametric",
    "purge": "service.history",
    "register": "methods.registry",
    "register_dataset": "data.named",
    "rl": "experiments.rl.runner",
    "rollback": "service.history",
    "run": "experiments.runner",
    "run_seeds": "experiments.runner",
    "share": "service.merging",
    "sweep": "experiments.sweeps.runner",
    "ultrametric": "report.ultrametric",
    "write_report": "report.comparison.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cambium' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cambium.{_HOMES[name]}"), name)
