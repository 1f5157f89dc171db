"""The commands that list what is available: methods, datasets, recipes and cache."""

import inspect
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def methods(
    name: Annotated[str | None, Argument(help="Show this method's settings.")] = None,
) -> None:
    """List the methods, or one method's settings."""
    from cambium.methods.base import registry

    if name is None:
        for known, method in registry.available().items():
            print(f"{known:<22}{inspect.cleandoc(method.__doc__ or '').partition(chr(10))[0]}")
        return
    method = registry.resolve(name)
    print(f"{method.name}: {inspect.cleandoc(method.__doc__ or '')}")
    print(f"Needs: {', '.join(sorted(method.needs)) or 'nothing'}")
    print(f"Offers: {', '.join(sorted(method.offers)) or 'nothing'}\n")
    for key, field in method.Settings.model_fields.items():
        default = "(required)" if field.is_required() else json.dumps(field.default, default=str)
        print(f"  {f'{key} = {default}':<28} {method.Settings.describe(key)}")
    if method.from_scratch:
        changes = ", ".join(f"{key} = {value}" for key, value in method.from_scratch.items())
        print(f"\nOn a `scratch:` backbone: {changes}")


def datasets() -> None:
    """List the named datasets."""
    from cambium.data.named import DATASETS

    for name, dataset in DATASETS.items():
        print(f"{name:<18}{dataset.summary}")


def recipes(
    name: Annotated[Path | None, Argument(help="Print this recipe.")] = None,
) -> None:
    """List the recipes that --config takes, or print one."""
    from cambium.experiments import recipes

    print(recipes.read_recipe(name) if name else "\n".join(recipes.recipe_names()))


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove all cached features.")] = False,
) -> None:
    """Show or clear the feature cache."""
    from cambium.encoders import cache_files

    if clear:
        cache_files.clear()
    used, cap = sum(size for _, size in cache_files.chunk_files()), cache_files.cap_bytes()
    print(f"{cache_files.features_folder()}: {used / 1e9:.3f} GB of at most {cap / 1e9:g} GB")
