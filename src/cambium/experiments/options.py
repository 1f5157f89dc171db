"""Everything that defines a benchmark run, from a recipe, flags or keywords."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cambium import defaults
from cambium.errors import CambiumError
from cambium.model.options import ModelOptions

MAX_CONFIG_BYTES = 2**20


class RunOptions(ModelOptions):
    method: Any = defaults.METHOD
    """A name, `file.py:Class` or a class."""
    data: Any
    """A dataset's name, a folder, a table, a torch dataset or (images, labels)."""
    test_data: Any = None
    """The same, for data without a test split of its own."""
    data_dir: Path | None = None
    """Where the files of a named dataset are, or go."""
    test_share: float = Field(0.2, gt=0, lt=1)
    """The share of each class that is held out where there is no test data."""
    split_seed: NonNegativeInt = 0
    """Decides that split. It is not `seed`, so that all class orders share one test set."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and count them."""
    scenario: Literal["class"] = "class"
    """Class-incremental: the prediction is among all classes seen so far."""
    init_cls: NonNegativeInt | None = None
    """Classes in the first stage; `increment` if 0 or not given."""
    increment: PositiveInt | None = None
    """Classes in each later stage; by default `init_cls`, or a tenth of all and at least 2."""
    stage_sizes: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """Classes in each stage, instead of `init_cls` and `increment`."""
    shuffle: bool = True
    """Order the classes as PILOT does for the seed; otherwise keep the dataset's order."""
    class_order: tuple[str | int, ...] | None = Field(None, min_length=1)
    """The classes to learn, in order, by name or by index."""
    out: Path | None = None
    """The folder for results, predictions and the model."""
    overwrite: bool = False
    """Replace another run's results in `out`, and do not resume."""

    @model_validator(mode="after")
    def _one_way_to_size_stages(self) -> Self:
        if self.stage_sizes and (self.init_cls or self.increment):
            raise ValueError("give either stage_sizes, or init_cls and increment")
        return self

    def for_model(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ModelOptions.model_fields}


def one_per_seed(
    config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> list[RunOptions]:
    """`overrides` take precedence over the config. `seed` may be a list in either."""
    values = read_config(Path(config)) if config else {}
    if overrides.get("stage_sizes"):
        values = {k: v for k, v in values.items() if k not in ("init_cls", "increment")}
    elif overrides.get("init_cls") or overrides.get("increment"):
        values.pop("stage_sizes", None)
    inherited = values.get("settings")
    values |= overrides
    if isinstance(inherited, dict):
        values["settings"] = inherited | dict(overrides.get("settings", {}))
    if isinstance(values.get("backbone"), os.PathLike):
        values["backbone"] = os.fspath(values["backbone"])
    seed = values.get("seed", defaults.SEED)
    seeds = list(seed) if isinstance(seed, list | tuple | range) else [seed]
    runs = [RunOptions.parse(values | {"seed": each}, "A run") for each in seeds]
    if not runs or len({run.seed for run in runs}) < len(runs):
        raise CambiumError(f"Give one or more different seeds, not {seeds}.")
    return runs


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CambiumError(f"There is no config file {path}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise CambiumError(f"{path} is larger than the limit for a config, 1 MiB.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise CambiumError(f"{path} is not UTF-8 text.") from None
    except (ValueError, RecursionError) as error:
        raise CambiumError(f"Cannot read {path}: {error}.") from None
