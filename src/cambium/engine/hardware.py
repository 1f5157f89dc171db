"""Which device to use, and which precision it is fast at."""

import ctypes
import logging
import os
import platform
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from cambium.defaults import Precision
from cambium.engine import distributed
from cambium.errors import CambiumError
from cambium.nets.onednn import can_multiply

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Only CUDA's caching allocator raises OutOfMemoryError. The others raise a plain RuntimeError.
OUT_OF_MEMORY_MESSAGES = (
    "MPS backend out of memory",
    "Invalid buffer size",  # MPS, for one tensor that is larger than the device allows
    "CUDA error: out of memory",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "DefaultCPUAllocator",
)


@dataclass(frozen=True)
class Hardware:
    """A device, and the precision that nets compute in on it."""

    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: Precision = "auto") -> Self:
        """Resolve the options `device` and `precision`, or refuse what this machine lacks."""
        if precision not in ("auto", "fp32", "bf16"):
            raise CambiumError(f"The precision is auto, fp32 or bf16, not {precision!r}.")
        chosen = _device(device)
        if chosen.type == "mps" and precision == "bf16":
            raise CambiumError("The mps device runs in fp32 only.")
        if precision != "auto":
            return cls(chosen, precision)
        if chosen.type == "cuda" and "," in device:  # all processes must compute alike
            cards = map(torch.device, listed_devices(device))
            return cls(chosen, _fastest_precision(min(cards, key=torch.cuda.get_device_capability)))
        return cls(chosen, _fastest_precision(chosen))

    @property
    def dtype(self) -> torch.dtype:
        """The type that nets compute in without gradients."""
        return DTYPES[self.precision]

    @property
    def training_dtype(self) -> torch.dtype:
        """The type that nets train in. Gradients underflow in fp16, so that becomes fp32."""
        return torch.float32 if self.precision == "fp16" else self.dtype


@cache
def keep_freed_memory() -> None:
    """Make glibc reuse a training step's gigabyte of buffers instead of returning it every time.

    Mapping the pages anew costs a tenth of the step. The setting holds for the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for option, value in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Give freed pages back. glibc seldom reuses the holes that large aligned buffers leave."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that a GPU or the host has run out of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(m in str(error) for m in OUT_OF_MEMORY_MESSAGES)


def listed_devices(device: str) -> list[str]:
    """Split a list of devices, one for each process, and refuse one that cannot work together."""
    names = [name.strip() for name in device.split(",")]
    if len(names) == 1:
        return names
    devices = [_parse(name, place) for place, name in enumerate(names)]
    if len({each.type for each in devices}) > 1:
        raise CambiumError(f"The devices of a run must be of one kind, unlike {device!r}.")
    if devices[0].type != "cpu" and len(set(devices)) < len(devices):
        raise CambiumError(f"{device!r} names a GPU twice. Each process needs its own.")
    return [str(each) for each in devices]


def _parse(name: str, place: int) -> torch.device:
    """Read a device's name. A GPU without a number gets the process's place on its machine."""
    if name.lower() == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index == "" or index.isdecimal()):
        raise CambiumError(f"The device is auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or place)
    if number >= (count := torch.cuda.device_count()):
        raise CambiumError(f"There is no device cuda:{number}: torch finds {count} CUDA devices.")
    return torch.device("cuda", number)


def _device(name: str) -> torch.device:
    """Return this process's device: its own place in a list, or its own GPU."""
    group = distributed.group
    if "," in name and group.size == 1:
        raise CambiumError(f"Only a benchmark runs on several devices. Choose one of {name!r}.")
    names = listed_devices(name)
    if names[0].lower() == "auto" and group.size == 1 and torch.cuda.is_available():
        return _first_usable_device()
    device = _parse(names[group.local_rank % len(names)], group.local_rank)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CambiumError("There is no mps device on this machine.")
    if device.type == "cuda":
        if 1 < len(names) <= group.local_rank:
            raise CambiumError(f"This machine runs more processes than {name!r} has GPUs.")
        if not _has_kernels(device):
            raise CambiumError(f"{_no_kernels(device)} Or choose the device cpu.")
        if group.size > 1:
            torch.cuda.set_device(device)  # NCCL works on the current device
    return device


def _first_usable_device() -> torch.device:
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if card := next(filter(_has_kernels, cards), None):
        return card
    _warn_once(f"Using the CPU. {_no_kernels(cards[0])}")
    return torch.device("cpu")


def _has_kernels(card: torch.device) -> bool:
    """Return whether the installed torch holds code that this CUDA device can run."""
    builds = torch.cuda.get_arch_list()
    if torch.version.hip or not builds:  # AMD's architectures follow other rules
        return True
    major, minor = torch.cuda.get_device_capability(card)
    capability = 10 * major + minor
    for build in builds:
        kind, _, version = build.partition("_")
        built_for = int(version.rstrip("af"))
        if version.endswith("a"):  # for that architecture alone
            runs = built_for == capability
        elif kind == "compute" and version.isdecimal():  # PTX is compiled for any later card
            runs = built_for <= capability
        else:
            runs = built_for // 10 == major and built_for <= capability
        if runs:
            return True
    return False


def _no_kernels(card: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(card)
    return (
        f"torch {torch.__version__} has no kernels for {card} "
        f"({torch.cuda.get_device_name(card)}, sm_{major}{minor}). "
        "Install a build that has, from https://pytorch.org/get-started/locally/."
    )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if device.type == "cpu" and _cpu_multiplies_bf16() else "fp32"


def _cpu_multiplies_bf16() -> bool:
    """Return whether bf16 is native. oneDNN's emulation is slower than its fp32."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(word in limit for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    if hasattr(torch.cpu, "get_capabilities"):
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:  # older releases have only this private function
        native = torch.cpu._is_avx512_bf16_supported()
    return bool(allowed and native) and can_multiply(torch.bfloat16)
