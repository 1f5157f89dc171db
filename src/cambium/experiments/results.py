"""The results of a benchmark run: the content of `results.json`, and the challenge's score."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from cambium import metrics
from cambium.data.read_options import flag
from cambium.errors import CambiumError
from cambium.metrics import Accuracies, Percent
from cambium.store.documents import read_json

FORMAT = 2
RESULTS = "results.json"
FROZEN_BASELINE = "frozen baseline"


class Probe(BaseModel):
    """A test in the middle of a stage."""

    phase: str
    epoch: int
    update: int
    """The updates since the start of the stage."""
    top1: Percent
    per_class: list[Percent]


class OnlineScores(BaseModel):
    """The predictions that were made before each image was first learnt, and the losses."""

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
        """Return the figures of a run, or None if it did not score its batches online."""
        online = metrics.mean(stage.online.accuracy for stage in stages if stage.online)
        final = metrics.mean(stages[-1].by_stage)
        seconds = sum(stage.cpu_seconds or 0 for stage in stages)
        if online is None or final is None:
            return None
        score = metrics.challenge_score(
            online / 100, final / 100, seconds, metrics.SUPERVISED_SECONDS
        )
        return cls(online=online, final=final, cpu_seconds=seconds, score=score)


class StageResult(BaseModel):
    """What was measured in one stage. Accuracies are in percent; see docs/metrics.md."""

    classes: list[str]
    """The classes that are new in this stage."""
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
    """Each class's accuracy, in the order in which the classes arrive."""
    during: list[Probe] = []
    online: OnlineScores | None = None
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
    def of(cls, evaluation: Accuracies, **facts: Any) -> Self:
        return cls.model_validate(vars(evaluation) | facts)


class Summary(BaseModel):
    """The average and the last value of an accuracy curve."""

    average_accuracy: Percent
    final_accuracy: Percent

    @classmethod
    def of(cls, curve: Sequence[Percent]) -> Self:
        return cls(average_accuracy=metrics.mean(curve), final_accuracy=curve[-1])


class Baseline(Summary):
    """What the same backbone, view and stages give without any training."""

    method: str
    top1: list[Percent]
    """Top-1 accuracy after each stage."""
    seconds: float
    """The baseline's time, which is not part of the run's."""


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


class _RequiredSettings(BaseModel):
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
    """What a benchmark run measured: the content of its `results.json`.

    Accuracies are in percent, and None where undefined. docs/metrics.md defines each figure.

    Attributes:
        average_accuracy: The mean of the top-1 accuracies after each stage.
        final_accuracy: The top-1 accuracy after the last stage.
        forgetting: The mean fall of each earlier stage from its best accuracy.
        stages: The accuracies, losses and times of each stage.
        settings: All that defines the run, and the machine that it ran on.
        folder: Where its files are, if they were written.

    Example:
        ```python
        result = cambium.run(method="simplecil", data="digits", increment=2)
        print(result.final_accuracy, [stage.top1 for stage in result.stages])
        ```
    """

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
    """Row t has the accuracy on each stage after learning stage t, and None for later ones."""
    stage_confusion: list[list[int]]
    per_class: dict[str, Percent]
    folder: Path | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _stages_add_up(self) -> Self:
        _RequiredSettings.model_validate(self.settings, strict=True)
        matrix = self.accuracy_matrix
        squares: list[list[Any]] = [matrix, *filter(None, [self.stage_confusion])]
        counts = {len(self.stages), *map(len, squares), *map(len, chain(*squares))}
        if self.frozen_baseline:
            counts.add(len(self.frozen_baseline.top1))
        if len(counts) > 1 or any(len(s.by_stage) != n for n, s in enumerate(self.stages, 1)):
            raise ValueError("its stages do not add up")
        for stage in self.stages:
            for row in stage.history:
                _Epoch.model_validate(row)
        return self

    @classmethod
    def of(cls, stages: list[StageResult], last: Accuracies, **facts: Any) -> Self:
        """Summarise the stages of a run. `last` is the evaluation after the last one."""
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
        """Read a `results.json` of this or an earlier release.

        Args:
            path: The file.

        Returns:
            The result, whose `folder` is the one that holds the file.
        """
        try:
            return cls.parse(read_json(path), path)
        except (ValueError, KeyError, TypeError) as error:
            raise CambiumError(f"{path} is not a Cambium result.") from error

    @classmethod
    def parse(cls, content: dict[str, Any], path: Path) -> Self:
        """Validate the content of the file at `path`."""
        if content["format"] > FORMAT:
            raise CambiumError(f"{path} has format {content['format']}. Upgrade Cambium.")
        return cls.model_validate(content | {"folder": path.parent})

    def other_curves(self) -> dict[str, list[Percent]]:
        """Return top-1 after each stage for the method's other scores and the frozen baseline."""
        curves = {
            head: [stage.other_heads.get(head) for stage in self.stages]
            for head in self.other_heads
        }
        if self.frozen_baseline:
            curves[FROZEN_BASELINE] = self.frozen_baseline.top1
        return curves

    def with_baseline(self, baseline: Baseline) -> Self:
        """Return a copy with the frozen baseline."""
        return self.model_copy(update={"format": FORMAT, "frozen_baseline": baseline})

    def against(self, reference: "Result") -> Self:
        """Return a copy with the intransigence of each stage in which the reference trained."""
        stages = [
            stage.model_copy(
                update={
                    "intransigence": metrics.difference(joint.new, stage.new)
                    if joint.history
                    else None
                }
            )
            for stage, joint in zip(self.stages, reference.stages, strict=True)
        ]
        overall = metrics.mean(stage.intransigence for stage in stages)
        return self.model_copy(update={"stages": stages, "intransigence": overall})

    def to_json(self, indent: int | None = 1) -> str:
        """Return the text of `results.json`."""
        return json.dumps(self.model_dump(), indent=indent, allow_nan=False)


def result_files(path: Path) -> list[Path]:
    """Return the results in a run's folder or a folder of seeds, or the file that `path` is."""
    if path.is_file():
        return [path]
    files = [*path.glob(RESULTS), *sorted(path.glob(f"seed-*/{RESULTS}"))]
    if not files:
        raise CambiumError(f"There is no finished run in {path}.")
    return files


@dataclass(frozen=True)
class ChallengeScore:
    """One method's CL score on each track of the CVPR 2021 challenge, and their mean."""

    method: str
    supervised: float
    reinforcement: float
    overall: float


def challenge(*folders: str | os.PathLike[str]) -> ChallengeScore:
    """Give the CVPR 2021 challenge's overall score, from one method's runs of both tracks.

    Args:
        *folders: Finished runs: of `run` with `boundaries`, and of `rl`.

    Returns:
        Each track's score, as the mean over its runs, and the mean of the two.

    Example:
        ```python
        score = cambium.challenge("runs/synbols", "runs/cartpole")
        print(score.overall)
        ```
    """
    scores: dict[str, list[float]] = {"supervised": [], "reinforcement": []}
    methods = set()
    for file in (file for folder in folders for file in result_files(Path(folder))):
        try:
            content = read_json(file)
            score = content["score"] if "track" in content else content["challenge"]["score"]
            scores[content.get("track", "supervised")].append(float(score))
            methods.add(str(content["settings"]["method"]))
        except (ValueError, KeyError, TypeError) as error:
            raise CambiumError(
                f"{file} has no CL score. `run` gives one with {flag('boundaries')}, and `rl` "
                f"for CartPole or with {flag('best_reward')}."
            ) from error
    if not all(scores.values()) or len(methods) > 1:
        raise CambiumError("The overall score takes runs of one method, and of both tracks.")
    means = [sum(each) / len(each) for each in scores.values()]
    return ChallengeScore(methods.pop(), means[0], means[1], sum(means) / 2)
