"""What is particular to the methods of 2023 and later, and to our own."""

import copy

import numpy as np
import pytest
import timm
import torch
from helpers import TINY_VIT, assert_same_model, declared, digits, small_model
from torch.nn import functional as F
from torch.testing import assert_close

import cambium
from cambium.parts.lora import LoRA

STAGES = [digits(labels, slice(5)) for labels in ([0, 1], [2, 3, 4], [5, 6])]
TEST = digits(range(7), slice(5, 7))


def learnt(method, stages=3, **settings):
    short = {"epochs": 1, "first_epochs": 1, "align_samples": 8, "width": 60, "memory_per_class": 2}
    settings = declared(method, **short) | settings
    model = small_model(method, settings=settings, plan=(3, 7), image_size=32, device="cpu")
    for images in STAGES[:stages]:
        model.learn_stage(images)
    return model


def features(model, images, encoder):
    return model.engine.features(images.with_view(model.engine.view), encoder)


def everything(model):
    return model.method.encode(sum(STAGES[1:], STAGES[0]).with_view(model.engine.view)).double()


LABELS = np.repeat(range(7), 5)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ranpac", {"adaptation": "ssf", "width": None, "blocks": 2}),
        ("fecam", {"adaptation": "vpt-deep", "correlation": "entries"}),
        ("acil", {"adaptation": "lora", "with_pretrained": True}),
        ("loranpac", {"adaptation": "adapter", "patch_blocks": 2}),
        ("anacp", {"adaptation": "finetune"}),
        ("adapted", {"adaptation": "mlp-lora", "head": "lda", "tuning_head": "means"}),
        ("sd-lora", {"align_epochs": 5, "drift_radius": 4, "head": "cosine", "align_lr": 0.1}),
        ("lae", {"module": "adapter", "align_epochs": 5, "spread": "variance", "epochs": 4}),
        ("lae", {"module": "lora", "align_epochs": 5, "spread": "centroids", "epochs": 4}),
    ],
)
def test_parts_combine_through_settings(method, settings, tmp_path):
    model = learnt(method, 2, **settings)
    model.save(tmp_path)
    scores = cambium.load(tmp_path).scores(STAGES[0] + STAGES[1])["head"]
    assert_close(scores, model.scores(STAGES[0] + STAGES[1])["head"], atol=1e-3, rtol=1e-3)
    assert (scores.argmax(1).numpy() == LABELS[:25]).mean() > 0.3


def test_layered_reads_the_mean_patches_of_five_blocks_and_the_class_token():
    model, net = (
        small_model("layered", image_size=None),
        timm.create_model(TINY_VIT, pretrained=True),
    )
    images = TEST.subset(slice(2)).with_view(model.engine.view)
    with torch.no_grad():
        last, patches = net.eval().forward_intermediates(
            model.engine.batch(images).pixels, range(6, 11), norm=True, output_fmt="NLC"
        )
    means = [tokens.mean(1) for tokens in patches]
    expected = torch.cat([*means, last[:, 0]], 1)
    assert_close(model.method.encode(images).float(), expected, atol=0.01, rtol=0.002)
    assert model.engine.view.resize == model.engine.view.size


def test_a_method_without_taps_finds_what_one_with_taps_has_encoded(empty_cache):
    tapped, plain = (small_model(m, preprocess="uncropped") for m in ("layered", "lda"))
    tapped.learn(STAGES[0])
    plain.learn(STAGES[0])
    assert (tapped.engine.features.encoded, plain.engine.features.encoded) == (10, 0)
    fresh = small_model("lda", preprocess="uncropped", cache=False)
    fresh.learn(STAGES[0])
    assert_close(
        plain.method.head.statistics.sums, fresh.method.head.statistics.sums, atol=1e-3, rtol=1e-4
    )


def test_layered_merges_and_removes_exactly():
    sites, whole = [small_model("layered") for _ in STAGES], small_model("layered")
    for site, images in zip(sites, STAGES, strict=True):
        site.learn(images)
    whole.learn(STAGES[2] + STAGES[0])
    merged = cambium.merge(sites)
    merged.remove(["2", "3", "4"])
    assert_same_model(merged, whole)


@pytest.mark.parametrize("width", [20, 200])
def test_loranpac_is_least_squares_in_a_running_truncated_svd(width):
    model = learnt("loranpac", width=width, kept_share=0.6, ridge=3)
    h, rows, seen = (
        model.method.head.projection(everything(model).float()).double(),
        torch.empty(0, width),
        0,
    )
    for count in map(len, STAGES):
        _, s, u = torch.linalg.svd(torch.cat([rows, h[seen : seen + count]]), full_matrices=False)
        seen += count
        s, u = (part[: round(0.6 * min(seen, width))] for part in (s, u))
        rows = s[:, None] * u
    expected = u.T / (s**2 + 3) @ u @ h.T @ F.one_hot(torch.tensor(LABELS)).double()
    assert_close(h @ model.method.head.weight.double(), h @ expected, atol=0.01, rtol=0)


def test_fecam_scores_by_the_correlations_between_rows():
    model = learnt("fecam", adaptation="none")
    x, test = (
        everything(model).numpy()[LABELS == 2],
        model.method.encode(TEST.with_view(model.engine.view)),
    )
    inverse = np.linalg.pinv(np.corrcoef(np.cov(x.T) + 100 * np.eye(192)), rcond=1e-5)
    away = F.normalize(test).numpy() - x.mean(0) / np.linalg.norm(x.mean(0))
    np.testing.assert_allclose(
        -model.scores(TEST)["head"][:, 2], np.diag(away @ inverse @ away.T), 1e-3
    )


def test_anacp_projects_onto_whitened_and_spread_means():
    model = learnt("anacp", adaptation="none", heads=1, ridge=2)
    method, x = model.method.head, F.normalize(everything(model))
    means = x.view(7, 5, -1).mean(1)
    values, axes = np.linalg.eigh(np.cov((x - means[LABELS]).T, ddof=7) + 1e-4 * np.eye(192))
    whitening = torch.tensor(axes / values**0.5 @ axes.T)
    u, s, v = torch.linalg.svd((means - means.mean(0)) @ whitening, full_matrices=False)
    targets = F.normalize(u[:, :6] * (s[:6] + 1) @ v[:6] @ whitening + means.mean(0))
    z = F.gelu(x @ method.lifts[0].matrix.double().T)
    theta = torch.linalg.solve(z.T @ z + 2 * torch.eye(60), z.T @ targets[LABELS])
    assert_close(method._projected(x.float()).double(), F.normalize(z @ theta), atol=1e-3, rtol=0)


def test_ease_completes_old_prototypes_by_analogy_and_weights_its_spaces():
    model = learnt("ease", lr=0.5, scale=1)
    method, everyone = model.method, sum(STAGES[1:], STAGES[0])
    means = [features(model, everyone, a).view(7, 5, -1).mean(1) for a in method.adapters]
    guessed = [
        F.cosine_similarity(means[0][0], means[0][s:]).softmax(0) @ means[j][s:]
        for j, s in ((1, 2), (2, 5))
    ]
    test = [features(model, TEST, adapter) for adapter in method.adapters]
    cosines = [
        F.cosine_similarity(x, p) for x, p in zip(test, [means[0][0], *guessed], strict=True)
    ]
    assert_close(
        model.scores(TEST)["head"][:, 0], cosines[0] + 0.05 * sum(cosines[1:]), atol=1e-4, rtol=0
    )


def test_ease_with_a_cap_on_adapters_and_the_bare_backbone():
    model = learnt("ease", most_adapters=2, pretrained_weight=1, others_weight=None, scale=1)
    x = everything(model)
    expected = F.cosine_similarity(x, x[LABELS == 6].mean(0)).float()
    assert x.shape[1] == 3 * 192
    assert_close(
        model.scores(sum(STAGES[1:], STAGES[0]))["head"][:, 6], expected, atol=1e-4, rtol=0
    )


def test_mos_routes_each_image_as_a_loop_would_and_runs_only_those_adapters():
    model = learnt("mos", lr=0.1, align_epochs=10, ensemble=False)
    method, passes = model.method, []
    with torch.no_grad():
        logits = [method.aligned(features(model, TEST, each)) for each in method.snapshots]
    first = features(model, TEST, method.snapshots[0])
    for snapshot in method.snapshots[1:]:
        snapshot.register_forward_hook(lambda _, pixels, __: passes.append(len(pixels[0])))
    visited = 0
    for image, found in enumerate(model.scores(TEST)["head"]):
        route = [int(method.stages[F.cosine_similarity(first[image], method.first.means).argmax()])]
        while len(route) < 4:
            route.append(int(method.stages[logits[route[-1]][image].argmax()]))
        assert_close(found, logits[route[-1]][image], atol=1e-3, rtol=1e-3)
        visited += len({*route} - {0})
    assert 0 < sum(passes) == visited


def test_tuna_adds_the_surest_adapter_and_the_universal_one():
    model = learnt("tuna", lr=0.1, align_epochs=2)
    method = model.method
    ups = torch.stack([each.blocks[0].up.weight for each in method.snapshots])
    signs = ups.mean(0).sign()
    assert_close(method.universal.blocks[0].up.weight, signs * (ups * signs).amax(0))
    with torch.no_grad():
        *own, merged = (
            method.aligned(features(model, TEST, net)).softmax(1)
            for net in (*method.snapshots, method.universal)
        )
    surest = [
        min(each, key=lambda p: torch.special.entr(p).sum()) for each in zip(*own, strict=True)
    ]
    assert_close(model.scores(TEST)["head"].exp(), torch.stack(surest) + merged, atol=1e-4, rtol=0)


def test_slca_predicts_with_the_aligned_head_and_goes_on_from_the_other():
    model = learnt("slca", 1)
    before = model.method.head.weight.detach().clone()
    model.learn_stage(STAGES[1])
    assert torch.equal(model.method.head.weight[:2], before)
    assert not torch.allclose(model.method.aligned.weight[:2], before)


def test_slca_pp_saves_none_of_the_frozen_weights():
    names = learnt("slca-pp", 1).method.net.vit.state_dict()
    assert "model.blocks.0.attn.qkv.bias" in names
    assert "model.blocks.0.attn.qkv.weight" not in names


def test_cofima_averages_by_fisher_information_and_keeps_the_new_rows():
    former, unmerged, merged = (
        learnt("cofima", stages, align_epochs=0, net_lr_scale=0.1, new_share=share).method
        for stages, share in ((1, 0.4), (2, 1), (2, 0.4))
    )
    old, new = (
        w * m.fisher.tensors["0.model.norm.bias"] for w, m in ((0.6, former), (0.4, merged))
    )
    expected = (old * former.net.model.norm.bias + new * unmerged.net.model.norm.bias) / (old + new)
    assert_close(merged.net.model.norm.bias, expected)
    assert not torch.equal(merged.net.model.norm.bias, unmerged.net.model.norm.bias)
    assert_close(merged.aligned.weight[2:], unmerged.aligned.weight[2:])


def test_lae_starts_its_average_after_the_first_stage():
    first, second = (learnt("lae", n, epochs=1, head_epochs=0, decay=0.75).method for n in (1, 2))
    assert torch.equal(first.average.prefixes, first.net.prefixes)
    assert_close(second.average.prefixes, 0.75 * first.net.prefixes + 0.25 * second.net.prefixes)
    assert not torch.equal(second.net.prefixes, first.net.prefixes)


def test_duct_adds_a_share_of_each_change_and_mixes_rows_with_weights_that_sum_to_one():
    half, whole = (learnt("duct", 1, merge=share, net_lr_scale=1).method for share in (0.5, 1))
    start = half.engine.backbone.net.model.norm.bias
    assert_close(
        2 * (half.net.model.norm.bias - start),
        whole.net.model.norm.bias - start,
        atol=1e-6,
        rtol=0.01,
    )
    assert (whole.net.model.norm.bias - start).abs().max() > 1e-5
    method = learnt("duct", 2, transport=0.25).method
    added = (method.mixed[:2] - 0.75 * method.head.weight[:2]) / 0.25
    shares = torch.linalg.lstsq(method.head.weight[2:].T, added.T).solution
    assert_close(shares.sum(0), torch.ones(2), atol=1e-3, rtol=0)
    assert shares.min() > -1e-3


def test_inflora_reads_only_what_earlier_stages_left_free():
    model = learnt("inflora", 1)
    protected = model.method.bases.tensors["3"].clone()
    model.learn_stage(STAGES[1])
    down = model.method.net.stages[1]["kv"].down[3]
    assert (down @ protected).abs().max() < 1e-3
    assert_close(down @ down.T, torch.eye(10) / 3, atol=1e-4, rtol=0)
    assert model.method.bases.tensors["3"].shape[1] > protected.shape[1]


def test_e2_lora_keeps_its_stages_in_orthogonal_directions_that_add_up_to_its_weights():
    method = learnt("e2-lora", 2, epochs=2, net_lr_scale=1).method
    kept, nets = method.components[0], (method.net, method.engine.backbone.net)
    own, pretrained = (net.model.blocks[0].attn.qkv.weight for net in nets)
    assert_close(own - pretrained, kept.update, atol=1e-6, rtol=0)
    second = int((kept.tensors["shares"] == 0).nonzero()[1])
    old, new = kept.tensors["directions"][:second], kept.tensors["directions"][second : second + 3]
    assert (old @ new.T).abs().max() < 1e-3


def test_low_rank_updates_equal_changed_weights():
    backbone, pixels = small_model().engine.backbone, torch.randn(2, 3, 64, 64)
    updates, folded = (
        LoRA(backbone, ["q", "kv", "fc2"], 2, 0.5),
        copy.deepcopy(backbone.net),
    )
    updates.grow()
    with torch.no_grad():
        for pairs in updates.stages:
            products = {
                name: 0.5 * pair.up.normal_(std=0.05) @ pair.down for name, pair in pairs.items()
            }
            for index, block in enumerate(folded.model.blocks):
                block.attn.qkv.weight += torch.cat([products["q"][index], products["kv"][index]])
                block.mlp.fc2.weight += products["fc2"][index]
        assert_close(updates(pixels), folded(pixels), atol=1e-3, rtol=1e-3)
    assert [pairs["q"].up.requires_grad for pairs in updates.stages] == [False, True]
