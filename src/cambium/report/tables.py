"""Tables and summaries of experiments, for the terminal."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from cambium import metrics
from cambium.experiments.results import Result, Summary
from cambium.metrics import Percent

if TYPE_CHECKING:
    from cambium.experiments.rl.results import AgentResult
    from cambium.experiments.ultrametric.scores import Profile


def plain_table(headings: Sequence[str]) -> Table:
    """Return an empty table with right-aligned columns."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), justify="right")
    return table


def stage_table(result: Result) -> Table:
    """Return a run's accuracies and time after each stage."""
    curves = result.other_curves()
    table = plain_table(["Stage", "Classes", "Top-1", "Top-5", "Old", "New", *curves, "Seconds"])
    for number, stage in enumerate(result.stages, 1):
        others = [curve[number - 1] for curve in curves.values()]
        accuracies = map(_figure, (stage.top1, stage.top5, stage.old, stage.new, *others))
        seconds = f"{stage.learn_seconds + stage.test_seconds:.1f}"
        table.add_row(str(number), str(stage.seen), *accuracies, seconds)
    return table


def title(result: Result) -> str:
    """Return a line that names a run."""
    settings = result.settings
    return (
        f"{settings['method']} on {settings['data']['name']}, seed {settings['seed']} "
        f"({settings['backbone']['architecture']['name']}, {settings['precision']})"
        + ("" if settings["scenario"] == "class" else f", {settings['scenario']}-incremental")
    )


def summary(result: Result) -> str:
    """Return a run's overall figures, one on each line."""
    lines = {
        "Average accuracy": _figure(result.average_accuracy),
        "Final accuracy": _figure(result.final_accuracy),
        "Per-class mean": _figure(result.per_class_mean),
        "Forgetting": _figure(result.forgetting),
        "Backward transfer": _figure(result.backward_transfer),
    }
    optional = {
        "Forward transfer": result.forward_transfer,
        "Intransigence": result.intransigence,
        "Inter-task confusion": result.inter_task_confusion,
    }
    lines |= {name: _figure(value) for name, value in optional.items() if value is not None}
    lines |= other_scores(result)
    if challenge := result.challenge:
        lines["Online performance"] = _figure(challenge.online)
        lines["Final performance"] = _figure(challenge.final)
        lines["CL score"] = f"{challenge.score:.4f}, with {challenge.cpu_seconds:.0f} s of CPU time"
    if skipped := result.settings["data"]["skipped"]:
        lines["Skipped images"] = str(len(skipped))
    if reduced := [s.reduced_micro_batch for s in result.stages if s.reduced_micro_batch]:
        lines["Micro-batch"] = f"reduced to {min(reduced)} for lack of memory"
    lines["Time"] = f"{result.seconds:.1f} s"
    if result.peak_memory_mb:
        lines["Peak memory"] = f"{result.peak_memory_mb / 1000:.2f} GB"
    return "\n".join(f"{name:<21} {value}" for name, value in lines.items())


def other_scores(result: Result) -> dict[str, str]:
    """Return the average and final accuracy of the other scores and of the frozen baseline."""
    summaries = {name: Summary.of(curve) for name, curve in result.other_curves().items()}
    return {
        name: f"{_figure(each.average_accuracy)} average, {_figure(each.final_accuracy)} final"
        for name, each in summaries.items()
    }


def over_seeds(results: Sequence[Result]) -> str:
    """Return the mean and sample standard deviation of each score that all seeds have."""
    top1 = [[stage.top1 for stage in result.stages] for result in results]
    lines = [f"Over {len(results)} seeds: {_spread(top1)}"]
    others = [result.other_curves() for result in results]
    for name in others[0]:
        if all(name in curves for curves in others):
            lines.append(f"  {name}: {_spread([curves[name] for curves in others])}")
    return "\n".join(lines)


def _spread(curves: Sequence[Sequence[Percent]]) -> str:
    parts = []
    for name in ("average", "final"):
        values = [getattr(Summary.of(curve), f"{name}_accuracy") for curve in curves]
        parts.append(f"{name} {statistics.mean(values):.2f} +/- {statistics.stdev(values):.2f}")
    return ", ".join(parts)


def _figure(value: Percent) -> str:
    """Format a figure, with a dash for an undefined one."""
    return "-" if value is None else f"{value:.2f}"


def diagnosis_table(result: Result) -> Table:
    """Return what each stage lost. The last two columns and the final accuracy add up to 100."""
    shares = stage_shares(result)
    table = plain_table(
        ["Stage", "Transfer", "Intransig.", "Learnt", "Final", "Forgotten", "Strayed", "Mistaken"]
    )
    for index, stage in enumerate(result.stages):
        history = [row[index] for row in result.accuracy_matrix[index:]]
        final = history[-1]
        earlier = [value for value in history[:-1] if value is not None]
        strayed = None if final is None or not len(shares) else 100 - shares[index, index]
        values = (
            *(stage.forward_transfer, stage.intransigence, history[0], final),
            metrics.difference(max(earlier, default=None), final),
            strayed,
            metrics.difference(100 - (strayed or 0), final),
        )
        table.add_row(str(index + 1), *map(_figure, values))
    return table


def diagnosis_summary(result: Result) -> str:
    """Return the final error, split into its causes."""
    error = metrics.difference(100, result.final_accuracy)
    strayed = result.inter_task_confusion
    lines = [f"The final error is {_figure(error)}."]
    if strayed:
        lines.append(
            f"{_figure(strayed)} of it is images that strayed into another stage's classes, and "
            f"{_figure(metrics.difference(error, strayed))} mistakes within the right stage.\n"
            f"With the stage known, the accuracy is {_figure(result.stages[-1].task_accuracy)}."
        )
    lines += [f"{name}: {scores}." for name, scores in other_scores(result).items()]
    if result.intransigence is None:
        lines.append("For intransigence, run with --reference DIR.")
    return "\n".join(lines)


def stage_shares(result: Result) -> np.ndarray:
    """Return the percentage of each stage's test images that is predicted as each stage."""
    counts = np.array(result.stage_confusion, float, ndmin=2)[: len(result.stage_confusion)]
    return 100 * counts / counts.sum(1, keepdims=True).clip(min=1)


def agent_title(result: AgentResult) -> str:
    """Return a line that names an agent's run."""
    settings = result.settings
    names = ", ".join(dict.fromkeys(task["env"] for task in settings["tasks"]))
    return f"{settings['method']} on {len(result.stages)} tasks of {names}, seed {settings['seed']}"


def reward_table(result: AgentResult) -> Table:
    """Return the reward of an episode on each task, after each task."""
    table = plain_table(["After", *(f"On {n}" for n in range(1, len(result.stages) + 1)), "Online"])
    table.add_row("none", *(f"{reward:.1f}" for reward in result.untrained), "-")
    for number, stage in enumerate(result.stages, 1):
        table.add_row(str(number), *(f"{r:.1f}" for r in stage.rewards), _figure(stage.online))
    table.add_row("kept", *("-" if share is None else f"{share:.0%}" for share in result.kept), "")
    return table


def agent_summary(result: AgentResult) -> str:
    """Return an agent's overall figures, one on each line."""
    score = "needs --best-reward" if result.score is None else f"{result.score:.4f}"
    lines = {
        "Online reward": _figure(result.online_reward),
        "Final reward": _figure(result.final_reward),
        "Forgetting": _figure(result.forgetting),
        "CL score": score,
        "CPU time": f"{result.cpu_seconds:.1f} s",
    }
    return "\n".join(f"{name:<22}{value}" for name, value in lines.items())


def profile_table(profile: Profile) -> Table:
    """Return an ultrametric stream's scores for each block size."""
    table = plain_table(["Blocks of", "Final accuracy", "Gap", "Mean", "Aligned mean"])

    def cells(block: int) -> Iterable[str]:
        for name in ("gap", "mean", "aligned-mean"):
            value = profile.scores[name].get(block)
            margin = f" ± {value.margin:.2f}" if value and value.repeats > 1 else ""
            yield f"{value.mean:.2f}{margin}" if value else "-"

    for block in [*profile.blocks[1:], 0]:
        final = [run.accuracy[block][-1] for run in profile.runs if block in run.accuracy]
        table.add_row(
            f"{block:,}" if block else "original", f"{sum(final) / len(final):.2f}", *cells(block)
        )
    return table
