"""A run replaces only what a run wrote, and reports its own memory and settings."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import MLP, TINY, TINY_VIT, digits, snapshot

import cambium
from cambium import CambiumError, Model
from cambium.data.read_options import ReadOptions
from cambium.experiments import benchmark_data, machine
from cambium.experiments.sweeps import jobs as local
from cambium.experiments.sweeps.jobs import Outcome, run_job
from cambium.store import versions
from cambium.workers import workers

RUN = TINY | {"data": "digits", "class_order": ["0", "1"], "train_per_class": 5}
SWEEP = f'data = "digits"\nbackbone = "{MLP}"\nimage_size = 8\nclass_order = ["0", "1"]\n'
AGENT = {"tasks": [{"env": "CartPole-v1"}], "steps": 16, "test_episodes": 1, "progress": False}
AGENT |= {"ppo": {"n_envs": 1, "n_steps": 16, "batch_size": 16, "n_epochs": 1}}


def add_a_class(folder):
    with cambium.editing(folder, progress=False) as model:
        model.learn(digits([7]))


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cambium.experiments.sweeps.runner.run_locally", lambda jobs, *_: map(run_job, jobs)
    )

    def run(text=""):
        (tmp_path / "grid.toml").write_text(SWEEP + text)
        return cambium.sweep(tmp_path / "grid.toml", out=tmp_path / "out")

    return run


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_model_that_was_learnt_is_refused_before_any_work(
    overwrite, after_a_run, tmp_path, monkeypatch
):
    if after_a_run:
        cambium.run(**RUN, out=tmp_path)
    else:
        Model(**TINY).partial_fit([digits([0]).sources[0].open()], ["0"]).save(tmp_path / "model")
    add_a_class(tmp_path / "model")
    before = snapshot(tmp_path)
    monkeypatch.setattr(benchmark_data, "list_images", pytest.fail)
    with pytest.raises(CambiumError, match=r"Version 2 of .* was not saved by a run"):
        cambium.run(**RUN, out=tmp_path, overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_a_later_seeds_model_stops_the_first_seed_too(tmp_path):
    cambium.run_seeds(**RUN, seed=[1, 2], out=tmp_path)
    add_a_class(tmp_path / "seed-2/model")
    before = snapshot(tmp_path)
    with pytest.raises(CambiumError, match="seed-2"):
        cambium.run_seeds(**RUN, seed=[1, 2], out=tmp_path)
    assert snapshot(tmp_path) == before
    cambium.run_seeds(**RUN, seed=[2, 3], out=tmp_path)  # the finished seed is only read
    assert "7" in cambium.load(tmp_path / "seed-2/model").classes


def test_a_model_that_is_updated_during_the_run_stays(tmp_path, monkeypatch):
    cambium.run(**RUN, out=tmp_path)
    monkeypatch.setattr(machine, "peak_memory_mb", lambda: add_a_class(tmp_path / "model"))
    with pytest.raises(CambiumError, match="not saved by a run"):
        cambium.run(**RUN, out=tmp_path)
    assert "7" in cambium.load(tmp_path / "model").classes


def test_a_runs_model_keeps_its_later_versions_and_its_reading(tmp_path):
    for label in (0, 1):
        for row, source in enumerate(digits([label]).sources):
            (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
            source.open().save(tmp_path / f"data/{label}/{row}.png")
    cambium.run(**TINY, data=tmp_path / "data", class_level="last", out=tmp_path / "out")
    add_a_class(tmp_path / "out/model")
    assert versions.versions(tmp_path / "out/model") == [1, 2]
    assert cambium.load(tmp_path / "out/model").read_options == ReadOptions(class_level="last")


@pytest.mark.parametrize(
    "name", ["results.json", "predictions.csv", "accuracy.png", ".checkpoint/epoch-3.pt"]
)
def test_overwrite_spares_the_users_own_files(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(CambiumError, match=f"{name}, which no run wrote"):
        cambium.run(**RUN, out=tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_reference_is_not_run_over_a_model(tmp_path):
    cambium.run(**RUN, out=tmp_path)
    add_a_class(tmp_path / "model")
    (tmp_path / "results.json").unlink()
    with pytest.raises(CambiumError, match="not saved by a run"):
        cambium.run(**RUN, reference=tmp_path)


def test_a_sweep_does_not_move_a_model_that_was_updated(sweep, monkeypatch):
    (first,) = sweep().runs
    add_a_class(first.folder / "model")
    assert sweep().runs[0].state == "skipped"
    monkeypatch.setattr(cambium, "__version__", "a later one")
    assert "not saved by a run" in sweep().runs[0].error
    assert "7" in cambium.load(first.folder / "model").classes


def test_a_sweep_spares_the_users_choices(sweep, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/choices.json").write_text('["tea", "coffee"]')
    with pytest.raises(CambiumError, match="not written by a sweep"):
        sweep("[choose]\nincrement = [1, 2]")


def test_an_agent_that_has_gone_on_learning_is_not_replaced(tmp_path):
    cambium.rl(**AGENT, out=tmp_path)
    cambium.rl(**AGENT, out=tmp_path, seed=2, overwrite=True)
    agent = cambium.load_agent(tmp_path / "agent.safetensors")
    agent.learn({"env": "CartPole-v1"}, 16, False)
    agent.save(tmp_path / "agent.safetensors")
    before = snapshot(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(CambiumError, match="not the agent that a run saved"):
            cambium.rl(**AGENT, out=tmp_path, seed=2, overwrite=overwrite)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_peak_memory_is_neither_the_parents_nor_the_previous_runs():
    machine.reset_peak_memory()
    start = machine.peak_memory_mb()
    ballast = b"1" * 400_000_000
    with workers(1, 1) as worker:
        in_worker = worker.submit(machine.peak_memory_mb).result()
    del ballast
    peak = machine.peak_memory_mb()
    assert peak > start + 350
    assert in_worker < peak - 100
    assert machine.reset_peak_memory()
    assert machine.peak_memory_mb() < peak - 300


def test_a_worker_goes_on_only_with_runs_that_load_the_same(tmp_path, monkeypatch):
    started = []

    class Worker(ThreadPoolExecutor):
        def __init__(self, count, threads):
            super().__init__(count)
            started.append(self)

        def shutdown(self, kill_workers=False, **options):
            super().shutdown(**options)

    monkeypatch.setattr(local, "workers", Worker)
    monkeypatch.setattr(
        local, "_run_in_worker", lambda job: (Outcome(job.folder, "finished"), True)
    )
    (tmp_path / "grid.toml").write_text(SWEEP + '[grid]\nmethod = ["er", "lda"]\nseed = [1, 2, 3]')
    assert len(cambium.sweep(tmp_path / "grid.toml", out=tmp_path).runs) == 6
    assert len(started) == 2


@pytest.mark.parametrize("backbone", [TINY_VIT, MLP, "./a-folder"])
@pytest.mark.parametrize("view", ["meen=[0,0,0]", "size=64", "interpolation=best"])
def test_a_dry_run_refuses_the_views_that_a_run_refuses(backbone, view, cli):
    status, _ = cli("run", "--data", "digits", "--backbone", backbone, "--view", view, "--dry-run")
    assert view.partition("=")[0] in status


def test_a_dry_run_checks_the_view_against_the_backbones_own(cli, sweep):
    dry = ["run", "--data", "digits", "--dry-run", "--view"]
    assert "at least size (224)" in cli(*dry, "resize=100", "--backbone", TINY_VIT)[0]
    assert "takes colour" in cli(*dry, "grey=true")[0]
    status, printed = cli(*dry, "resize=100", "--view", "border=9", "--backbone", "./a-folder")
    assert not status
    assert json.loads(printed)["view"] == {"resize": 100, "border": 9}
    with pytest.raises(CambiumError, match="no setting 'meen'"):
        sweep("view.meen = [0, 0, 0]")
