"""Every command that writes, stopped in the middle."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from itertools import cycle

import numpy as np
import pytest
from helpers import digits, write_folders
from mishaps import command, fill_the_disk, kill, press_ctrl_c
from PIL import Image

import cambium
from cambium.store import versions
from cambium.store.figures import FORMATS
from cambium.store.files import is_hidden

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

NET = "--backbone scratch:mlp-16 --image-size 8"
RUN = f"run --method er --data first {NET} --increment 1 --no-progress"
STUDY = "method = 'lda'\ndata = 'first'\nbackbone = 'scratch:mlp-16'\ngrid.seed = [1, 2]"
AGENT = "--steps 16 --test-episodes 1 --ppo n_envs=1 --ppo n_steps=16 --ppo batch_size=16"
# With the number of moments to try. CAMBIUM_TEST_MOMENTS raises it for all.
COMMANDS = {
    f"learn new first {NET}": 12,
    "learn shop third": 12,
    "calibrate shop held-out": 6,
    "remove shop 1 --purge": 12,
    "rename shop 1 one": 6,
    "rollback shop": 6,
    "purge shop": 6,
    "share shop shared": 9,
    "share shop earlier-share --overwrite": 9,
    "merge shop site --out shop": 9,
    "export shop shop.onnx": 3,
    "evaluate shop held-out --plot plot.png": 3,
    "cache --clear": 3,
    f"{RUN} --out fresh": 9,
    f"{RUN} --out earlier": 6,
    f"{RUN} --out earlier --seed 2 --overwrite": 9,
    "diagnose earlier": 3,
    "report earlier": 3,
    "sweep study.toml": 3,
    "ultrametric --dataset artificial --seqlength 100 --nbrtest 2 --blocksz 1": 6,
    f"rl --env CartPole-v1 --env CartPole-v1 {AGENT} --out agent": 6,
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Photos, a model with a history, another site's, a share, a run and a cache."""
    root = tmp_path_factory.mktemp("prepared")
    for name, images in {
        "first": digits([0, 1], slice(6)),
        "second": digits([2], slice(6)),
        "third": digits([3], slice(6)),
        "held-out": digits([0, 1, 2], slice(10, 15)),
    }.items():
        write_folders(root / name, images)
    (root / "study.toml").write_text(STUDY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAMBIUM_CACHE", str(root / "cache"))
        for line in (
            *(f"learn shop first {NET}", "share shop earlier-share", "learn shop second"),
            *(f"learn site third {NET}", f"{RUN} --out earlier"),
        ):
            assert command(root, *shlex.split(line)).status == 0
        for _ in range(versions.KEPT_VERSIONS - 2):  # an update then has a version to drop
            cambium.rollback(root / "shop", versions.versions(root / "shop")[-2])
        cambium.learn(root / "shop", root / "second", progress=False)
    return root


def contents(root):
    """What a user would find in each model and output. Reading a half-written one fails."""
    found = {}
    for path in root.rglob("*"):
        name = path.relative_to(root)
        if is_hidden(path, root) or name.parts[0] in ("first", "second", "third", "held-out"):
            continue
        if versions.versions(path):
            model = cambium.load(path, progress=False, cache=False)
            answers = [round(p.confidence, 3) for p in model.predict(digits([0, 2], slice(2)))]
            found[name] = (model.photos, answers)
        elif path.name == "results.json":
            content = json.loads(path.read_bytes())
            found[name] = content.get("accuracy_matrix") or content["reward_matrix"]
        elif path.suffix == ".png":
            with Image.open(path) as image:
                found[name] = np.asarray(image).shape
        elif path.suffix in (".csv", ".md", ".onnx") or path.name.endswith("accuracy.npy"):
            found[name] = path.read_bytes()
    return found


@pytest.mark.parametrize("line", COMMANDS)
def test_a_stopped_command_loses_nothing_and_can_be_given_again(
    line, prepared, tmp_path, monkeypatch
):
    root, arguments, before = tmp_path / "work", shlex.split(line), contents(prepared)
    monkeypatch.setenv("CAMBIUM_CACHE", str(root / "cache"))

    def afresh(**mishap):
        shutil.rmtree(root, ignore_errors=True)
        return command(shutil.copytree(prepared, root), *arguments, **mishap)

    whole, after = afresh(), contents(root)
    assert whole.status == 0, whole
    count = max(COMMANDS[line], int(os.environ.get("CAMBIUM_TEST_MOMENTS", 0)))
    moments = np.linspace(1, max(1, whole.writes), count).round().astype(int).tolist()
    for at, mishap in dict.fromkeys(zip(moments, cycle([kill, press_ctrl_c, fill_the_disk]))):
        ending, found = afresh(mishap=mishap, at=at), contents(root)
        case = f"{mishap.__name__} at write {at} of {whole.writes}: {ending}"
        assert ending.status in (None, 0, 130) or ending.status.startswith("Error: "), case
        assert "Traceback" not in ending.printed, case
        for name in before | found:
            assert found.get(name) in (before.get(name), after.get(name)), f"{name}: {case}"
        if found != after:
            assert ending.status != 0, case
            again = command(root, *arguments)
            assert (again.status, contents(root)) == (0, after), f"{case}, and then {again}"


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_plot_on_a_full_disk_names_its_file(suffix, prepared, tmp_path):
    root, plot = shutil.copytree(prepared, tmp_path / "work"), f"plot{suffix}"
    arguments = ("evaluate", "shop", "held-out", "--no-cache", "--plot", plot)
    status = command(root, *arguments, mishap=fill_the_disk).status
    assert status.startswith("Error: ")
    assert plot in status


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk_gives_one_message():
    with open("/dev/full", "wb") as full:
        arguments = [sys.executable, "-m", "cambium", "--version"]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "Error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_sweeps_workers_end_with_it_and_print_nothing(how, prepared, tmp_path):
    endless = STUDY.replace("'lda'", "'er'\nsettings.epochs = 1000000")
    (shutil.copytree(prepared, tmp_path / "work") / "study.toml").write_text(endless)
    sweep = subprocess.Popen(
        [sys.executable, "-m", "cambium", "sweep", "study.toml"],
        cwd=tmp_path / "work",
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while sweep.poll() is None and not any(tmp_path.glob("work/runs/*/*/.checkpoint")):
            time.sleep(0.05)
        # A terminal sends Ctrl-C to all the processes. The kernel kills only one.
        (os.killpg if how == "SIGINT" else os.kill)(sweep.pid, getattr(signal, how))
        printed = sweep.communicate(timeout=60)[1]  # it ends once no worker holds the pipe
    except subprocess.TimeoutExpired:
        os.killpg(sweep.pid, signal.SIGKILL)
        raise
    assert sweep.returncode == (130 if how == "SIGINT" else -9)
    assert b"Traceback" not in printed
