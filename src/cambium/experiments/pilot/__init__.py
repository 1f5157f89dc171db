"""PILOT's JSON configs as Cambium's run options. All knowledge of their keys is in this package."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch

from cambium.errors import CambiumError, suggestion
from cambium.experiments.pilot import paper, recent
from cambium.experiments.pilot.keys import Config
from cambium.methods.base import registry
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning

log = logging.getLogger(__name__)

METHODS, KEYS = paper.METHODS | recent.METHODS, paper.KEYS | recent.KEYS
DATASETS = {
    "cifar224": "cifar100",
    "imagenetr": "imagenet-r",
    "imageneta": "imagenet-a",
    "cub": "cub200",
    "objectnet": "objectnet",
    "omnibenchmark": "omnibenchmark",
    "vtab": "vtab",
}
# What timm 0.6 meant by these names; today's untagged ViT-B has other weights.
BACKBONES = {
    "vit_base_patch16_224": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "vit_base_patch16_224_in21k": "vit_base_patch16_224.augreg_in21k",
    "vit_base_patch16_224_sam": "vit_base_patch16_224.sam_in1k",
    "vit_base_patch16_224_dino": "vit_base_patch16_224.dino",
}


def translate(values: Mapping[str, Any], choose_device: bool = True) -> dict[str, Any]:
    config = Config(values)
    name = _current(str(config["model_name"]))
    if name not in METHODS:
        raise CambiumError(f"PILOT's method {name!r} is not offered.{suggestion(name, METHODS)}")
    if unknown := [key for key in config.values if key not in KEYS]:
        raise CambiumError(" ".join(f"Unknown key {k!r}.{suggestion(k, KEYS)}" for k in unknown))
    method = METHODS[name]
    suffix = method.suffix if isinstance(method.suffix, str) else method.suffix(config)
    ours = method.name if isinstance(method.name, str) else method.name(config)
    settings = {key: value for part in method.parts for key, value in part(config).items()}
    if issubclass(registry.by_name(ours).Settings, Tuning):
        settings.update(AS_PUBLISHED)
    options = {
        "method": ours,
        "settings": settings,
        "data": "named:" + config.choice("dataset", DATASETS),
        "backbone": _backbone(str(config["backbone_type"]), name, suffix),
        "preprocess": method.views.get(config["dataset"].lower(), "pilot"),
        **{key: config[key] for key in ("seed", "shuffle", "init_cls", "increment")},
    }
    devices = config.get("device", [0])
    if choose_device:
        options["device"] = _device(devices)
    if idle := [key for key in config.values if key not in config.read]:
        log.warning("These keys have no effect on %s: %s.", name, ", ".join(idle))
    return options


def _current(name: str) -> str:
    """Return the present name of a method that PILOT has renamed, such as ADAM."""
    return re.sub(r"^adam_", "aper_", name.lower()).replace("dual_prompt", "dualprompt")


def _backbone(given: str, method: str, suffix: str) -> str:
    name = _current(given).replace("pretrained_vit_b16_224", "vit_base_patch16_224")
    if not name.endswith(suffix):
        raise CambiumError(f"{method} needs a backbone_type that ends in {suffix}, not {given!r}.")
    if (base := name.removesuffix(suffix)) not in BACKBONES:
        raise CambiumError(
            f"{given!r} is no backbone_type of {method}. Name PILOT's ViT-B/16 in the config, and "
            "any other timm model with --backbone."
        )
    return BACKBONES[base]


def _device(given: Any) -> str:
    listed = [str(entry).strip() for entry in (given if isinstance(given, list) else [given])]
    if not listed or not all(re.fullmatch(r"-1|\d+", entry) for entry in listed):
        raise CambiumError(f"device must list GPU numbers, or -1 for the CPU, not {given!r}.")
    if listed[0] == "-1":
        return "cpu"
    if not torch.cuda.is_available():
        log.warning("The config asks for GPU %s, and there is none: using the CPU.", listed[0])
        return "cpu"
    return ",".join(f"cuda:{number}" for number in dict.fromkeys(listed) if number != "-1")
