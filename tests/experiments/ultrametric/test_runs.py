import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import digits, renamed, write_folders
from torch.nn import functional as F

import cambium
from cambium import CambiumError
from cambium.experiments.ultrametric import files, runner, scores, training
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.runner import Repeat
from cambium.experiments.ultrametric.streams import Replica
from cambium.experiments.ultrametric.training import Stack

SMALL = {"dataset": "artificial", "data_tree_depth": 2, "data_seq_size": 30, "data_flips_rate": 0.1}
SMALL |= {"seqlength": 750, "nbrtest": 6, "blocksz": [1, 100], "progress": False}
FLAGS = "--dataset artificial --data_tree_depth 2 --seqlength 600 --nbrtest 4 --out R"


def run(out, **options):
    return files.read_run(runner.train_repeats(UltrametricOptions(**SMALL | options, out=out))[0])


def assert_same_curves(found, expected):
    assert {b: a.tolist() for b, a in found.accuracy.items()} == {
        b: a.tolist() for b, a in expected.accuracy.items()
    }


def test_a_run_equals_the_protocol_carried_out_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CPU_WEIGHTS", 3000)  # several stacks
    found, setup = run(tmp_path), Repeat(UltrametricOptions(**SMALL))
    x, test = (
        torch.tensor(setup.examples.drawn[s]).flatten(0, 1) * 2.0 - 1 for s in ("train", "test")
    )
    for block, strides in np.ndindex(3, 7):
        block, initial = (0, 1, 100)[block], setup.training.initial
        a, b, c, d = weights = [t.T.clone().requires_grad_() for t in initial.values()]
        optimiser = torch.optim.SGD(weights, 0.01, momentum=0.5)
        stream = torch.tensor(setup.protocol.stream(Replica(block, strides))).long()
        for rows in (rows for stride in stream.view(-1, 125) for rows in stride.split(10)):
            optimiser.zero_grad()
            F.cross_entropy((x[rows] @ a + b) @ c + d, rows // 1000).backward()
            optimiser.step()
        right = ((test @ a + b) @ c + d).argmax(1) == torch.arange(1200) // 300
        assert found.accuracy[block][strides] == pytest.approx(100 * right.numpy().mean(), abs=0.1)


def test_the_authors_flags_give_the_authors_files(cli):
    flags = f"{FLAGS} -T 0.5 --nnarch FCL --hidden_sizes 9 7 --nonlin relu"
    flags += " --shuffle_classes 0 --blocksz 0 1 50"
    status, output = cli(
        "ultrametric", *flags.split(), "--save_um", "--force_switch", 1, "--repeats", 2
    )
    assert (status, "2 repeats" in output, "±" in output) == (0, True, True)
    name = "ultrametric_length600_batches10_lr0.010000_optimsgd"
    name += "_nonlinRelu_seqlen200_ratio8_noclassreshuffle"
    folder, _ = Path("R/1toM/artificial_4/FCL9x7", name).glob("T0.500_Memory0_??????_*")

    def load(file):
        path = folder / file
        return (
            np.load(path, allow_pickle=True)
            if path.suffix == ".npy"
            else pickle.loads(path.read_bytes())
        )

    labels, shuffled = load("train_labels_orig.pickle"), load("shuffle_50/train_labels_shfl.pickle")
    assert (type(labels), len(labels), sorted(labels)) == (list, 601, sorted(shuffled))
    assert load("distribution_train.pickle") == np.bincount(labels, minlength=4).tolist()
    for file, stream in (
        ("labels_heatmap_orig", labels),
        ("shuffle_50/labels_heatmap_shfl", shuffled),
    ):
        assert np.array_equal(
            load(f"{file}.pickle"), np.eye(4)[stream[:600]].reshape(4, 150, 4).sum(1)
        )
    assert [np.shape(level) for level in load("classes_templates.npy")] == [
        (1, 200),
        (2, 200),
        (4, 200),
    ]
    for start, evaluation in (
        ("var_original", "evaluation_original"),
        ("shuffle_1/var_shuffle", "shuffle_1/evaluation_shuffled"),
    ):
        accuracy, counts = load(f"{start}_accuracy.npy"), load(f"{start}_classes_prediction.npy")
        levels, table = load(f"{evaluation}.npy")[-1]
        assert accuracy[:, 1].tolist() == counts[:, 1].tolist() == [0, 150, 300, 450, 600]
        assert np.array_equal(counts[-1, 0], np.bincount(table[:, 0].astype(int), minlength=4))
        assert levels == pytest.approx(
            [100 * np.mean(table[:, 0] // n == table[:, 1] // n) for n in (1, 2, 4)]
        )
        assert (table.shape, levels[0]) == ((1200, 5), accuracy[-1, 0])
    assert json.loads((folder / "parameters.json").read_text())["Tree Depth"] == 2
    assert sorted(p.stem for p in Path("R/plots").glob("*/*")) == [
        "accuracy",
        "forgetting",
        "labels",
        "profile",
        "scores",
    ]


def test_added_block_sizes_reuse_the_data_and_the_first_weights(tmp_path, monkeypatch):
    whole, first = run(tmp_path / "a", seed=5), run(tmp_path / "b", seed=5, blocksz=[1])
    monkeypatch.setattr("cambium.experiments.ultrametric.examples._draw", None)
    monkeypatch.setattr(
        "cambium.engine.randomness.torch_seeded", lambda *_: torch.random.fork_rng([])
    )
    more = {"use_orig": str(first.path.relative_to(tmp_path / "b")), "out": tmp_path / "b"}
    assert_same_curves(
        files.read_run(runner.train_repeats(UltrametricOptions(blocksz=[100], **more))[0]), whole
    )
    with pytest.raises(CambiumError, match=r"another lr \(0.01\)"):
        runner.train_repeats(UltrametricOptions(lr=0.5, **more))


@pytest.mark.parametrize("stop", [20, 60, 130])
def test_a_killed_run_goes_on_where_it_was(stop, tmp_path, monkeypatch):
    options = {"optimizer": "adam", "memory_sz": 20, "ewc": True, "ewc_lambda": 1}
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CPU_WEIGHTS", 5000)
    calls, step = [], Stack.step

    def counting(*arguments):
        calls.append(step(*arguments))
        if len(calls) == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(Stack, "step", counting)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a", **options)
    resumed, interrupted = run(tmp_path / "a", **options), len(calls)
    assert_same_curves(resumed, run(tmp_path / "b", **options))
    assert interrupted - (len(calls) - interrupted) <= 13  # at most one stride is repeated


def test_replay_and_ewc_lessen_forgetting(tmp_path):
    def gap(**options):
        ladder = {
            "seqtype": "ladder_blocks1",
            "split_length": [250],
            "seqlength": 1000,
            "nbrtest": 1,
        }
        return 100 - run(tmp_path, **ladder, lr=0.05, blocksz=[], **options).accuracy[0][-1]

    plain = gap()
    assert gap(memory_sz=40) < plain - 10
    assert gap(ewc=True, ewc_lambda=3, gamma=1) < plain - 5


def test_ldas_profile_is_zero_and_a_replay_methods_is_not(tmp_path):
    lda = run(tmp_path, method="lda")
    assert not any(scores.gap_history(lda, block).any() for block in (0, 100))
    assert lda.accuracy[0][-1] > 70
    er = run(tmp_path, method="er", memory_sz=2, lr=0.1, seqtype="ladder_blocks1", nbrtest=2)
    assert scores.gap_history(er, 0).mean() > 3
    with pytest.raises(CambiumError, match="where each stage ends"):
        run(tmp_path, method="ewc")


def test_own_folders_are_the_tree_and_own_labels_the_stream(tmp_path):
    names = ("round/0", "round/6", "thin/1", "x")
    write_folders(
        tmp_path / "photos",
        renamed(digits([0, 6, 1, 4], slice(20)), "round/0", "thin/1", "x", "round/6"),
    )
    (tmp_path / "order.csv").write_text("label\n" + "\n".join(names * 100))
    own = {
        "dataset": str(tmp_path / "photos"),
        "image_size": 8,
        "nbrtest": 2,
        "out": tmp_path / "R",
        "lr": 0.05,
    }
    walked = (
        cambium.ultrametric(**own, seqlength=400, temperature=2, blocksz=[10]).profiles[0].runs[0]
    )
    near, far = np.exp([-0.5, -1]) / np.exp([-0.5, -1]).sum()
    assert walked.parameters["Timescales"] == pytest.approx([0, near, far / 2, far / 2])
    given = cambium.ultrametric(**own, labels=tmp_path / "order.csv").profiles[1].runs[0]
    assert given.labels.tolist() == [0, 1, 2, 3] * 100
    assert given.accuracy[0][-1] > 80


def test_the_scores_follow_their_definitions(tmp_path):
    accuracy = {0: np.array([10, 20, 60, 90, 100.0]), 1: np.array([10, 40, 90, 100, 100.0])}
    record = files.StoredRun(tmp_path, {}, "", "", "", 2, np.arange(5) * 100, accuracy)
    np.save(tmp_path / "labels.npy", np.arange(401) >= 100)
    # g = 10, 25, 20, 5; the second label first comes in the second stride.
    expected = {"gap": 15, "total": 6000, "mean": 15, "aligned-total": 2500, "aligned-mean": 12.5}
    assert scores.scores_of(record, 0, scores.explored_at(record)) == expected
    accuracy[0][-1] = 99
    assert set(scores.scores_of(record, 0, None)) == {"gap", "total"}
    assert scores.estimate([1.0, 2.0, 3.0]) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)


def test_the_steepness_of_a_known_sigmoid():
    values = {
        b: scores.ScoreEstimate(7 / (1 + np.exp(-3 * (np.log10(b) - 3))), 0, 1)
        for b in 4 ** np.arange(9)
    }
    assert scores.Profile([], [], {"gap": values}).inverse_steepness("gap") == pytest.approx(
        1000 * np.log(10) / 3, rel=0.01
    )


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("harm",)


def test_the_authors_folders_are_plotted_and_extended_without_running_their_pickles(cli, tmp_path):
    for depth in (1, 2):
        folder = run(tmp_path / "R", data_tree_depth=depth, temperature=1).path
        for file in ("run.json", "labels.npy", "examples.npz", "initial.safetensors"):
            (folder / file).unlink()
    labels = pickle.loads((folder / "train_labels_orig.pickle").read_bytes())
    (folder / "train_labels_orig.pickle").write_bytes(pickle.dumps(list(np.array(labels))))
    (folder / "distribution_train.pickle").write_bytes(pickle.dumps(Harmful()))
    assert (
        cli("ultrametric", "--plot", "R", "--score", "total", "--relative_to", "original")[0] == 0
    )
    assert len(list(Path("R/plots").rglob("*.png"))) == 9
    again = cambium.ultrametric(use_orig=str(folder), out="S", blocksz=[5], data_seq_size=30)
    assert again.profiles[0].runs[0].labels.tolist() == labels
    shutil.copy(folder / "distribution_train.pickle", folder / "train_labels_orig.pickle")
    assert "mkdir" in cli("ultrametric", "--plot", "R")[0]
    assert not Path("harm").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ewc", "needs a --lambda"),
        ("--seqtype random_blocks2_2freq", "two split lengths"),
        ("--nbrtest 900", "larger than seqlength"),
        ("--data_tree_depth 12 --branching 3", "held in memory"),
        ("--lr 1e9", "no longer finite"),
        ("--dataset nowhere", "is no folder"),
        ("--blocksz x", "blocksz"),
        ("--use_orig nowhere", "no run at"),
    ],
)
def test_bad_requests_name_their_cause(cli, flags, message):
    assert message in cli("ultrametric", *f"{FLAGS} {flags}".split())[0]


def test_a_dry_run_estimates_and_writes_nothing(cli, monkeypatch):
    lines = []
    monkeypatch.setattr(runner.progress.console, "print", lambda line, **_: lines.append(line))
    assert cli("ultrametric", *FLAGS.split(), "--blocksz", 1, 200, "--dry-run") == (0, "")
    assert lines[0].startswith(f"Seed 1993: 7 replicas, {15 * (4 + 10 + 7)} steps, about 0:")
    assert not Path("R").exists()


def test_the_plain_net_trains_and_is_tested_in_full_float32(tmp_path, monkeypatch):
    precisions = set()
    forward = training.StackedLayers.__call__

    def recording(*arguments, **options):
        precisions.add(torch.backends.mkldnn.matmul.fp32_precision)
        return forward(*arguments, **options)

    monkeypatch.setattr(training.StackedLayers, "__call__", recording)
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        run(tmp_path, seqlength=100, nbrtest=2, blocksz=[1])
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    assert precisions == {"ieee"}
