"""What a run measured: the content of `results.json`."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from cambium import metrics
from cambium.errors import CambiumError
from cambium.metrics import Evaluation, Percent
from cambium.store.documents import read_json

FORMAT = 2
FROZEN_BASELINE = "frozen baseline"


class Probe(BaseModel):
    """A test in the middle of a stage."""

    phase: str
    epoch: int
    update: int
    """Counted from the start of the stage."""
    top1: Percent
    per_class: list[Percent]


class Online(BaseModel):
    """Of the predictions that were made before each image was first learnt."""

    accuracy: Percent
    curve: list[float]
    """That accuracy in equal parts of the stage's first pass."""
    losses: dict[str, list[float]]
    """Each loss term in equal parts of the updates that had it."""


class Challenge(BaseModel):
    """The figures of the CVPR 2021 challenge. Performances are unweighted means over stages."""

    online: float
    final: float
    cpu_seconds: float
    score: float

    @classmethod
    def of(cls, stages: list["StageResult"]) -> Self | None:
        online = metrics.mean(stage.online.accuracy for stage in stages if stage.online)
        final, seconds = metrics.mean(stages[-1].by_stage), sum(s.cpu_seconds or 0 for s in stages)
        if online is None or final is None:
            return None
        score = metrics.challenge_score(
            online / 100, final / 100, seconds, metrics.SUPERVISED_SECONDS
        )
        return cls(online=online, final=final, cpu_seconds=seconds, score=score)


class StageResult(BaseModel):
    classes: list[str]
    """The new ones."""
    domain: str | None = None
    seen: int
    train_images: int
    test_images: int
    top1: Percent
    top5: Percent
    per_class_mean: Percent
    old: Percent
    new: Percent
    inter_task_confusion: Percent
    task_accuracy: Percent
    by_stage: list[Percent]
    per_class: list[Percent] = []
    """In the order in which the classes arrive."""
    during: list[Probe] = []
    online: Online | None = None
    forward_transfer: Percent = None
    intransigence: Percent = None
    other_heads: dict[str, Percent]
    """Top-1 of the method's further scores."""
    history: list[dict[str, Any]]
    reduced_micro_batch: int | None = None
    """The images per pass, if batches had to be split for lack of memory."""
    learn_seconds: float
    test_seconds: float
    cpu_seconds: float | None = None

    @classmethod
    def of(cls, evaluation: Evaluation, **facts: Any) -> Self:
        return cls.model_validate(vars(evaluation) | facts)


class Summary(BaseModel):
    average_accuracy: Percent
    final_accuracy: Percent

    @classmethod
    def of(cls, curve: Sequence[Percent]) -> Self:
        return cls(average_accuracy=metrics.mean(curve), final_accuracy=curve[-1])


class Baseline(Summary):
    """What the same backbone, view and stages give without any training."""

    method: str
    top1: list[Percent]
    """After each stage."""
    seconds: float
    """They are not part of the run's."""


class _Named(BaseModel):
    name: str


class _Data(_Named):
    fingerprint: str
    train_images: int
    test_images: int


class _Backbone(BaseModel):
    architecture: _Named
    fingerprint: str


class _Machine(BaseModel):
    cache: bool


class _Protocol(BaseModel):
    """The settings that readers of a result rely on."""

    method: str
    method_source: str | None
    hyperparameters: dict[str, Any]
    backbone: _Backbone
    view: dict[str, Any]
    precision: str
    data: _Data
    seed: int
    scenario: str
    class_order: list[str]
    stage_sizes: list[int] = Field(min_length=1)
    domains: list[str] = []
    machine: _Machine


class _Epoch(BaseModel):
    phase: str
    epoch: int
    losses: dict[str, float]


class Result(BaseModel):
    format: int = FORMAT
    average_accuracy: Percent
    final_accuracy: Percent
    forgetting: Percent
    forgetting_pilot: Percent
    backward_transfer: Percent
    forward_transfer: Percent = None
    intransigence: Percent = None
    inter_task_confusion: Percent
    per_class_mean: Percent
    other_heads: dict[str, Summary]
    frozen_baseline: Baseline | None = None
    challenge: Challenge | None = None
    seconds: float
    peak_memory_mb: float | None
    peak_gpu_memory_mb: float | None
    images_encoded: int
    parameters: int | None = None
    stored_bytes: int | None = None
    exemplars: int | None = None
    confusions: list[tuple[str, str, int]] = []
    """The most frequent mistakes at the end: the true class, the predicted one, and how often."""
    prompt_usage: list[list[float]] | None = None
    """For each stage's test images, each prompt's share of their choices at the end."""
    settings: dict[str, Any]
    stages: list[StageResult] = Field(min_length=1)
    accuracy_matrix: list[list[Percent]]
    """Square; None above the diagonal."""
    stage_confusion: list[list[int]]
    per_class: dict[str, Percent]
    folder: Path | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        _Protocol.model_validate(self.settings, strict=True)
        matrix = self.accuracy_matrix
        squares: list[list[Any]] = [matrix, *filter(None, [self.stage_confusion])]
        counts = {len(self.stages), *map(len, squares), *map(len, chain(*squares))}
        if self.frozen_baseline:
            counts.add(len(self.frozen_baseline.top1))
        if len(counts) > 1 or any(len(s.by_stage) != n for n, s in enumerate(self.stages, 1)):
            raise ValueError("its stages do not add up")
        for stage in self.stages:
            list(map(_Epoch.model_validate, stage.history))
        return self

    @classmethod
    def of(cls, stages: list[StageResult], last: Evaluation, **facts: Any) -> Self:
        matrix = [stage.by_stage for stage in stages]
        classes = [name for stage in stages for name in stage.classes]
        return cls(
            **Summary.of([stage.top1 for stage in stages]).model_dump(),
            forgetting=metrics.forgetting(matrix),
            forgetting_pilot=metrics.forgetting(matrix, including_last=True),
            backward_transfer=metrics.backward_transfer(matrix),
            forward_transfer=metrics.mean(stage.forward_transfer for stage in stages),
            inter_task_confusion=last.inter_task_confusion,
            per_class_mean=last.per_class_mean,
            other_heads={
                head: Summary.of([stage.other_heads.get(head) for stage in stages])
                for head in stages[-1].other_heads
            },
            challenge=Challenge.of(stages),
            stages=stages,
            accuracy_matrix=[[*row, *[None] * (len(stages) - len(row))] for row in matrix],
            stage_confusion=last.stage_confusion.tolist(),
            per_class=dict(zip(classes, last.per_class, strict=True)),
            **facts,
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(read_json(path), path)
        except (ValueError, KeyError, TypeError) as error:
            raise CambiumError(f"{path} is not a Cambium result.") from error

    @classmethod
    def parse(cls, content: dict[str, Any], path: Path) -> Self:
        if content["format"] > FORMAT:
            raise CambiumError(f"{path} has format {content['format']}. Upgrade Cambium.")
        return cls.model_validate(content | {"folder": path.parent})

    def other_curves(self) -> dict[str, list[Percent]]:
        """Top-1 after each stage, of the method's other scores and of the frozen baseline."""
        curves = {
            head: [stage.other_heads.get(head) for stage in self.stages]
            for head in self.other_heads
        }
        if self.frozen_baseline:
            curves[FROZEN_BASELINE] = self.frozen_baseline.top1
        return curves

    def with_baseline(self, baseline: Baseline) -> Self:
        return self.model_copy(update={"format": FORMAT, "frozen_baseline": baseline})

    def against(self, reference: "Result") -> Self:
        """With the intransigence of each stage in which the reference has trained."""
        stages = [
            own.model_copy(
                update={
                    "intransigence": metrics.difference(joint.new, own.new)
                    if joint.history
                    else None
                }
            )
            for own, joint in zip(self.stages, reference.stages, strict=True)
        ]
        overall = metrics.mean(stage.intransigence for stage in stages)
        return self.model_copy(update={"stages": stages, "intransigence": overall})

    def to_json(self, indent: int | None = 1) -> str:
        return json.dumps(self.model_dump(), indent=indent, allow_nan=False)
