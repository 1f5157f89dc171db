"""The gradient of one training step, summed over micro-batches and processes in a fixed order."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain

import torch
from torch import Tensor, nn

from cambium.engine import distributed
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.distributed import SharedBatchNorm
from cambium.engine.hardware import is_out_of_memory, keep_freed_memory
from cambium.engine.history import History
from cambium.engine.loss_output import Loss, Named, unpack
from cambium.engine.randomness import drawing_from, torch_seeded
from cambium.engine.threads import even_slices, parallel_map, parallel_workers
from cambium.errors import CambiumError
from cambium.nets import kernels

log = logging.getLogger(__name__)

MICRO_BATCH_PIXELS = 8 * 224**2  # larger ones are no faster on a CPU, and take more memory


@dataclass(frozen=True)
class Gradients:
    """The gradient of a loss on one batch, with what the loss function returned."""

    tensors: Named
    """By parameter name. Parameters that the loss does not reach are absent."""
    terms: Named
    images: int
    outputs: Named = field(default_factory=dict)
    logged: Named = field(default_factory=dict)


class TrainableParts:
    """What is trained in a module and what is frozen.

    This runs in every step, where torch's own iterators and setters would cost a small net more
    than its arithmetic does.
    """

    trained: dict[str, nn.Parameter]
    """The parameters that require gradients, named as by `named_parameters`."""
    batch_norms: list[nn.Module]
    """Those that are not frozen. Splitting a batch would change their statistics."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters: dict[int, tuple[str, nn.Parameter]] = {}
        self._modes: list[tuple[nn.Module, bool]] = []
        self._visit(module, "")
        self.trained = dict(self._parameters.values())
        kind = nn.modules.batchnorm._BatchNorm
        self.batch_norms = [part for part, mode in self._modes if mode and isinstance(part, kind)]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Set training mode for the block, except in frozen parts: their statistics must stay."""
        before = [part.training for part, _ in self._modes]
        for part, mode in self._modes:
            vars(part)["training"] = mode
        try:
            yield
        finally:
            for (part, _), mode in zip(self._modes, before, strict=True):
                vars(part)["training"] = mode

    def _visit(self, module: nn.Module, prefix: str) -> bool | None:
        """Return whether any parameter in or below the module is trained; None if it has none."""
        start = len(self._modes)
        trains = None
        self._modes.append((module, True))
        for name, parameter in module._parameters.items():
            if parameter is not None:
                trains = trains or parameter.requires_grad
                if parameter.requires_grad:
                    self._parameters.setdefault(id(parameter), (prefix + name, parameter))
        for name, child in module._modules.items():
            if child is not None and (below := self._visit(child, f"{prefix}{name}.")) is not None:
                trains = trains or below
        if trains is False:
            self._modes[start:] = [(part, False) for part, _ in self._modes[start:]]
        return trains


class Accumulator:
    """Computes the gradients for a `Trainer`, and halves the micro-batches if memory runs out."""

    def __init__(self, engine: Engine, module: nn.Module, whole_batches: bool = False) -> None:
        self.engine = engine
        self.module = module
        self._whole = whole_batches
        self.trained = TrainableParts(module).trained
        """As of the latest gradient."""
        self._micro_batch = None if whole_batches else engine.micro_batch
        self._reduced = False  # whether running out of memory has set `_micro_batch`
        if whole_batches and engine.micro_batch:
            log.warning("Ignoring the micro-batch size: this loss compares a batch's images.")
        self._draws = False  # whether the loss has used torch's generator, as `nn.Dropout` does
        if engine.device.type == "cpu":
            keep_freed_memory()

    def __call__(self, loss: Loss, batch: Batch, phase: str, step: int) -> Gradients:
        parts = TrainableParts(self.module)
        group = distributed.group
        self.trained = parts.trained
        if group.size == 1:
            return self._local(loss, batch, len(batch), parts, step, phase)
        # A batch that cannot be shared out is computed by all, which keeps them equal.
        if self._whole or len(batch) < 2 * group.size or (parts.batch_norms and self._micro_batch):
            result = self._local(loss, batch, group.size * len(batch), parts, step, phase)
            return replace(
                _all_reduced(replace(result, outputs={}), parts, len(batch), self.engine.history),
                outputs=result.outputs,
            )
        share = batch[distributed.share_of(len(batch))]
        with SharedBatchNorm() if parts.batch_norms else nullcontext():
            result = self._local(loss, share, len(batch), parts, step, phase, group.rank)
        return _all_reduced(result, parts, len(batch), self.engine.history)

    def _local(
        self,
        loss: Loss,
        batch: Batch,
        images: int,
        parts: TrainableParts,
        step: int,
        *keys: int | str,
    ) -> Gradients:
        """Return the batch's part of the gradient of a mean over `images`, in this process."""
        engine = self.engine
        splits = engine.device.type == "cpu" and not (parts.batch_norms or self._whole)
        while True:
            most = MICRO_BATCH_PIXELS // batch.pixels.shape[2:].numel() if splits else len(batch)
            workers = parallel_workers() if splits else 1
            slices = even_slices(len(batch), self._micro_batch or max(1, most), workers)
            # This is recorded at every step, since each stage clears the history.
            if self._reduced and self._micro_batch:
                engine.history.record_micro_batch(self._micro_batch)
            micro_batches = [batch[rows] for rows in slices] if len(slices) > 1 else [batch]
            parallel = splits and not self._draws and len(micro_batches) > 1
            try:
                with parts.training(), torch_seeded(engine.rng_at(step, *keys), engine.device):
                    rng_state = torch.get_rng_state() if parallel else None
                    gradients = self._sum(loss, micro_batches, images, parts, parallel)
                    if rng_state is None or torch.equal(rng_state, torch.get_rng_state()):
                        return gradients
                self._draws = True  # the workers shared torch's generator: redo the step serially
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                largest = max(map(len, micro_batches))
                if refusal := self._why_not_halve(largest, parts):
                    raise CambiumError(refusal) from None
                self._micro_batch = math.ceil(largest / 2)
                self._reduced = True
                effect = "The gradient stays the same."
                if parts.batch_norms:
                    effect = "This changes BatchNorm's statistics, and so the result."
                log.warning(
                    "%s ran out of memory for %d images: going on in micro-batches of %d. %s",
                    *(engine.device, largest, self._micro_batch, effect),
                )

    def _why_not_halve(self, size: int, parts: TrainableParts) -> str | None:
        """Return the reason why a micro-batch that ran out of memory cannot be halved, if any."""
        problem = f"{self.engine.device} has too little free memory for"
        if size == 1:
            return f"{problem} one image."
        if self._whole:
            return (
                f"{problem} a batch of {size} images. This loss compares a batch's images, so the "
                "batch cannot be split. Lower the setting batch_size."
            )
        if parts.batch_norms and distributed.group.size > 1 and not self._micro_batch:
            return f"{problem} its share of the batch: give --micro-batch."
        return None

    def _sum(
        self,
        loss: Loss,
        micro_batches: list[Batch],
        images: int,
        parts: TrainableParts,
        parallel: bool,
    ) -> Gradients:
        """Return the sum of the micro-batches' gradients, added in their order."""
        trained = parts.trained
        dtype = self.engine.hardware.training_dtype

        def of_micro_batch(index: int) -> Gradients:
            batch = micro_batches[index]
            seed = torch.initial_seed() + 1 + index if parallel else None
            for norm in parts.batch_norms:  # one image may give BatchNorm a single value a channel
                vars(norm)["training"] = len(batch) > 1
            with torch.enable_grad(), kernels.computing_in(dtype), drawing_from(seed):
                terms, logged, outputs = unpack(loss(batch), batch)
                if len(batch) < images:
                    terms = {name: len(batch) / images * t for name, t in terms.items()}
                    logged = {name: len(batch) / images * t for name, t in logged.items()}
                tensors = _differentiate(reduce(torch.add, terms.values()), trained)
            terms = {name: term.detach() for name, term in terms.items()}
            return Gradients(tensors, terms, len(batch), outputs, logged)

        tensors: Named = {}
        terms: Named = {}
        logged: Named = {}
        outputs = []
        for result in (parallel_map if parallel else map)(
            of_micro_batch, range(len(micro_batches))
        ):
            addresses = set()
            while result.tensors:  # each is freed as soon as it is added
                name, gradient = result.tensors.popitem()
                # Autograd may hand out broadcast views, or one memory for two parameters.
                shared = (address := gradient.untyped_storage().data_ptr()) in addresses
                addresses.add(address)
                if name in tensors:
                    tensors[name] += gradient
                elif shared or gradient.stride() != trained[name].stride():
                    tensors[name] = torch.empty_like(trained[name]).copy_(gradient)
                else:
                    tensors[name] = gradient
            terms |= {n: terms[n] + t if n in terms else t for n, t in result.terms.items()}
            logged |= {n: logged[n] + t if n in logged else t for n, t in result.logged.items()}
            outputs.append(result.outputs)
        joined = {name: torch.cat([part[name] for part in outputs]) for name in outputs[0]}
        tensors = {name: tensors[name] for name in trained if name in tensors}
        return Gradients(tensors, terms, images, joined, logged)


def _differentiate(total: Tensor, trained: Mapping[str, Tensor]) -> Named:
    """Return the gradient of `total` for each trained parameter that it depends on."""
    if not trained:
        raise CambiumError("The Trainer's module has no parameter that requires a gradient.")
    if not total.requires_grad:  # every term is switched off for these images
        return {}
    gradients = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
    reached = {name: g for name, g in zip(trained, gradients, strict=True) if g is not None}
    if not reached:
        raise CambiumError("The loss depends on no trained parameter of the Trainer's module.")
    return reached


def _all_reduced(
    local: Gradients, parts: TrainableParts, images: int, history: History
) -> Gradients:
    """Return the sum over all processes, with their outputs one after the other."""
    like = next(iter(local.terms.values()))
    outputs = {name: values.cpu() for name, values in local.outputs.items()}
    # A parameter or a term may concern only some of the images.
    names = ([*local.tensors], [*local.terms], [*local.logged])
    reached, term_names, logged_names, rows, reduced = zip(
        *distributed.all_gather((*names, outputs, history.reduced_micro_batch)), strict=True
    )
    for size in filter(None, reduced):  # only the first process writes the results
        history.record_micro_batch(size)
    wanted = set(chain(*reached))
    terms = list(dict.fromkeys(chain(*term_names)))
    logged = list(dict.fromkeys(chain(*logged_names)))
    shapes = {name: parameter for name, parameter in parts.trained.items() if name in wanted}
    values = [
        local.tensors[n] if n in local.tensors else torch.zeros_like(p) for n, p in shapes.items()
    ]
    values += [local.terms.get(name, like.new_zeros(())) for name in terms]
    values += [local.logged.get(name, like.new_zeros(())) for name in logged]
    flat = distributed.all_reduce(torch.cat([value.float().flatten() for value in values]))
    means = map(Tensor.view_as, flat.split([value.numel() for value in values]), values)
    return Gradients(
        {name: next(means) for name in shapes},
        {name: next(means).clone() for name in terms},
        images,
        {n: torch.cat([part[n] for part in rows]).to(like.device) for n in outputs},
        {name: next(means).clone() for name in logged},
    )
