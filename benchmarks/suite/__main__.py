"""Times everything that users call, each beside a baseline in the same run.

python benchmarks/suite [--only GROUP...] [--sizes small large] [--match TEXT]

It makes its own inputs, and prints a Markdown table for each group. What --out holds already is
not measured again, so it resumes.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import commands
import methods
import throughput
import whole_runs
from timing import Sheet

GROUPS = {
    "encoding": throughput.encoding,
    "training": throughput.training,
    "feeding": throughput.feeding,
    "inputs": whole_runs.inputs,
    "scale": whole_runs.scale,
    "commands": commands.all_commands,
    "methods": methods.all_methods,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument(
        "--sizes", nargs="+", choices=("small", "large"), default=["small", "large"]
    )
    parser.add_argument("--match", default="", help="only the jobs whose names match this pattern")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    arguments = parser.parse_args()
    for group in arguments.only:
        GROUPS[group](Sheet(arguments.out.resolve(), group, arguments.sizes, arguments.match))
