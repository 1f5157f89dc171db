"""What the benchmarks share."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

VIT_B = "vit_base_patch16_224.augreg_in21k_ft_in1k"
CAMBIUM = [sys.executable, "-m", "cambium"]


@dataclass
class Measured:
    seconds: float
    peak_gb: float
    output: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def measure(*command, **environment):
    """A whole process. Keep the caller small: on Linux a child starts with its parent's peak."""
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(time.perf_counter() - start, usage.ru_maxrss * unit / 1e9, output)


ENCODE = """
import sys, cambium.data.reading
model = cambium.Model("layered")
for images in model.engine.validator.check(*cambium.data.reading.read(sys.argv[1]))[0]:
    model.method.encode(images.with_view(model.engine.view))
"""


def encode(data: Path):
    """Fills the cache for the default backbone under the uncropped view, with and without taps."""
    measure(sys.executable, "-c", ENCODE, data)


def link_subset(source: Path, target: Path, classes: int, train: int, test: int) -> Path:
    """The first classes and the first images of each, by name, as links."""
    for split, count in (("train", train), ("test", test)):
        for folder in sorted((source / split).iterdir())[:classes]:
            (target / split / folder.name).mkdir(parents=True, exist_ok=True)
            for image in sorted(folder.iterdir())[:count]:
                link = target / split / folder.name / image.name
                if not link.exists():
                    link.symlink_to(image.resolve())
    return target


def run_parts(description, parts):
    """Calls each part that the command line asks for, with the data and a scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.only:
            parts[part](arguments.data, Path(scratch))
