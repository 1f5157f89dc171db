"""Methods by name: Cambium's own, those of installed packages, and a class in a user's file."""

import hashlib
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from cambium import methods, plugins
from cambium.errors import CambiumError, suggestion
from cambium.methods.base.method import Method

ENTRY_POINTS = "cambium.methods"
PACKAGE = Path(__file__).parents[2]
METHOD_FOLDERS = ("methods", "methods/base", "heads", "parts")

Class = TypeVar("Class", bound=type[Method])
_registered: dict[str, type[Method]] = {}


def register(name: str) -> Callable[[Class], Class]:
    """Give a method a name, under which `--method`, recipes and saved models find it.

    Args:
        name: Lower-case words and digits, joined by hyphens.

    Returns:
        A decorator for a subclass of `Method`.

    Example:
        ```python
        @cambium.register("my-means")
        class MyMeans(cambium.FrozenMethod):
            head_class = MyHead
        ```
    """
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise CambiumError(f"A method's name is lower case with hyphens, unlike {name!r}.")

    def decorate(method: Class) -> Class:
        if not _is_built_in(method):
            _import_built_in()
        # A notebook cell may run again, and one file may be imported under two names.
        taken = _registered.get(name, method)
        if taken.__qualname__ != method.__qualname__ or _is_built_in(taken) != _is_built_in(method):
            raise CambiumError(f"The name {name!r} belongs to {taken.__module__}.{taken.__name__}.")
        method.name = name
        _registered[name] = method
        return method

    return decorate


def available() -> dict[str, type[Method]]:
    """Return all registered and installed methods by name."""
    _import_built_in()
    installed = {entry.name for entry in entry_points(group=ENTRY_POINTS)}
    return {name: by_name(name) for name in sorted({*_registered, *installed})}


def resolve(method: str | type[Method]) -> type[Method]:
    """Return the method that a name, a `file.py:Class` or a class stands for."""
    if not isinstance(method, str):
        return _named(method)
    path, _, class_name = method.rpartition(":")
    if method.endswith(".py"):
        raise CambiumError(f"Name the class too: {method}:ClassName.")
    return _from_file(Path(path), class_name) if path.endswith(".py") else by_name(method)


def by_name(name: str) -> type[Method]:
    """Return the method of this name.

    It imports nothing but installed packages, so it is safe for a name from a stranger's model.
    """
    name = name.lower().replace("_", "-")
    _import_built_in(name)
    if name not in _registered:
        _import_built_in()
    if name not in _registered:
        installed = entry_points(group=ENTRY_POINTS)
        for entry in installed.select(name=name):
            register(name)(_named(entry.load()))
        if name not in _registered:
            known = sorted({*_registered, *installed.names})
            if kinds := [other for other in known if other.startswith(f"{name}-")]:
                raise CambiumError(f"{name!r} is not enough: give {' or '.join(kinds)}.")
            hint = suggestion(name, known) or f" There are: {', '.join(known)}."
            raise CambiumError(f"There is no method {name!r}.{hint}")
    return _registered[name]


def source_fingerprint(method: type) -> str | None:
    """Hash the files that define a method and its parents, and the parts that they import.

    Return None for a method that was defined at a prompt.
    """
    try:
        folder = Path(inspect.getfile(method)).parent
        waiting = [sys.modules[parent.__module__] for parent in method.__mro__]
        homes = [folder, *(PACKAGE / name for name in METHOD_FOLDERS)]
        contents: plugins.Sources = {}
        neighbours: plugins.Sources = {}
        while waiting:
            module = waiting.pop()
            path = Path(getattr(module, "__file__", None) or "")
            if path.name and path.parent in homes and path not in contents:
                contents[path] = path.read_bytes()
                waiting += map(_module_of, list(vars(module).values()))
                if module.__name__.startswith(plugins.PREFIX):
                    for sources in plugins.imported_neighbours(path).values():
                        neighbours |= sources
    except (OSError, TypeError, KeyError):
        return None
    digests = [hashlib.sha256(text).digest() for text in (contents | neighbours).values()]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _module_of(value: object) -> Any:
    """Return a value's module, but no package: its contents depend on what else is imported."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return sys.modules.get(value.__module__)
    return value if inspect.ismodule(value) and "__path__" not in vars(value) else None


@cache
def _import_built_in(like: str | None = None) -> None:
    """Import all of Cambium's methods, or to start sooner only the files that begin as `like`."""
    for module in pkgutil.iter_modules(methods.__path__):
        if like is None or module.name[:3] == like.replace("-", "_")[:3]:
            importlib.import_module(f"{methods.__name__}.{module.name}")


def _is_built_in(method: type[Method]) -> bool:
    return method.__module__.startswith(f"{methods.__name__}.")


def _named(method: object) -> type[Method]:
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise CambiumError(f"{method!r} is not a subclass of cambium.Method.")
    if inspect.isabstract(method):
        missing = ", ".join(sorted(method.__abstractmethods__))
        raise CambiumError(f"{method.__name__} does not define {missing}.")
    if "name" not in vars(method):
        # Not registered. The dot keeps a saved model from being taken for a registered method's.
        method.name = f"user.{method.__name__}"
    return method


def _from_file(path: Path, class_name: str) -> type[Method]:
    module = plugins.import_file(path)
    if not hasattr(module, class_name):
        raise CambiumError(f"{path} has no {class_name!r}.{suggestion(class_name, vars(module))}")
    return _named(getattr(module, class_name))
