"""Keeping float32 exact. By default, torch rounds the inputs of a GPU's convolutions to TF32."""

import threading
from typing import Any

import torch

REDUCED = ("tf32", "bf16")


class _FullFloat32:
    """A context in which float32 convolutions and matrix products keep all their bits.

    torch's switches are process-wide, so the first thread to enter sets them and the last to leave
    puts back what the program had.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._changed: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            backends: Any = torch.backends
            switches = [(backends.mkldnn.matmul, backends.mkldnn)]
            switches.append((backends.mkldnn.conv, backends.mkldnn))
            if torch.cuda.is_initialized():
                # This is the parent of all CUDA switches. A child that follows it stays unset.
                if backends.cudnn.fp32_precision != "ieee":
                    self._set(backends.cudnn, backends)
                switches.append((backends.cudnn.conv, backends.cudnn))
                switches.append((backends.cuda.matmul, backends.cudnn))
            for switch, parent in switches:
                if switch.fp32_precision in REDUCED:
                    self._set(switch, parent)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                switch, value = self._changed.pop()
                switch.fp32_precision = value

    def _set(self, switch: Any, parent: Any) -> None:
        value = switch.fp32_precision  # a switch set to "none" reports its parent's value
        self._changed.append((switch, "none" if value == parent.fp32_precision else value))
        switch.fp32_precision = "ieee"


full_float32 = _FullFloat32()
