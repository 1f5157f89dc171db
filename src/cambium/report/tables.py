"""Results for the terminal."""

import statistics
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from cambium.experiments.results import Result, Summary
from cambium.metrics import Percent


def plain_table(headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), justify="right")
    return table


def stage_table(result: Result) -> Table:
    curves = result.other_curves()
    table = plain_table(["Stage", "Classes", "Top-1", "Top-5", "Old", "New", *curves, "Seconds"])
    for number, stage in enumerate(result.stages, 1):
        others = [curve[number - 1] for curve in curves.values()]
        accuracies = map(percent, (stage.top1, stage.top5, stage.old, stage.new, *others))
        seconds = f"{stage.learn_seconds + stage.test_seconds:.1f}"
        table.add_row(str(number), str(stage.seen), *accuracies, seconds)
    return table


def title(result: Result) -> str:
    settings = result.settings
    return (
        f"{settings['method']} on {settings['data']['name']}, seed {settings['seed']} "
        f"({settings['backbone']['architecture']['name']}, {settings['precision']})"
        + ("" if settings["scenario"] == "class" else f", {settings['scenario']}-incremental")
    )


def summary(result: Result) -> str:
    lines = {
        "Average accuracy": percent(result.average_accuracy),
        "Final accuracy": percent(result.final_accuracy),
        "Per-class mean": percent(result.per_class_mean),
        "Forgetting": percent(result.forgetting),
        "Backward transfer": percent(result.backward_transfer),
    }
    optional = {
        "Forward transfer": result.forward_transfer,
        "Intransigence": result.intransigence,
        "Inter-task confusion": result.inter_task_confusion,
    }
    lines |= {name: percent(value) for name, value in optional.items() if value is not None}
    lines |= other_scores(result)
    if challenge := result.challenge:
        lines["Online performance"] = percent(challenge.online)
        lines["Final performance"] = percent(challenge.final)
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
    """The average and final accuracy of the method's other scores and of the frozen baseline."""
    summaries = {name: Summary.of(curve) for name, curve in result.other_curves().items()}
    return {
        name: f"{percent(each.average_accuracy)} average, {percent(each.final_accuracy)} final"
        for name, each in summaries.items()
    }


def over_seeds(results: Sequence[Result]) -> str:
    """Mean and sample standard deviation, with a line for each other score that all seeds have."""
    own = [[stage.top1 for stage in result.stages] for result in results]
    lines = [f"Over {len(results)} seeds: {_spread(own)}"]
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


def percent(value: Percent) -> str:
    return "-" if value is None else f"{value:.2f}"
