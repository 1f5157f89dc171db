"""Running a benchmark from options: for each seed its reference, its method and its baseline."""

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
from cambium.experiments import benchmark_data, machine
from cambium.experiments.benchmark import Benchmark
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.configs import one_per_seed
from cambium.experiments.evaluation import evaluate_stage
from cambium.experiments.options import RunOptions
from cambium.experiments.processes import on_devices
from cambium.experiments.results import RESULTS, Baseline, Result, Summary
from cambium.experiments.run_dir import BenchmarkDir
from cambium.methods.base import registry
from cambium.methods.base.finetune import NetMethod
from cambium.model.model import Model
from cambium.store import fingerprints
from cambium.store.files import inside

log = logging.getLogger(__name__)

REFERENCE = "joint"
BASELINE = "simplecil"


def run(config: str | os.PathLike[str] | None = None, **options: Any) -> Result:
    """Run one benchmark: learn a dataset stage by stage, and test after each stage.

    Args:
        config: A recipe in TOML, or one of PILOT's JSON configs.
        **options: Fields of `RunOptions`, such as `method`, `data`, `increment` and `out`. They
            override the config.

    Returns:
        The accuracies after every stage, with the run's settings and costs.

    Example:
        ```python
        result = cambium.run(method="simplecil", data="digits", increment=2)
        print(result.final_accuracy)
        ```
    """
    runs = one_per_seed(config, options)
    if len(runs) > 1:
        raise CambiumError("`run` takes one seed; `cambium.run_seeds` takes several.")
    (result,) = execute(runs, shown=runs[0].progress)
    return result


def run_seeds(config: str | os.PathLike[str] | None = None, **options: Any) -> list[Result]:
    """Run a benchmark once for each of several seeds, each in a subfolder of `out`.

    Args:
        config: As for `run`.
        **options: As for `run`, with a list for `seed`.

    Returns:
        One result for each seed, in the order given.

    Example:
        ```python
        results = cambium.run_seeds(method="simplecil", data="digits", seed=[1, 2, 3])
        print([result.final_accuracy for result in results])
        ```
    """
    runs = one_per_seed(config, options)
    return list(execute(runs, shown=runs[0].progress))


def execute(
    runs: Sequence[RunOptions],
    default_parent: Path | None = None,
    data: BenchmarkData | None = None,
    locks: Path | None = None,
    shown: bool = False,
) -> Iterator[Result]:
    """Carry out runs that differ only in their seed, and yield their results.

    Without `out`, they get a folder in `default_parent`.
    `data` spares reading it again. Runs with the same `locks` take turns to encode it.
    `shown` prints what was found in the data.
    """
    runs[0].method_class()  # before any other process is started
    with on_devices(runs[0].device, partial(_follow, runs, default_parent, locks)):
        yield from _execute(
            runs, default_parent, data, locks, shown and distributed.is_main_process()
        )


def _follow(runs: Sequence[RunOptions], default_parent: Path | None, locks: Path | None) -> None:
    """Take the same steps as the main process, on another device."""
    deque(_execute(runs, default_parent, None, locks, False), maxlen=0)


def _execute(
    runs: Sequence[RunOptions],
    default_parent: Path | None,
    data: BenchmarkData | None,
    locks: Path | None,
    shown: bool,
) -> Iterator[Result]:
    started = time.perf_counter()
    first = runs[0]
    method_class = first.method_class()
    if first.reference and first.out and first.reference.resolve() == first.out.resolve():
        raise CambiumError("The reference needs a folder of its own.")
    out = first.out
    seeds = [options.seed for options in runs]
    subfolders = [f"seed-{seed}" for seed in seeds] if len(runs) > 1 else [""]
    if out:
        distributed.on_main_process(partial(_folders_to_keep, out, subfolders, first.overwrite))
    listed = cache(partial(benchmark_data.list_images, first, shown))
    if data is None:
        listed()  # missing data is refused before any download
    for options, subfolder in zip(runs, subfolders, strict=True):
        model = Model(method_class, **options.for_model())
        data = data or benchmark_data.prepare(listed(), options, model.engine.validator)
        benchmark = Benchmark(options, model, data, started)
        identity = BenchmarkDir.identity_of(benchmark.settings)
        if len(set(distributed.all_gather(identity))) > 1:
            raise CambiumError(
                "The processes of this run have different settings, data or weights."
            )
        if out is None and default_parent:
            out = default_parent / _folder_name(benchmark.settings, identity, seeds)
        folder = earlier = None
        if out:
            folder = BenchmarkDir(inside(out, subfolder), identity)
            kept = distributed.on_main_process(
                partial(_folders_to_keep, out, subfolders, options.overwrite)
            )
            earlier = folder.earlier_result() if subfolder in kept else None
        yield earlier or _run_in(folder, benchmark, options, data, subfolder, locks)
        if subfolder != subfolders[-1]:
            del model, benchmark
            machine.reset_peak_memory()
        started = time.perf_counter()


def _folders_to_keep(out: Path, subfolders: list[str], overwrite: bool) -> list[str]:
    """Return the finished seeds of an unfinished command, and check the others' folders."""
    finished = [name for name in subfolders if BenchmarkDir(out / name).is_finished()]
    kept = [] if overwrite or finished == subfolders else finished
    for name in subfolders:
        if name not in kept:
            BenchmarkDir(inside(out, name)).require_own_files()
    return kept


def _run_in(
    folder: BenchmarkDir | None,
    benchmark: Benchmark,
    options: RunOptions,
    data: BenchmarkData,
    subfolder: str,
    locks: Path | None,
) -> Result:
    """Claim the folder before any work, and run the reference, the method and the baseline."""
    # A run that was stopped during its baseline has written everything else.
    written = None
    if folder and not options.overwrite:
        written = distributed.on_main_process(folder.result_without_baseline)
    with folder.running(options.overwrite) if folder else nullcontext():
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
        if options.frozen_baseline and _lacks_baseline(result, benchmark.model):
            result = result.with_baseline(_frozen_baseline(benchmark))
            if folder and distributed.is_main_process():
                folder.write_result(result)
    return result


def _lacks_baseline(result: Result, model: Model) -> bool:
    """Return whether the run trained on a pre-trained backbone, and has no baseline yet."""
    trained = bool(result.parameters) or any(stage.history for stage in result.stages)
    return trained and model.engine.backbone.pretrained and result.frozen_baseline is None


def _frozen_baseline(benchmark: Benchmark) -> Baseline:
    """Learn and test the same stages with class means of the untouched backbone's features."""
    started = time.perf_counter()
    options, scenario, trained = benchmark.options, benchmark.scenario, benchmark.model
    engine = options.engine(trained.engine.backbone, trained.engine.view, options.seed)
    model = Model.from_engine(engine, registry.by_name(BASELINE), {}, options.precision)
    curve = []
    for index in range(len(scenario.totals)):
        if len(images := scenario.train(index)):
            model.learn_stage(images)
            engine.features.release(images)
        curve.append(evaluate_stage(model, scenario, index).evaluation.top1)
    seconds = time.perf_counter() - started
    return Baseline(**dict(Summary.of(curve)), method=BASELINE, top1=curve, seconds=seconds)


def _reference(path: Path, run: Benchmark, options: RunOptions, data: BenchmarkData) -> Result:
    """Return the joint run in `path`. If there is none, make it, training as the method does."""
    if not distributed.on_main_process(BenchmarkDir(path).is_finished):
        given = run.settings["hyperparameters"]
        shared = {name: given[name] for name in NetMethod.Settings.model_fields if name in given}
        if options.scenario == "class" and shared.get("softmax") == "current":
            del shared["softmax"]  # classes of different stages would never meet
        model = Model(REFERENCE, **options.model_copy(update={"settings": shared}).for_model())
        log.warning("Running %s in %s first, as the reference.", REFERENCE, path)
        whole = options.model_copy(update={"boundaries": None, "blur": None, "test_every": None})
        joint = Benchmark(whole, model, data, time.perf_counter())
        folder = BenchmarkDir(path, BenchmarkDir.identity_of(joint.settings))
        with folder.running(overwrite=False):
            joint.run(folder)
    reference = Result.read(path / RESULTS)
    theirs = _protocol(reference.settings)
    ours = _protocol(run.settings | {"method": REFERENCE})
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        raise CambiumError(
            f"The run in {path} is no reference for this one: it has another {some(differing)}."
        )
    return reference


def _protocol(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in which a reference must agree with a run."""
    return {
        "method": settings["method"],
        "dataset": settings["data"]["fingerprint"],
        "backbone": settings["backbone"]["architecture"]["name"],
        "scenario": [settings["scenario"], settings.get("domains")],
        "class order": settings["class_order"],
        "list of stage sizes": settings["stage_sizes"],
    }


def _folder_name(settings: dict[str, Any], identity: str, seeds: list[int]) -> str:
    data = re.sub(r"[^\w-]+", "-", Path(settings["data"]["name"]).stem)
    return f"{settings['method']}-{data}-{fingerprints.of_json([identity, seeds])[:8]}"
