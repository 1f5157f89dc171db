"""Every method's training and prediction, with one epoch in each phase and batches of 128.

New rows start at random, as in the baseline, which spares a pass for the class means.

The baseline trains the whole net for one epoch, or for a method that trains nothing encodes the
images; then it classifies the test images.
"""

import tempfile

from inputs import DINO, MINI_VIT, RESNET_18, arrays
from timing import in_python, ratio, seconds_of, short

# The backbone for a method that needs a ViT and for the others, and their side; then classes,
# training and test images of each, and stages. The large size is ten times the small protocol's, on
# a net so small that the method's own work shows.
CASES = {
    "small": (DINO, RESNET_18, 28, 10, 20, 20, 2),
    "large": (MINI_VIT, MINI_VIT, 32, 100, 200, 20, 10),
}


def all_methods(sheet):
    columns = ("Learning", "Ratio", "Predicting", "Ratio", "GB")
    sheet.heading("Method", *(f"{size}: {column}" for size in sheet.sizes for column in columns))
    for name, (needs_vit, trains) in in_python(_catalogue)["methods"].items():
        cells = []
        for size in sheet.sizes if sheet.wants(name) else ():
            vit, other, *case = CASES[size]
            case = (vit if needs_vit else other, *case)
            theirs = sheet.once(f"plain-{size}-{case[0]}", in_python, _plain, *case)
            ours = sheet.once(f"{name}-{size}", in_python, _method, name, *case)
            learning = theirs["train" if trains else "encode"]
            cells += [short(ours["learn"]), ratio(learning, ours["learn"]), short(ours["predict"])]
            cells += [ratio(theirs["predict"], ours["predict"]), short(ours["gb"])]
        if cells:
            sheet.row(f"`{name}`", *cells)


def _catalogue():
    from cambium.methods.base import registry

    def facts(kind):
        fields = kind.Settings.model_fields
        adaptation = fields["adaptation"].default if "adaptation" in fields else None
        vit = "vit" in kind.needs or adaptation not in (None, "none", "finetune")
        return vit, "epochs" in fields and adaptation != "none"

    return {"methods": {name: facts(kind) for name, kind in registry.available().items()}}


def _method(name, backbone, side, classes, train, test, stages):
    import timm
    import torch

    import cambium
    from cambium.methods.base import registry

    fields = registry.by_name(name).Settings.model_fields
    settings = {key: 1 for key in fields if key.endswith("epochs") and fields[key].default}
    settings |= {"batch_size": 128} if "batch_size" in fields else {}
    settings |= {"head_start": "random"} if "head_start" in fields else {}
    options = {"image_size": side, "settings": settings, "cache": False, "progress": False}
    with tempfile.TemporaryDirectory() as scratch:
        if backbone == MINI_VIT:
            options["weights"] = f"{scratch}/weights.pt"
            torch.save(timm.create_model(MINI_VIT).state_dict(), options["weights"])
        model = cambium.Model(name, backbone, plan=(stages, classes), **options)
    (images, labels), tests = arrays(classes, train, 32), arrays(classes, test, 32, seed=1)[0]
    model.engine.backbone.net.eval()  # loading the weights is not the method's time
    parts = zip(images.reshape(stages, -1, 32, 32, 3), labels.reshape(stages, -1), strict=True)
    learning = sum(seconds_of(model.learn, *part) for part in parts)
    learning += seconds_of(model.predict, images[0])  # which derives the head, and calibrates
    return {"learn": learning, "predict": seconds_of(model.predict, tests)}


def _plain(backbone, side, classes, train, test, stages):
    import plain

    net = plain.network(backbone, side, classes)

    def data(each, training=False):
        return plain.Arrays(*arrays(classes, each, 32), plain.transform(net, side, training))

    return {
        "train": seconds_of(plain.train, net, data(train, training=True), workers=0),
        "encode": seconds_of(plain.encode, net, data(train), workers=0),
        "predict": seconds_of(plain.encode, net, data(test), workers=0),
    }
