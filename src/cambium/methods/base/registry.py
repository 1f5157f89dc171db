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

Class = TypeVar("Class", bound=type[Method])
_registered: dict[str, type[Method]] = {}


def register(name: str) -> Callable[[Class], Class]:
    """Decorates a `Method`, so that `--method`, recipes and saved models find it by this name."""
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise CambiumError(f"A method's name is lower case with hyphens, unlike {name!r}.")

    def decorate(method: Class) -> Class:
        if not _is_own(method):
            _import_own()
        # A notebook cell may run again, and one file may be imported under two names.
        taken = _registered.get(name, method)
        if taken.__qualname__ != method.__qualname__ or _is_own(taken) != _is_own(method):
            raise CambiumError(f"The name {name!r} belongs to {taken.__module__}.{taken.__name__}.")
        method.name = name
        _registered[name] = method
        return method

    return decorate


def available() -> dict[str, type[Method]]:
    _import_own()
    installed = {entry.name for entry in entry_points(group=ENTRY_POINTS)}
    return {name: by_name(name) for name in sorted({*_registered, *installed})}


def resolve(method: str | type[Method]) -> type[Method]:
    """A name, `file.py:Class`, or the class itself."""
    if not isinstance(method, str):
        return _named(method)
    path, _, class_name = method.rpartition(":")
    if method.endswith(".py"):
        raise CambiumError(f"Name the class too: {method}:ClassName.")
    return _from_file(Path(path), class_name) if path.endswith(".py") else by_name(method)


def by_name(name: str) -> type[Method]:
    """Imports nothing but installed packages, so it is safe for a name from a stranger's model."""
    name = name.lower().replace("_", "-")
    _import_own(name)
    if name not in _registered:
        _import_own()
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
    """Of the files that define it and its parents, and of the parts and helpers that they import.

    None for a method that was defined at a prompt.
    """
    try:
        own = Path(inspect.getfile(method)).parent
        waiting = [sys.modules[parent.__module__] for parent in method.__mro__]
        homes = [own, *(PACKAGE / name for name in ("methods", "methods/base", "heads", "parts"))]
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
    """Not a package, whose contents depend on what else has been imported."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return sys.modules.get(value.__module__)
    return value if inspect.ismodule(value) and "__path__" not in vars(value) else None


@cache
def _import_own(like: str | None = None) -> None:
    """All files, or those that begin as this name does, which spares a tenth of the start-up."""
    for module in pkgutil.iter_modules(methods.__path__):
        if like is None or module.name[:3] == like.replace("-", "_")[:3]:
            importlib.import_module(f"{methods.__name__}.{module.name}")


def _is_own(method: type[Method]) -> bool:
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
