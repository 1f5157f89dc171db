"""A cache, a network and a memory that are not as they should be."""

import json
import os
import shutil
import struct
import sys
import zlib

import pytest
import safetensors.torch
import torch
from helpers import TINY_VIT, digits, write_folders
from mishaps import cap_memory, command, cut_the_network, protect_the_cache, start

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")

VIT = ["--backbone", TINY_VIT, "--image-size", 32, "--precision", "fp32"]
RUN = ["run", "--data", "photos", *VIT, "--format", "json", "--no-progress"]


@pytest.fixture
def work(tmp_path, empty_cache, tiny_weights):
    write_folders(tmp_path / "photos", digits(range(3), slice(8)))
    return tmp_path


def outcome(folder, out, *flags, **mishap):
    """Every test image's label and confidence, and the number of images that were encoded."""
    ending = command(folder, *RUN, "--out", out, *flags, **mishap)
    assert ending.status == 0, ending
    return saved(folder / out)


def saved(out):
    rows = [row.split(",") for row in (out / "predictions.csv").read_text().splitlines()[1:]]
    answers = [(row[2], pytest.approx(float(row[3]), abs=2e-3)) for row in rows]
    return answers, json.loads((out / "results.json").read_bytes())["images_encoded"]


def flip_a_digit(path):
    content = bytearray(path.read_bytes())
    at = content.index(b"0.5") + 2 if path.suffix == ".json" else -len(content) // 5
    content[at] ^= 1
    path.write_bytes(content)


def swap_for_fewer_rows(path):
    if path.suffix == ".safetensors":
        tensors = safetensors.torch.load_file(path)
        content = safetensors.torch.save(tensors | {"features": torch.ones(1, 192)})
        path.unlink()
        path.with_stem(f"{path.stem[:17]}{zlib.crc32(content):08x}").write_bytes(content)


DAMAGES = [
    flip_a_digit,
    swap_for_fewer_rows,
    lambda path: path.write_bytes(path.read_bytes()[:-9]),
    lambda path: (path.unlink(), os.mkfifo(path)),
    lambda path: (path.unlink(), path.mkdir()),
    lambda path: (path.unlink(), path.symlink_to("/dev/zero")),
]


def test_a_damaged_cache_costs_only_time(work, empty_cache):
    expected = outcome(work, "cold")
    assert outcome(work, "warm") == (expected[0], 0)
    intact = shutil.copytree(empty_cache, work / "intact")
    for number, damage in enumerate(DAMAGES):
        shutil.rmtree(empty_cache)
        for path in [p for p in shutil.copytree(intact, empty_cache).rglob("*") if p.is_file()]:
            damage(path)
        assert outcome(work, f"damaged-{number}") == expected, number


def test_a_read_only_cache_is_read_and_changes_no_result(work, empty_cache):
    expected = outcome(work, "protected", mishap=protect_the_cache)
    assert not empty_cache.exists()
    assert outcome(work, "cold") == expected
    assert outcome(work, "warm", mishap=protect_the_cache) == (expected[0], 0)


def test_runs_share_a_cache_while_it_is_cleared(work):
    expected = outcome(work, "alone", "--no-cache")[0]
    runs = [start(work, *RUN, "--out", number) for number in range(3)]
    assert command(work, "cache", "--clear").status == 0
    assert [finish().status for finish in runs] == [0] * 3
    assert [saved(work / str(number))[0] for number in range(3)] == [expected] * 3


def test_another_image_under_the_same_name_size_and_time_is_noticed(work):
    zero, one = (work / "mixed" / name for name in ("a.bmp", "b.bmp"))
    shutil.copytree(work / "photos/2", work / "mixed")  # enough for `predict` to use the cache
    shutil.copytree(work / "photos/1", work / "mixed/more")
    for path, digit in ((zero, 0), (one, 1)):
        digits([digit], slice(1)).sources[0].open().save(path)
    assert command(work, "learn", "model", "photos", *VIT).status == 0

    def label():
        lines = command(work, "predict", "model", "mixed", "--format", "json").printed.splitlines()
        return next(json.loads(line)["label"] for line in lines if "a.bmp" in line)

    before, status = label(), zero.stat()
    zero.write_bytes(one.read_bytes())
    os.utime(zero, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (before, label(), zero.stat().st_size) == ("0", "1", status.st_size)


def test_without_a_network_what_is_there_works_and_the_rest_is_named(work):
    def offline(*arguments):
        return command(work, *arguments, mishap=cut_the_network).status

    assert offline("learn", "model", "photos", *VIT) == 0
    assert offline("predict", "model", "photos") == 0
    absent = ["--backbone", "test_convnext.r160_in1k"]
    assert "--weights" in offline("learn", "other", "photos", *absent)
    assert "put it in" in offline("run", "--data", "mnist", "--data-dir", "data")
    assert not (work / "other").exists()


def png_of(width, height):
    def part(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = part(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = part(b"IDAT", zlib.compress(bytes((width // 8 + 1) * height), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + part(b"IEND", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")
def test_input_past_a_limit_is_refused_under_a_memory_cap(work):
    def refusal(*arguments):
        small = ["--backbone", "scratch:mlp-8", "--workers", 1]
        return command(work, "run", *small, *arguments, mishap=cap_memory).status

    def rows(count):
        lines = (f"photos/0/000.png,c{number}\n" for number in range(count))
        (work / "t.csv").write_text("path,label\n" + "".join(lines))
        return "t.csv"

    assert "more than the limit of 100,000" in refusal("--data", rows(100_001))
    many = ["--data", rows(5001), "--test-data", "t.csv", "--increment", 1]
    assert "5,001 stages are more than the limit" in refusal(*many)
    for name in ("huge.toml", "huge.json", "huge.csv", "photos/1/huge.jpg"):
        with (work / name).open("wb") as file:
            file.truncate(2**33)
    (work / "photos/0/wide.png").write_bytes(png_of(16_000, 14_000))
    (work / "photos/0/endless.png").symlink_to("/dev/zero")
    assert "limit for a config, 1 MiB" in refusal("--config", "huge.toml")
    assert "limit for a config, 1 MiB" in refusal("--config", "huge.json")
    assert "limit for a table, 1 GiB" in refusal("--data", "huge.csv")
    message = refusal("--data", "photos")
    assert "wide.png: larger than the limit for an image, 210 megapixels" in message
    assert message.count("limit for an image's file, 2 GiB") == 2
    wide = ["--data", "digits", "--backbone", "scratch:mlp-20000-20000"]
    assert refusal(*wide) == "Error: out of memory."
