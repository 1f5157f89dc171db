"""`cambium ultrametric` beside a baseline that trains one replica at a time.

python benchmarks/ultrametric.py [--only small default]

The baseline has the authors' order of work, and takes half their time: a torch module and
optimiser for each replica, batches joined from single examples, and test examples classified
singly. It draws no plots. A `lean` step, which gathers its batch in one call, is timed too.
"""

import argparse
import copy
import sys
import tempfile
import time

from common import CAMBIUM, measure

DATA = ["--dataset", "artificial", "--data_flips_rate", 0.1, "--blocksz", 1, 100, 1000]
BLOCKS, BATCH = (1, 100, 1000), 10
SMALL, DEFAULT = (30_000, 20), (300_000, 300)


def steps_of(length, tests):
    return length // BATCH * (1 + len(BLOCKS) * (tests + 1) / 2)


class Baseline:
    def __init__(self, length, tests):
        import torch

        from cambium.experiments.ultrametric.options import UltrametricOptions
        from cambium.experiments.ultrametric.runner import Repeat

        options = UltrametricOptions(
            dataset="artificial", data_flips_rate=0.1, seqlength=length, nbrtest=tests
        )
        setup = Repeat(options)
        self.protocol, self.x, self.y = setup.protocol, setup.training.x, setup.training.labels
        self.examples = list(zip(self.x[:, None], self.y[:, None], strict=True))
        self.test = setup.training.test[:, None]
        self.net = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(200, 20), torch.nn.Linear(20, 8)
        )

    def train(self, stream, stride=None, lean=False):
        """Tests after each stride."""
        import torch

        net, stream = copy.deepcopy(self.net), stream.astype(int)
        optimiser = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)
        for start in range(0, len(stream), BATCH):
            rows = stream[start : start + BATCH]
            x, y = (self.x[rows], self.y[rows]) if lean else self.examples[rows[0]]
            for row in () if lean else rows[1:]:
                x, y = torch.cat([x, self.examples[row][0]]), torch.cat([y, self.examples[row][1]])
            loss = torch.nn.functional.cross_entropy(net(x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if stride and (start + BATCH) % stride == 0:
                with torch.no_grad():
                    for example in self.test:
                        net(example).argmax().item()

    def run(self):
        from cambium.experiments.ultrametric.streams import Replica

        protocol = self.protocol
        self.train(protocol.stream(Replica(0, protocol.tests)), protocol.stride)
        for block in BLOCKS:
            for strides in range(1, protocol.tests + 1):
                self.train(protocol.stream(Replica(block, strides)), strides * protocol.stride)


def ours(length, tests):
    with tempfile.TemporaryDirectory() as out:
        sizes = ["--seqlength", length, "--nbrtest", tests]
        return measure(*CAMBIUM, "ultrametric", *DATA, *sizes, "--out", out)


def small():
    found, baseline = ours(*SMALL), measure(sys.executable, __file__, "--baseline", "whole")
    ratio = baseline.seconds / found.seconds
    print(f"Small case, whole process: {found}; baseline {baseline}: {ratio:.1f}x")


def default():
    found = ours(*DEFAULT)
    step = found.seconds / steps_of(*DEFAULT)
    print(f"Default size, whole process: {found}, {1e6 * step:.2f} µs a step")
    for line in measure(sys.executable, __file__, "--baseline", "steps").output.splitlines():
        name, seconds = line.split()
        print(f"A {name} step: {1e6 * float(seconds):.0f} µs, {float(seconds) / step:.0f}x")


def time_steps():
    baseline = Baseline(*SMALL)
    stream = baseline.protocol.examples[: SMALL[0]]
    baseline.train(stream[:1000])
    for name in ("baseline", "lean"):
        start = time.perf_counter()
        baseline.train(stream, lean=name == "lean")
        print(name, (time.perf_counter() - start) / (len(stream) / BATCH))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"small": small, "default": default}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--baseline", choices=("whole", "steps"), help=argparse.SUPPRESS)
    parser.add_argument("--length", type=int, default=SMALL[0], help=argparse.SUPPRESS)
    parser.add_argument("--tests", type=int, default=SMALL[1], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline == "whole":
        Baseline(arguments.length, arguments.tests).run()
    elif arguments.baseline:
        time_steps()
    else:
        for part in arguments.only:
            parts[part]()
