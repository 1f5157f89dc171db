"""What the code takes for granted of its libraries. A new release that breaks one fails here."""

import inspect
import io
import pickle

import gymnasium
import numpy as np
import pytest
import safetensors
import safetensors.torch
import submitit
import timm
import torch
from helpers import TINY_VIT, encoded, noise
from PIL import Image
from submitit.slurm import slurm
from timm.layers import Attention
from timm.models.vision_transformer import Block

from cambium.data import decoding
from cambium.experiments.rl import environments
from cambium.experiments.sweeps.slurm import USUAL
from cambium.nets.locating import registered


def test_timms_blocks_have_no_layer_that_our_forward_passes_over():
    block = Block(8, 2)
    assert type(block.attn) is Attention
    ours = {"norm1", "attn", "ls1", "norm2", "mlp", "ls2"}
    assert {name for name, _ in block.named_children()} == ours | {"drop_path1", "drop_path2"}
    ours = {"qkv", "q_norm", "k_norm", "norm", "proj"}
    assert {name for name, _ in block.attn.named_children()} == ours | {"attn_drop", "proj_drop"}
    assert block.attn.scale == 4**-0.5


@pytest.mark.parametrize(
    "name", [TINY_VIT, "resnet50.a1_in1k", "convnext_tiny.fb_in22k_ft_in1k_384"]
)
def test_a_backbones_view_is_timms_own_transform(name):
    architecture, config = registered(name)
    image, view = Image.fromarray(noise(shape=(300, 451, 3))), architecture.view
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    ours = view.normalise(torch.tensor(np.asarray(view.centre(image)))[None])[0]
    torch.testing.assert_close(ours, theirs(image))


def test_pillow_refuses_at_twice_its_setting_and_before_it_decodes():
    assert 2 * Image.MAX_IMAGE_PIXELS == decoding.MOST_PIXELS
    assert Image.open(io.BytesIO(b"P5 21000 10000 255\n")).size == (21000, 10000)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(b"P5 21000 10001 255\n"))


def test_pillow_reads_every_listed_format_and_only_those():
    for format in decoding.IMAGE_FORMATS:
        assert decoding.decode(encoded(Image.fromarray(noise()), format)).size == (16, 12)
    with pytest.raises(Image.UnidentifiedImageError):
        Image.open(
            io.BytesIO(encoded(Image.fromarray(noise()), "TGA")), formats=decoding.IMAGE_FORMATS
        )


def test_safetensors_writes_equal_bytes_for_equal_tensors_and_refuses_a_lying_header():
    a, b = torch.ones(4), torch.zeros(2, dtype=torch.int64)
    content = safetensors.torch.save({"a": a, "b": b})
    assert content == safetensors.torch.save({"b": b.clone(), "a": a.clone()})
    for forged in (content.replace(b"[4]", b"[9]"), content[:-1], b"\xff" * 8 + content[8:]):
        with pytest.raises(safetensors.SafetensorError):
            safetensors.torch.load(forged)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"])
def test_gymnasiums_steps_read_every_attribute_that_we_vary(name):
    kind = type(gymnasium.make(name).unwrapped)
    stepping = inspect.getsource(kind.step) + inspect.getsource(getattr(kind, "_dsdt", kind.step))
    unread = [a for a in environments.VARIED[name.partition("-")[0]] if f"self.{a}" not in stepping]
    # CartPole reads the cart's mass through a sum that `make_env` renews. An Acrobot's second
    # link has a length only in its picture.
    assert unread == {"CartPole-v1": ["masscart"], "Acrobot-v1": ["LINK_LENGTH_2"]}.get(name, [])


def test_submitit_takes_our_parameters_requeues_a_task_as_it_is_and_marks_a_success(tmp_path):
    assert {*USUAL, "gpus_per_node", "array_parallelism", "setup"} <= {
        *slurm._get_default_parameters()
    }
    again = submitit.helpers.Checkpointable.checkpoint(len, "abc")
    assert (again.function, again.args) == (len, ("abc",))
    job = submitit.LocalExecutor(tmp_path).submit(len, "abc")
    job.wait()
    assert pickle.loads(job.paths.result_pickle.read_bytes()) == ("success", 3)
