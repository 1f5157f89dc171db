"""The CVPR 2021 challenge's overall score: the mean of one method's on both tracks."""

import os
from dataclasses import dataclass
from pathlib import Path

from cambium.errors import CambiumError
from cambium.experiments.run_folder import result_files
from cambium.store.documents import read_json


@dataclass(frozen=True)
class Overall:
    method: str
    supervised: float
    reinforcement: float
    overall: float


def challenge(*folders: str | os.PathLike[str]) -> Overall:
    """From finished runs of both tracks. Each track's score is the mean over its runs."""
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
                f"{file} has no CL score. `run` gives one with --boundaries, and `rl` for CartPole "
                "or with --best-reward."
            ) from error
    if not all(scores.values()) or len(methods) > 1:
        raise CambiumError("The overall score takes runs of one method, and of both tracks.")
    means = [sum(each) / len(each) for each in scores.values()]
    return Overall(methods.pop(), means[0], means[1], sum(means) / 2)
