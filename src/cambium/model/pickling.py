"""Sending a model to another process, or copying it: as its record and its tensors' bytes."""

import sys
from dataclasses import dataclass

import safetensors.torch

from cambium import plugins
from cambium.methods import registry
from cambium.methods.base import Method
from cambium.model.core import Model
from cambium.model.loading import engine_for, restore
from cambium.model.options import Runtime
from cambium.model.record import Record
from cambium.store.chunks import Chunk


@dataclass(frozen=True)
class PickledModel:
    record: Record
    groups: dict[str, list[bytes]]
    method: type[Method] | str
    """The class, or `file.py:Class` for one that no import would find."""
    runtime: Runtime
    ancestors: set[str]


def pickled(model: Model) -> PickledModel:
    engine = model.engine
    runtime = Runtime(
        device=str(engine.device),
        precision=model.precision,
        workers=engine.workers,
        micro_batch=engine.micro_batch,
        cache=engine.screen.on_disk,
        progress=engine.progress,
    )
    groups = {
        name: [safetensors.torch.save(chunk.tensors) for chunk in group]
        for name, group in model.groups().items()
    }
    method = _reference_to(type(model.method))
    return PickledModel(model.record(), groups, method, runtime, model.ancestors)


def unpickled(state: PickledModel) -> Model:
    groups = {
        name: [Chunk(safetensors.torch.load(content)) for content in group]
        for name, group in state.groups.items()
    }
    engine = engine_for(state.record, groups, state.runtime)
    model = restore(state.record, groups, registry.resolve(state.method), engine)
    model.ancestors = set(state.ancestors)
    return model


def _reference_to(method: type[Method]) -> type[Method] | str:
    if not method.__module__.startswith(plugins.PREFIX):
        return method
    return f"{sys.modules[method.__module__].__file__}:{method.__name__}"
