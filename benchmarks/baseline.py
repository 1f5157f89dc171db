"""SimpleCIL as plain torch and timm code would run it, with PILOT's order of work.

It computes in fp32, and encodes the test images of all classes seen again after every stage.
"""

import json
import sys

import numpy as np
import timm
import torch
from common import VIT_B
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
    ]
)


def load_net():
    return timm.create_model(VIT_B, pretrained=True, num_classes=0).to(DEVICE).eval()


@torch.no_grad()
def encode(net, dataset, batch_size, autocast=False, workers=0):
    loader = DataLoader(dataset, batch_size, num_workers=workers)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        return torch.cat([net(pixels.to(DEVICE)).float().cpu() for pixels, _ in loader])


def simplecil(root, stages=10, seed=1993):
    net = load_net()
    train, test = (
        datasets.ImageFolder(f"{root}/{split}", TRANSFORM) for split in ("train", "test")
    )
    position = np.argsort(np.random.RandomState(seed).permutation(len(train.classes)))

    def features(dataset, classes):
        labels = position[dataset.targets]
        rows = np.flatnonzero(np.isin(labels, classes))
        return encode(net, Subset(dataset, rows), 128, workers=2), torch.tensor(labels[rows])

    means, curve = [], []
    for classes in np.array_split(np.arange(len(position)), stages):
        x, y = features(train, classes)
        means += [x[y == label].mean(0) for label in classes]
        x, y = features(test, np.arange(len(means)))
        predicted = (x @ torch.nn.functional.normalize(torch.stack(means)).T).argmax(1)
        curve.append(100 * (predicted == y).double().mean().item())
    return curve


if __name__ == "__main__":
    print(json.dumps(simplecil(sys.argv[1])))
