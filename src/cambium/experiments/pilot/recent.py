"""The configs of the methods that PILOT added after its paper, and of some that build on it."""

from typing import Any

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

SPREADS = {"covariance": "covariance", "variance": "variance", "multi-centroid": "centroids"}


def _suffix(config: Config) -> str:
    """Return the adaptation that ends the backbone's name, or nothing for a bare backbone."""
    name = str(config["backbone_type"]).lower()
    return next((end for end in ("_adapter", "_ssf", "_vpt") if name.endswith(end)), "")


def _adaptation(config: Config) -> dict[str, Any]:
    settings, kind = tuning(config) | first_stage(config), _suffix(config)[1:] or "finetune"
    if kind == "vpt":
        depth = "shallow" if config["vpt_type"] == "shallow" else "deep"
        return settings | vpt(config) | {"adaptation": f"vpt-{depth}"}
    if kind == "adapter":
        settings["bottleneck"] = config["ffn_num"]
    return settings | {"adaptation": kind}


def _ranpac(config: Config) -> dict[str, Any]:
    return {"width": config["M"] if config.flag("use_RP") else None, "unit_rows": True}


def _tsvd(config: Config) -> dict[str, Any]:
    config.require(use_relu=config.flag("use_RE"))
    return renamed(rank="rank", ridge="ridge", unit_rows="coslinear")(config) | {
        "width": config["E"] if config["use_RE"] else None,
        "kept_share": 1 - config.number("truncate_percent") / 100,
    }


def _cosine_floor(config: Config) -> dict[str, Any]:
    return {"min_lr": config.get("min_lr", 1e-8)} if config["scheduler"] == "cosine" else {}


def _ease(config: Config) -> dict[str, Any]:
    config.require(use_old_data=False)
    later = "init" if config["init_cls"] == config["increment"] else "later"
    settings = renamed(
        first_epochs="init_epochs",
        first_lr="init_lr",
        epochs=f"{later}_epochs",
        lr=f"{later}_lr",
        batch_size="batch_size",
        bottleneck="ffn_num",
        renew="recalc_sim",
    )(config) | {
        "weight_decay": config.get("weight_decay", 5e-4),
        "cross_prototypes": not config.flag("use_diagonal"),
    }
    if config.flag("moni_adam"):
        capped = {"most_adapters": config["adapter_num"]}
        return settings | capped | {"others_weight": None, "pretrained_weight": 1}
    return settings | {
        "others_weight": config["alpha"] if config.flag("use_reweight") else None,
        "pretrained_weight": config["beta"] if config.flag("use_init_ptm") else None,
    }


def _slca(config: Config) -> dict[str, Any]:
    return renamed(weight_decay="weight_decay", align_epochs="ca_epochs")(config) | {
        "align_lr": config["lrate"],
        "align_weight_decay": config["weight_decay"],
        "net_lr_scale": config.get("bcb_lrscale", 0.01),
        "logit_norm": config.get("ca_with_logit_norm") or None,
    }


def _lae(config: Config) -> dict[str, Any]:
    module = config.choice("pet_cls", {kind: kind for kind in ("prefix", "adapter", "lora")})
    size = {"length": "pet_length"} if module == "prefix" else {"rank": "down_sample_dim"}
    keys = renamed(head_epochs="num_freeze_epochs", decay="ema_decay", **size)
    return keys(config) | {"module": module}


def _snapshots(config: Config) -> dict[str, Any]:
    spread = config.choice("ca_storage_efficient_method", SPREADS)
    return renamed(align_epochs="crct_epochs", align_lr="ca_lr")(config) | {
        "align_samples": 5 * config.number("batch_size"),
        "align_weight_decay": config.get("weight_decay", 5e-4),
        "spread": spread,
        **({"centroids": config["n_centroids"]} if spread == "centroids" else {}),
    }


def _tuna(config: Config) -> dict[str, Any]:
    return renamed(bottleneck="r", scale="scale", margin="m")(config) | {
        "orthogonality": config["reg"] if config.flag("use_orth") else 0,
        "age_shrink": 0.1 * config.flag("decay"),
    }


def _duct(config: Config) -> dict[str, Any]:
    config.require(cls_fixed=False, continual_merge=False)
    return renamed(
        weight_decay="weight_decay",
        net_lr_scale="bcb_lr_scale",
        merge="merge_scalar",
        transport="head_merge_ratio",
        sinkhorn="ot_reg",
        head_epochs="epc_re",
        head_lr="lr_re",
    )(config) | {"first_epochs": config.get("epc_init")}


_SCHEDULED = (plain_vit, schedule, _cosine_floor)
_SLOW = (LATER, steps, _slca)
_COFIMA = renamed(new_share="wt_lambda", fisher_weighting="fisher_weighting")
_DGR = renamed(temperature="T", distillation="lambda", attenuation="gammar_r")
_MOS = renamed(bottleneck="ffn_num", contrast="reg", merge="adapter_momentum", ensemble="ensemble")

METHODS = {
    "ranpac": Translation("ranpac", (_adaptation, _ranpac), _suffix),
    "fecam": Translation("fecam", (_adaptation,), _suffix),
    "ease": Translation("ease", (*_SCHEDULED, _ease), "_ease"),
    "slca": Translation("slca", _SLOW),
    "lae": Translation("lae", (tuning, *_SCHEDULED, _lae), "_lae"),
    "dgr": Translation("dgr", (LATER, FIRST, memory, _DGR)),
    "mos": Translation("mos", (tuning, *_SCHEDULED, _snapshots, _MOS), "_mos"),
    "cofima": Translation("cofima", (*_SLOW, _COFIMA)),
    "duct": Translation("duct", (LATER, _duct)),
    "tuna": Translation("tuna", (tuning, *_SCHEDULED, _snapshots, _tuna), "_tuna"),
    "e2lora": Translation("e2-lora", _SLOW),
    "tsvd": Translation("loranpac", (_tsvd,)),
    "tsvd_adapter": Translation("loranpac", (_adaptation, _tsvd), _suffix),
}

KEYS = frozenset({
    "use_simplecil", "use_RP", "M", "later_epochs", "later_lr", "use_diagonal", "recalc_sim",
    "alpha", "use_init_ptm", "beta", "use_old_data", "use_reweight", "moni_adam", "adapter_num",
    "model_postfix", "ca_epochs", "ca_with_logit_norm", "bcb_lrscale", "save_before_ca",
    "ema_decay", "num_freeze_epochs", "pet_cls", "pet_length", "down_sample_dim", "lambda",
    "gammar_r", "reg", "adapter_momentum", "ensemble", "crct_epochs", "ca_lr", "n_centroids",
    "ca_storage_efficient_method", "ca_storage_efficient_method_choices", "fisher_weighting",
    "wt_lambda", "merge_scalar", "head_merge_ratio", "lr_re", "epc_re", "epc_init", "bcb_lr_scale",
    "ot_reg", "cls_fixed", "continual_merge", "use_orth", "decay", "r", "scale", "m", "coslinear",
    "rank", "truncate_percent", "ridge", "tsvd_batch_size", "use_RE", "use_relu", "E",
    "save_spectrum", "save_training_err",
})  # fmt: skip
