"""New classes for a fine-tuned classifier: `learn --from` beside fine-tuning and joint training.

python benchmarks/graft.py OLD NEW [--backbones NAME...]

Each folder holds train/<class>/ and test/<class>/. Store both alike, or a net tells them apart by
their compression. The classifiers are trained with plain timm code.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import cambium

BACKBONES = ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k"]
SIZE, EPOCHS, BATCH = 128, 3, 32
RATES = {"vit": 1e-4, "res": 1e-3}  # by the name's beginning


def listed(folders, count):
    pairs = [(p, n) for n, folder in enumerate(folders) for p in sorted(folder.iterdir())[:count]]
    return [path for path, _ in pairs], torch.tensor([label for _, label in pairs])


def create(name, classes):
    size = {"img_size": SIZE} if name.startswith("vit") else {}
    return timm.create_model(name, pretrained=True, num_classes=classes, **size)


def pixels(net, paths):
    config = timm.data.resolve_data_config({"img_size": SIZE}, model=net)
    transform = timm.data.create_transform(**config)
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def fine_tuned(net, paths, labels):
    x, rate = pixels(net, paths), RATES[net.pretrained_cfg["architecture"][:3]]
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(BATCH)]
    net = net.train().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(net.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(batches), pct_start=0.2)
    for rows in batches:
        mirrored = (torch.rand(len(rows)) < 0.5)[:, None, None, None]
        with torch.autocast("cpu", torch.bfloat16):
            logits = net(torch.where(mirrored, x[rows].flip(3), x[rows]))
        torch.nn.functional.cross_entropy(logits.float(), labels[rows]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return net.eval()


def widened(net, classes):
    old, net = net.get_classifier(), copy.deepcopy(net)
    net.reset_classifier(classes)
    for new, kept in zip(net.get_classifier().parameters(), old.parameters(), strict=True):
        new.data[: len(kept)] = kept.data
    return net


@torch.no_grad()
def answers(net, paths):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([net(batch).argmax(1) for batch in pixels(net, paths).split(BATCH)])


def compare(name, old, new, count):
    """Accuracy on the old and the new classes, for each way of learning."""
    names, known = [folder.name for folder in old + new], len(old)
    paths, labels = listed(old + new, count)
    test, truth = listed([folder.parents[1] / "test" / folder.name for folder in old + new], count)
    split = int((labels < known).sum())
    deployed = fine_tuned(create(name, known), paths[:split], labels[:split])
    model = cambium.from_classifier(deployed, names[:known], image_size=SIZE, progress=False)
    model.learn(paths[split:], [names[label] for label in labels[split:]])
    found = {
        "deployed": answers(deployed, test),
        "fine-tuned": answers(
            fine_tuned(widened(deployed, len(names)), paths[split:], labels[split:]), test
        ),
        "graft": torch.tensor([names.index(p.label) for p in model.predict(test)]),
        "joint": answers(fine_tuned(create(name, len(names)), paths, labels), test),
    }
    sides = (truth < known, truth >= known)
    return {
        way: [100 * (best == truth)[s].float().mean() for s in sides] for way, best in found.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--images", type=int, default=200, help="at most, of each class and split")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    old, new = (sorted((folder / "train").iterdir()) for folder in arguments.folders)
    for name in arguments.backbones:
        runs = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            runs.append(compare(name, old, new, arguments.images))
        for way in runs[0]:
            on_old, on_new = np.mean([run[way] for run in runs], 0)
            print(f"{name}, {way}: old {on_old:.1f}, new {on_new:.1f}", flush=True)


if __name__ == "__main__":
    main()
