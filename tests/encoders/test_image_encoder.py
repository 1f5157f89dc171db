import os

import pytest
import torch
from helpers import digits, small_model, write_images
from torch import nn
from torch.testing import assert_close

from cambium import CambiumError, plugins
from cambium.data.reading import read
from cambium.encoders import cache, cache_files
from cambium.encoders import image as image_encoder
from cambium.encoders.image import PRETRAINED, Pretrained
from cambium.engine.hardware import Hardware
from cambium.errors import UnreadableImagesError

pytestmark = pytest.mark.usefixtures("empty_cache")


def encode(images=None, encoder=PRETRAINED, **options):
    """The features from a new engine, and the number of images that it had to encode."""
    engine = small_model(**options).engine
    images = digits([0, 1], slice(3)) if images is None else images
    return engine.features(images.with_view(engine.view), encoder), engine.features.encoded


def test_an_image_is_encoded_once_whatever_its_position():
    images = digits([0, 1, 2], slice(40))
    first, count = encode(images + images.subset([5]))
    assert count == 120
    assert torch.equal(first[120], first[5])
    again, count = encode(images.subset([77, 5]) + digits([3], slice(1)))
    assert count == 1
    assert torch.equal(again[:2], first[[77, 5]])
    assert_close(encode(images.subset([77]), cache=False)[0], first[[77]], atol=1e-4, rtol=1e-4)


def test_a_warm_cache_does_not_build_the_net():
    encode()
    engine = small_model().engine
    engine.features(digits([0], slice(3)).with_view(engine.view))
    assert engine.backbone._net is None


@pytest.mark.parametrize(
    "change",
    [
        {"precision": "bf16"},
        {"preprocess": "pilot"},
        {"image_size": 48},
        {"encoder": Pretrained(taps=(3,))},
        {"encoder": Pretrained(readout="patches")},
    ],
)
def test_the_key_covers_what_changes_features(change):
    encode()
    assert encode(**change)[1] == 6


def test_the_key_covers_weights_and_image_content(tiny_weights, tmp_path):
    photos = write_images(tmp_path / "photos", "cat/1.png")
    before, _ = encode(read(photos).train)
    torch.save(tiny_weights | {"norm.bias": tiny_weights["norm.bias"] + 1}, tmp_path / "w.pth")
    assert_close(encode(read(photos).train, weights=tmp_path / "w.pth")[0], before + 1)
    write_images(photos, "other.png", "cat/1.png")
    assert not torch.allclose(encode(read(photos).train)[0], before)


@pytest.mark.filterwarnings("ignore:Overwriting")
def test_a_users_own_architecture_never_gets_stale_features(weights_file, tmp_path):
    for activation in ("gelu", "relu"):
        (tmp_path / "net.py").write_text(
            "import timm\n@timm.models.register_model\ndef my_vit(**options):\n"
            f"    return timm.create_model('vit_tiny_patch16_224', act_layer='{activation}')\n"
        )
        plugins.import_file(tmp_path / "net.py")
        assert encode(backbone="my_vit", weights=weights_file)[1] == 6


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-4] + b"\1\2\3\4", lambda b: b[:50], lambda b: b""]
)
def test_a_damaged_chunk_is_encoded_again(damage):
    expected, _ = encode()
    ((path, _),) = cache_files.chunk_files()
    path.write_bytes(damage(path.read_bytes()))
    features, count = encode()
    assert count == 6
    assert torch.equal(features, expected)
    assert encode()[1] == 0


def test_an_unwritable_cache_only_costs_time(empty_cache, caplog):
    empty_cache.write_text("a file where the folder should be")
    assert [encode()[1], encode()[1]] == [6, 6]
    assert "not being cached" in caplog.text


def test_an_interrupted_run_keeps_its_work(monkeypatch):
    original = image_encoder.over_batches

    def interrupted(*arguments):
        yield next(original(*arguments))
        raise KeyboardInterrupt

    images = digits([0, 1], slice(40))
    with monkeypatch.context() as patch:
        patch.setattr(image_encoder, "over_batches", interrupted)
        with pytest.raises(KeyboardInterrupt):
            encode(images)
    assert 0 < encode(images)[1] < 80


def test_runs_share_a_table_and_the_cap_drops_the_least_recently_used(monkeypatch):
    one, other = cache.FeatureTable("key"), cache.FeatureTable("key")
    ids = [bytes([n]) + bytes(15) for n in range(3)]
    for table, n in ((one, 0), (other, 1)):
        table.add([ids[n]], torch.full((1, 1000), float(n)))
        table.flush()
    for path, _ in cache_files.chunk_files():
        os.utime(path, (0, 0))
    monkeypatch.setenv("CAMBIUM_CACHE_GB", "0.000009")
    third = cache.FeatureTable("key")
    assert third.find([ids[0]])[0][1].eq(0).all()
    third.add([ids[2]], torch.full((1, 1000), 2.0))
    third.flush()
    assert sorted(positions for positions, _ in cache.FeatureTable("key").find(ids)) == [[0], [2]]


def test_a_modules_features_last_until_it_changes():
    engine = small_model().engine
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2), nn.Dropout())
    images = digits([0], slice(4))
    first = engine.features(images, module)
    engine.features(images, module)
    assert (engine.features.encoded, module.training) == (4, True)
    with torch.no_grad():
        module[2].bias += 1
    assert_close(engine.features(images, module), first + 1)


def test_a_batch_that_runs_out_of_memory_is_encoded_in_halves():
    class Small(nn.Flatten):
        def forward(self, pixels):
            if len(pixels) > 2:
                raise torch.OutOfMemoryError
            return super().forward(pixels)

    engine = small_model().engine
    images = digits([0], slice(7)).with_view(engine.view)
    assert torch.equal(engine.features(images, Small()), engine.features(images, nn.Flatten()))


def test_encoding_leaves_the_thread_count_alone():
    threads = torch.get_num_threads()
    encode(digits([0, 1], slice(60)))
    assert torch.get_num_threads() == threads


def test_unreadable_images_are_all_listed_and_skipped_only_on_request(tmp_path):
    write_images(tmp_path, "photos/cat/1.png", "photos/cat/2.png", "photos/cat/3.png")
    (tmp_path / "photos/cat/2.png").write_bytes(b"")
    (tmp_path / "photos/cat/4.png").symlink_to("gone.png")
    for _ in ("cold", "warm"):
        check, images = small_model().engine.validator.check, read(tmp_path / "photos").train
        with pytest.raises(UnreadableImagesError, match=r"(?s)2\.png: empty.*4\.png: No such file"):
            check(images)
        (kept,), skipped = check(images, skip=True)
        assert (len(kept), len(skipped)) == (2, 2)


def test_a_cpu_without_bf16_gets_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False, raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    assert Hardware.choose("cpu").precision == "fp32"


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "cuda:x"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(CambiumError, match=device):
        Hardware.choose(device)


def test_many_small_chunks_are_joined_and_lose_no_row(empty_cache):
    ids = [number.to_bytes(16) for number in range(100)]
    for number, image_id in enumerate(ids):
        table = cache.FeatureTable("key")
        table.add([image_id], torch.tensor([[float(number)]]))
        table.flush()
    assert len(cache_files.chunk_files()) <= cache.MOST_SMALL_CHUNKS
    found = cache.FeatureTable("key").find(ids)
    assert sorted(p for positions, _ in found for p in positions) == list(range(100))
    assert all(rows[:, 0].tolist() == positions for positions, rows in found)
