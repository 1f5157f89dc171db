"""Images a second through ViT-B/16, and how many the host can prepare for a GPU."""

import json
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from common import VIT_B, measure
from inputs import VIT_TINY, arrays, folders
from timing import in_python, ratio, seconds_of, short

ROUNDS = 3
# ViT-B/16's linear layers, with the last block's for the class token alone, and its attention.
OPERATIONS = 2 * (11 * 12 * 768**2 * 197 + 3 * 768**2 * 197 + 768**2 * 196 + 11 * 2 * 768 * 197**2)
INSTRUCTIONS = {
    "all": {},
    "AVX-512 without bf16": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"},
    "AVX2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"},
}
TRAINED = ("finetune", "icarl", "l2p", "aper-adapter")


def encoding(sheet):
    sheet.heading("Instructions", "Loop", "Images/s", "Ratio", "Of the limit", "Lowest cosine")
    for name, limits in INSTRUCTIONS.items():
        if sheet.wants(name):
            found = sheet.once(name, _encoding_under, limits)
            speeds = found["speeds"]
            for loop, cosine in found["cosines"].items():
                share = f"{speeds[loop] / speeds['limit']:.0%}" * (loop == "Cambium")
                cells = short(speeds[loop]), ratio(speeds[loop], speeds["timm, fp32"]), share
                sheet.row(name, loop, *cells, f"{cosine:.5f}")


def _encoding_under(limits):
    return json.loads(measure(sys.executable, __file__, **limits).output)


def _encoding():
    """In turns, so that a noisy machine slows all alike. The limit is one large product's speed."""
    import plain
    import torch

    import cambium
    from cambium.data.objects import read_pair
    from cambium.engine.threads import parallel_map, parallel_workers
    from cambium.nets import kernels

    gpu, net = plain.DEVICE == "cuda", plain.network(VIT_B, 224)
    engine = cambium.Model(backbone=VIT_B, progress=False).engine
    mixed = engine.hardware.precision != "fp32"
    images, labels = arrays(4, 4096 if gpu else 8 if mixed else 4, 32)
    theirs = plain.Arrays(images, labels, plain.transform(net, 224))
    ours, loading = read_pair(images, labels).with_view(engine.view), (128, 8) if gpu else (8, 0)
    layer = engine.backbone.net.model.blocks[0].mlp.fc1
    tokens = torch.randn(197 * (128 if gpu else 4), 768).to(engine.device, engine.hardware.dtype)
    products = round(len(images) * OPERATIONS / (2 * len(tokens) * layer.weight.numel()))

    @torch.no_grad()
    def multiply(count):
        with kernels.computing_in(engine.hardware.dtype), kernels.autocast(engine.device):
            for _ in range(count):
                kernels.linear(tokens, layer)

    def timm_loop(autocast):
        return lambda: plain.encode(net, theirs, loading[0], autocast, loading[1])

    shares = [products] if gpu else [round(products / parallel_workers())] * parallel_workers()
    loops = {"timm, fp32": timm_loop(False), "timm, autocast": timm_loop(True)}
    loops = {name: loop for name, loop in loops.items() if mixed or "fp32" in name}
    loops["Cambium"] = lambda: engine.features(ours, remember=False)
    features = {name: loop() for name, loop in loops.items()}
    loops["limit"] = lambda: list(parallel_map(multiply, shares))
    times = [[seconds_of(loop) for loop in loops.values()] for _ in range(ROUNDS)]
    speeds = [len(images) / statistics.median(each) for each in zip(*times, strict=True)]
    return {
        "speeds": dict(zip(loops, speeds, strict=True)),
        "cosines": {
            name: float(torch.cosine_similarity(found, features["timm, fp32"]).min())
            for name, found in features.items()
        },
    }


def training(sheet):
    """A later stage's steps, with decoding, teachers and queries; for APER, the first stage's."""
    sheet.heading("Loop", "Images/s", "Ratio to timm in fp32", "To timm under autocast", "GB")
    for name in filter(sheet.wants, TRAINED):
        whole = name in ("finetune", "icarl")
        theirs = sheet.once(f"timm-{whole}", in_python, _timm_steps, whole)
        ours = sheet.once(name, in_python, _method_steps, name)
        ratios = (ratio(ours["speed"], theirs[kind]) for kind in ("fp32", "autocast"))
        sheet.row(f"`{name}`", short(ours["speed"]), *ratios, short(ours["gb"]))


def _sizes():
    import plain

    return (128, 24, 8) if plain.DEVICE == "cuda" else (16, 2, 0)  # batch, steps, workers


def _timm_steps(whole_net):
    """Otherwise only the class token trains, so that gradients cross the frozen blocks."""
    import plain

    (batch, steps, workers), speeds = _sizes(), {}
    net = plain.network(VIT_B, 224, 2).requires_grad_(whole_net)
    net.cls_token.requires_grad_(True)
    transform = plain.transform(net, 224, training=True)
    for name in ("fp32", "autocast"):
        for count in (2, batch * steps // 2):  # the first warms up
            data = plain.Arrays(*arrays(2, count, 32), transform)
            seconds = seconds_of(plain.train, net, data, batch, name == "autocast", workers)
        speeds[name] = len(data) / seconds
    return speeds


def _method_steps(name):
    import cambium
    from cambium.data.objects import read_pair
    from cambium.engine.core import Callback
    from cambium.methods.base import registry

    (batch, steps, _), seconds = _sizes(), []
    wanted = {"epochs": 1, "first_epochs": 0, "batch_size": batch, "memory_per_class": 1}
    wanted |= {"head_start": "random"}  # only the steps are to be timed
    declared = registry.by_name(name).Settings.model_fields
    settings = {key: value for key, value in wanted.items() if key in declared}
    model = cambium.Model(name, VIT_B, settings=settings, progress=False, cache=False)
    if not name.startswith("aper"):
        model.learn(*arrays(2, 1, 32))
    stopwatch = Callback()
    stopwatch.on_step_end = lambda *_: seconds.append(_clock())
    images, labels = arrays(2, batch * (steps + 1) // 2, 32, seed=1)
    model.learn_stage(read_pair(images, labels + 2), [stopwatch])
    return {"speed": batch * steps / (seconds[steps] - seconds[0])}


def _clock():
    import time

    seconds_of(int)  # waits for the GPU
    return time.perf_counter()


def feeding(sheet):
    """No GPU encodes faster than this. The baseline is a loader without workers, so one core's."""
    sheet.heading("Input", "Images/s on one core", "Ratio")
    for name, kind, each in (("32-pixel arrays", None, 512), ("Tiny PNGs", "tiny", 512)):
        _feeding_row(sheet, name, kind and folders(sheet, kind, 10, each, 1) / "train")
    _feeding_row(sheet, "400-pixel JPEGs", folders(sheet, "web", 10, 40, 10) / "train")


def _feeding_row(sheet, name, folder):
    found = sheet.once(name, in_python, _feeding, folder)
    sheet.row(name, short(found["ours"]), ratio(found["ours"], found["theirs"]))


def _feeding(folder):
    import plain
    import torch
    from torchvision import datasets

    import cambium
    from cambium.data.reading import read
    from cambium.engine.batches import decode_for

    torch.set_num_threads(1)
    data, transform = arrays(10, 512, 32), plain.transform(plain.network(VIT_TINY, 224), 224)
    theirs = datasets.ImageFolder(folder, transform) if folder else plain.Arrays(*data, transform)
    ours = read(folder or data).train.with_view(cambium.Model(backbone=VIT_TINY).engine.view)
    batches = [ours.subset(slice(start, start + 128)) for start in range(0, len(ours), 128)]
    gpu = torch.device("cuda" if plain.DEVICE == "cuda" else "meta")
    loader = torch.utils.data.DataLoader(theirs, 128)
    return {
        "ours": len(ours) / seconds_of(lambda: [len(decode_for(gpu, each)) for each in batches]),
        "theirs": len(ours) / seconds_of(lambda: [len(pixels) for pixels, _ in loader]),
    }


if __name__ == "__main__":
    print(json.dumps(_encoding()))
