"""Images a second through ViT-B/16, from files to features, beside plain timm.

python benchmarks/encoding.py FOLDER_OF_CLASS_FOLDERS
"""

import argparse
import statistics
import time

import baseline
import torch
from common import VIT_B
from torch.utils.data import Subset
from torchvision import datasets

import cambium
from cambium.data.reading import read

ROUNDS = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--images", type=int, default=4096 if torch.cuda.is_available() else 64)
    arguments = parser.parse_args()
    theirs = datasets.ImageFolder(arguments.folder, baseline.TRANSFORM)
    rows = torch.linspace(0, len(theirs) - 1, arguments.images).long().tolist()
    ours, net = (
        read(Subset(datasets.ImageFolder(arguments.folder), rows)).train,
        baseline.load_net(),
    )
    batch, workers = (128, 8) if torch.cuda.is_available() else (8, 0)

    def timm_loop(autocast):
        return lambda n: baseline.encode(net, Subset(theirs, rows[:n]), batch, autocast, workers)

    def tuned(precision):
        engine = cambium.Model(
            backbone=VIT_B, preprocess="pilot", precision=precision, progress=False
        ).engine
        images = ours.with_view(engine.view)
        return lambda n: engine.features(images.subset(slice(n)), remember=False)

    loops = {
        "timm, fp32": timm_loop(False),
        "timm, autocast": timm_loop(True),
        "cambium, fp32": tuned("fp32"),
        "cambium, auto": tuned("auto"),
    }
    speeds, features = {name: [] for name in loops}, {}
    for loop in loops.values():
        loop(batch)
    for _ in range(ROUNDS):  # in turns, so that a noisy machine slows all alike
        for name, loop in loops.items():
            start = time.perf_counter()
            features[name] = loop(len(rows))
            speeds[name].append(len(rows) / (time.perf_counter() - start))
    for name, found in speeds.items():
        speed = statistics.median(found)
        ratio = speed / statistics.median(speeds["timm, fp32"])
        cosine = torch.cosine_similarity(features[name], features["timm, fp32"]).min()
        print(f"{name:<16} {speed:8.1f} images/s {ratio:5.2f}x  lowest cosine {cosine:.5f}")


if __name__ == "__main__":
    main()
