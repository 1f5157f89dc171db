"""Two processes over gloo, against one."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import SMALL, TINY, digits
from torch.testing import assert_close

import cambium

DATA = {
    "data": digits(range(4), slice(9)),
    "test_data": digits(range(4), slice(9, 14)),
    "increment": 2,
}
TRAINING = {"epochs": 2, "batch_size": 7, "lr": 0.01}
RESNET = TINY | {"backbone": "scratch:cifar-resnet8"}


def assert_same_run(one, two):
    states = [cambium.load(folder / "model").method.state_dict() for folder in (one, two)]
    assert_close(states[1], states[0], atol=2e-3, rtol=2e-3)
    results = [json.loads((folder / "results.json").read_text()) for folder in (one, two)]
    assert [result["settings"]["machine"]["processes"] for result in results] == [1, 2]
    assert results[1]["accuracy_matrix"] == results[0]["accuracy_matrix"]
    losses = [[e["losses"] for s in result["stages"] for e in s["history"]] for result in results]
    assert losses[1] == [pytest.approx(row, rel=2e-3, abs=1e-4) for row in losses[0]]


TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.parametrize("pair", ["cpu,cpu", pytest.param("cuda:0,cuda:1", marks=TWO_GPUS)])
def test_listed_devices_match_one_in_batch_norm_exemplars_and_gathered_outputs(tmp_path, pair):
    options = {"method": "dgr", "settings": TRAINING | {"memory_per_class": 3}, **DATA, **RESNET}
    threads = torch.get_num_threads()
    for name, device in (("one", pair.partition(",")[0]), ("two", pair)):
        cambium.run(**options | {"device": device}, out=tmp_path / name)
    assert_same_run(tmp_path / "one", tmp_path / "two")
    assert torch.get_num_threads() == threads


SCRIPT = """
import json, sys
import cambium
for name, options in json.loads(sys.argv[1]).items():
    cambium.run(**options, out=f"{sys.argv[2]}/{name}")
"""


def test_torchrun_matches_one_process_in_streams_statistics_and_features(
    tmp_path, digit_folders, empty_cache
):
    data = {"data": str(digit_folders), "increment": 3, "device": "cpu"}
    runs = {
        "stream": data | TINY | {"method": "derpp", "settings": TRAINING | {"memory_size": 12}},
        "frozen": data | SMALL | {"method": "lda", "image_size": 224, "train_per_class": 3},
    }
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [tmp_path / "script.py", json.dumps(runs), tmp_path / "two"]
    subprocess.run([sys.executable, *launcher, *arguments], check=True, timeout=300)
    for name, options in runs.items():
        cambium.run(**options, cache=False, out=tmp_path / "one" / name)
        assert_same_run(tmp_path / "one" / name, tmp_path / "two" / name)
    assert cambium.run(**runs["frozen"]).images_encoded == 0


def test_only_a_run_takes_several_devices():
    with pytest.raises(cambium.CambiumError, match="Only a benchmark"):
        cambium.Model(**TINY | {"device": "cpu,cpu"})
    with pytest.raises(cambium.CambiumError, match="no device cuda:99"):
        cambium.run(**DATA, **TINY | {"device": "cpu,cuda:99"})
