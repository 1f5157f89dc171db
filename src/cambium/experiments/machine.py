"""What a run was measured on, and how much memory it took."""

import platform
import sys
from importlib.metadata import version
from typing import Any

import torch

from cambium.engine import distributed
from cambium.engine.core import Engine


def describe(engine: Engine) -> dict[str, Any]:
    on_gpu = engine.device.type == "cuda"
    return {
        "device": str(engine.device),
        "processor": torch.cuda.get_device_name(engine.device) if on_gpu else platform.machine(),
        "processes": distributed.group.size,
        "threads": torch.get_num_threads(),
        "workers": engine.workers,
        "micro_batch": engine.micro_batch,
        "cache": engine.features.on_disk,
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "timm", "numpy", "pillow")},
        },
    }


def peak_memory_mb() -> float | None:
    """The process's largest resident size so far; unknown on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def peak_gpu_memory_mb(device: torch.device) -> float | None:
    return torch.cuda.max_memory_allocated(device) / 1e6 if device.type == "cuda" else None
