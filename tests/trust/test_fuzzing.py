"""Every reader that we wrote either reads a mangled file or names the fault."""

import io
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import PILOT, TINY, digits, encoded, forgeries, noise
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import cambium
from cambium.data.decoding import decode
from cambium.data.label_lists import read_label_list
from cambium.data.label_sequences import read_label_sequence
from cambium.data.named.mnist import _read_idx
from cambium.data.reading import read
from cambium.experiments import configs
from cambium.experiments.results import Result
from cambium.experiments.sweeps.plan import SweepPlan
from cambium.experiments.ultrametric import files
from cambium.report import tables
from cambium.report.comparison import page, runs
from cambium.report.comparison.runs import comparisons
from cambium.report.comparison.table import ComparisonTable

EXAMPLES = int(os.environ.get("CAMBIUM_TEST_EXAMPLES", 60))
ODD = [None, -1, "x", [], {}, [[1.5]], True]
PIECES = [b'"', b",", b";", b"\n", b"\r", b"\0", b"[", b"{", b"=", b"-", b"1e999", b"\xff", b"."]
RECIPE = "method = 'er'\ndata = 'digits'\nseed = [1, 2]\n[settings]\nlr = 0.1\n[view]\nshift = 2\n"
SWEEP = (
    "data = 'digits'\n[grid]\nseed = [1]\n[[case]]\nmethod = 'er'\nchoose.settings.lr = [1, 2]\n"
)


def config(path):
    configs.one_per_seed(path, {})[0].resolved()


def sequence(path):
    read_label_sequence(path, ["a", "b"])


def array(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def image(format):
    pillow_heif.register_heif_opener()
    return encoded(Image.fromarray(noise()), format), lambda path: decode(path.read_bytes(), 4)


READERS = {
    "table.csv": (b'Photos\npath;label;split\na.png;"x;y";train\nb.png;z;test\n', read),
    "labels.txt": (b"id,name\n0,cat\n1,dog\n", read_label_list),
    "labels.json": (b'{"cat": 0, "dog": 1}', read_label_list),
    "sequence.csv": (b"step,label\n1,a\n2,b\n", sequence),
    "sequence.json": (b'["a", "b"]', sequence),
    "sequence.npy": (array([0, 1, 1]), sequence),
    "recipe.toml": (RECIPE.encode(), config),
    "pilot.json": (json.dumps(PILOT).encode(), config),
    "sweep.toml": (SWEEP.encode(), SweepPlan.read),
    "idx": (b"\0\0\x08\x01\0\0\0\x03abc", lambda path: _read_idx(path, (3,))),
    **{name: image(name) for name in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP", "HEIF")},
}
EDITS = st.tuples(
    st.floats(0, 1), st.integers(0, 6), st.sampled_from(PIECES) | st.binary(max_size=3)
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(edits=st.lists(EDITS, max_size=4))
def test_mangled_bytes(name, edits, tmp_path):
    content, reader = READERS[name]
    for place, removed, inserted in edits:
        at = int(place * len(content))
        content = content[:at] + inserted + content[at + removed :]
    (tmp_path / name).write_bytes(content)
    with suppress(*[cambium.CambiumError] * bool(edits)):
        reader(tmp_path / name)


def refusals(path, original, reader):
    """How many of the forged files it refuses. Any other error is raised."""
    count = 0
    for content in forgeries(original, ODD):
        path.write_text(json.dumps(content))
        try:
            reader(path)
        except cambium.CambiumError:
            count += 1
    return count


def test_odd_values_in_a_pilot_config(tmp_path):
    assert refusals(tmp_path / "pilot.json", PILOT, config)


def compared(path, drawn=True):
    for each in comparisons(runs.find_results([path])):
        table = ComparisonTable.of(each, each.rows[0])
        table.markdown(), table.latex(), table.csv()
        for draw in page.FIGURES.values() if drawn else ():
            draw(each.rows)


def test_odd_values_in_a_runs_results(tmp_path):
    def read_all(path):
        compared(path, drawn="CAMBIUM_TEST_EXAMPLES" in os.environ)
        result = Result.read(path)
        tables.title(result), tables.diagnosis_table(result), tables.diagnosis_summary(result)

    data = {"data": digits(range(4), slice(5)), "test_every": 1}
    result = cambium.run(method="er", **data, **TINY)
    assert refusals(tmp_path / "results.json", json.loads(result.to_json()), read_all)
    result.settings["machine"] = None
    (tmp_path / "results.json").write_text(result.to_json())
    with pytest.raises(cambium.CambiumError, match="not a Cambium result"):
        compared(tmp_path)


def test_odd_values_in_an_agents_results(tmp_path):
    brief = {"steps": 16, "test_episodes": 1, "ppo": {"n_envs": 1, "n_steps": 16, "batch_size": 16}}
    result = cambium.rl(tasks=["CartPole-v1"], progress=False, **brief)
    assert refusals(tmp_path / "results.json", json.loads(result.model_dump_json()), compared)


@pytest.mark.parametrize("name", ["run.json", "parameters.json"])
def test_odd_values_in_an_ultrametric_run(name, tmp_path):
    cambium.ultrametric(dataset="artificial", seqlength=100, nbrtest=2, blocksz=[1], out=tmp_path)
    path = next(Path(tmp_path).rglob(name))
    assert refusals(path, json.loads(path.read_bytes()), lambda path: files.read_run(path.parent))
