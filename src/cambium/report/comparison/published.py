"""Published accuracies, for the runs that follow their protocol."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from cambium.report.comparison.runs import Run

SIZES = {"cifar100": (100, 50_000, 10_000), "imagenet-r": (200, 24_000, 6_000)}
"""Classes, training images and test images."""


class Published(NamedTuple):
    average: float
    final: float
    source: str


def published(run: Run) -> Published | None:
    if run.result is None:
        return None
    s, data = run.result.settings, run.result.settings["data"]
    sizes, own_name = s["stage_sizes"], _plain(Path(data["name"]).name)
    counts = (sum(sizes), data["train_images"], data["test_images"])
    dataset = next((n for n in SIZES if SIZES[n] == counts and _plain(n) in own_name), None)
    if not dataset or s["scenario"] != "class" or "boundaries" in s or len(set(sizes)) > 1:
        return None
    from cambium.data.view import NAMED_VIEWS, View

    # Results that do not mention colour profiles come from a release that ignored them.
    view = View(colour_profiles=False).model_dump(mode="json") | s["view"]
    for table in _tables():
        figures = table.get(dataset, {}).get(run.method)
        if (
            figures
            and table["backbone"] == s["backbone"]["architecture"]["name"]
            and table.get("stages", 10) == len(sizes)
            and NAMED_VIEWS[table.get("preprocess", "pilot")].model_dump(mode="json") == view
        ):
            return Published(figures[0], figures[1], table["source"])
    return None


@cache
def _tables() -> list[dict[str, Any]]:
    return tomllib.loads((files(__package__) / "published.toml").read_text("utf-8"))["table"]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
