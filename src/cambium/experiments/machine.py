"""What a run was measured on, and how much memory it took."""

import gc
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cambium.engine import distributed
from cambium.engine.core import Engine
from cambium.engine.hardware import return_freed_memory


def describe(engine: Engine) -> dict[str, Any]:
    """Return what a run's settings record of the machine and the libraries."""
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


def reset_peak_memory() -> bool:
    """Start the peaks afresh for the next run. Return whether the host's could be reset."""
    gc.collect()  # a finished run's objects refer to each other
    return_freed_memory()
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        torch.cuda.reset_peak_memory_stats(index)
    with suppress(OSError), open("/proc/self/clear_refs", "r+b", buffering=0) as file:
        file.write(b"5")
        return True
    return False


def peak_memory_mb() -> float | None:
    """Return the largest resident size since the start or the last reset. Windows gives None."""
    # On Linux, `ru_maxrss` starts at the parent's peak and cannot be reset.
    with suppress(OSError):
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(peak[1]) * 1024 / 1e6
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def peak_gpu_memory_mb(device: torch.device) -> float | None:
    """Return the most memory that tensors have taken on a CUDA device, or None for others."""
    return torch.cuda.max_memory_allocated(device) / 1e6 if device.type == "cuda" else None
