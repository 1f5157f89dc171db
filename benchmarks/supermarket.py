"""The Grocery Store dataset in five deliveries: EEIL with both memories, and the default method.

python benchmarks/supermarket.py DATASET_FOLDER [--split val] [--backbone NAME] [--image-size N]

The folder holds the authors' train.txt, val.txt and test.txt. Prints a Markdown table.
"""

import argparse
from pathlib import Path

from grocery import read_split

import cambium
from cambium import defaults

TRAINING = {"epochs": 3, "balanced_epochs": 3, "batch_size": 32, "optimizer": "adam", "lr": 1e-4}
TRAINING |= {"head_start": "random"}  # as in the paper
CASES = {
    "`eeil`, static: 405 photos in all": ("eeil", TRAINING | {"memory_size": 405}),
    "`eeil`, dynamic: 5 photos a product": ("eeil", TRAINING | {"memory_per_class": 5}),
    f"`{defaults.METHOD}` (default): none": (defaults.METHOD, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--image-size", type=int, default=128)
    arguments = parser.parse_args()
    options = {
        "data": read_split(arguments.data, "train"),
        "test_data": read_split(arguments.data, arguments.split),
        "backbone": arguments.backbone,
        "image_size": arguments.image_size,
        "view": {"crop_area": (0.35, 1)},
    }
    print("| Method and memory | Average / final | Forgetting | Seconds |\n|---|---|---|---|")
    for name, (method, settings) in CASES.items():
        found = cambium.run(
            method=method, settings=settings, init_cls=17, increment=16, cache=False, **options
        )
        accuracy = f"{found.average_accuracy:.1f} / {found.final_accuracy:.1f}"
        print(f"| {name} | {accuracy} | {found.forgetting:.1f} | {found.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
