"""A method, a dataset and a backbone from outside the package. See docs/extending.md."""

import sys

import safetensors.torch
import timm
import torch
from sklearn.datasets import load_digits
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

import cambium
from cambium.parts import CosineHead, local_cross_entropy


@cambium.register("tuned-means")
class TunedMeans(cambium.Method):
    """A cosine head whose new rows start at the class means and are then trained."""

    class Settings(cambium.Training, cambium.Method.Settings):
        epochs: int = 2
        lr: float = 1e-3
        sharpness: float = 10.0
        """Multiplies the scores in the loss."""

    def __init__(self, settings, engine):
        super().__init__(settings, engine)
        self.head = CosineHead(engine.backbone.width)

    def grow(self, layout):
        self.head.grow(layout.total)

    def learn(self, stage):
        features = F.normalize(self.engine.features(stage.images))
        with torch.no_grad():
            for label in stage.new:
                self.head.weight[label] = features[stage.images.labels == label].mean(0)

        def loss(batch):
            scores = self.settings.sharpness * self.head(self.engine.backbone.net(batch.pixels))
            return {"ce": local_cross_entropy(scores, batch.labels, stage.present)}

        cambium.Trainer(self.engine, self, self.settings).fit(loss, stage.images)

    def forward(self, inputs):
        return {"head": self.head(inputs["features"])}


@cambium.register_dataset("inverted-digits")
def inverted_digits(data_dir):
    """300 digits, dark on light."""
    digits = load_digits()
    images, labels = 1 - digits.images / 16, digits.target
    train = cambium.read_pair(images[:200], labels[:200])
    test = cambium.read_pair(images[200:300], labels[200:300])
    return cambium.Splits(train, test)


@timm.models.register_model
def vit_half_tiny(pretrained=False, **options):
    """The first six blocks of ViT-Tiny."""
    return VisionTransformer(embed_dim=192, depth=6, num_heads=3)


if __name__ == "__main__":  # writes weights for that backbone to the file named
    net = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True)
    net.blocks = net.blocks[:6]
    safetensors.torch.save_model(net, sys.argv[1])
