"""A method's other scores and the frozen baseline appear wherever its own figure does."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, TINY, digits

import cambium
from cambium.engine.history import History
from cambium.experiments import runner
from cambium.experiments.results import Result
from cambium.report import tables
from cambium.report.comparison import figures, runs
from cambium.report.comparison.runs import comparisons

FIXTURES = Path(__file__).parents[1] / "fixtures"
BRIEF = {"epochs": 1, "first_epochs": 1, "memory_per_class": 2}
ICARL = {"method": "icarl", "settings": BRIEF}


@pytest.fixture(scope="module")
def options():
    data = {"data": digits(range(4), slice(4)), "test_data": digits(range(4), slice(4, 12))}
    return SMALL | data | {"image_size": 32, "increment": 2, "cache": False}


@pytest.fixture(scope="module")
def results(options, tmp_path_factory):
    return cambium.run_seeds(**options, **ICARL, seed=[1, 2], out=tmp_path_factory.mktemp("icarl"))


def test_the_baseline_is_a_run_of_simplecil_and_costs_the_run_nothing(results, options):
    frozen = cambium.run(**options, method="simplecil", seed=1)
    assert results[0].frozen_baseline.top1 == [stage.top1 for stage in frozen.stages]
    assert results[0].frozen_baseline.average_accuracy == frozen.average_accuracy
    assert Result.read(results[0].folder / "results.json") == results[0]
    alone = cambium.run(**options, **ICARL, seed=1, frozen_baseline=False)
    assert (alone.frozen_baseline, frozen.frozen_baseline) == (None, None)
    assert alone.images_encoded == results[0].images_encoded
    assert alone.accuracy_matrix == results[0].accuracy_matrix


def test_a_run_stopped_during_its_baseline_is_not_trained_again(options, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "evaluate_stage", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cambium.run(**options, **ICARL, out=tmp_path)
    stopped = Result.read(tmp_path / "results.json")
    resumed = cambium.run(**options, **ICARL, out=tmp_path)
    assert resumed.frozen_baseline is not None
    assert resumed.seconds == stopped.seconds


def test_a_net_from_scratch_has_no_baseline_and_records_a_reduced_micro_batch(monkeypatch):
    of_stage = History.of_stage

    def after_running_out_of_memory(history):
        history.reduced_micro_batch = 4
        return of_stage(history)

    monkeypatch.setattr(History, "of_stage", after_running_out_of_memory)
    result = cambium.run(**TINY, data=digits([0, 1]), method="finetune", settings={"epochs": 1})
    assert (result.frozen_baseline, result.stages[0].reduced_micro_batch) == (None, 4)
    assert "reduced to 4" in tables.summary(result)


@pytest.mark.parametrize("name", ["nearest-mean", "frozen baseline"])
def test_summaries_tables_and_figures_show_them(name, results, tmp_path, monkeypatch):
    if name == "nearest-mean":
        summaries = [result.other_heads[name] for result in results]
    else:
        summaries = [result.frozen_baseline for result in results]
    finals = [summary.final_accuracy for summary in summaries]
    mean, deviation = np.mean(finals), np.std(finals, ddof=1)
    assert f"{summaries[0].average_accuracy:.2f} average, {finals[0]:.2f} final" in next(
        line for line in tables.summary(results[0]).splitlines() if line.startswith(name)
    )
    assert f"final {mean:.2f} +/- {deviation:.2f}" in next(
        line for line in tables.over_seeds(results).splitlines() if name in line
    )
    monkeypatch.setattr("cambium.report.comparison.page.FIGURES", {"": figures.cost})
    report = cambium.write_report(results[0].folder.parent, out=tmp_path)
    folder = report.sections[0].folder
    assert f"/ {mean:.2f} ± {deviation:.2f}" in report.page.read_text("utf-8")
    assert rf"/ {mean:.2f} $\pm$ {deviation:.2f}" in (folder / "table.tex").read_text("utf-8")
    (row,) = csv.DictReader((folder / "table.csv").read_text("utf-8").splitlines())
    stem = name.replace("-", "_").replace(" ", "_")
    assert float(row[f"{stem}_final"]) == pytest.approx(mean, abs=1e-3)
    (comparison,) = comparisons(runs.find_results([results[0].folder.parent]))
    labels = [text.get_text() for text in figures.accuracy(comparison.rows).legends[0].texts]
    assert any(text.startswith(f"{mean:.1f} ") and text.endswith(name) for text in labels)


@pytest.mark.parametrize(("name", "format"), [("runs-1/run", 1), ("results-2", 2)])
def test_stored_results_open_whole_and_are_diagnosed(name, format, tmp_path, cli):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    written = json.loads((folder / "results.json").read_text())
    result = Result.read(folder / "results.json")
    assert result.format == format
    assert result.model_dump(mode="json", exclude_unset=True) == written
    status, printed = cli("diagnose", folder)
    assert not status
    assert ("frozen baseline: " in printed) == (format == 2)
