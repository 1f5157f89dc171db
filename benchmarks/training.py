"""Training images a second on ViT-B/16 for each family of methods, beside plain fp32 timm.

python benchmarks/training.py FOLDER_OF_CLASS_FOLDERS [--methods NAME...]

A method is timed in the second stage if it trains there, from one optimiser step to a later one,
so decoding, teachers and queries are included. The baselines get ready-made pixels.
"""

import argparse
import time
from collections import defaultdict
from unittest import mock

import baseline
import torch
from common import VIT_B

import cambium
from cambium.data.reading import read
from cambium.engine.trainer import Trainer
from cambium.methods import registry

METHODS = ["finetune", "icarl", "memo", "l2p", "coda-prompt", "aper-adapter", "aper-ssf"]
STEPS = 3


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timm_speed(batch_size, whole_net):
    """Without `whole_net` only the class token trains, so gradients cross the frozen blocks."""
    net = baseline.load_net().train().requires_grad_(whole_net)
    net.cls_token.requires_grad_(True)
    optimiser = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 1e-5, 0.9)
    pixels, times = torch.rand(batch_size, 3, 224, 224, device=baseline.DEVICE), []
    for _ in range(2):
        optimiser.zero_grad()
        net(pixels).square().mean().backward()
        optimiser.step()
        times.append(clock())
    return batch_size / (times[1] - times[0])


def method_speeds(name, images, batch_size):
    """Images a second by phase."""
    declared = registry.by_name(name).Settings.model_fields
    wanted = {"epochs": 1, "first_epochs": 0, "batch_size": batch_size, "memory_per_class": 1}
    settings = {key: value for key, value in wanted.items() if key in declared}
    model = cambium.Model(
        name, VIT_B, preprocess="pilot", settings=settings, plan=(2, 4), progress=False
    )
    times, apply = defaultdict(list), Trainer.apply

    def timed(trainer, gradients):
        apply(trainer, gradients)
        if gradients.images == batch_size:
            times[trainer.phase].append(clock())

    def stage(labels, count):
        first, second = (images.of_classes([c]).subset(slice(count // 2)) for c in labels)
        return first + second

    adapts_once = name.startswith("aper")
    with mock.patch.object(Trainer, "apply", timed):
        if not adapts_once:
            model.learn_stage(stage([0, 1], 2))
        model.learn_stage(stage([2, 3], STEPS * batch_size))
    return {phase: batch_size * (len(t) - 1) / (t[-1] - t[0]) for phase, t in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    if not arguments.no_baseline:
        for name, whole_net in (("whole net", True), ("through frozen blocks", False)):
            print(f"timm, {name}: {timm_speed(arguments.batch_size, whole_net):.2f} images/s")
    images = read(arguments.folder).train
    for name in arguments.methods:
        for phase, speed in method_speeds(name, images, arguments.batch_size).items():
            print(f"{name}, {phase}: {speed:.2f} images/s", flush=True)


if __name__ == "__main__":
    main()
