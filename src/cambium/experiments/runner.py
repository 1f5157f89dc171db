"""From options to results: one benchmark for each seed, each in its folder."""

import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from cambium.engine import distributed
from cambium.errors import CambiumError, some
from cambium.experiments import baseline, benchmark_data, machine
from cambium.experiments.benchmark import Benchmark
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.configs import one_per_seed
from cambium.experiments.options import RunOptions
from cambium.experiments.processes import on_devices
from cambium.experiments.results import Result
from cambium.experiments.run_folder import (
    RESULTS,
    RunFolder,
    identity,
    is_finished,
    require_own_files,
)
from cambium.methods.network import NetMethod
from cambium.model.model import Model
from cambium.store import fingerprints
from cambium.store.files import inside

log = logging.getLogger(__name__)

REFERENCE = "joint"


def run(config: str | os.PathLike[str] | None = None, **options: Any) -> Result:
    """Runs one benchmark. The options are the fields of `RunOptions`, and override the config."""
    runs = one_per_seed(config, options)
    if len(runs) > 1:
        raise CambiumError("`run` takes one seed; `cambium.run_seeds` takes several.")
    (result,) = execute(runs, shown=runs[0].progress)
    return result


def run_seeds(config: str | os.PathLike[str] | None = None, **options: Any) -> list[Result]:
    """`run` for each of a list of seeds, each in a subfolder of `out`."""
    runs = one_per_seed(config, options)
    return list(execute(runs, shown=runs[0].progress))


def execute(
    runs: Sequence[RunOptions],
    default_parent: Path | None = None,
    data: BenchmarkData | None = None,
    locks: Path | None = None,
    shown: bool = False,
) -> Iterator[Result]:
    """Runs that differ only in their seed. Without `out`, they get a folder in `default_parent`.

    `data` spares reading it again. Runs with the same `locks` take turns to encode it.
    `shown` prints what was found in the data.
    """
    runs[0].method_class()  # before any other process is started
    with on_devices(runs[0].device, partial(_follow, runs, default_parent, locks)):
        yield from _execute(runs, default_parent, data, locks, shown and distributed.leads())


def _follow(runs: Sequence[RunOptions], default_parent: Path | None, locks: Path | None) -> None:
    deque(_execute(runs, default_parent, None, locks, False), maxlen=0)


def _execute(
    runs: Sequence[RunOptions],
    default_parent: Path | None,
    data: BenchmarkData | None,
    locks: Path | None,
    shown: bool,
) -> Iterator[Result]:
    started, first = time.perf_counter(), runs[0]
    kind = first.method_class()
    if first.reference and first.out and first.reference.resolve() == first.out.resolve():
        raise CambiumError("The reference needs a folder of its own.")
    out, seeds = first.out, [options.seed for options in runs]
    subfolders = [f"seed-{seed}" for seed in seeds] if len(runs) > 1 else [""]
    if out:
        distributed.led(partial(_folders_to_keep, out, subfolders, first.overwrite))
    listed = cache(partial(benchmark_data.list_images, first, shown))
    if data is None:
        listed()  # missing data is refused before any download
    for options, subfolder in zip(runs, subfolders, strict=True):
        model = Model(kind, **options.for_model())
        data = data or benchmark_data.prepare(listed(), options, model.engine.screen)
        benchmark = Benchmark(options, model, data, started)
        if len(set(distributed.gathered(identity(benchmark.settings)))) > 1:
            raise CambiumError(
                "The processes of this run have different settings, data or weights."
            )
        if out is None and default_parent:
            out = default_parent / _folder_name(benchmark.settings, seeds)
        folder = earlier = None
        if out:
            folder = RunFolder(inside(out, subfolder), benchmark.settings)
            kept = distributed.led(partial(_folders_to_keep, out, subfolders, options.overwrite))
            earlier = folder.finished() if subfolder in kept else None
        yield earlier or _run_in(folder, benchmark, options, data, subfolder, locks)
        if subfolder != subfolders[-1]:
            del model, benchmark
            machine.reset_peak_memory()
        started = time.perf_counter()


def _folders_to_keep(out: Path, subfolders: list[str], overwrite: bool) -> list[str]:
    """Returns the finished seeds of an unfinished command, and checks the others' folders."""
    finished = [name for name in subfolders if is_finished(out / name)]
    kept = [] if overwrite or finished == subfolders else finished
    for name in subfolders:
        if name not in kept:
            require_own_files(inside(out, name))
    return kept


def _run_in(
    folder: RunFolder | None,
    benchmark: Benchmark,
    options: RunOptions,
    data: BenchmarkData,
    subfolder: str,
    locks: Path | None,
) -> Result:
    """Claims the folder before any work, and runs the reference, the method and the baseline."""
    # A run that was stopped during its baseline has written everything else.
    written = None
    if folder and not options.overwrite:
        written = distributed.led(folder.finished_but_for_baseline)
    with folder.claimed(options.overwrite) if folder else nullcontext():
        if locks:
            benchmark.encode_in_turn(locks)
        if options.reference:
            before = time.perf_counter()
            benchmark.reference = _reference(
                inside(options.reference, subfolder), benchmark, options, data
            )
            machine.reset_peak_memory()
            benchmark.started += time.perf_counter() - before
        result = written or benchmark.run(folder)
        if options.frozen_baseline and baseline.is_lacking(result, benchmark.model):
            frozen = baseline.frozen_baseline(benchmark.model, benchmark.scenario, options)
            result = result.with_baseline(frozen)
            if folder and distributed.leads():
                folder.write_result(result)
    return result


def _reference(path: Path, run: Benchmark, options: RunOptions, data: BenchmarkData) -> Result:
    """The joint run in `path`. If there is none, it is made, with the method's way of training."""
    if not distributed.led(partial(is_finished, path)):
        own = run.settings["hyperparameters"]
        shared = {name: own[name] for name in NetMethod.Settings.model_fields if name in own}
        if options.scenario == "class" and shared.get("softmax") == "current":
            del shared["softmax"]  # classes of different stages would never meet
        model = Model(REFERENCE, **options.model_copy(update={"settings": shared}).for_model())
        log.warning("Running %s in %s first, as the reference.", REFERENCE, path)
        whole = options.model_copy(update={"boundaries": None, "blur": None, "test_every": None})
        joint = Benchmark(whole, model, data, time.perf_counter())
        folder = RunFolder(path, joint.settings)
        with folder.claimed(overwrite=False):
            joint.run(folder)
    reference = Result.read(path / RESULTS)
    theirs, ours = _protocol(reference.settings), _protocol(run.settings | {"method": REFERENCE})
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        raise CambiumError(
            f"The run in {path} is no reference for this one: it has another {some(differing)}."
        )
    return reference


def _protocol(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "method": settings["method"],
        "dataset": settings["data"]["fingerprint"],
        "backbone": settings["backbone"]["architecture"]["name"],
        "scenario": [settings["scenario"], settings.get("domains")],
        "class order": settings["class_order"],
        "list of stage sizes": settings["stage_sizes"],
    }


def _folder_name(settings: dict[str, Any], seeds: list[int]) -> str:
    data = re.sub(r"[^\w-]+", "-", Path(settings["data"]["name"]).stem)
    return f"{settings['method']}-{data}-{fingerprints.of_json([identity(settings), seeds])[:8]}"
