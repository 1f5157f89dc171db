"""PILOT's JSON configs as Cambium's run options. All knowledge of their keys is here."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from cambium.errors import CambiumError, suggestion

log = logging.getLogger(__name__)

OLDER_KEYS = {"convnet_type": "backbone_type", "get_original_convnet": "get_original_backbone"}
DATASETS = {
    "cifar224": "cifar100",
    "imagenetr": "imagenet-r",
    "imageneta": "imagenet-a",
    "cub": "cub200",
    "objectnet": "objectnet",
    "omnibenchmark": "omnibenchmark",
    "vtab": "vtab",
}
CODA_VIEWS = {"cifar224": "pilot-coda-cifar", "imagenetr": "pilot-coda"}
# What timm 0.6 meant by these names; today's untagged ViT-B has other weights.
BACKBONES = {
    "vit_base_patch16_224": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "vit_base_patch16_224_in21k": "vit_base_patch16_224.augreg_in21k",
    "vit_base_patch16_224_sam": "vit_base_patch16_224.sam_in1k",
    "vit_base_patch16_224_dino": "vit_base_patch16_224.dino",
}
WHOLE_VIT = ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"]


class _Config:
    """Notes which keys are read, so that the others can be reported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {OLDER_KEYS.get(key, key): value for key, value in values.items()}
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise CambiumError(f"The key {key!r} is missing.")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def flag(self, key: str) -> bool:
        if not isinstance(value := self[key], int):
            raise CambiumError(f"{key} must be true or false, not {value!r}.")
        return bool(value)

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        if (value := str(self[key]).lower()) not in meanings:
            raise CambiumError(f"{key} must be one of {', '.join(meanings)}, not {self[key]!r}.")
        return meanings[value]

    def require(self, **shipped: Any) -> None:
        """Keys whose other values fail in PILOT, or are not offered here."""
        for key, value in shipped.items():
            if self.get(key, value) != value:
                raise CambiumError(f"{key} = {self[key]!r} is not supported; only {value!r} is.")


Part = Callable[[_Config], dict[str, Any]]


def _renamed(**keys: str) -> Part:
    """Our setting = PILOT's key."""
    return lambda config: {ours: config[theirs] for ours, theirs in keys.items()}


def _memory(config: _Config) -> dict[str, Any]:
    if config.get("fixed_memory") is not None and config.flag("fixed_memory"):
        return {"memory_per_class": config["memory_per_class"]}
    return {"memory_size": config["memory_size"]}


def _steps(config: _Config) -> dict[str, Any]:
    return {
        "schedule": "step",
        "milestones": config["milestones"],
        "lr_decay": config["lrate_decay"],
    }


def _first_steps(config: _Config) -> dict[str, Any]:
    return {
        "first_milestones": config["init_milestones"],
        "first_lr_decay": config["init_lr_decay"],
    }


def _foster(config: _Config) -> dict[str, Any]:
    return {"isolate_new_rows": config.choice("oofc", {"ft": False, "az": True})}


def _memo(config: _Config) -> dict[str, Any]:
    config.require(skip=False)
    if config.choice("scheduler", {"steplr": True, "cosine": False}):
        return _steps(config) | _first_steps(config) | {"pretrained_branch": False}
    config.require(t_max=config["epochs"])
    return {"schedule": "cosine", "pretrained_branch": False}


def _tuning(config: _Config) -> dict[str, Any]:
    return {
        **_renamed(epochs="tuned_epoch", lr="init_lr", batch_size="batch_size")(config),
        "weight_decay": config.get("weight_decay", 5e-4),
    }


def _prompt_schedule(config: _Config) -> dict[str, Any]:
    config.require(pretrained=True, drop=0, drop_path=0)
    schedules = {"constant": "constant", "steplr": "step", "cosine": "cosine"}
    settings = {"optimizer": config["optimizer"], "schedule": config.choice("scheduler", schedules)}
    if settings["schedule"] == "step":
        settings |= _renamed(milestones="init_milestones", lr_decay="init_lr_decay")(config)
    return settings


def _pool(config: _Config) -> dict[str, Any]:
    config.require(get_original_backbone=True, freeze=WHOLE_VIT, embedding_key="cls")
    config.require(prompt_pool=True, prompt_key=True)
    settings = _renamed(
        pool_size="size",
        length="length",
        top_k="top_k",
        start="prompt_key_init",
        stage_slots="use_prompt_mask",
        inherit_prompts="shared_prompt_pool",
        inherit_keys="shared_prompt_key",
        batch_vote="batchwise_prompt",
    )(config)
    if config["scheduler"] == "cosine":
        settings["min_lr"] = config.get("min_lr", 1e-8)
    pull = config["pull_constraint_coeff"] if config.flag("pull_constraint") else 0
    return settings | {"pull": pull}


def _l2p(config: _Config) -> dict[str, Any]:
    readouts = {"prompt": "prompts", "token": "class", "token+prompt": "class+prompts"}
    return {"readout": config.choice("head_type", readouts)}


def _dualprompt(config: _Config) -> dict[str, Any]:
    config.require(head_type="token", use_e_prompt=True, use_prefix_tune_for_e_prompt=True)
    config.require(same_key_value=False)
    general = all([config.flag("use_g_prompt"), config.flag("use_prefix_tune_for_g_prompt")])
    return {
        "general_length": config["g_prompt_length"],
        "general_blocks": config["g_prompt_layer_idx"] if general else [],
        "expert_blocks": config["e_prompt_layer_idx"],
    }


def _coda(config: _Config) -> dict[str, Any]:
    if not isinstance(values := config["prompt_param"], list) or len(values) != 3:
        raise CambiumError(f"prompt_param must be [components, length, penalty], not {values!r}.")
    return dict(zip(("components", "length", "orthogonality"), values, strict=True))


def _aper(config: _Config) -> dict[str, Any]:
    optimizer = config.choice("optimizer", {"sgd": "sgd", "adam": "adamw"})
    return {"optimizer": optimizer, "min_lr": config.get("min_lr", 1e-8)}


def _vpt(config: _Config) -> dict[str, Any]:
    return {"tokens": config["prompt_token_num"], "start": "zero"}


@dataclass(frozen=True)
class _Method:
    name: str | Callable[[_Config], str]
    parts: tuple[Part, ...] = ()
    suffix: str = ""
    """What PILOT needs at the end of the backbone's name."""
    views: Mapping[str, str] = field(default_factory=dict)


_LATER = _renamed(epochs="epochs", lr="lrate", batch_size="batch_size")
_FIRST = _renamed(
    first_epochs="init_epoch",
    first_lr="init_lr",
    first_weight_decay="init_weight_decay",
    weight_decay="weight_decay",
)
_WHOLE_NET = (_LATER, _FIRST, _steps, _first_steps)
_COIL = _renamed(temperature="T", sinkhorn="sinkhorn", norm="norm_term", retrospective="reg_term")
_FOSTER = _renamed(
    first_epochs="init_epochs",
    first_lr="init_lr",
    first_weight_decay="init_weight_decay",
    epochs="boosting_epochs",
    compression_epochs="compression_epochs",
    lr="lr",
    weight_decay="weight_decay",
    batch_size="batch_size",
    temperature="T",
    distillation="lambda_okd",
    boosting_beta="beta1",
    compression_beta="beta2",
    align_boosted="is_teacher_wa",
    align_compressed="is_student_wa",
    align_factor="wa_value",
)
_MEMO = _renamed(
    train_trunk="train_base", train_old_branches="train_adaptive", auxiliary="alpha_aux"
)
_PROMPTS = (_tuning, _prompt_schedule)

METHODS = {
    "finetune": _Method("finetune", _WHOLE_NET),
    "icarl": _Method("icarl", (*_WHOLE_NET, _memory, _renamed(temperature="T"))),
    "coil": _Method("coil", (_LATER, _steps, _memory, _COIL)),
    "der": _Method("der-expandable", (*_WHOLE_NET, _memory)),
    "foster": _Method("foster", (_FOSTER, _foster, _memory)),
    "memo": _Method("memo", (_LATER, _FIRST, _MEMO, _memo, _memory), "_memo"),
    "simplecil": _Method("simplecil"),
    "l2p": _Method("l2p", (*_PROMPTS, _pool, _l2p), "_l2p"),
    "dualprompt": _Method("dualprompt", (*_PROMPTS, _pool, _dualprompt), "_dualprompt"),
    "coda_prompt": _Method("coda-prompt", (*_PROMPTS, _coda), "_coda_prompt", CODA_VIEWS),
    "aper_finetune": _Method("aper-finetune", (_tuning, _aper)),
    "aper_ssf": _Method("aper-ssf", (_tuning, _aper), "_ssf"),
    "aper_vpt": _Method(
        lambda config: "aper-vpt-" + ("shallow" if config["vpt_type"] == "shallow" else "deep"),
        (_tuning, _aper, _vpt),
        "_vpt",
    ),
    "aper_adapter": _Method(
        "aper-adapter", (_tuning, _aper, _renamed(bottleneck="ffn_num")), "_adapter"
    ),
}

# Every key that one of these methods reads, or that PILOT ships for them.
KEYS = frozenset({
    "model_name", "backbone_type", "dataset", "seed", "shuffle", "init_cls", "increment",
    "device", "memory_size", "memory_per_class", "fixed_memory", "batch_size", "init_epoch",
    "init_lr", "init_weight_decay", "init_milestones", "init_lr_decay", "epochs", "lrate",
    "milestones", "lrate_decay", "weight_decay", "T", "sinkhorn", "norm_term", "reg_term",
    "init_epochs", "boosting_epochs", "compression_epochs", "lr", "beta1", "beta2",
    "lambda_okd", "oofc", "is_teacher_wa", "is_student_wa", "wa_value", "train_base",
    "train_adaptive", "alpha_aux", "t_max", "skip", "scheduler", "tuned_epoch", "optimizer",
    "min_lr", "pretrained", "drop", "drop_path", "get_original_backbone", "freeze",
    "prompt_pool", "prompt_key", "size", "length", "top_k", "head_type", "batchwise_prompt",
    "use_prompt_mask", "shared_prompt_pool", "shared_prompt_key", "pull_constraint",
    "pull_constraint_coeff", "prompt_key_init", "embedding_key", "use_g_prompt",
    "g_prompt_length", "g_prompt_layer_idx", "use_e_prompt", "e_prompt_layer_idx",
    "use_prefix_tune_for_g_prompt", "use_prefix_tune_for_e_prompt", "same_key_value",
    "prompt_param", "vpt_type", "prompt_token_num", "ffn_num", "prefix", "print_forget",
    "nb_classes", "nb_tasks", "num_workers", "debug", "calibration_term", "csv_name",
    "initializer", "predefined_key", "global_pool", "reinit_optimizer",
})  # fmt: skip


def translate(values: Mapping[str, Any], choose_device: bool = True) -> dict[str, Any]:
    config = _Config(values)
    name = _current(str(config["model_name"]))
    if name not in METHODS:
        raise CambiumError(f"PILOT's method {name!r} is not offered.{suggestion(name, METHODS)}")
    if unknown := [key for key in config.values if key not in KEYS]:
        raise CambiumError(" ".join(f"Unknown key {k!r}.{suggestion(k, KEYS)}" for k in unknown))
    method = METHODS[name]
    options = {
        "method": method.name if isinstance(method.name, str) else method.name(config),
        "settings": {key: value for part in method.parts for key, value in part(config).items()},
        "data": "named:" + config.choice("dataset", DATASETS),
        "backbone": _backbone(str(config["backbone_type"]), name, method.suffix),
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
    """ADAM became APER, and `dual_prompt` lost its underscore."""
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
    if len(listed) > 1:
        log.warning("Of the GPUs %s, only the first is used.", ", ".join(listed))
    return f"cuda:{listed[0]}"
