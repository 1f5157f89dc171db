"""The MNIST recipes beside their published accuracies. Prints two Markdown tables.

python benchmarks/mnist_tables.py [--data-dir DIR] [--only PATTERN...] [--set KEY=VALUE...]

Runs that are recorded in --out are not repeated.
"""

import argparse
import gc
import json
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

RECIPES = Path(__file__).parents[1] / "recipes"
SEEDS = (1, 2, 3)

# Hsu et al., table 2: mean and deviation for Task-IL, Domain-IL and Class-IL.
HSU = {
    "finetune": ((93.46, 2.01), (55.16, 1.38), (19.71, 0.08)),
    "ewc": ((97.70, 0.81), (58.85, 2.59), (19.80, 0.05)),
    "online-ewc": ((98.04, 1.10), (57.33, 1.44), (19.77, 0.04)),
    "si": ((98.56, 0.49), (64.76, 3.09), (19.67, 0.09)),
    "mas": ((99.22, 0.21), (68.57, 6.85), (19.52, 0.29)),
    "lwf": ((99.60, 0.03), (71.02, 1.26), (24.17, 0.33)),
    "rehearsal-1100": ((99.40, 0.08), (95.16, 0.49), (90.78, 0.85)),
    "rehearsal-4400": ((99.57, 0.07), (97.11, 0.34), (95.59, 0.49)),
    "joint": ((99.52, 0.16), (98.59, 0.15), (97.53, 0.30)),
}
# Buzzega et al.: Class-IL and Task-IL on Split MNIST, and Permuted MNIST.
BUZZEGA = {
    "joint": (95.57, 99.51, 94.33),
    "finetune": (19.60, 94.94, 40.70),
    "online-ewc": (20.46, 98.39, 75.79),
    "si": (19.27, 96.00, 65.86),
    "er-200": (80.43, 97.86, 72.37),
    "er-500": (86.12, 99.04, 80.60),
    "agem-500": (46.66, 98.93, 67.56),
    "der-dark-200": (84.55, 98.80, 81.74),
    "der-dark-500": (90.54, 98.84, 87.29),
    "derpp-200": (85.61, 98.76, 83.58),
    "derpp-500": (91.00, 98.94, 88.21),
    "icarl-500": (70.10, 98.32),
}


def tables():
    """For each heading, rows of cells: recipe, figure, published value and tolerance."""
    scenarios = ("task", "domain", "class")
    columns = (("split", "final"), ("split", "task"), ("permuted", "final"))
    return {
        "Hsu et al. | Task-IL | Domain-IL | Class-IL": {
            name: [
                (f"mnist-hsu/{scenario}/{name}", "final", mean, max(2, 2 * deviation))
                for scenario, (mean, deviation) in zip(scenarios, row, strict=True)
            ]
            for name, row in HSU.items()
        },
        "Buzzega et al. | Class-IL | Task-IL | Permuted": {
            name: [
                (f"mnist-buzzega/{kind}/{name}", figure, value, 3)
                for (kind, figure), value in zip(columns, row, strict=False)
            ]
            for name, row in BUZZEGA.items()
        },
    }


@cache
def mnist(data_dir):
    from cambium.data.reading import read

    gc.set_threshold(200_000)  # as the command line does
    return read("named:mnist", data_dir)


def accuracies(arguments, recipe, seed):
    record = arguments.out / f"{recipe}-{seed}{''.join(arguments.set)}.json"
    if not record.exists():
        import cambium
        from cambium.cli.flags import parse_assignments

        options = {
            "data": mnist(arguments.data_dir),
            "settings": parse_assignments(arguments.set or []),
        }
        result = cambium.run(RECIPES / f"{recipe}.toml", seed=seed, progress=False, **options)
        figures = {"final": result.final_accuracy, "task": result.stages[-1].task_accuracy}
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(figures | {"seconds": result.seconds}))
    return json.loads(record.read_text())


def cell(runs, recipe, figure, published, tolerance):
    if recipe not in runs:
        return ""
    values = [run.result()[figure] for run in runs[recipe]]
    mean = statistics.mean(values)
    text = f"{mean:.1f} ± {statistics.stdev(values):.1f} ({published:.1f})"
    return text if abs(mean - published) <= tolerance else f"**{text}**"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], help="such as 'mnist-hsu/task/*'")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/mnist-tables"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    recipes = [c[0] for table in tables().values() for row in table.values() for c in row]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        runs = {
            recipe: [pool.submit(accuracies, arguments, recipe, seed) for seed in SEEDS]
            for recipe in dict.fromkeys(recipes)
            if any(map(partial(fnmatch, recipe), arguments.only))
        }
        for heading, table in tables().items():
            print(f"\n| {heading} |\n|---|---|---|---|")
            for name, row in table.items():
                if any(cells := [cell(runs, *each) for each in row]):
                    print(f"| `{name}` | {' | '.join([*cells, ''][:3])} |", flush=True)


if __name__ == "__main__":
    main()
