import pytest

from cambium import CambiumError
from cambium.experiments.scenarios import explicit_order, pilot_order, stage_sizes


@pytest.mark.parametrize(
    ("count", "start"), [(100, [68, 56, 78, 8, 23, 84]), (200, [168, 136, 51, 9, 183, 101])]
)
def test_the_order_for_seed_1993_is_pilots(count, start):
    assert pilot_order(range(count), 1993)[:6] == start


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((10, 4, 4), [4, 4, 2]),
        ((4, 1, 1), [1, 1, 1, 1]),
        ((10, 10, 3), [10]),
        ((10, None, 50), [10]),
        ((10, 0, 5), [5, 5]),
        ((10, 6, None), [6, 4]),
        ((100, None, None), [10] * 10),
        ((6, None, None, [1, 3, 2]), [1, 3, 2]),
    ],
)
def test_stage_sizes(arguments, sizes):
    assert stage_sizes(*arguments) == sizes


def test_an_explicit_order_takes_names_or_positions():
    assert explicit_order(["ant", "bee", "cat"], ["Cat", "ant"]) == ["cat", "ant"]
    assert explicit_order(["ant", "bee", "cat"], [1, "2", 0]) == ["bee", "cat", "ant"]
    assert explicit_order(["0", "1", "10", "2"], [2, 0]) == ["2", "0"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (lambda: stage_sizes(5, 6, 1), "cannot have 6"),
        (lambda: stage_sizes(5, None, None, [2, 2]), "add up to 4"),
        (lambda: stage_sizes(100_000, None, 100), "50,050,000 accuracies"),
        (lambda: explicit_order(["ant", "bee"], ["ant", "bea"]), "Did you mean 'bee'"),
        (lambda: explicit_order(["ant", "bee"], ["ant", "ANT"]), "twice"),
        (lambda: explicit_order(["1", "2", "3"], [0, 1, 2]), "lacks"),
    ],
)
def test_impossible_orderings_name_the_cause(request_, cause):
    with pytest.raises(CambiumError, match=cause):
        request_()
