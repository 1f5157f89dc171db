"""The recipes that come with Cambium."""

from pathlib import Path

from cambium.errors import CambiumError, suggestion
from cambium.store.documents import MIB, read_text

LIMIT = ("a config", MIB)
_PACKAGE = Path(__file__).parents[1]
# A wheel has them within the package, and a checkout beside `src/`.
FOLDER = next(filter(Path.is_dir, [_PACKAGE / "recipes"]), _PACKAGE.parents[1] / "recipes")


def recipe_names() -> list[str]:
    """Return the recipes' names as a config takes them, in any working directory."""
    return sorted(path.relative_to(FOLDER.parent).as_posix() for path in FOLDER.rglob("*.toml"))


def read_recipe(path: Path) -> str:
    """Return the text of a config file or a shipped recipe."""
    return read_text(locate(path), *LIMIT)


def locate(path: Path) -> Path:
    """Return the file itself if it exists, or else the shipped recipe of that name."""
    if path.exists():
        return path
    names = recipe_names()
    wanted = path.as_posix().removeprefix("recipes/").removesuffix(".toml")
    if f"recipes/{wanted}.toml" in names and path.parts[0] == "recipes":
        return FOLDER / f"{wanted}.toml"
    hint = suggestion(f"recipes/{wanted}.toml", names, cutoff=0.85)
    raise CambiumError(f"There is no config file {path}.{hint}")
