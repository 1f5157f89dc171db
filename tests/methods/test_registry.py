from pathlib import Path

import pytest
from helpers import small_model
from toy_methods import GrowingAdapters

from cambium import CambiumError, methods, register
from cambium.methods.base import registry
from cambium.methods.simplecil import SimpleCIL
from cambium.testing import check_method


@pytest.fixture(autouse=True)
def _restore_registry(monkeypatch):
    registry.available()
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


def test_a_registered_name_resolves_and_cannot_be_taken_twice():
    mine = register("my-method")(type("Mine", (SimpleCIL,), {}))
    assert registry.resolve("My_Method") is mine
    with pytest.raises(CambiumError, match="belongs to"):
        register("lda")(type("LDA", (SimpleCIL,), {}))


def test_one_more_file_among_the_methods_is_all_that_a_new_one_takes(cli, tmp_path, monkeypatch):
    source = Path(methods.__path__[0], "simplecil.py").read_text("utf-8")
    (tmp_path / "newcomer.py").write_text(source.replace('"simplecil"', '"another"'), "utf-8")
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_import_built_in", registry._import_built_in.__wrapped__)
    assert "scale = 20.0" in cli("methods", "another")[1]
    check_method("another", backbone="scratch:mlp-64", image_size=8)


def test_an_installed_package_adds_a_method(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[cambium.methods]\nplugged = my_plugin:Plugged\n")
    source = "from cambium.methods.lda import LDA\nclass Plugged(LDA): pass\n"
    (tmp_path / "my_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.available()["plugged"].__name__ == "Plugged"


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("simplecl", {}, "Did you mean 'simplecil'"),
        ("gone.py:Mine", {}, "no file gone.py"),
        (dict, {}, "not a subclass"),
        ("lda", {"settings": {"shrinkge": 1}}, "Did you mean 'shrinkage'"),
        ("lda", {"settings": {"shrinkage": 2}}, "shrinkage = 2"),
        ("lda", {"sead": 2}, "Did you mean 'seed'"),
        ("lda", {"preprocess": "other"}, "backbone, pilot"),
        (GrowingAdapters, {"backbone": "resnet18.a1_in1k"}, "needs a plain ViT"),
    ],
)
def test_unsuitable_requests_name_the_cause(method, options, cause):
    with pytest.raises(CambiumError, match=cause):
        small_model(method, **options)


def test_every_hyperparameter_is_documented():
    for name, method in registry.available().items():
        assert all(map(method.Settings.describe, method.Settings.model_fields)), name


def test_a_methods_fingerprint_covers_its_helpers_and_no_other_method(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("def help(): pass")
    source = "import my_helper\nfrom cambium.methods.lda import LDA\nclass Mine(LDA): pass"
    (tmp_path / "mine.py").write_text(source)
    method, read, real = registry.resolve(f"{tmp_path}/mine.py:Mine"), [], Path.read_bytes
    before = registry.source_fingerprint(method)
    (tmp_path / "my_helper.py").write_text("def help(): return 1")
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or real(path))
    assert registry.source_fingerprint(method) != before
    assert {"lda.py", "statistics.py"} <= {*read}
    assert "icarl.py" not in read
