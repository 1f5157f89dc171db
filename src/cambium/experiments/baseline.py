"""The frozen baseline of a trained run: what its backbone gives without any training."""

import time

from cambium.experiments.examining import examine
from cambium.experiments.options import RunOptions
from cambium.experiments.results import Baseline, Result, Summary
from cambium.experiments.scenario import Scenario
from cambium.methods import registry
from cambium.model.model import Model

METHOD = "simplecil"


def is_lacking(result: Result, model: Model) -> bool:
    """Whether the run trained on a pre-trained backbone, and has no baseline yet."""
    trained = bool(result.parameters) or any(stage.history for stage in result.stages)
    return trained and model.engine.backbone.pretrained and result.frozen_baseline is None


def frozen_baseline(trained: Model, scenario: Scenario, options: RunOptions) -> Baseline:
    """Learns and tests the scenario's stages with class means of the backbone's own features."""
    started = time.perf_counter()
    engine = options.engine(trained.engine.backbone, trained.engine.view, options.seed)
    model = Model.from_engine(engine, registry.by_name(METHOD), {}, options.precision)
    curve = []
    for index in range(len(scenario.totals)):
        if len(images := scenario.train(index)):
            model.learn_stage(images)
            engine.features.release(images)
        curve.append(examine(model, scenario, index).evaluation.top1)
    seconds = time.perf_counter() - started
    return Baseline(**dict(Summary.of(curve)), method=METHOD, top1=curve, seconds=seconds)
