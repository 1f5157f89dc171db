"""The baselines: each job as plain fp32 torch and timm code would do it.

python plain.py FUNCTION ARGUMENT... runs one as a whole process, and prints its seconds after the
imports.
"""

import sys

import numpy as np
import timm
import torch
from PIL import Image
from timing import seconds_of
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS = min(8, torch.get_num_threads())


class Arrays(Dataset):
    def __init__(self, images, labels, transform):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


def network(backbone, size, classes=0):
    sized = {"img_size": size} if "vit" in backbone else {}
    return timm.create_model(backbone, "." in backbone, num_classes=classes, **sized).to(DEVICE)


def transform(net, size, training=False):
    config = timm.data.resolve_data_config({"img_size": size}, model=net)
    return timm.data.create_transform(**config, is_training=training, color_jitter=None)


@torch.no_grad()
def encode(net, dataset, batch_size=128, autocast=False, workers=WORKERS):
    loader = DataLoader(dataset, batch_size, num_workers=workers, pin_memory=DEVICE == "cuda")
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        return torch.cat([net.eval()(pixels.to(DEVICE)).float().cpu() for pixels, _ in loader])


def train(net, dataset, batch_size=128, autocast=False, workers=WORKERS):
    """One epoch of SGD on the parameters that require gradients."""
    optimiser = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 1e-4, 0.9)
    options = {"shuffle": True, "num_workers": workers, "pin_memory": DEVICE == "cuda"}
    for pixels, labels in DataLoader(dataset, batch_size, **options):
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(net.train()(pixels.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimiser.step()


def features_of(folder, backbone, size):
    net = network(backbone, int(size))
    images = datasets.ImageFolder(folder, transform(net, int(size)))
    return encode(net, images), torch.tensor(images.targets)


def learn(folder, backbone, size):
    """Class means, saved with each photo's features."""
    features, labels = features_of(folder, backbone, size)
    means = F.normalize(
        torch.zeros(max(labels) + 1, features.shape[1]).index_add_(0, labels, features)
    )
    torch.save({"means": means, "features": features.half()}, "plain.pt")
    return means


def predict(folder, backbone, size):
    return (features_of(folder, backbone, size)[0] @ torch.load("plain.pt")["means"].T).argmax(1)


def run(root, backbone, size, stages):
    """Nearest means, tested after each stage. Unlike in PILOT, each image is encoded once."""
    means = learn(f"{root}/train", backbone, size)
    features, labels = features_of(f"{root}/test", backbone, size)
    for classes in np.array_split(np.arange(len(means)), int(stages)):
        seen = labels <= classes[-1]
        ((features[seen] @ means[: classes[-1] + 1].T).argmax(1) == labels[seen]).float().mean()


def export(backbone, size):
    net, pixels = network(backbone, int(size)).cpu().eval(), torch.zeros(1, 3, int(size), int(size))
    torch.onnx.export(net, (pixels,), "plain.onnx", dynamo=True, verbose=False)


if __name__ == "__main__":
    print(seconds_of(globals()[sys.argv[1]], *sys.argv[2:]))
