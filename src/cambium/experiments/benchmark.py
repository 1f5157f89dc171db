"""A benchmark: learn stage by stage, and after each test on all that has been seen."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import cambium
from cambium import progress
from cambium.data.images import ImageSet
from cambium.data.stage import Plan
from cambium.encoders.image import Pretrained
from cambium.engine import distributed, randomness
from cambium.engine.core import Callback
from cambium.experiments import machine
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.callbacks import (
    OnlineScorer,
    PeriodicEvaluator,
    TensorBoardLogger,
    summary_writer_class,
)
from cambium.experiments.evaluation import (
    ForwardTransfer,
    StageEvaluation,
    confusions,
    evaluate_stage,
    prompt_usage,
)
from cambium.experiments.options import RunOptions
from cambium.experiments.results import OnlineScores, Result, StageResult
from cambium.experiments.run_dir import BOARD, MODEL, BenchmarkDir
from cambium.experiments.scenarios import build_scenario
from cambium.methods.base import registry
from cambium.methods.base.method import Method
from cambium.model.io import reopen
from cambium.model.model import Model
from cambium.parts.memory import ImageMemory, Reservoir
from cambium.store import fingerprints
from cambium.store.files import holding_lock

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 5  # less work than this is cheaper to repeat than to save
BYTES_A_SECOND = 2e7  # a further second for so much state, which takes a tenth of that to write
USUAL_BATCH = 32  # in a stream, for methods that have no batch size of their own


class Benchmark:
    """One model on one scenario. `started` is the moment from which the run's time counts."""

    def __init__(
        self, options: RunOptions, model: Model, data: BenchmarkData, started: float
    ) -> None:
        self.options = options
        self.model = model
        self.started = started
        self.reference: Result | None = None
        model.settle_decoding(data.train)
        method, engine = model.method, model.engine
        self.scenario = build_scenario(options, data, engine.view)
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

    def run(self, folder: BenchmarkDir | None) -> Result:
        """Run the stages that the folder's checkpoint lacks, and write the results there."""
        stages = self._resume(folder) if folder else []
        distributed.all_gather(None)  # all have read the checkpoint before the first replaces it
        written = folder if distributed.is_main_process() else None
        earlier_seconds = sum(stage.learn_seconds + stage.test_seconds for stage in stages)
        last_test = self._run_stages(stages, written)
        method, engine = self.model.method, self.model.engine
        memories = [part for part in method.modules() if isinstance(part, ImageMemory | Reservoir)]
        result = Result.of(
            stages,
            last_test.evaluation,
            settings=self.settings,
            seconds=earlier_seconds + time.perf_counter() - self.started,
            peak_memory_mb=machine.peak_memory_mb(),
            peak_gpu_memory_mb=machine.peak_gpu_memory_mb(engine.device),
            images_encoded=engine.features.encoded,
            parameters=sum(parameter.numel() for parameter in method.parameters()),
            stored_bytes=_stored_bytes(method),
            exemplars=sum(map(len, memories)),
            confusions=confusions(self.scenario, last_test.predicted),
            prompt_usage=prompt_usage(self.model, self.scenario),
            folder=folder.path if folder else None,
        )
        if self.reference:
            result = result.against(self.reference)
        if written:
            self.model.read_options = self.options.for_reading()
            written.finish(self.model, result, self.scenario.test, last_test)
        return result

    def encode_in_turn(self, locks: Path) -> None:
        """Fill the cache while other runs that need the same features wait for them."""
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
        with holding_lock(locks / key[:16]) if distributed.is_main_process() else nullcontext():
            distributed.all_gather(None)
            self.started += time.perf_counter() - asked
            for images in filter(len, chain(map(scenario.train, stages), [scenario.test])):
                for encoder in encoders:
                    engine.features(images.with_view(engine.view), encoder)

    def _resume(self, folder: BenchmarkDir) -> list[StageResult]:
        stages = folder.stages_done()
        if stages:
            self.model = reopen(folder.checkpoint / MODEL, self.model)
            log.warning("Resuming after stage %d of %d.", len(stages), len(self.scenario.totals))
        return stages

    def _run_stages(
        self, stages: list[StageResult], written: BenchmarkDir | None
    ) -> StageEvaluation:
        """Append the result of each remaining stage to `stages`, and return the last test."""
        model, scenario = self.model, self.scenario
        transfer = ForwardTransfer(model, scenario)
        evaluator = PeriodicEvaluator(model, scenario, self.options.test_every)
        writer = None
        if written and self.options.tensorboard:
            writer = summary_writer_class()(str(written.path / BOARD))
        images_left = scenario.train_images - sum(stage.train_images for stage in stages)
        unsaved_seconds = 0.0
        with (
            progress.bar("Whole run", images_left, model.engine.progress) as advance,
            closing(writer) if writer else nullcontext(),
        ):
            for index in range(len(stages), len(scenario.totals)):
                is_last = index + 1 == len(scenario.totals)
                loggers = [TensorBoardLogger(writer, index)] if writer else []
                calibrates = is_last and bool(written)
                stage, test = self._run_stage(index, transfer, evaluator, loggers, calibrates)
                stages.append(stage)
                for logger in loggers:
                    logger.log_result(stage)
                advance(stage.train_images)
                unsaved_seconds += stage.learn_seconds
                if written and not is_last and self._is_worth_saving(stage, unsaved_seconds):
                    written.save_stage(model, stages)
                    unsaved_seconds = 0.0
        return test

    def _is_worth_saving(self, stage: StageResult, unsaved_seconds: float) -> bool:
        if stage.history and self.model.engine.backbone.pretrained:
            return True
        cost = CHECKPOINT_SECONDS + _stored_bytes(self.model.method) / BYTES_A_SECOND
        return unsaved_seconds > cost

    def _run_stage(
        self,
        index: int,
        transfer: ForwardTransfer,
        evaluator: PeriodicEvaluator,
        loggers: Sequence[Callback],
        calibrates: bool,
    ) -> tuple[StageResult, StageEvaluation]:
        """Train and test one stage. Calibrating for confidences is not on the run's clock."""
        model, scenario = self.model, self.scenario
        known, total = [0, *scenario.totals][index : index + 2]
        images = scenario.train(index).with_view(model.engine.view)
        start, cpu_start = time.perf_counter(), time.process_time()
        forward_transfer = transfer.before_stage(index)
        training_start = time.perf_counter()
        online = self.train_stage(index, images, evaluator, loggers)
        model.engine.features.release(images)
        training_end = time.perf_counter()
        cpu_seconds = time.process_time() - cpu_start
        calibration = model.calibration if calibrates else None
        test_start, cpu_start = time.perf_counter(), time.process_time()
        self.started += test_start - training_end
        test = evaluate_stage(model, scenario, index, calibration)
        test_seconds = training_start - start + time.perf_counter() - test_start
        stage = StageResult.of(
            test.evaluation,
            classes=scenario.classes[known:total],
            domain=scenario.domains and scenario.domains[index],
            seen=total,
            train_images=len(images),
            test_images=len(test.predicted),
            during=evaluator.probes,
            online=online,
            forward_transfer=forward_transfer,
            other_heads=test.other_heads,
            history=model.engine.history.of_stage(),
            reduced_micro_batch=model.engine.history.reduced_micro_batch,
            learn_seconds=training_end - training_start - evaluator.seconds,
            test_seconds=test_seconds + evaluator.seconds,
            cpu_seconds=cpu_seconds + time.process_time() - cpu_start,
        )
        return stage, test

    def train_stage(
        self,
        index: int,
        images: ImageSet,
        evaluator: PeriodicEvaluator,
        loggers: Sequence[Callback],
    ) -> OnlineScores | None:
        """Give the model one stage, whole or as a stream. Return its online scores, if asked."""
        model, boundaries = self.model, self.options.boundaries
        whole_stage = not boundaries or (
            boundaries == "given" and "online-scoring" in model.method.offers
        )
        scorer = OnlineScorer(model, self.scenario, images, whole_stage) if boundaries else None
        callbacks = [*loggers, scorer] if scorer else [*loggers]
        evaluator.start_stage(index)
        model.engine.history.clear()
        if whole_stage:
            model.learn_stage(images, [*callbacks, evaluator] if evaluator.every else callbacks)
        elif len(images):
            if model.method.feature_head is not None:
                model.method.encode(images)  # frozen features are far quicker in one go
            epochs = self._stream_order(index, len(images))
            for epoch in model.learn_stream(model.stream_loader(images), epochs, callbacks):
                evaluator.count_update("stream", epoch, in_stream=True)
        return scorer.result() if scorer else None

    def _stream_order(self, index: int, count: int) -> list[list[np.ndarray]]:
        """Return the rows of each batch of each epoch. A blurred stage is in order already."""
        settings = self.model.method.settings
        batch_size = getattr(settings, "batch_size", USUAL_BATCH)
        epochs = []
        for epoch in range(getattr(settings, "epochs", 1)):
            order = np.arange(count)
            if epoch or self.options.boundaries != "blurred":
                randomness.generator(self.options.seed, "stream", index, epoch).shuffle(order)
            epochs.append(np.split(order, range(batch_size, count, batch_size)))
        return epochs


def _stored_bytes(method: Method) -> int:
    """Return the size of all of a method's state, exemplars included."""
    return sum(tensor.nbytes for tensor in method.state_dict().values())
