"""Importing a Python file that the user names. Saved models never lead here."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType

from cambium.errors import CambiumError


def import_file(path: Path) -> ModuleType:
    """Runs the file once, and again only if its content has changed."""
    if not path.is_file():
        raise CambiumError(f"There is no file {path}.")
    source = path.read_bytes()
    name = f"cambium_plugin_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        try:  # from the bytes just hashed: cached bytecode can miss a quick edit
            exec(compile(source, module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
