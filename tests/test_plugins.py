import sys

import pytest

from cambium import plugins
from cambium.methods.base import registry

METHOD = """
from cambium.methods.simplecil import SimpleCIL
from beside import VALUE

class Mine(SimpleCIL):
    value = VALUE

    def later():
        import lazily
        return lazily.VALUE
"""


@pytest.fixture(autouse=True)
def own_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(plugins, "_folders", [])
    monkeypatch.setattr(plugins, "_neighbours", {})
    yield
    for name in plugins._neighbours:
        sys.modules.pop(name, None)


def write_method(folder, value):
    (folder / "deeper").mkdir(parents=True, exist_ok=True)
    (folder / "method.py").write_text(METHOD)
    (folder / "beside.py").write_text("from deeper import VALUE")
    (folder / "deeper/__init__.py").write_text(f"VALUE = {value}")
    (folder / "lazily.py").write_text(f"VALUE = {value}")
    return f"{folder / 'method.py'}:Mine"


def test_each_plugin_imports_the_files_beside_itself(tmp_path):
    names = {value: write_method(tmp_path / str(value), value) for value in (1, 2)}
    for value in (1, 2, 1):
        method = registry.resolve(names[value])
        assert (method.value, method.later()) == (value, value)


def test_editing_a_file_beside_a_plugin_changes_the_method(tmp_path):
    first = registry.resolve(write_method(tmp_path, 1))
    fingerprint = registry.source_fingerprint(first)
    assert registry.resolve(write_method(tmp_path, 1)) is first
    second = registry.resolve(write_method(tmp_path, 2))
    assert second.value == 2
    assert registry.source_fingerprint(second) != fingerprint
