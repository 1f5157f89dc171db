import json
from pathlib import Path

import pytest
import torch
from helpers import SMALL, digits, write_folders

import cambium
from cambium import CambiumError
from cambium.data.named import DATASETS
from cambium.experiments import pilot
from cambium.experiments.configs import one_per_seed
from cambium.experiments.rl.environments import Spaces, task_sequence
from cambium.experiments.rl.runner import runs_of

RECIPES = sorted((Path(__file__).parents[2] / "recipes").rglob("*.toml"))
COMMON = {
    "dataset": "imagenetr",
    "seed": [7, 8],
    "shuffle": True,
    "init_cls": 40,
    "increment": 20,
    "device": ["0"],
    "backbone_type": "vit_base_patch16_224",
}
TUNING = {
    "tuned_epoch": 3,
    "init_lr": 0.5,
    "batch_size": 9,
    "weight_decay": None,
    "optimizer": "adam",
}
STEPS = {"epochs": 3, "lrate": 0.2, "batch_size": 9, "milestones": [2], "lrate_decay": 0.5}
FIRST = {"init_epoch": 4, "init_lr": 0.3, "init_weight_decay": 0.01, "weight_decay": 0.02}
STAGED = STEPS | FIRST | {"init_milestones": [1], "init_lr_decay": 0.25}
POOL = TUNING | {
    **{"scheduler": "constant", "size": 6, "length": 3, "top_k": 2, "prompt_key_init": "zero"},
    **{"use_prompt_mask": True, "shared_prompt_pool": False, "shared_prompt_key": True},
    **{"batchwise_prompt": True, "pull_constraint": False, "head_type": "token"},
}
SLOW = STEPS | {"weight_decay": 0.02, "ca_epochs": 2, "ca_with_logit_norm": 0}
EASE = TUNING | {
    **{"init_epochs": 1, "later_epochs": 2, "later_lr": 0.1, "scheduler": "cosine", "ffn_num": 4},
    **{"recalc_sim": True, "use_diagonal": False, "use_reweight": True, "moni_adam": False},
    **{"alpha": 0.1, "use_init_ptm": True, "beta": 0.5},
}
SNAPSHOTS = TUNING | {
    **{"scheduler": "cosine", "crct_epochs": 2, "ca_lr": 0.1, "reg": 0.5, "n_centroids": 3},
    "ca_storage_efficient_method": "multi-centroid",
}
SIMPLECIL = COMMON | {"model_name": "simplecil"}


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def resolved(config, **overrides):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
        return one_per_seed(tmp_path / "config.json", overrides)[0].resolved()

    return resolved


@pytest.mark.parametrize(
    ("name", "suffix", "keys", "method", "settings"),
    [
        ("finetune", "", STAGED, "finetune", {"first_epochs": 4, "first_lr_decay": 0.25}),
        (
            "icarl", "", STAGED | {"T": 3, "memory_size": 50, "memory_per_class": 4},
            "icarl", {"temperature": 3, "memory_size": 50, "memory_per_class": None},
        ),
        (
            "der", "", STAGED | {"fixed_memory": True, "memory_per_class": 4},
            "der-expandable", {"memory_per_class": 4, "schedule": "step", "milestones": [2]},
        ),
        (
            "coil", "",
            STEPS | {"T": 2, "sinkhorn": 1, "norm_term": 2, "reg_term": 5, "memory_size": 9},
            "coil", {"weight_decay": 5e-4, "retrospective": 5, "prospective": 1e-3, "norm": 2},
        ),
        (
            "foster", "",
            FIRST | {"init_epochs": 1, "boosting_epochs": 2, "compression_epochs": 3, "lr": 1}
            | {"batch_size": 9, "T": 2, "lambda_okd": 3, "beta1": 0.1, "beta2": 0.2, "oofc": "az"}
            | {"is_teacher_wa": True, "is_student_wa": False, "wa_value": 2, "memory_size": 9},
            "foster",
            {"first_epochs": 1, "epochs": 2, "isolate_new_rows": True, "memory_per_class": None},
        ),
        (
            "memo", "_memo",
            STAGED | {"train_base": True, "train_adaptive": False, "alpha_aux": 2}
            | {"scheduler": "cosine", "t_max": 3, "memory_size": 9},
            "memo", {"pretrained_branch": False, "train_trunk": True, "schedule": "cosine"},
        ),
        ("l2p", "_l2p", POOL, "l2p", {"readout": "class", "pull": 0, "batch_vote": True}),
        (
            "dual_prompt", "_dual_prompt",
            POOL | {"use_g_prompt": False, "use_prefix_tune_for_g_prompt": True}
            | {"g_prompt_length": 4, "e_prompt_layer_idx": [5]},
            "dualprompt", {"general_blocks": [], "expert_blocks": [5], "optimizer": "adam"},
        ),
        (
            "coda_prompt", "_coda_prompt",
            TUNING | {"scheduler": "cosine", "prompt_param": [50, 4.0, 0.1]},
            "coda-prompt", {"components": 50, "length": 4, "orthogonality": 0.1},
        ),
        ("adam_ssf", "_ssf", TUNING, "aper-ssf", {"optimizer": "adamw", "weight_decay": 5e-4}),
        ("aper_finetune", "", TUNING, "aper-finetune", {"min_lr": 1e-8, "epochs": 3}),
        ("aper_adapter", "_adapter", TUNING | {"ffn_num": 8}, "aper-adapter", {"bottleneck": 8}),
        (
            "aper_vpt", "_vpt", TUNING | {"vpt_type": "Shallow", "prompt_token_num": 3},
            "aper-vpt-deep", {"tokens": 3, "start": "zero"},
        ),
        (
            "ranpac", "_ssf", TUNING | {"use_RP": False, "M": 9},
            "ranpac", {"adaptation": "ssf", "width": None, "unit_rows": True},
        ),
        ("fecam", "", TUNING, "fecam", {"adaptation": "finetune", "epochs": 3}),
        ("ease", "_ease", EASE, "ease", {"epochs": 2, "first_epochs": 1, "pretrained_weight": 0.5}),
        (
            "ease", "_ease", EASE | {"init_cls": 20, "moni_adam": True, "adapter_num": 3},
            "ease", {"epochs": 1, "most_adapters": 3, "others_weight": None},
        ),
        ("slca", "", SLOW, "slca", {"logit_norm": None, "align_lr": 0.2, "net_lr_scale": 0.01}),
        ("e2lora", "", SLOW | {"bcb_lrscale": 0.3}, "e2-lora", {"net_lr_scale": 0.3}),
        (
            "cofima", "", SLOW | {"wt_lambda": 0.7, "fisher_weighting": False},
            "cofima", {"new_share": 0.7, "fisher_weighting": False},
        ),
        (
            "lae", "_lae",
            TUNING | {"scheduler": "constant", "pet_cls": "LoRA", "down_sample_dim": 2}
            | {"ema_decay": 0.5, "num_freeze_epochs": 1},
            "lae", {"module": "lora", "rank": 2, "head_epochs": 1},
        ),
        (
            "dgr", "", STEPS | FIRST | {"T": 3, "lambda": 2, "gammar_r": 4, "memory_size": 9},
            "dgr", {"distillation": 2, "attenuation": 4, "schedule": "cosine"},
        ),
        (
            "mos", "_mos", SNAPSHOTS | {"ffn_num": 4, "adapter_momentum": 0.2, "ensemble": False},
            "mos", {"align_samples": 45, "spread": "centroids", "centroids": 3, "merge": 0.2},
        ),
        (
            "tuna", "_tuna",
            SNAPSHOTS | {"r": 4, "scale": 9, "m": 0, "use_orth": False, "decay": True},
            "tuna", {"orthogonality": 0, "age_shrink": 0.1, "bottleneck": 4},
        ),
        (
            "duct", "",
            STEPS | {"weight_decay": 0, "bcb_lr_scale": 0.5, "merge_scalar": 1, "ot_reg": 2}
            | {"head_merge_ratio": 0.1, "epc_re": 7, "lr_re": 0.3},
            "duct", {"head_epochs": 7, "head_lr": 0.3, "transport": 0.1},
        ),
        (
            "tsvd", "",
            {"use_RE": True, "E": 9, "rank": 4, "ridge": 0, "truncate_percent": 50}
            | {"coslinear": False},
            "loranpac", {"width": 9, "kept_share": 0.5, "adaptation": "none"},
        ),
    ],
)  # fmt: skip
def test_keys_become_settings(resolve, name, suffix, keys, method, settings):
    backbone = f"pretrained_vit_b16_224_in21k{suffix}"
    found = resolve(COMMON | keys | {"model_name": name, "backbone_type": backbone})
    assert (found["method"], found["backbone"]) == (method, "vit_base_patch16_224.augreg_in21k")
    assert {key: found["settings"][key] for key in settings} == settings
    assert found["preprocess"]["interpolation"] == ("bilinear" if "coda" in name else "bicubic")


def test_older_keys_the_device_and_idle_keys(resolve, caplog):
    config = {key.replace("backbone_", "convnet_"): value for key, value in SIMPLECIL.items()}
    found = resolve(config | {"prefix": " ", "tuned_epoch": 0})
    assert found["backbone"] == "vit_base_patch16_224.augreg_in21k_ft_in1k"
    assert (found["device"], found["seed"], found["preprocess"]["mean"]) == ("cpu", 7, [0, 0, 0])
    assert "there is none: using the CPU" in caplog.text
    assert "no effect on simplecil: prefix, tuned_epoch." in caplog.text


@pytest.mark.parametrize(
    ("given", "device"), [(["1", "0"], "cuda:1,cuda:0"), ([-1], "cpu"), ("-1", "cpu")]
)
def test_devices_where_there_is_a_gpu(monkeypatch, given, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pilot.translate(SIMPLECIL | {"device": given})["device"] == device


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (SIMPLECIL | {"incremnt": 5}, "'incremnt'. Did you mean 'increment'"),
        (SIMPLECIL | {"model_name": "l2p"}, "'tuned_epoch' is missing"),
        (SIMPLECIL | {"model_name": "hide"}, "'hide' is not offered"),
        (SIMPLECIL | {"dataset": "cifar100"}, "one of cifar224"),
        (SIMPLECIL | {"backbone_type": "resnet18"}, "--backbone"),
        (SIMPLECIL | {"device": ["gpu"]}, "GPU numbers"),
        (COMMON | TUNING | {"model_name": "aper_ssf"}, "ends in _ssf"),
        (COMMON | POOL | {"model_name": "l2p", "drop": 0.1}, "drop = 0.1 is not supported"),
        ('{"seed": [1], "seed": [2]}', "given twice"),
        ('{"seed": [1],}', "line 1"),
        ("[]", "one JSON object"),
    ],
)
def test_faulty_configs_name_the_cause(resolve, config, cause):
    with pytest.raises(CambiumError, match=f"config.json: .*{cause}"):
        resolve(config)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_resolves(recipe):
    if "[[tasks]]" in recipe.read_text():
        assert Spaces.of(task_sequence(runs_of(recipe, {})[0])).actions > 1
        return
    found = one_per_seed(recipe, {})[0].resolved()
    assert found["data"] in DATASETS
    if recipe.parent.name in ("cifar100", "imagenet-r"):
        assert recipe.stem == found["method"]


def test_a_budget_in_a_flag_displaces_the_configs(resolve):
    config = COMMON | STAGED | {"model_name": "der", "memory_size": 50}
    settings = resolve(config, settings={"memory_per_class": 3})["settings"]
    assert (settings["memory_size"], settings["memory_per_class"]) == (None, 3)


def test_a_config_runs_each_seed_on_pilots_data_layout(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config = SIMPLECIL | {"dataset": "vtab", "device": [-1]}
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(
        CambiumError, match=r"Download vtab\.zip .*drive.* data.vtab-cil.vtab/train"
    ):
        cambium.run_seeds("config.json", **SMALL)
    for split, first in (("train", 0), ("test", 50)):
        for number in range(50):
            folder = tmp_path / "data/vtab-cil/vtab" / split / f"class {number}"
            write_folders(folder, digits([0], slice(first + number, first + number + 1)))
    results = cambium.run_seeds("config.json", **SMALL)
    assert [(r.settings["seed"], r.settings["stage_sizes"]) for r in results] == [
        (7, [40, 10]),
        (8, [40, 10]),
    ]
    assert "50 / 50 images" in caplog.text
    (tmp_path / "data/vtab-cil/vtab").rename(tmp_path / "data/imagenet-r")
    with pytest.raises(CambiumError, match="ImageNet-R has 200 classes"):
        cambium.run(data="imagenet-r", **SMALL)
