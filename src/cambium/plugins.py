"""Importing a Python file that the user names. Saved models never lead here."""

import ast
import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType

from cambium.errors import CambiumError

PREFIX = "cambium_plugin_"

Sources = dict[Path, bytes]

_folders: list[str] = []  # those added to `sys.path`, the latest plug-in's first
_neighbours: dict[str, Sources] = {}  # the modules that plug-ins have imported from their folders


def import_file(path: Path) -> ModuleType:
    """Run the file once, and again only if it or a module beside it that it imports has changed."""
    if not path.is_file():
        raise CambiumError(f"There is no file {path}.")
    path = path.resolve()
    source = path.read_bytes()
    neighbours = imported_neighbours(path)
    digest = hashlib.sha256(bytes(path) + source)
    for sources in neighbours.values():
        digest.update(b"".join(sources.values()))
    name = PREFIX + digest.hexdigest()[:16]
    _make_importable(path.parent, neighbours)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        writes_no_bytecode = sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # cached bytecode can miss a quick edit
        sys.path.insert(0, str(path.parent))  # as for a script, its own folder comes first
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
            sys.dont_write_bytecode = writes_no_bytecode
    return sys.modules[name]


def imported_neighbours(path: Path) -> dict[str, Sources]:
    """Find the modules and packages beside a file that it imports, directly or through them."""
    neighbours: dict[str, Sources] = {}
    waiting = [path.read_bytes()]
    while waiting:
        for name in sorted(_imported_names(waiting.pop()) - {*neighbours, path.stem}):
            location = path.parent / name
            if (location / "__init__.py").is_file():
                files = sorted(location.rglob("*.py"))
            else:
                files = [location.with_suffix(".py")]
            if sources := {file: file.read_bytes() for file in files if file.is_file()}:
                neighbours[name] = sources
                waiting += sources.values()
    return neighbours


def _imported_names(source: bytes) -> set[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # importing the file reports this, with the file's name
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _make_importable(folder: Path, neighbours: dict[str, Sources]) -> None:
    """Make imports find these modules, not older versions or another plug-in's of the same name."""
    if any(_neighbours.get(name, sources) != sources for name, sources in neighbours.items()):
        stale = neighbours.keys() & _neighbours.keys()
        for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
            del sys.modules[name]
    for name, sources in neighbours.items():
        if name not in sys.modules:
            _neighbours[name] = sources
    # The folder stays on the path for imports within functions, but behind installed packages.
    sys.path[:] = [entry for entry in sys.path if entry not in _folders]
    if str(folder) not in sys.path:
        _folders[:] = dict.fromkeys([str(folder), *_folders])
    sys.path += _folders
    importlib.invalidate_caches()
