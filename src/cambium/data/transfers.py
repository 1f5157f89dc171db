"""Sending tensors to a device without making the host wait for it."""

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on a device. From the host, the copy is only queued."""
    if values.device == device:
        return values
    # On mps, a copy that does not block may read memory that has been freed since.
    queued = values.is_cpu and device.type != "mps"
    return pinned_for(device, values).to(device, non_blocking=queued)


def pinned_for(device: torch.device, values: Tensor) -> Tensor:
    """Pin a tensor bound for CUDA, which copies in the background only from such memory."""
    return values.pin_memory() if device.type == "cuda" and values.is_cpu else values
