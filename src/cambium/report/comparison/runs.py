"""Finished runs of either track, as a comparison needs them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import SkipValidation
from pydantic.dataclasses import dataclass

from cambium.errors import CambiumError
from cambium.experiments.results import Result
from cambium.experiments.run_folder import RESULTS
from cambium.store.documents import read_json
from cambium.store.files import is_hidden


@dataclass(frozen=True)
class Run:
    folder: Path
    protocol: str
    """Equal for runs that belong in one table."""
    title: str
    """Of that table."""
    method: str
    variant: dict[str, Any]
    """What sets it apart from other runs of its method, the seed aside."""
    conditions: dict[str, str]
    """What a fair comparison has in common: the backbone and the preprocessing."""
    order: tuple[int, tuple[str, ...]]
    """The seed, and the order of the classes or domains."""
    scores: dict[str, float | None]
    seen: list[int]
    curve: list[float | None]
    matrix: list[list[float | None]]
    units: tuple[str, str]
    """Of `seen` and of `curve`."""
    result: SkipValidation[Result | None] = None
    """None for an agent's run."""


def find(folders: Iterable[Path]) -> list[Run]:
    """Every finished run in or below the folders, once. Hidden folders are passed over."""
    files: dict[Path, Path] = {}
    for folder in folders:
        below = sorted(file for file in folder.rglob(RESULTS) if not is_hidden(file, folder))
        if not (found := [folder] if folder.is_file() else below):
            hint = " For the ultrametric benchmark, use: cambium ultrametric --plot DIR"
            raise CambiumError(
                f"There is no finished run in {folder}." + hint * any(folder.rglob("*.npy"))
            )
        files |= {file.resolve(): file for file in found}
    return list(map(_read, files.values()))


def _read(path: Path) -> Run:
    try:
        content = read_json(path)
        if content.get("track") == "reinforcement":
            return _of_agent(content, path.parent)
        return _of_images(Result.parse(content, path))
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise CambiumError(f"{path} is not a Cambium result.") from error


def _of_images(result: Result) -> Run:
    s, data, domains = result.settings, result.settings["data"], result.settings.get("domains")
    backbone, sizes = s["backbone"]["architecture"]["name"], s["stage_sizes"]
    if not backbone.startswith("scratch:"):  # whose random weights differ by seed
        backbone += f" ({s['backbone']['fingerprint'][:6]})"
    stream = {key: s[key] for key in ("boundaries", "blur") if key in s}
    details = [f"{len(sizes)} domains" if domains else _stages(sizes)]
    details += [f"{s['scenario']}-incremental"] * (s["scenario"] != "class")
    details += [f"{key} {value}" for key, value in stream.items()]
    details += ["on validation images"] * ("validation" in data)
    kinds = sorted({name.partition(" ")[0] for name in domains or ()})
    classes = sorted(s["class_order"])
    assert result.folder is not None
    return Run(
        folder=result.folder,
        protocol=json.dumps([data["fingerprint"], s["scenario"], sizes, stream, classes, kinds]),
        title=f"{Path(data['name']).name}: {', '.join(details)}",
        method=s["method"],
        variant=s["hyperparameters"] | {"source": (s["method_source"] or "")[:6]},
        conditions={"backbone": backbone, "preprocessing": _view(s["view"])},
        order=(s["seed"], (*s["class_order"], *(domains or ()))),
        scores={
            "Average": result.average_accuracy,
            "Final": result.final_accuracy,
            "Forgetting": result.forgetting,
            **({"Online": result.challenge.online} if result.challenge else {}),
        },
        seen=[number if domains else stage.seen for number, stage in enumerate(result.stages, 1)],
        curve=[stage.top1 for stage in result.stages],
        matrix=result.accuracy_matrix,
        units=("Domains seen" if domains else "Classes seen", "Accuracy (%)"),
        result=result,
    )


def _of_agent(content: dict[str, Any], folder: Path) -> Run:
    """From the plain JSON, so that a report needs none of the libraries that made it."""
    s, matrix = content["settings"], [list(map(float, row)) for row in content["reward_matrix"]]
    environments = [task["env"] for task in s["tasks"]]
    if not matrix or {len(matrix), *map(len, matrix)} != {len(environments)}:
        raise ValueError("its tasks do not add up")
    names = ", ".join(dict.fromkeys(environments))
    curve: list[float | None] = [sum(row[:t]) / t for t, row in enumerate(matrix, 1)]
    return Run(
        folder=folder,
        protocol=json.dumps([environments, s["steps"], s["spaces"]]),
        title=f"{names}: {len(matrix)} tasks of {s['steps']} steps",
        method=s["method"],
        variant=s["settings"] | {f"ppo.{key}": value for key, value in s["ppo"].items()},
        conditions={},
        order=(s["seed"], tuple(json.dumps(task) for task in s["tasks"])),
        scores={
            "Online": content["online_reward"],
            "Final": content["final_reward"],
            "Forgetting": content["forgetting"],
        },
        seen=list(range(1, len(matrix) + 1)),
        curve=curve,
        matrix=matrix,  # type: ignore[arg-type]
        units=("Tasks seen", "Reward"),
    )


def _stages(sizes: list[int]) -> str:
    if len(set(sizes)) == 1:
        return f"{len(sizes)} stage{'s' * (len(sizes) > 1)} of {sizes[0]} classes"
    if len(set(sizes[1:])) == 1:
        return f"{sizes[0]} classes, then {len(sizes) - 1} × {sizes[1]}"
    return f"stages of {', '.join(map(str, sizes))} classes"


def _view(view: dict[str, Any]) -> str:
    """Fields that earlier releases lacked count only where they are set."""
    later = {"border": 0, "grey": False, "shift": None, "jitter": False, "pixel_range": None}
    # The choice is left open only if no training image has a colour profile.
    profiles = {"colour_profiles": bool(view.get("colour_profiles"))}
    return json.dumps(later | view | profiles, sort_keys=True)
