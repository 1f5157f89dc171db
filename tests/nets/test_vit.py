"""The ViT forward against timm's, and each insertion against a separate calculation."""

import copy

import pytest
import torch
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium import CambiumError
from cambium.nets import kernels
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.nets.vit import ViT

WIDTH = 24


def make(**options):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": WIDTH, "depth": 3, "num_heads": 2}
    model = VisionTransformer(**shape, num_classes=0, **options).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return ViT(model), model, torch.randn(3, 3, 16, 16)


def close(found, expected):
    assert_close(found, expected, atol=2e-4, rtol=1e-4)


def embed(model, pixels):
    return model._pos_embed(model.patch_embed(pixels))


def into(index, **inserted):
    return Insertions(blocks={index: BlockInsertions(**inserted)})


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_values": 0.5, "reg_tokens": 2, "no_embed_class": True},
        {"pre_norm": True, "act_layer": "quick_gelu"},
        {"act_layer": "gelu_tanh", "qk_norm": True, "qkv_bias": False},
        {"global_pool": "avg"},
        {"global_pool": "map", "class_token": False},
        {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU},
        {"dynamic_img_size": True, "scale_attn_norm": True, "scale_mlp_norm": True},
    ],
)
def test_equals_timm_when_nothing_is_inserted(options, plain):
    net, model, pixels = make(**options)
    close(net(pixels, plain=plain), model(pixels))


def test_block_ranges_compose_and_taps_read_earlier_blocks():
    net, model, pixels = make()
    tokens = net(pixels, blocks=range(2), readout="tokens")
    close(tokens, model.blocks[:2](embed(model, pixels)))
    close(net(tokens, blocks=range(2, 3)), model(pixels))
    close(net(pixels, taps=[-2]), torch.cat([model.norm(tokens)[:, 0], model(pixels)], 1))


def test_the_last_block_computes_only_what_is_read():
    net, _, pixels = make()
    seen = []
    net(pixels, into(2, after={"fc2": lambda y: seen.append(y.shape[1]) or y}))
    assert seen == [1]


@pytest.mark.parametrize(
    ("readout", "tokens"),
    [
        ("class", slice(1)),
        ("prompts", slice(1, 3)),
        ("class+prompts", slice(3)),
        ("patches", slice(3, None)),
    ],
)
def test_prompts_are_carried_through(readout, tokens):
    net, model, pixels = make()
    prompts, x = torch.randn(3, 2, WIDTH), embed(model, pixels)
    expected = model.norm(model.blocks(torch.cat([x[:, :1], prompts, x[:, 1:]], 1)))
    close(net(pixels, Insertions(prompts=prompts), readout=readout), expected[:, tokens].mean(1))


@pytest.mark.parametrize("index", [0, 2])
def test_a_blocks_own_tokens_are_dropped_after_it(index):
    net, model, pixels = make()
    extra = torch.randn(1, 2, WIDTH)
    x = model.blocks[:index](embed(model, pixels))
    x = model.blocks[index](torch.cat([x, extra.expand(3, -1, -1)], 1))[:, :-2]
    close(net(pixels, into(index, tokens=extra)), model.norm(model.blocks[index + 1 :](x))[:, 0])


def test_a_prefix_acts_as_tokens_with_those_keys_and_values():
    net, model, pixels = make()
    extra, block = torch.randn(3, 2, WIDTH), model.blocks[1]
    _, keys, values = block.attn.qkv(block.norm1(extra)).chunk(3, -1)
    close(net(pixels, into(1, prefix=(keys, values))), net(pixels, into(1, tokens=extra)))


def test_an_adapter_runs_beside_the_mlp():
    net, model, pixels = make()
    adapter, block, x = nn.Linear(WIDTH, WIDTH), model.blocks[0], embed(model, pixels)
    h = x + block.attn(block.norm1(x))
    expected = model.norm(model.blocks[1:](block(x) + adapter(h)))[:, 0]
    close(net(pixels, into(0, adapter=adapter)), expected)


@pytest.mark.parametrize("path", ["norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"])
def test_scale_and_shift_equals_changed_weights(path):
    net, model, pixels = make()
    changed = copy.deepcopy(model)
    layer = changed.blocks[1].get_submodule(path)
    layer.weight.mul_(1.5)
    layer.bias.mul_(1.5).add_(0.3)
    after = {path.rpartition(".")[2]: lambda y: 1.5 * y + 0.3}
    close(net(pixels, into(1, after=after)), changed(pixels))


@pytest.mark.parametrize("path", ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"])
def test_a_low_rank_update_equals_changed_weights(path):
    net, model, pixels = make()
    changed = copy.deepcopy(model)
    weight = changed.blocks[2].get_submodule(path).weight
    update = 0.1 * torch.randn(len(weight), 2) @ torch.randn(2, weight.shape[1])
    weight.add_(update)
    beside = {path.rpartition(".")[2]: lambda x: x @ update.T}
    close(net(pixels, into(2, beside=beside)), changed(pixels))


def test_blocks_attention_and_both_ends_can_be_replaced():
    net, model, pixels = make()
    x = embed(model, pixels)
    close(net(pixels, into(0, block=lambda x: x)), model.norm(model.blocks[1:](x))[:, 0])
    doubled = into(0, attention=lambda q, k, v: 2 * F.scaled_dot_product_attention(q, k, v))
    ends = Insertions(after_patches=torch.neg, after_norm=torch.exp)
    negated = model.blocks(model._pos_embed(-model.patch_embed(pixels)))
    close(net(pixels, ends), model.norm(negated)[:, 0].exp())
    found = net(pixels, doubled)
    model.blocks[0].attn.proj.weight.mul_(2)
    close(found, model(pixels))


@pytest.mark.parametrize("trained", ["nothing", "bias", ""])
def test_gradients_equal_timms(trained):
    net, model, pixels = make()
    inputs = [pixels, *(p for name, p in model.named_parameters() if trained in name)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    ours, theirs = (torch.autograd.grad(f(pixels).square().sum(), inputs) for f in (net, model))
    close(ours, theirs)


def test_plain_mode_has_second_derivatives():
    net, _, pixels = make()
    pixels.requires_grad_()
    (first,) = torch.autograd.grad(net(pixels, plain=True)[:, 0].sum(), pixels, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), pixels)[0].abs().sum() > 0


def test_packed_weights_follow_changes_and_are_never_saved():
    net, model, pixels = make()
    names = set(net.state_dict())
    net(pixels)
    model.blocks[0].mlp.fc1.weight.mul_(2)
    close(net(pixels), model(pixels))
    model.blocks[0].mlp.fc2.weight.data.mul_(2)
    close(net(pixels), model(pixels))
    close(copy.deepcopy(net)(pixels), model(pixels))
    assert set(net.state_dict()) == names


def test_bf16_differs_only_by_rounding_and_returns_float32():
    net, model, pixels = make()
    with kernels.computing_in(torch.bfloat16):
        features = net(pixels)
    assert features.dtype == torch.float32
    assert not torch.equal(features, net(pixels))
    assert F.cosine_similarity(features, model(pixels)).min() > 0.999


def test_everything_stays_on_the_nets_device():
    net, _, pixels = make()
    prefix = torch.zeros(1, 2, WIDTH, device="meta")
    assert net.to("meta")(pixels.to("meta"), into(1, prefix=(prefix, prefix))).is_meta


@pytest.mark.parametrize(
    "request_", [{"insertions": into(3)}, {"taps": [5]}, {"readout": "prompts"}]
)
def test_requests_that_do_not_fit_are_refused(request_):
    net, _, pixels = make()
    with pytest.raises(CambiumError):
        net(pixels, **request_)
