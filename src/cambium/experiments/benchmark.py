"""A benchmark: learn stage by stage, and after each test on all that has been seen."""

import logging
import time
from collections import Counter
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import cambium
from cambium import progress
from cambium.data.images import ImageSet
from cambium.data.stage import Plan
from cambium.engine import distributed
from cambium.engine.encoding import Pretrained
from cambium.experiments import costs, machine, staging
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.board import Board
from cambium.experiments.examining import Examination, examine
from cambium.experiments.options import RunOptions
from cambium.experiments.probing import Prober
from cambium.experiments.results import Result, StageResult
from cambium.experiments.run_folder import BOARD, MODEL, RunFolder
from cambium.experiments.teaching import Lesson
from cambium.methods import registry
from cambium.model.io import reopen
from cambium.model.model import Model
from cambium.store import fingerprints
from cambium.store.files import holding_lock

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 5  # less work than this is cheaper to repeat than to save
BYTES_A_SECOND = 2e7  # a further second for so much state, which takes a tenth of that to write
CONFUSIONS = 100  # the most frequent ones are recorded


class Benchmark:
    def __init__(
        self, options: RunOptions, model: Model, data: BenchmarkData, started: float
    ) -> None:
        self.model, self.started, self.test_every = model, started, options.test_every
        self.boundaries, self.tensorboard = options.boundaries, options.tensorboard
        self.reference: Result | None = None
        self.read_options = options.for_reading()
        method, engine = model.method, model.engine
        model.settle_decoding(data.train)
        self.scenario = staging.build(options, data, engine.view)
        model.plan = Plan(len(self.scenario.totals), len(self.scenario.classes))
        self.settings: dict[str, Any] = {
            "cambium": cambium.__version__,
            "method": method.name,
            "method_source": registry.source_fingerprint(type(method)),
            "hyperparameters": method.settings.model_dump(mode="json"),
            "backbone": engine.backbone.description.model_dump(mode="json"),
            "view": engine.view.model_dump(mode="json"),
            "precision": engine.hardware.precision,
            "data": data.description,
            "seed": options.seed,
            **self.scenario.description(),
            **options.model_dump(include={"boundaries", "blur"}, exclude_none=True),
            "machine": machine.describe(engine),
        }

    def run(self, folder: RunFolder | None) -> Result:
        stages, scenario = self._resume(folder) if folder else [], self.scenario
        distributed.gathered(None)  # all have read the checkpoint before the first replaces it
        written = folder if distributed.leads() else None
        earlier_seconds = sum(stage.learn_seconds + stage.test_seconds for stage in stages)
        engine, prober = self.model.engine, Prober(self.model, scenario, self.test_every)
        left, unsaved = scenario.train_images - sum(stage.train_images for stage in stages), 0.0
        logs = written.path / BOARD if written and self.tensorboard else None
        with (
            progress.bar("Whole run", left, engine.progress) as advance,
            closing(Board(logs)) as board,
        ):
            while True:
                is_last = len(stages) + 1 == len(scenario.totals)
                stage, found = self._stage(len(stages), prober, board, is_last and bool(written))
                stages.append(stage)
                board.add_stage(len(stages), stage)
                advance(stage.train_images)
                if is_last:
                    break
                unsaved += stage.learn_seconds
                trained = stage.history and engine.backbone.pretrained
                costly = CHECKPOINT_SECONDS + costs.stored_bytes(self.model.method) / BYTES_A_SECOND
                if written and (trained or unsaved > costly):
                    written.save_stage(self.model, stages)
                    unsaved = 0.0
        method = self.model.method
        result = Result.of(
            stages,
            found.evaluation,
            settings=self.settings,
            seconds=earlier_seconds + time.perf_counter() - self.started,
            peak_memory_mb=machine.peak_memory_mb(),
            peak_gpu_memory_mb=machine.peak_gpu_memory_mb(engine.device),
            images_encoded=engine.features.encoded,
            parameters=costs.parameters(method),
            stored_bytes=costs.stored_bytes(method),
            exemplars=costs.exemplars(method),
            confusions=self._confusions(found.predicted),
            prompt_usage=self._prompt_usage(),
            folder=folder.path if folder else None,
        )
        result = result.against(self.reference) if self.reference else result
        if written:
            self.model.read_options = self.read_options
            written.finish(self.model, result, scenario.test, found)
        return result

    def encode_in_turn(self, locks: Path) -> None:
        """Fills the cache while other runs that need the same features wait for them."""
        engine, method, scenario = self.model.engine, self.model.method, self.scenario
        encoders = [each for each in method.encoders().values() if isinstance(each, Pretrained)]
        if not (encoders and engine.features.on_disk and engine.backbone.pretrained):
            return
        shared = [self.settings[name] for name in ("backbone", "precision")]
        key = fingerprints.of_json(
            [shared, engine.view.identity(), self.settings["data"]["fingerprint"]]
        )
        # A method that reads pixels trains on augmented images, which no cache holds.
        stages = range(0 if method.reads_pixels else len(scenario.totals))
        locks.mkdir(parents=True, exist_ok=True)
        asked = time.perf_counter()
        with holding_lock(locks / key[:16]) if distributed.leads() else nullcontext():
            distributed.gathered(None)
            self.started += time.perf_counter() - asked
            for images in filter(len, chain(map(scenario.train, stages), [scenario.test])):
                for encoder in encoders:
                    engine.features(images.with_view(engine.view), encoder)

    def _confusions(self, predicted: np.ndarray) -> list[tuple[str, str, int]]:
        names, labels = self.scenario.classes, self.scenario.test.labels.tolist()
        pairs = zip(labels, predicted.tolist(), strict=True)
        wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
        return [(names[a], names[b], count) for (a, b), count in wrong.most_common(CONFUSIONS)]

    def _prompt_usage(self) -> list[list[float]] | None:
        test = ImageSet.unlabelled(self.scenario.test.sources).with_view(self.model.engine.view)
        if (weights := self.model.method.prompt_weights(test)) is None:
            return None
        sums = torch.zeros(len(self.scenario.totals), weights.shape[1])
        sums.index_add_(0, torch.tensor(self.scenario.test_stages), weights)
        return (100 * F.normalize(sums, p=1)).tolist()

    def _resume(self, folder: RunFolder) -> list[StageResult]:
        stages = folder.stages_done()
        if stages:
            self.model = reopen(folder.checkpoint / MODEL, self.model)
            log.warning("Resuming after stage %d of %d.", len(stages), len(self.scenario.totals))
        return stages

    def _stage(
        self, index: int, prober: Prober, board: Board, for_saving: bool
    ) -> tuple[StageResult, Examination]:
        """`for_saving` also gives confidences. Calibrating for them is not on the run's clock."""
        model, scenario = self.model, self.scenario
        known, total = [0, *scenario.totals][index : index + 2]
        lesson = Lesson(prober, index, self.boundaries, board)
        start, cpu_start = time.perf_counter(), time.process_time()
        forward_transfer = prober.forward_transfer(index)
        before = time.perf_counter()
        online = lesson.give()
        model.engine.features.release(lesson.images)
        learnt, cpu_seconds = time.perf_counter(), time.process_time() - cpu_start
        calibration = model.calibration if for_saving else None
        resumed, cpu_start = time.perf_counter(), time.process_time()
        self.started += resumed - learnt
        found = examine(model, scenario, index, calibration)
        stage = StageResult.of(
            found.evaluation,
            classes=scenario.classes[known:total],
            domain=scenario.domains and scenario.domains[index],
            seen=total,
            train_images=len(lesson.images),
            test_images=len(found.predicted),
            during=prober.probes,
            online=online,
            forward_transfer=forward_transfer,
            other_heads=found.other_heads,
            history=model.engine.history.of_stage(),
            reduced_micro_batch=model.engine.history.reduced_micro_batch,
            learn_seconds=learnt - before - prober.seconds,
            test_seconds=before - start + prober.seconds + time.perf_counter() - resumed,
            cpu_seconds=cpu_seconds + time.process_time() - cpu_start,
        )
        return stage, found
