"""The folder of an agent's run: whose files it holds, and how far the run has come."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
from pydantic import BaseModel

from cambium.errors import CambiumError
from cambium.experiments.rl.agent import notes_of
from cambium.experiments.rl.results import Stage
from cambium.experiments.run_folder import RESULTS, holds_results, refuse_foreign
from cambium.store.documents import read_json
from cambium.store.files import exclusively

log = logging.getLogger(__name__)

AGENT, CHECKPOINT, PLOT = "agent.safetensors", ".checkpoint.safetensors", "rewards.png"
UNREADABLE = (CambiumError, OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError)


class Progress(BaseModel):
    identity: str
    untrained: list[float]
    stages: list[Stage] = []


def require_own_agent(out: Path) -> None:
    """Refuses a folder whose agent is not the one that its results or its checkpoint describe."""
    if not (out / AGENT).exists():
        return
    with suppress(*UNREADABLE):
        results = read_json(out / RESULTS)
        described = results["settings"] | {"tasks_learnt": len(results["stages"])}
        if _definition(out / AGENT).items() <= described.items():
            return
    with suppress(*UNREADABLE):  # the run was stopped between saving the agent and the results
        if _definition(out / AGENT) == _definition(out / CHECKPOINT):
            return
    raise CambiumError(
        f"{out / AGENT} is not the agent that a run saved there, and this run would replace it. "
        "Choose another folder, or move the agent."
    )


def _definition(file: Path) -> dict[str, Any]:
    definition = json.loads(notes_of(file)["agent"])
    del definition["format"]
    return definition


def require_own_files(out: Path) -> None:
    """Refuses a folder in which a run would replace anything that no run wrote."""
    require_own_agent(out)
    if not holds_results(out):
        refuse_foreign(out, [name for name in (RESULTS, PLOT) if (out / name).exists()])


@contextmanager
def claimed(out: Path | None, identity: str, overwrite: bool) -> Iterator[Progress | None]:
    """Yields how far this experiment had come. Another's files stay unless `overwrite` is set."""
    if out is None:
        yield None
        return
    with exclusively(out):
        require_own_files(out)
        progress = None
        owners = {name: "" for name in (CHECKPOINT, RESULTS, AGENT) if (out / name).exists()}
        with suppress(*UNREADABLE):
            owners[RESULTS] = read_json(out / RESULTS)["settings"]["identity"]
        with suppress(*UNREADABLE):
            progress = Progress.model_validate_json(notes_of(out / CHECKPOINT)["progress"])
            owners[CHECKPOINT] = progress.identity
        if not overwrite and owners and next(iter(owners.values())) != identity:
            raise CambiumError(
                f"{out} holds a run with other settings. "
                "Choose another --out, or replace it with --overwrite."
            )
        if progress and not overwrite:
            log.warning("Resuming after task %d.", len(progress.stages))
        yield None if overwrite else progress
