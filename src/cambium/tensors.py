"""Torch tensors as the chunks of a saved model, and their fingerprints."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from cambium.store.chunks import Chunk

CHUNK_BYTES = 16 * 2**20


class TensorChunk(Chunk):
    """Named tensors that never change, and are saved as one safetensors file."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(safetensors.torch.load(content))

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(self.tensors)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it as bytes, since torch would move the tensors into shared memory."""
        return self.from_bytes, (self.to_bytes(),)


def split_into_chunks(tensors: Mapping[str, Tensor]) -> list[TensorChunk]:
    """Return chunks of about `CHUNK_BYTES`. They may share memory with the tensors."""
    chunks: list[TensorChunk] = []
    size, storages = CHUNK_BYTES, set()
    for name, tensor in tensors.items():
        if size >= CHUNK_BYTES:
            chunks.append(TensorChunk({}))
            size = 0
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses one memory twice
        chunks[-1].tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
        size += tensor.nbytes
    return chunks


def join_chunks(chunks: Iterable[TensorChunk]) -> dict[str, Tensor]:
    return {name: tensor for chunk in chunks for name, tensor in chunk.tensors.items()}


def tensor_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of the names, types, shapes and values; not of their order or file."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
