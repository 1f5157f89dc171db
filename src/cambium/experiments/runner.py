"""A benchmark: learn stage by stage, and after each test on all classes seen."""

import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cambium
from cambium import metrics, progress
from cambium.data.images import ImageSet
from cambium.data.stage import Plan
from cambium.errors import CambiumError
from cambium.experiments import benchmark_data, machine, scenario
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.configs import one_per_seed
from cambium.experiments.options import RunOptions
from cambium.experiments.results import Result, StageResult
from cambium.experiments.run_folder import MODEL, RunFolder, identity, is_finished
from cambium.methods import registry
from cambium.methods.base import Scores
from cambium.model import Model
from cambium.model.loading import reopen
from cambium.store import fingerprints

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 5  # a quicker stage without training is cheaper to repeat than to save


def run(config: str | os.PathLike[str] | None = None, **options: Any) -> Result:
    """Runs one benchmark. The options are the fields of `RunOptions`, and override the config."""
    runs = one_per_seed(config, options)
    if len(runs) > 1:
        raise CambiumError("`run` takes one seed; `cambium.run_seeds` takes several.")
    return next(execute(runs))


def run_seeds(config: str | os.PathLike[str] | None = None, **options: Any) -> list[Result]:
    """`run` for each of a list of seeds, each in a subfolder of `out`."""
    return list(execute(one_per_seed(config, options)))


def execute(runs: Sequence[RunOptions], default_parent: Path | None = None) -> Iterator[Result]:
    """Runs that differ only in their seed. Without `out`, they get a folder in `default_parent`."""
    started, first = time.perf_counter(), runs[0]
    kind = first.method_class()
    listed = benchmark_data.list_images(first)
    data, out, seeds = None, first.out, [options.seed for options in runs]
    subfolders = [f"seed-{seed}" for seed in seeds] if len(runs) > 1 else [""]
    for options, subfolder in zip(runs, subfolders, strict=True):
        model = Model(kind, **options.for_model())
        data = data or benchmark_data.prepare(listed, options, model.engine.screen)
        benchmark = _Benchmark(options, model, data, started)
        if out is None and default_parent:
            out = default_parent / _folder_name(benchmark.settings, seeds)
        if out is None:
            yield benchmark.run(None)
        else:
            folder = RunFolder(out / subfolder, benchmark.settings)
            resuming = not all(is_finished(out / name) for name in subfolders)
            with folder.claimed(options.overwrite):
                earlier = folder.finished() if resuming and not options.overwrite else None
                result = earlier or benchmark.run(folder)
            yield result
        started = time.perf_counter()


class _Benchmark:
    def __init__(
        self, options: RunOptions, model: Model, data: BenchmarkData, started: float
    ) -> None:
        self.model, self.started = model, started
        order = list(data.train.classes)
        if options.class_order:
            order = scenario.explicit_order(order, options.class_order)
        elif options.shuffle:
            order = scenario.pilot_order(order, options.seed)
        sizes = scenario.stage_sizes(
            len(order), options.init_cls, options.increment, options.stage_sizes
        )
        self.totals = list(accumulate(sizes))
        chosen = np.flatnonzero(np.isin(data.train.classes, order))
        self.train = data.train.of_classes(chosen).numbered_as(order)
        self.test = data.test.of_classes(chosen).numbered_as(order)
        if not len(self.test):
            raise CambiumError("None of the classes in the class order has a test image.")
        model.plan = Plan(len(sizes), len(order))
        method, engine = model.method, model.engine
        self.settings = {
            "cambium": cambium.__version__,
            "method": method.name,
            "method_source": registry.source_fingerprint(type(method)),
            "hyperparameters": method.settings.model_dump(mode="json"),
            "backbone": engine.backbone.description.model_dump(mode="json"),
            "view": engine.view.model_dump(mode="json"),
            "precision": engine.hardware.precision,
            "data": data.description,
            "scenario": options.scenario,
            "seed": options.seed,
            "class_order": order,
            "stage_sizes": sizes,
            "machine": machine.describe(engine),
        }

    def run(self, folder: RunFolder | None) -> Result:
        stages = self._resume(folder) if folder else []
        earlier_seconds = sum(stage.learn_seconds + stage.test_seconds for stage in stages)
        engine = self.model.engine
        left = len(self.train) - sum(stage.train_images for stage in stages)
        with progress.bar("Whole run", left, engine.progress) as advance:
            while True:
                stage, evaluation, scores = self._stage(len(stages))
                stages.append(stage)
                advance(stage.train_images)
                if len(stages) == len(self.totals):
                    break
                if folder and (stage.history or stage.learn_seconds > CHECKPOINT_SECONDS):
                    folder.save_stage(self.model, stages)
        result = Result.of(
            stages,
            evaluation,
            settings=self.settings,
            seconds=earlier_seconds + time.perf_counter() - self.started,
            peak_memory_mb=machine.peak_memory_mb(),
            peak_gpu_memory_mb=machine.peak_gpu_memory_mb(engine.device),
            images_encoded=engine.features.encoded,
            folder=folder.path if folder else None,
        )
        if folder:
            folder.finish(self.model, result, self.test, scores)
        return result

    def _resume(self, folder: RunFolder) -> list[StageResult]:
        stages = folder.stages_done()
        if stages:
            self.model = reopen(folder.checkpoint / MODEL, self.model)
            log.warning("Resuming after stage %d of %d.", len(self.model.totals), len(self.totals))
        return stages[: len(self.model.totals)]

    def _stage(self, index: int) -> tuple[StageResult, metrics.Evaluation, Tensor]:
        model, totals = self.model, self.totals[: index + 1]
        known, total = len(model.classes), totals[-1]
        train, test = self.train.of_classes(range(known, total)), self.test.of_classes(range(total))
        start = time.perf_counter()
        model.learn_stage(train)
        learnt = time.perf_counter()
        heads = _all_scores(model, test) if len(test) else {"head": torch.empty(0, total)}
        evaluations = {
            head: metrics.evaluate(scores.numpy(), test.labels, totals)
            for head, scores in heads.items()
        }
        main, *others = heads
        stage = StageResult.of(
            evaluations[main],
            classes=model.classes[known:],
            seen=total,
            train_images=len(train),
            test_images=len(test),
            other_heads={head: evaluations[head].top1 for head in others},
            history=model.engine.history.of_stage(index),
            learn_seconds=learnt - start,
            test_seconds=time.perf_counter() - learnt,
        )
        return stage, evaluations[main], heads[main]


def _all_scores(model: Model, test: ImageSet) -> Scores:
    by_class = np.argsort(test.labels, kind="stable")
    unlabelled = ImageSet.unlabelled(test.subset(by_class).sources).with_view(model.engine.view)
    scores, pooled = model.scores(test), model.method.pooled_scores(unlabelled)
    return scores | {name: values[np.argsort(by_class)] for name, values in pooled.items()}


def _folder_name(settings: dict[str, Any], seeds: list[int]) -> str:
    data = re.sub(r"[^\w-]+", "-", Path(settings["data"]["name"]).stem)
    return f"{settings['method']}-{data}-{fingerprints.of_json([identity(settings), seeds])[:8]}"
