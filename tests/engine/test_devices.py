"""Choosing a device, splitting batches for it, and leaving torch's settings alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pretend_gpu
import pytest
import torch
from helpers import digits, small_model
from torch import nn
from torch.testing import assert_close

from cambium import CambiumError
from cambium.engine import hardware, randomness, threads
from cambium.engine.batches import Batch
from cambium.engine.hardware import Hardware
from cambium.engine.inference import batch_slices
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.nets import kernels
from cambium.parts.regularization import importances

OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("MPS backend out of memory (MPS allocated: 5.56 GB, max allowed: 6.80 GB)."),
    RuntimeError("Invalid buffer size: 9.75 GB"),
]


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cards(monkeypatch):
    """Pretend that the machine has CUDA devices of these compute capabilities."""

    def install(*capabilities, builds=("sm_75", "sm_86", "sm_90a")):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: list(builds),
            "get_device_capability": lambda card: capabilities[card.index],
            "get_device_name": lambda card: "Some card",
            "set_device": lambda card: None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        hardware._warn_once.cache_clear()

    return install


def random_batch(count, device="cpu"):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return Batch(values.to(device), torch.zeros(count, device=device))


def recording_loss(net, sizes, most=None, error=OUT_OF_MEMORY[0]):
    def loss(batch):
        if most and len(batch) > most:
            raise error
        sizes.append(len(batch))
        return net(batch.pixels).square().mean()

    return loss


def test_a_gpus_batches_do_not_depend_on_the_hosts_threads(four_threads):
    engine, sizes = small_model(micro_batch=64).engine, []
    engine = replace(engine, hardware=Hardware(pretend_gpu.DEVICE, "fp32"))
    with pretend_gpu.pretending():
        net = nn.Linear(4, 2).to(engine.device)
        batch = random_batch(128, engine.device)
        Trainer(engine, net, Training()).gradients(recording_loss(net, sizes), batch)
    assert sizes == [64, 64]
    assert len(batch_slices(2048, engine.view, Hardware(engine.device, "fp32"))) == 2


def test_batch_norm_sees_the_micro_batch_that_was_asked_for(four_threads):
    net, sizes = nn.BatchNorm1d(4), []
    trainer = Trainer(small_model(micro_batch=8).engine, net, Training())
    trainer.gradients(recording_loss(net, sizes), random_batch(16))
    assert sizes == [8, 8]


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_a_split_for_lack_of_memory_is_announced_and_recorded(error, caplog):
    engine, net, batch = small_model().engine, nn.Linear(4, 2), random_batch(16)
    trainer = Trainer(engine, net, Training())
    whole = trainer.gradients(recording_loss(net, []), batch)
    assert engine.history.reduced_micro_batch is None
    for _ in range(2):  # the second stage goes on with the reduced size
        split = trainer.gradients(recording_loss(net, [], 5, error), batch)
        assert_close(split.tensors, whole.tensors)
        assert engine.history.reduced_micro_batch == 4
        engine.history.clear()
        assert engine.history.reduced_micro_batch is None
    assert caplog.text.count("micro-batches of 4") == 1


def test_other_errors_are_not_taken_for_lack_of_memory():
    net = nn.Linear(4, 2)
    loss = recording_loss(net, [], 5, RuntimeError("shapes cannot be multiplied"))
    with pytest.raises(RuntimeError, match="shapes"):
        Trainer(small_model().engine, net, Training()).gradients(loss, random_batch(16))
    with pytest.raises(RuntimeError) as failed:
        torch.empty(2**60, dtype=torch.uint8)
    assert hardware.is_out_of_memory(failed.value)


def test_a_loss_that_compares_images_is_never_split():
    net, sizes = nn.Linear(4, 2), []
    trainer = Trainer(small_model(micro_batch=4).engine, net, Training(), whole_batches=True)
    trainer.gradients(recording_loss(net, sizes), random_batch(16))
    with pytest.raises(CambiumError, match="cannot be split"):
        trainer.gradients(recording_loss(net, sizes, 8), random_batch(16))
    assert sizes == [16]


@pytest.mark.parametrize("error", OUT_OF_MEMORY[:2])
def test_passes_without_gradients_are_halved_until_they_fit(error):
    engine = small_model().engine
    images = digits(range(3), slice(3)).with_view(engine.view)
    pixels = engine.batch(images).pixels

    def limited(values):
        if len(values) > 2:
            raise error
        return values

    assert_close(torch.cat([*engine.map_micro_batches(limited, pixels)]), pixels)
    assert_close(engine.score(lambda values, rows: {"x": limited(values)}, images)["x"], pixels)


@pytest.mark.parametrize(("micro_batch", "most"), [(3, None), (None, 4)])
def test_importances_keep_to_the_micro_batch_and_to_the_memory(micro_batch, most):
    net, batch, sizes = nn.Linear(4, 2, bias=False), random_batch(16), []
    net.engine = small_model(micro_batch=micro_batch).engine

    def backward_pass(gradient):
        if most and len(gradient) > most:
            raise OUT_OF_MEMORY[1]
        sizes.append(len(gradient))

    def objectives(part):
        outputs = net(part.pixels)
        first, second = outputs[:, 0], outputs[:, 1]
        second.register_hook(backward_pass)  # fails after the first objective has been measured
        return [first, second]

    expected = batch.pixels.square().mean(0).expand(2, 4)
    assert_close(importances(net, objectives, [batch])["weight"], expected)
    assert max(sizes) == (micro_batch or most)
    assert net.engine.history.reduced_micro_batch == most


@pytest.mark.parametrize(
    ("capability", "builds", "runs"),
    [
        ((6, 1), ["sm_75", "compute_90"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((8, 0), ["sm_75", "sm_86"], False),
        ((12, 0), ["sm_86", "sm_90"], False),
        ((12, 0), ["sm_86", "compute_90"], True),
        ((10, 3), ["sm_100a"], False),
        ((10, 3), ["sm_100f"], True),
    ],
)
def test_a_card_without_kernels_is_not_used(capability, builds, runs, cards, caplog):
    cards(capability, builds=builds)
    assert Hardware.choose().device.type == ("cuda" if runs else "cpu")
    assert ("has no kernels for cuda:0" in caplog.text) != runs
    if not runs:
        with pytest.raises(CambiumError, match="no kernels"):
            Hardware.choose("cuda")


def test_auto_takes_the_first_card_that_works(cards):
    cards((6, 1), (8, 6))
    assert Hardware.choose() == Hardware(torch.device("cuda:1"), "bf16")


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("cuda:0,cpu", "one kind"),
        ("auto,cpu", "one kind"),
        ("cuda:0,cuda:0", "twice"),
        ("cuda, CUDA:00", "twice"),
        ("mps,mps", "twice"),
        ("cuda:0,", "not ''"),
        ("cuda:0,cuda:999", "no device cuda:999"),
    ],
)
def test_devices_that_cannot_work_together_are_refused(listed, message, cards):
    cards((8, 6), (8, 6))
    with pytest.raises(CambiumError, match=message):
        hardware.listed_devices(listed)


def test_unequal_cards_compute_in_one_precision(cards, monkeypatch):
    cards((8, 6), (7, 5))
    for rank in range(2):
        group = SimpleNamespace(rank=rank, local_rank=rank, size=2)
        monkeypatch.setattr(hardware.distributed, "group", group)
        assert Hardware.choose("cuda,cuda") == Hardware(torch.device("cuda", rank), "fp16")


def test_the_mps_generator_is_seeded_and_restored(monkeypatch):
    mps = torch.Generator()
    monkeypatch.setattr(torch.mps, "get_rng_state", mps.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", mps.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", mps.manual_seed)

    def draw(seed):
        before = mps.manual_seed(np.random.default_rng().integers(2**31).item()).get_state()
        with randomness.torch_seeded(randomness.generator(seed), torch.device("mps")):
            value = torch.rand((), generator=mps)
        assert torch.equal(mps.get_state(), before)
        return value

    assert draw(1) == draw(1) != draw(2)


def test_fp32_is_not_tf32_and_the_programs_own_choice_comes_back(monkeypatch, request):
    backends = torch.backends
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for switch, reduced in ((backends.cuda.matmul, "tf32"), (backends.mkldnn.matmul, "bf16")):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = reduced

    def precisions():
        switches = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
        return [switch.fp32_precision for switch in switches]

    inside, leave = threading.Event(), threading.Event()

    def overlap():
        with kernels.computing_in(torch.float32):
            inside.set()
            leave.wait()
            return precisions()

    with ThreadPoolExecutor(1) as pool:
        with kernels.computing_in(torch.float32):
            later = pool.submit(overlap)
            inside.wait()
        leave.set()
        assert later.result() == ["ieee"] * 3
    assert precisions() == ["tf32", "tf32", "bf16"]
    assert backends.cudnn.allow_tf32
    assert backends.cudnn.fp32_precision == "none"


def threads_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_streams_share_the_cores_without_changing_any_other_thread(four_threads):
    if threads.parallel_workers() == 1:
        pytest.skip("this build of torch has no per-thread limits")
    results = threads.parallel_map(lambda _: torch.get_num_threads(), range(2))
    assert [(each, threads_of_a_new_thread()) for each in results] == [(2, 4), (2, 4)]
    assert torch.get_num_threads() == 4


def test_concurrent_predictions_are_right_and_keep_the_threads(four_threads):
    model = small_model(precision="fp32")
    model.learn(digits(range(3), slice(4)))
    requests = [digits(range(3), slice(start, start + 4)) for start in range(4, 52, 4)]

    def predict(images):
        return [each.confidence for each in model.predict(images)], torch.get_num_threads()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr("cambium.engine.inference.batch_size", lambda *_: 3)  # so that streams run
        answers, counts = zip(*pool.map(predict, requests), strict=True)
    assert {*counts, torch.get_num_threads(), threads_of_a_new_thread()} == {4}
    assert_close(list(answers), [predict(images)[0] for images in requests], atol=1e-3, rtol=0)
