import numpy as np
import pytest

from cambium import CambiumError
from cambium.data.label_sequences import read_label_sequence
from cambium.experiments.ultrametric import examples
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.streams import (
    Replica,
    ShuffleProtocol,
    Tree,
    autocorrelation,
    generate_labels,
)


def labels_of(depth=3, branching=2, **options):
    options = UltrametricOptions(**{"nbrtest": 1} | options)
    return generate_labels(options, Tree.regular(depth, branching), np.random.default_rng(0))


def jumps(depth, temperature):
    weights = np.exp(-np.arange(1, depth + 1) / temperature)
    return weights / weights.sum()


def test_the_published_row_of_transitions():
    expected = [0, 0.918423, 0.037694, 0.037694, *[0.001547] * 4]
    assert Tree.regular(3, 2).transitions_from_0(0.4) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("depth", "b", "temperature"), [(3, 2, 0.8), (2, 3, 1.0), (1, 4, 0.4)])
def test_the_walks_transitions_and_autocorrelation_match_the_closed_forms(depth, b, temperature):
    labels = labels_of(depth, b, temperature=temperature, seqlength=400_000)
    n, q = b**depth, jumps(depth, temperature)
    expected, found = np.zeros((n, n)), np.zeros((n, n))
    for i, j in zip(*np.nonzero(1 - np.eye(n)), strict=True):
        d = next(k for k in range(depth + 1) if i // b**k == j // b**k)
        expected[i, j] = q[d - 1] / ((b - 1) * b ** (d - 1))
    np.add.at(found, (labels[:-1], labels[1:]), 1)
    visits = found.sum(1, keepdims=True)
    assert (len(labels), labels[0]) == (400_001, 0)
    assert (np.abs(found / visits - expected) <= 4 * np.sqrt(expected / visits)).all()
    lags, levels = np.array([1, 2, 3, 8, 21]), np.arange(1.0, depth + 1)
    eigenvalues = q.cumsum() - q - q / (b - 1)
    closed = 1 / n + (b - 1) * b**-levels @ eigenvalues[:, None] ** lags
    assert autocorrelation(labels, lags) == pytest.approx(closed, abs=0.005)


def test_random_pairs_are_correlated_over_one_block():
    labels, lags = labels_of(seqtype="random_blocks2", split_length=[20]), np.array([1, 5, 15, 30])
    w = np.maximum(0, 1 - lags / 20)
    assert autocorrelation(labels, lags) == pytest.approx(w / 2 + (1 - w) / 8, abs=0.006)


def test_the_other_sequences():
    def short(kind, *split):
        return labels_of(seqtype=kind, split_length=split, seqlength=6003)

    blocks = np.arange(6003) // 10
    assert np.array_equal(short("ladder_blocks1", 10), blocks % 8)
    assert np.array_equal(short("ladder_blocks2", 10) // 2, blocks % 4)
    assert (short("ladder_blocks2", 10) % 2).mean() == pytest.approx(0.5, abs=0.03)
    single = short("random_blocks1", 10)
    assert np.array_equal(single, single[::10][blocks])
    assert np.bincount(single).min() > 500
    uniform = short("uniform", 1)
    assert (len(uniform), autocorrelation(uniform, np.array([1]))[0]) == (
        6004,
        pytest.approx(1 / 8, abs=0.02),
    )
    two = labels_of(seqtype="random_blocks2_2freq", split_length=[10, 60], seqlength=6000)
    halves, pairs = (two // 4).reshape(-1, 60), (two // 2).reshape(-1, 10)
    assert not np.ptp(halves, axis=1).any()
    assert not np.ptp(pairs, axis=1).any()
    assert np.ptp(pairs.reshape(-1, 60), axis=1).mean() > 0.9
    assert len(set(two)) == 8


def test_a_walk_is_extended_until_every_label_has_been_learnt_often_enough():
    labels = labels_of(seqlength=100, min_state_visit=30, nbrtest=7)
    assert np.bincount(labels[: (len(labels) - 1) // 7 * 7], minlength=8).min() >= 30
    assert np.bincount(labels[:-9], minlength=8).min() < 30
    with pytest.raises(CambiumError, match="Raise the temperature"):
        labels_of(seqlength=100, min_state_visit=1, temperature=0.01)


def test_the_adapted_temperature_is_the_lowest_that_will_do():
    found = Tree.regular(4, 2).lowest_temperature(100_000)
    assert np.exp(-4 / found) / 8 >= 1e-4 > np.exp(-4 / (found - 0.01)) / 8


def test_an_uneven_tree_jumps_only_where_there_are_leaves():
    tree = Tree.of_paths([("a", "x"), ("a", "y"), ("a", "z"), ("b",)])
    labels = tree.walk(50_000, 1.0, np.random.default_rng(0))
    after = [
        np.bincount(labels[1:][labels[:-1] == c], minlength=4) / (labels == c).sum() for c in (1, 3)
    ]
    near, far = jumps(2, 1.0)
    assert np.array(after) == pytest.approx(
        np.array([[near / 2, 0, near / 2, far], [1 / 3] * 3 + [0]]), abs=0.02
    )


def test_artificial_examples_descend_the_tree():
    options = UltrametricOptions(
        dataset="artificial", data_flips_rate=0.1, shuffle_classes=False, branching=3
    )
    drawn = examples.load_examples(options).drawn
    assert ((drawn["level3"] != drawn["level2"].repeat(3, 0)).sum(1) == 20).all()
    assert set((drawn["train"] != drawn["level3"][:, None]).sum(2).ravel()) == {1, 3}
    assert (drawn["train"].shape, drawn["test"].shape) == ((27, 1000, 200), (27, 300, 200))


@pytest.mark.parametrize("seed", range(8))
def test_every_shuffled_prefix_keeps_its_examples_in_whole_blocks(seed):
    rng = np.random.default_rng(seed)
    options, block = (
        UltrametricOptions(seqlength=500, nbrtest=7, seed=seed),
        int(rng.integers(1, 90)),
    )
    labels, classes = rng.integers(4, size=501), rng.permutation(np.arange(800) % 4)
    protocol = ShuffleProtocol(options, labels, classes)
    assert np.array_equal(classes[protocol.examples], labels)
    for strides in range(1, 8):
        shuffled = protocol.stream(Replica(block, strides))
        original, whole = protocol.examples[: strides * 71], strides * 71 // block * block
        assert np.array_equal(shuffled[whole:], original[whole:])
        cut = [sorted(each[:whole].reshape(-1, block).tolist()) for each in (shuffled, original)]
        assert cut[0] == cut[1]
    assert not np.array_equal(shuffled, original)


def test_replay_draws_evenly_from_the_past_across_evaluations():
    replayed = []
    for seed in range(300):
        options = UltrametricOptions(seqlength=100, nbrtest=5, memory_sz=6, batch_sz=8, seed=seed)
        batches = ShuffleProtocol(options, np.zeros(101, int), np.zeros(1, int)).batches(4)
        assert [len(batch) for batch in batches] == [16, 16, 8]
        replayed.append(batches[0][8:])
    assert max(len(set(batch)) for batch in replayed) <= 6
    shares = np.bincount(np.concatenate(replayed) // 20) / 2400
    assert shares == pytest.approx([0.25] * 4, abs=0.045)


@pytest.mark.parametrize(
    "text",
    [
        "pets/cat\nowl\nowl\n",
        "\ufeffCat\r\n\r\nOWL\r\nowl",
        "cat, owl, owl",
        "0 2 2",
        '"step","label"\n"1","cat"\n"",""\n"2","owl"\n"3","owl"',
        "[0, 2, 2]",
        "Monday's run;;\nstep;Label;note\n1;pets\\cat;\n;;\n2;owl;x\n3;owl",
    ],
)
def test_a_label_sequence_as_people_keep_it(text, tmp_path):
    (tmp_path / "s.txt").write_text(text, newline="")
    assert read_label_sequence(tmp_path / "s.txt", ["pets/cat", "pets/dog", "owl"]).tolist() == [
        0,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\ncaat", "label 2, 'caat'.*Did you mean"),
        ("0,1\n1,0", "several columns"),
        ("\n", "no labels"),
        ('""', "no labels"),
    ],
)
def test_a_faulty_sequence_names_its_fault(text, message, tmp_path):
    (tmp_path / "s.txt").write_text(text)
    with pytest.raises(CambiumError, match=message):
        read_label_sequence(tmp_path / "s.txt", ["cat", "dog"])
