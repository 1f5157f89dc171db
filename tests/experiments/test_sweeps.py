import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import TINY, TINY_VIT, digits, write_folders

import cambium
from cambium import CambiumError
from cambium.experiments.sweeps.jobs import run_job
from cambium.experiments.sweeps.plan import SweepPlan

BASE = 'data = "digits"\nbackbone = "scratch:mlp-64"\nimage_size = 8\ntrain_per_class = 10\n'
# Behaves as a file beside it says, in its second stage.
METHOD = """
import os, pathlib, time
from cambium.methods.simplecil import SimpleCIL
from cambium.experiments import benchmark
benchmark.CHECKPOINT_SECONDS = -1
HERE = pathlib.Path(__file__).parent

class Moody(SimpleCIL):
    def learn(self, stage):
        with (HERE / "stages").open("a") as file:
            file.write(str(stage.index))
        if stage.index == 1 and (mood := HERE / "mood").exists():
            wanted = mood.read_text()
            mood.unlink()
            if wanted == "die":
                os._exit(9)
            time.sleep(200 if wanted == "wait" else 1 / 0)
        super().learn(stage)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cambium.experiments.benchmark.CHECKPOINT_SECONDS", 5)  # Moody changes it
    Path("moody.py").write_text(METHOD)

    def write(text):
        Path("grid.toml").write_text(text)
        return Path("grid.toml")

    return write


@pytest.fixture
def here(monkeypatch):
    """Spares the start of a worker."""
    monkeypatch.setattr(
        "cambium.experiments.sweeps.runner.run_locally", lambda jobs, *_: map(run_job, jobs)
    )


def states(done):
    return [outcome.state for outcome in done.runs]


def test_cases_cross_the_grid_and_replace_what_they_name(file):
    text = """[grid]
    seed = [1, 2]
    method = ["lda", "simplecil"]
    [[case]]
    [[case]]
    method = "er"
    settings.memory_size = 5
    grid.settings.lr = [0.1, 0.2]
    """
    jobs = [job for each in SweepPlan.read(file(BASE + text)).points for job in each.jobs]
    found = [(j.values["method"], j.values.get("settings"), j.values["seed"]) for j in jobs]
    own = [("er", {"memory_size": 5, "lr": lr}) for lr in (0.1, 0.2)]
    assert found == [
        (*p, seed) for p in [("lda", None), ("simplecil", None), *own] for seed in (1, 2)
    ]
    assert jobs[-1].name.startswith("er_digits_seed=2_lr=0.2_memory_size=5-")


def test_the_example_in_the_docs_is_a_valid_sweep(file, cli):
    page = (Path(__file__).parents[2] / "docs/sweeps.md").read_text()
    file(page.partition("```toml")[2].partition("```")[0])
    assert cli("sweep", "grid.toml", "--dry-run")[1].endswith(
        "12 runs, after 3 trials to choose from\n"
    )


def test_a_dry_run_lists_the_runs_and_writes_nothing(file, cli):
    file(BASE + 'method = "lda"\nseed = [1, 2]\n[choose]\nsettings.shrinkage = [0.1, 0.5, 1]')
    code, printed = cli("sweep", "grid.toml", "--dry-run")
    assert (code, printed.splitlines()[-1]) == (0, "2 runs, after 3 trials to choose from")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[grid]\nmethod = ["lda", "simplcil"]', "With method = 'simplcil'.*Did you mean"),
        ('[grid]\nmethod = "lda"', "list of values for method"),
        ('method = "lda"\n[choose]\nsettings.lr = [1]', "lda has no setting 'lr'"),
        ('[grid]\nmethod = ["lda", "lda"]', "listed twice"),
        ("[choose]\nseed = [1, 2]", "seed cannot be chosen"),
        ("overwrite = true", "decides overwrite"),
        ("incremnt = 2", "Did you mean 'increment'"),
        ('kind = "other"', "kind = 'other'"),
        (f"[grid]\nseed = {[*range(200)]}\nsplit_seed = {[*range(200)]}", "at most 20000"),
        ("[grid\n", "line 5"),
    ],
)
def test_a_faulty_file_is_refused_before_any_run(file, text, cause):
    with pytest.raises(CambiumError, match=f"grid.toml: .*{cause}"):
        cambium.sweep(file(BASE + text))
    assert not Path("runs").exists()


def test_only_changed_data_or_an_edited_method_runs_again_and_old_results_are_kept(file, here):
    write_folders(Path("photos"), digits(range(4), slice(6)))
    grid = file(BASE.replace("digits", "photos") + '[grid]\nmethod = ["lda", "moody.py:Moody"]')
    assert states(cambium.sweep(grid)) == ["finished", "finished"]
    assert states(cambium.sweep(grid)) == ["skipped", "skipped"]
    Path("moody.py").write_text(METHOD + "# edited")
    assert states(cambium.sweep(grid)) == ["skipped", "finished"]
    next(Path("photos/0").iterdir()).unlink()
    assert states(cambium.sweep(grid)) == ["finished", "finished"]
    assert len(list(Path("runs/grid/.superseded").glob("*/results.json"))) == 3


def test_a_choice_never_opens_the_test_images(file, here, digit_folders):
    shutil.copytree(digit_folders, "photos")
    for image in Path("photos/test").rglob("*.png"):
        image.write_bytes(b"unreadable")
    text = 'method = "er"\nvalidation = 0.3\nsettings.epochs = 9\n'
    text += "choose.settings.lr = [1e-6, 0.1, 1e30]"
    done = cambium.sweep(file(BASE.replace("digits", "photos") + text))
    assert [trial.state for trial in done.trials] == ["finished", "finished", "failed"]
    assert done.choices[0]["chosen"] == {"settings.lr": 0.1}
    data = json.loads((done.trials[0].folder / "results.json").read_text())["settings"]["data"]
    assert (data["train_images"], data["test_images"]) == (42, 18)
    assert "cannot be read" in done.runs[0].error
    shutil.copytree(digit_folders, "photos", dirs_exist_ok=True)
    done = cambium.sweep("grid.toml")
    settings = json.loads((done.runs[0].folder / "results.json").read_text())["settings"]
    assert (settings["hyperparameters"]["lr"], settings["data"]["train_images"]) == (0.1, 60)


@pytest.mark.parametrize(
    ("text", "written"),
    [
        (BASE + 'method = "er"\nboundaries = "blurred"', "results.json"),
        (
            'kind = "rl"\nsteps = 64\ntest_episodes = 1\ntasks = ["CartPole-v1"]\n'
            "choose.ppo.learning_rate = [0.001]",
            "results.json",
        ),
        ('kind = "ultrametric"\ndataset = "artificial"\nseqlength = 200\nnbrtest = 2', "*.npy"),
    ],
    ids=["stream", "rl", "ultrametric"],
)
def test_every_kind_of_experiment_runs_once(file, here, text, written):
    done = cambium.sweep(file(text + "\n[grid]\nseed = [1, 2]"))
    assert states(done) == ["finished"] * 2
    assert all(any(outcome.folder.rglob(written)) for outcome in done.runs)
    assert states(cambium.sweep("grid.toml")) == ["skipped"] * 2


def test_a_method_that_raises_is_listed_with_its_traceback_in_the_log(file, here, cli):
    file(BASE + '[grid]\nmethod = ["moody.py:Moody", "lda"]')
    Path("mood").write_text("raise")
    code, printed = cli("sweep", "grid.toml")
    assert "1 run failed" in code
    assert "ZeroDivisionError" in code
    assert printed.startswith("1 failed, 1 finished")
    assert "Traceback" in next(Path("runs").rglob("log.txt")).read_text()


def test_workers_encode_once_survive_a_death_and_the_dead_run_resumes(file, empty_cache):
    text = f'backbone = "{TINY_VIT}"\nimage_size = 32\n'
    text += '[grid]\nmethod = ["lda", "simplecil", "moody.py:Moody"]'
    file('data = "digits"\ntrain_per_class = 3\ntest_per_class = 2\n' + text)
    Path("mood").write_text("die")
    done = cambium.sweep("grid.toml", jobs=2)
    assert states(done) == ["finished", "finished", "failed"]
    results = [json.loads((run.folder / "results.json").read_text()) for run in done.runs[:2]]
    assert sorted(result["images_encoded"] for result in results) == [0, 50]
    (job,) = SweepPlan.read(Path("grid.toml")).points[2].jobs
    assert run_job(job).state == "finished"
    assert Path("stages").read_text() == "01" + "1234"


@pytest.mark.skipif("CAMBIUM_TEST_SLURM" not in os.environ, reason="needs Slurm: see .ci/slurm")
def test_slurm_runs_an_array_and_a_preempted_run_resumes(file):
    resources = '[slurm]\ncpus_per_task = 1\ntime = 30\nmem = "1G"\njob_name = "cambium-test"\n'
    file(BASE + '[grid]\nmethod = ["moody.py:Moody", "lda"]\n' + resources)
    Path("mood").write_text("wait")

    def slurm(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def wait_for(condition):
        for _ in range(1200):
            if found := condition():
                return found
            time.sleep(0.1)
        raise TimeoutError

    with ThreadPoolExecutor() as pool:
        running = pool.submit(cambium.sweep, "grid.toml", slurm=True)
        wait_for(lambda: not Path("mood").exists() or running.done())
        queue = ("squeue", "--noheader", "--array", "--name=cambium-test", "--format=%i %T %C %m")
        job, *given = min(slurm(*queue).splitlines()).split()
        assert (job[-2:], given) == ("_0", ["RUNNING", "1", "1G"])
        slurm("scancel", "--signal=USR2", job)  # what a pre-emption sends
        wait_for(lambda: f"{job} PENDING" in slurm(*queue))
        time.sleep(4)  # of the two minutes that Slurm waits, lest it revoke the new start too
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert states(running.result(300)) == ["finished", "finished"]
    assert Path("stages").read_text() == "01" + "1234"
    assert states(cambium.sweep("grid.toml", slurm=True)) == ["skipped", "skipped"]


def test_tensorboard_gets_losses_and_accuracies(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"method": "er", "data": digits(range(4)), "tensorboard": True, "out": tmp_path}
    result = cambium.run(**options, **TINY)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("test/top1")]
    assert logged == pytest.approx([stage.top1 for stage in result.stages])
    first = result.stages[0].history[0]["losses"]["ce"]
    assert events.Scalars("stream ce/stage 1")[0].value == pytest.approx(first)
