"""Measuring a job in a process of its own, and keeping the figures."""

import json
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from common import measure

HERE = Path(__file__).parent

# A Python job's time leaves out these imports, and its memory includes them.
IMPORTED = [
    "timm",
    "torchvision",
    "plain",
    "cambium.experiments.runner",
    "cambium.service.update",
]


class Sheet:
    def __init__(self, out, group, sizes, match):
        self.out, self.group, self.sizes, self._match = out, group, sizes, match
        out.mkdir(parents=True, exist_ok=True)

    def wants(self, name):
        return re.search(self._match, name) is not None

    def once(self, name, function, *arguments):
        """The function's result, from an earlier run if there is one."""
        path = self.out / "figures" / self.group / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(function(*arguments)))
        return json.loads(path.read_text())

    def heading(self, *cells):
        print(f"\n## {self.group}\n")
        self.row(*cells)
        print("|---" * len(cells) + "|")

    def row(self, *cells):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def in_python(function, *arguments):
    """Its seconds and the peak GB, and the figures that it returns as a dict."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_timed, function, arguments, dict(os.environ), os.getcwd()).result()


def whole_process(*command):
    found = measure(*command)
    return {"seconds": found.seconds, "gb": found.peak_gb, "printed": found.output[-30:]}


def seconds_of(function, *arguments, **options):
    import torch

    start = time.perf_counter()
    function(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def short(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def ratio(slower, faster):
    return f"{short(slower / faster)}x"


def _timed(function, arguments, environment, folder):
    from cambium.experiments.machine import peak_memory_mb

    os.environ.update(environment)
    os.chdir(folder)
    start = time.perf_counter()
    figures = function(*arguments)
    whole = {"seconds": time.perf_counter() - start, "gb": peak_memory_mb() / 1000}
    return whole | (figures if isinstance(figures, dict) else {})
