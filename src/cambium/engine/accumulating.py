"""The gradient of a batch, summed over pieces of it in a fixed order."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain

import torch
from torch import Tensor, nn

from cambium.engine import distributed
from cambium.engine.core import Engine
from cambium.engine.hardware import is_out_of_memory, keep_freed_memory
from cambium.engine.history import History
from cambium.engine.loading import Batch
from cambium.engine.loss_output import Loss as Loss
from cambium.engine.loss_output import Named as Named
from cambium.engine.loss_output import unpack
from cambium.engine.modes import Parts
from cambium.engine.randomness import drawing_from, torch_seeded
from cambium.engine.shared_norm import SharedBatchNorm
from cambium.engine.streams import even_slices, in_streams, stream_count
from cambium.errors import CambiumError
from cambium.nets import kernels

log = logging.getLogger(__name__)

CPU_PIECE_PIXELS = 8 * 224**2  # larger pieces are no faster on a CPU, and take more memory


@dataclass(frozen=True)
class Gradients:
    tensors: Named
    """By parameter name. Parameters that the loss does not reach are absent."""
    terms: Named
    images: int
    outputs: Named = field(default_factory=dict)
    logged: Named = field(default_factory=dict)


class Accumulator:
    def __init__(self, engine: Engine, module: nn.Module, whole_batches: bool = False) -> None:
        self.module = module
        self._whole = whole_batches
        self.trained = Parts(module).trained
        """As of the latest gradient."""
        self._piece = None if whole_batches else engine.micro_batch
        self._reduced = False  # whether running out of memory has set `_piece`
        if whole_batches and engine.micro_batch:
            log.warning("Ignoring the micro-batch size: this loss compares a batch's images.")
        self._draws = False  # whether the loss has used torch's generator, as `nn.Dropout` does
        if engine.device.type == "cpu":
            keep_freed_memory()

    def __call__(
        self, engine: Engine, loss: Loss, batch: Batch, phase: str, step: int
    ) -> Gradients:
        parts, group = Parts(self.module), distributed.group
        self.trained = parts.trained
        if group.size == 1:
            return self._alone(engine, loss, batch, len(batch), parts, step, phase)
        # A batch that cannot be shared out is computed by all, which keeps them equal.
        if self._whole or len(batch) < 2 * group.size or (parts.batch_norms and self._piece):
            found = self._alone(engine, loss, batch, group.size * len(batch), parts, step, phase)
            return replace(
                _joined(replace(found, outputs={}), parts, len(batch), engine.history),
                outputs=found.outputs,
            )
        own = batch[distributed.share_of(len(batch))]
        with SharedBatchNorm() if parts.batch_norms else nullcontext():
            found = self._alone(engine, loss, own, len(batch), parts, step, phase, group.rank)
        return _joined(found, parts, len(batch), engine.history)

    def _alone(
        self,
        engine: Engine,
        loss: Loss,
        batch: Batch,
        images: int,
        parts: Parts,
        step: int,
        *keys: int | str,
    ) -> Gradients:
        """The batch's part of a mean over `images`."""
        splits = engine.device.type == "cpu" and not (parts.batch_norms or self._whole)
        while True:
            most = CPU_PIECE_PIXELS // batch.pixels.shape[2:].numel() if splits else len(batch)
            streams = stream_count() if splits else 1
            slices = even_slices(len(batch), self._piece or max(1, most), streams)
            if self._reduced and self._piece:  # at every step, since each stage clears the history
                engine.history.record_micro_batch(self._piece)
            pieces = [batch[rows] for rows in slices] if len(slices) > 1 else [batch]
            racing = splits and not self._draws and len(pieces) > 1
            try:
                with parts.training(), torch_seeded(engine.rng_at(step, *keys), engine.device):
                    unused = torch.get_rng_state() if racing else None
                    gradients = self._sum(engine, loss, pieces, images, parts, racing)
                    if unused is None or torch.equal(unused, torch.get_rng_state()):
                        return gradients
                self._draws = True  # the streams raced for random numbers: again, one by one
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if refusal := self._why_not_halve(
                    engine.device, largest := max(map(len, pieces)), parts
                ):
                    raise CambiumError(refusal) from None
                self._piece = math.ceil(largest / 2)
                self._reduced = True
                effect = "The gradient stays the same."
                if parts.batch_norms:
                    effect = "This changes BatchNorm's statistics, and so the result."
                log.warning(
                    "%s ran out of memory for %d images: going on in micro-batches of %d. %s",
                    *(engine.device, largest, self._piece, effect),
                )

    def _why_not_halve(self, device: torch.device, size: int, parts: Parts) -> str | None:
        """Return the reason why a micro-batch that ran out of memory cannot be halved, if any."""
        problem = f"{device} has too little free memory for"
        if size == 1:
            return f"{problem} one image."
        if self._whole:
            return (
                f"{problem} a batch of {size} images. This loss compares a batch's images, so the "
                "batch cannot be split. Lower the setting batch_size."
            )
        if parts.batch_norms and distributed.group.size > 1 and not self._piece:
            return f"{problem} its share of the batch: give --micro-batch."
        return None

    def _sum(
        self,
        engine: Engine,
        loss: Loss,
        pieces: list[Batch],
        images: int,
        parts: Parts,
        concurrent: bool,
    ) -> Gradients:
        trained, dtype = parts.trained, engine.hardware.training_dtype

        def of_piece(index: int) -> Gradients:
            piece, seed = pieces[index], torch.initial_seed() + 1 + index if concurrent else None
            for norm in parts.batch_norms:  # one image may give BatchNorm a single value a channel
                vars(norm)["training"] = len(piece) > 1
            with torch.enable_grad(), kernels.computing_in(dtype), drawing_from(seed):
                terms, logged, outputs = unpack(loss(piece), piece)
                if len(piece) < images:
                    terms = {name: len(piece) / images * t for name, t in terms.items()}
                    logged = {name: len(piece) / images * t for name, t in logged.items()}
                tensors = _differentiate(reduce(torch.add, terms.values()), trained)
            terms = {name: term.detach() for name, term in terms.items()}
            return Gradients(tensors, terms, len(piece), outputs, logged)

        tensors: Named = {}
        terms: Named = {}
        logged: Named = {}
        outputs = []
        for found in (in_streams if concurrent else map)(of_piece, range(len(pieces))):
            addresses = set()
            while found.tensors:  # each is freed as soon as it is added
                name, gradient = found.tensors.popitem()
                # Autograd may hand out broadcast views, or one memory for two parameters.
                shared = (address := gradient.untyped_storage().data_ptr()) in addresses
                addresses.add(address)
                if name in tensors:
                    tensors[name] += gradient
                elif shared or gradient.stride() != trained[name].stride():
                    tensors[name] = torch.empty_like(trained[name]).copy_(gradient)
                else:
                    tensors[name] = gradient
            terms |= {n: terms[n] + t if n in terms else t for n, t in found.terms.items()}
            logged |= {n: logged[n] + t if n in logged else t for n, t in found.logged.items()}
            outputs.append(found.outputs)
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


def _joined(own: Gradients, parts: Parts, images: int, history: History) -> Gradients:
    """The sum over all processes, and their outputs one after the other."""
    like = next(iter(own.terms.values()))
    outputs = {name: values.cpu() for name, values in own.outputs.items()}
    # A parameter or a term may concern only some of the images.
    names = ([*own.tensors], [*own.terms], [*own.logged])
    reached, term_names, logged_names, rows, reduced = zip(
        *distributed.gathered((*names, outputs, history.reduced_micro_batch)), strict=True
    )
    for size in filter(None, reduced):  # only the first process writes the results
        history.record_micro_batch(size)
    wanted = set(chain(*reached))
    terms = list(dict.fromkeys(chain(*term_names)))
    logged = list(dict.fromkeys(chain(*logged_names)))
    shapes = {name: parameter for name, parameter in parts.trained.items() if name in wanted}
    values = [
        own.tensors[n] if n in own.tensors else torch.zeros_like(p) for n, p in shapes.items()
    ]
    values += [own.terms.get(name, like.new_zeros(())) for name in terms]
    values += [own.logged.get(name, like.new_zeros(())) for name in logged]
    flat = distributed.summed(torch.cat([value.float().flatten() for value in values]))
    means = map(Tensor.view_as, flat.split([value.numel() for value in values]), values)
    return Gradients(
        {name: next(means) for name in shapes},
        {name: next(means).clone() for name in terms},
        images,
        {n: torch.cat([part[n] for part in rows]).to(like.device) for n in outputs},
        {name: next(means).clone() for name in logged},
    )
