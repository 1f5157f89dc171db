"""The configs of the methods in the PILOT paper."""

from typing import Any

from cambium.errors import CambiumError
from cambium.experiments.pilot.keys import (
    FIRST,
    LATER,
    Config,
    Translation,
    first_stage,
    memory,
    plain_vit,
    renamed,
    schedule,
    steps,
    tuning,
    vpt,
)

CODA_VIEWS = {"cifar224": "pilot-coda-cifar", "imagenetr": "pilot-coda"}
WHOLE_VIT = ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"]


def _first_steps(config: Config) -> dict[str, Any]:
    return {
        "first_milestones": config["init_milestones"],
        "first_lr_decay": config["init_lr_decay"],
    }


def _foster(config: Config) -> dict[str, Any]:
    return {"isolate_new_rows": config.choice("oofc", {"ft": False, "az": True})}


def _memo(config: Config) -> dict[str, Any]:
    config.require(skip=False)
    if config.choice("scheduler", {"steplr": True, "cosine": False}):
        return steps(config) | _first_steps(config) | {"pretrained_branch": False}
    config.require(t_max=config["epochs"])
    return {"schedule": "cosine", "pretrained_branch": False}


def _pool(config: Config) -> dict[str, Any]:
    config.require(get_original_backbone=True, freeze=WHOLE_VIT, embedding_key="cls")
    config.require(prompt_pool=True, prompt_key=True)
    settings = renamed(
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


def _l2p(config: Config) -> dict[str, Any]:
    readouts = {"prompt": "prompts", "token": "class", "token+prompt": "class+prompts"}
    return {"readout": config.choice("head_type", readouts)}


def _dualprompt(config: Config) -> dict[str, Any]:
    config.require(head_type="token", use_e_prompt=True, use_prefix_tune_for_e_prompt=True)
    config.require(same_key_value=False)
    general = all([config.flag("use_g_prompt"), config.flag("use_prefix_tune_for_g_prompt")])
    return {
        "general_length": config["g_prompt_length"],
        "general_blocks": config["g_prompt_layer_idx"] if general else [],
        "expert_blocks": config["e_prompt_layer_idx"],
    }


def _coda(config: Config) -> dict[str, Any]:
    if not isinstance(values := config["prompt_param"], list) or len(values) != 3:
        raise CambiumError(f"prompt_param must be [components, length, penalty], not {values!r}.")
    return dict(zip(("components", "length", "orthogonality"), values, strict=True))


_WHOLE_NET = (LATER, FIRST, steps, _first_steps)
_COIL = renamed(temperature="T", sinkhorn="sinkhorn", norm="norm_term", retrospective="reg_term")
_FOSTER = renamed(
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
_MEMO = renamed(
    train_trunk="train_base", train_old_branches="train_adaptive", auxiliary="alpha_aux"
)
_PROMPTS = (tuning, plain_vit, schedule)

METHODS = {
    "finetune": Translation("finetune", _WHOLE_NET),
    "icarl": Translation("icarl", (*_WHOLE_NET, memory, renamed(temperature="T"))),
    "coil": Translation("coil", (LATER, steps, memory, _COIL)),
    "der": Translation("der-expandable", (*_WHOLE_NET, memory)),
    "foster": Translation("foster", (_FOSTER, _foster, memory)),
    "memo": Translation("memo", (LATER, FIRST, _MEMO, _memo, memory), "_memo"),
    "simplecil": Translation("simplecil"),
    "l2p": Translation("l2p", (*_PROMPTS, _pool, _l2p), "_l2p"),
    "dualprompt": Translation("dualprompt", (*_PROMPTS, _pool, _dualprompt), "_dualprompt"),
    "coda_prompt": Translation("coda-prompt", (*_PROMPTS, _coda), "_coda_prompt", CODA_VIEWS),
    "aper_finetune": Translation("aper-finetune", (tuning, first_stage)),
    "aper_ssf": Translation("aper-ssf", (tuning, first_stage), "_ssf"),
    "aper_vpt": Translation(
        lambda config: "aper-vpt-" + ("shallow" if config["vpt_type"] == "shallow" else "deep"),
        (tuning, first_stage, vpt),
        "_vpt",
    ),
    "aper_adapter": Translation(
        "aper-adapter", (tuning, first_stage, renamed(bottleneck="ffn_num")), "_adapter"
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
