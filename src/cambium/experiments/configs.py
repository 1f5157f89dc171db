"""Config files, in Cambium's TOML or PILOT's JSON, and how options override them."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cambium import defaults
from cambium.errors import CambiumError
from cambium.experiments import pilot, recipes
from cambium.experiments.options import RunOptions
from cambium.settings import Settings
from cambium.store.documents import read_bytes

OptionsT = TypeVar("OptionsT", bound=Settings)

MOST_EXTENDED = 8
TABLES = ("settings", "view", "ppo")
# Two ways to say one thing: an override of either kind displaces the config's other kind.
ALTERNATIVES = (
    ({"stage_sizes"}, {"init_cls", "increment"}),
    ({"memory_size"}, {"memory_per_class"}),
    ({"tasks"}, {"vary", "attributes", "stages"}),
)


def one_per_seed(
    config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> list[RunOptions]:
    """Return the checked options of a benchmark run for each seed."""
    values = merged(config, overrides)
    if isinstance(values.get("backbone"), os.PathLike):
        values["backbone"] = os.fspath(values["backbone"])
    return for_each_seed(RunOptions, values)


def merged(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values with the overrides applied."""
    return over(_read(Path(config), overrides) if config else {}, overrides)


def for_each_seed(options_class: type[OptionsT], values: dict[str, Any]) -> list[OptionsT]:
    """Return checked options for each seed, where `seed` may be a list."""
    seed = values.get("seed", defaults.SEED)
    seeds = list(seed) if isinstance(seed, list | tuple | range) else [seed]
    runs = [options_class.parse(values | {"seed": each}, "A run") for each in seeds]
    if not runs or len({dict(run)["seed"] for run in runs}) < len(runs):
        raise CambiumError(f"Give one or more different seeds, not {seeds}.")
    return runs


def over(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. Tables such as `settings` are merged key by key."""
    combined = _overridden(values, overrides)
    for table in TABLES:
        if isinstance(values.get(table), dict) and isinstance(overrides.get(table), Mapping):
            combined[table] = _overridden(values[table], overrides[table])
    return combined


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    given = {key for key, value in overrides.items() if value}
    pairs = (pair for one, other in ALTERNATIVES for pair in ((one, other), (other, one)))
    displaced = {key for one, other in pairs if one & given for key in other}
    return {key: value for key, value in values.items() if key not in displaced} | dict(overrides)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file or a shipped recipe."""
    text = recipes.read_recipe(path)
    with _errors_naming(path):
        return tomllib.loads(text)


def _read(path: Path, overrides: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Read a config, with any that it extends."""
    if path.suffix.lower() == ".json":
        content = read_bytes(recipes.locate(path), *recipes.LIMIT)
        with _errors_naming(path):
            values = json.loads(content, object_pairs_hook=_without_repeats)
            if not isinstance(values, dict):
                raise CambiumError("A PILOT config is one JSON object.")
            return pilot.translate(values, choose_device="device" not in overrides)
    values = read_toml(path)
    if (base := values.pop("extends", None)) is None:
        return values
    with _errors_naming(path):
        if depth == MOST_EXTENDED:
            raise CambiumError("`extends` leads round in a circle, or through too many files.")
        beside = recipes.locate(path).parent / str(base)
        shipped = not beside.exists() and str(base).startswith("recipes/")
        return over(_read(Path(base) if shipped else beside, overrides, depth + 1), values)


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Put the file's name into any error about its content."""
    try:
        yield
    except UnicodeDecodeError:
        raise CambiumError(f"{path} is not UTF-8 text.") from None
    except (CambiumError, ValueError, RecursionError) as error:
        raise CambiumError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a key that has two different values."""
    values = dict(pairs)
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1 and any(k == key and value != values[key] for k, value in pairs):
            raise CambiumError(f"The key {key!r} is given twice, with different values.")
    return values
