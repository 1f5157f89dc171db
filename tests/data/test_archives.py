"""Zip and tar archives, which are read without being unpacked to a folder."""

import io
import shutil
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import label_names, write_images

from cambium import CambiumError
from cambium.data import archives
from cambium.data.objects import read_unlabelled
from cambium.data.reading import read


def packed(root, kind):
    write_images(root / "in/pets", "train/1.png", "train/2.png", "test/3.png", "__MACOSX/4.png")
    (root / "in/pets/train.csv").write_text("id,label\n1,café\n2,dog")
    return shutil.make_archive(root / "download", kind, root / "in")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_leaves_no_file(tmp_path, monkeypatch, kind):
    archive = packed(tmp_path, kind)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    train = read(archive).train
    expected = [(tmp_path / f"in/pets/train/{number}.png").read_bytes() for number in (1, 2)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: each.read(), list(train.sources) * 20)) == expected * 20
    assert label_names(train) == ["café", "dog"]
    assert len(read_unlabelled(archive)) == 3
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_incomplete_download_is_refused(tmp_path, kind):
    archive = tmp_path / packed(tmp_path, kind)
    content = archive.read_bytes().rstrip(b"\0")
    for size in (0, 100, len(content) // 2, len(content) // 1024 * 512):
        archive.write_bytes(content[:size])
        with pytest.raises(CambiumError, match="cannot be read as an archive"):
            read(archive)


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return path


def test_the_folder_that_an_archive_wraps_is_no_class(tmp_path):
    archive = zipped(tmp_path / "a.zip", {"fruit\\kiwi\\1.png": "", "fruit\\lime\\2.png": ""})
    assert read(archive).train.classes == ("kiwi", "lime")


def test_names_that_macos_writes_keep_their_accents(tmp_path):
    archive = zipped(tmp_path / "a.zip", {"cafXX/1.png": ""})
    archive.write_bytes(archive.read_bytes().replace(b"cafXX", "café".encode()))
    assert read(archive).train.classes == ("café",)


def test_nothing_outside_an_archive_is_reached(tmp_path):
    outside = write_images(tmp_path, "outside.png") / "outside.png"
    with pytest.raises(CambiumError, match="outside its own folder"):
        read(zipped(tmp_path / "a.zip", {"a/1.png": "", "../b/2.png": ""}))
    with tarfile.open(tmp_path / "a.tar", "w") as file:
        link = tarfile.TarInfo("a/1.png")
        link.type = tarfile.SYMTYPE
        link.linkname = str(outside)
        file.addfile(link)
    table = zipped(tmp_path / "b.zip", {"1.png": "", "t.csv": f"path,label\n1.png,a\n{outside},b"})
    for archive in (tmp_path / "a.tar", table):
        with pytest.raises(CambiumError, match="file in the archive"):
            read(archive).train.sources[-1].read()


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"MOST_MEMBERS": 1}, "limit of 1 files"),
        ({"MEMBER_LIMIT": 10}, "limit for a file in an archive"),
        ({"GIB": 1000}, "200 times its size"),
    ],
)
def test_an_archive_obeys_the_limits(tmp_path, monkeypatch, limits, cause):
    for name, value in limits.items():
        monkeypatch.setattr(archives, name, value)
    with pytest.raises(CambiumError, match=cause):
        read(zipped(tmp_path / "a.zip", {"a/1.png": bytes(10**6), "a/2.png": ""}))


def test_a_tar_header_has_a_limit(tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as file:
        for name in ("a/1.png", "a" * 2**21):
            file.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(CambiumError, match="header is larger"):
        read(tmp_path / "a.tgz")


@pytest.mark.parametrize("name", ["a.rar", "a.7z", "a.xlsx", "a.tfrecord", "a.csv.gz", "a.npz"])
def test_an_unsupported_format_is_called_that(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x1f\x8b\0\xff" * 10)
    with pytest.raises(CambiumError, match="unsupported format"):
        read(tmp_path / name)
