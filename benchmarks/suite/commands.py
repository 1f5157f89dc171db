"""Every command as a whole process, and its Python entry point after the imports.

The photos are tiny PNGs through a ResNet-18 at 32 pixels, so that the net hides little. Each job
starts from the same files and an empty cache.
"""

import contextlib
import os
import shlex
import shutil
import sys
from pathlib import Path

from common import CAMBIUM, measure
from inputs import RESNET_18, folders
from timing import HERE, in_python, ratio, short, whole_process
from whole_runs import PLAIN

# Classes of 20 photos, runs in a sweep, an agent's steps, and the ultrametric stream's length.
SIZES = {
    "small": {"classes": 10, "runs": 2, "steps": 2048, "length": 3000},
    "large": {"classes": 1000, "runs": 50, "steps": 200_000, "length": 300_000},
}
NET, IN_PYTHON = f"--backbone {RESNET_18} --image-size 32", f"backbone='{RESNET_18}', image_size=32"
OTHERS = [sys.executable, HERE / "plain_others.py"]
BASELINES = {
    "import torch": [sys.executable, "-c", "import torch"],
    "learn": [*PLAIN, "learn", "photos/train", RESNET_18, 32],
    "predict": [*PLAIN, "predict", "photos/test", RESNET_18, 32],
    "run": [*PLAIN, "run", "photos", RESNET_18, 32, 10],
    "rewrite": [*OTHERS, "rewrite"],
    "export": [*PLAIN, "export", RESNET_18, 32],
    "one plot": [*OTHERS, "plots", 1, 10],
    "five plots": [*OTHERS, "plots", 5, 10],
    "ppo": [*OTHERS, "ppo", "{steps}"],
    "a run each": [*CAMBIUM, "run", "--config", "each.toml", "--out", "each"],
    "one by one": [sys.executable, HERE.parent / "ultrametric.py", "--baseline"],
}
BASELINES["one by one"] += ["whole", "--length", "{length}", "--tests", 5]
STREAM = "--dataset artificial --seqlength {length} --nbrtest 5 --blocksz 1 100 1000"
AGENT = "--env CartPole-v1 --steps {steps} --test-episodes 10"
# The command, the same in Python, and the baseline.
JOBS = [
    ("--help", None, "import torch"),
    ("methods", None, "import torch"),
    ("datasets", None, "import torch"),
    ("recipes", None, "import torch"),
    ("cache", None, "import torch"),
    (f"learn new photos {NET}", f"learn('new', 'photos', {IN_PYTHON})", "learn"),
    ("learn model one-more", "learn('model', 'one-more')", "learn"),
    (
        "learn grafted photos --from classifier --image-size 32",
        "from_classifier('classifier', image_size=32).learn('photos')",
        "learn",
    ),
    ("predict model photos/test", "load('model').predict('photos/test')", "predict"),
    ("evaluate model photos", "evaluate(load('model'), 'photos')", "predict"),
    ("calibrate model photos", "calibrate(load('model'), 'photos')", "predict"),
    ("remove model c00001", "with editing('model') as m: m.remove('c00001')", "learn"),
    ("merge model site --out both", "merge(['model', 'site']).save('both')", "learn"),
    ("rename model c00001 c", "with editing('model') as m: m.rename('c00001', 'c')", "rewrite"),
    ("info model", "info('model')", "rewrite"),
    ("history model", "history('model')", "rewrite"),
    ("rollback model", "rollback('model')", "rewrite"),
    ("purge model", "purge('model')", "rewrite"),
    ("share model shared", "share('model', 'shared')", "rewrite"),
    ("export model model.onnx", "export(load('model'), 'model.onnx')", "export"),
    (f"run --data photos {NET}", f"run(data='photos', {IN_PYTHON}, out='out')", "run"),
    (None, f"run_seeds(data='photos', {IN_PYTHON}, seed=[1, 2, 3])", "run"),
    (
        None,
        f"m = Model({IN_PYTHON})\nfor c in Path('photos/train').iterdir(): "
        "m.partial_fit([*c.iterdir()], [c.name] * 20)",
        "learn",
    ),
    ("sweep study.toml --jobs 2", "sweep('study.toml', jobs=2)", "a run each"),
    ("diagnose run", None, "one plot"),
    ("report study", "write_report('study')", "five plots"),
    (f"rl {AGENT}", "rl(tasks=['CartPole-v1'], steps={steps}, test_episodes=10)", "ppo"),
    (None, "load_agent('agent/agent.safetensors')", "import torch"),
    ("challenge online agent", "challenge('online', 'agent')", "import torch"),
    (
        f"ultrametric {STREAM} --out other",
        "ultrametric(dataset='artificial', seqlength={length}, nbrtest=5, blocksz=[1, 100, 1000])",
        "one by one",
    ),
    ("ultrametric --plot Results", "plot_ultrametric('Results')", "five plots"),
]


def all_commands(sheet):
    ways = (f"{way}{column}" for way in ("Command", "Python") for column in ("", ": GB", ": ratio"))
    sheet.heading("Size", "Job", "Baseline", *ways)
    for size in sheet.sizes:
        numbers, start = SIZES[size], _prepared(sheet, size)
        for index, (line, code, baseline) in enumerate(JOBS):
            title = " ".join(line.split()[:3]) if line else code.rpartition("m.")[2].split("(")[0]
            if not sheet.wants(title):
                continue
            plain = [str(part).format(**numbers) for part in BASELINES[baseline]]
            theirs = sheet.once(f"{size}-{baseline}", _afresh, start, whole_process, *plain)
            whole = theirs["seconds"] * (numbers["runs"] if baseline == "a run each" else 1)
            inner = float(theirs["printed"].split()[-1]) if "plain" in plain[1] else None
            cli = line and (whole_process, *CAMBIUM, *shlex.split(line.format(**numbers)))
            python = code and (in_python, _executed, code.format(**numbers))
            cells = []
            for way, job, slower in (("cli", cli, whole), ("python", python, inner)):
                ours = job and sheet.once(f"{size}-{index}-{way}", _afresh, start, *job)
                cells += [short(ours["seconds"]), short(ours["gb"])] if ours else ["", ""]
                cells += [ratio(slower, ours["seconds"]) if ours and slower else ""]
            sheet.row(size, f"`{title}`", baseline, *cells)


def _afresh(start, function, *arguments):
    work = start.with_name("work")
    shutil.rmtree(work, ignore_errors=True)
    with contextlib.chdir(shutil.copytree(start, work, symlinks=True)):
        os.environ["CAMBIUM_CACHE"] = str(work / "cache")
        return function(*arguments)


def _executed(code):
    import cambium

    used = {name: getattr(cambium, name) for name in cambium.__all__ if f"{name}(" in code}
    exec(code, used | {"Path": Path})


def _prepared(sheet, size):
    """A model of two versions, another site's, a classifier and finished runs of each kind."""
    numbers, start = SIZES[size], sheet.out / "inputs" / f"commands-{size}"
    if (start / "plain.pt").exists():
        return start
    shutil.rmtree(start, ignore_errors=True)
    start.mkdir(parents=True)
    (start / "photos").symlink_to(folders(sheet, "tiny", numbers["classes"], 20, 5))
    shutil.copytree(folders(sheet, "tiny", 2, 1, 20) / "test/c00001", start / "one-more/another")
    each = (
        f"data = '{folders(sheet, 'tiny', 10, 20, 5)}'\nbackbone = '{RESNET_18}'\nimage_size = 32\n"
    )
    (start / "each.toml").write_text(each)
    (start / "study.toml").write_text(f"{each}grid.seed = {list(range(numbers['runs']))}")
    with contextlib.chdir(start):
        os.environ["CAMBIUM_CACHE"] = str(start / "cache")
        in_python(_prepare, numbers)
        shutil.rmtree(start / "cache/features")
        measure(*BASELINES["learn"])
    return start


def _prepare(numbers):
    import timm

    import cambium

    net = {"backbone": RESNET_18, "image_size": 32, "progress": False}
    cambium.learn("site", "photos/test", **net)
    cambium.learn("model", "photos", **net)
    cambium.load("model").save("model")
    cambium.run(data="photos", out="run", **net)
    cambium.sweep("study.toml", out="study")
    mlp = {"backbone": "scratch:mlp-100", "boundaries": "given"}
    cambium.run(method="der-dark", data="digits", out="online", **mlp)
    cambium.rl(tasks=["CartPole-v1"], steps=512, test_episodes=2, out="agent")
    cambium.ultrametric(
        dataset="artificial", seqlength=numbers["length"], nbrtest=5, blocksz=[1, 100]
    )
    classifier = timm.create_model(RESNET_18, pretrained=True, num_classes=2)
    timm.models._hub.save_for_hf(classifier, "classifier", {"label_names": ["a", "b"]})
