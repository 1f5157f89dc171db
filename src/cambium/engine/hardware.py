"""Which device to use, and which precision it is fast at."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import torch

from cambium.engine import distributed
from cambium.errors import CambiumError
from cambium.nets.onednn import has_onednn

Precision = Literal["auto", "fp32", "bf16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: Precision = "auto") -> Self:
        if precision not in ("auto", "fp32", "bf16"):
            raise CambiumError(f"The precision is auto, fp32 or bf16, not {precision!r}.")
        chosen = _device(device)
        if chosen.type == "mps" and precision == "bf16":
            raise CambiumError("The mps device runs in fp32 only.")
        return cls(chosen, _fastest_precision(chosen) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def training_dtype(self) -> torch.dtype:
        """Gradients underflow in fp16, so GPUs without bf16 train in fp32."""
        return torch.float32 if self.precision == "fp16" else self.dtype


@cache
def keep_freed_memory() -> None:
    """Has glibc reuse a training step's gigabyte of buffers instead of returning it every time.

    Mapping the pages anew costs a tenth of the step. The setting holds for the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for option, value in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """glibc seldom reuses the holes that large aligned buffers leave, yet keeps their pages."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def listed_devices(device: str) -> list[str]:
    return [name.strip() for name in device.split(",")]


def _device(name: str) -> torch.device:
    """Of several processes, each takes its own place in a list, or its own GPU."""
    names, own = listed_devices(name), distributed.group.local_rank
    if len(names) > 1 and distributed.group.size == 1:
        raise CambiumError(f"Only a benchmark runs on several devices. Choose one of {name!r}.")
    if (name := names[own % len(names)]) == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.lower() == "cuda":
        name = f"cuda:{own}"
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index == "" or index.isdecimal()):
        raise CambiumError(f"The device is auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind == "cuda":
        if int(index or 0) >= (count := torch.cuda.device_count()):
            raise CambiumError(f"There is no device {name}: torch finds {count} CUDA devices.")
        if distributed.group.size > 1:
            torch.cuda.set_device(int(index))  # NCCL works on the current device
        return torch.device("cuda", int(index or 0))
    if kind == "mps" and not torch.backends.mps.is_available():
        raise CambiumError("There is no mps device on this machine.")
    return torch.device(kind)


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if device.type == "cpu" and _cpu_multiplies_bf16() else "fp32"


def _cpu_multiplies_bf16() -> bool:
    """oneDNN emulates bf16 on older AVX-512 processors, more slowly than it runs fp32."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(word in limit for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return allowed and has_onednn() and torch.cpu._is_avx512_bf16_supported()
