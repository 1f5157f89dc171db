"""YOLO's layout: for each image, a text file with a line `class x y width height` for each box."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cambium.data import vocabulary
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.boxes import BoxedPhoto, LabelledBox, add_boxes
from cambium.data.layouts.tree import FolderTree
from cambium.data.listing import Document, Folder
from cambium.data.splits import Split
from cambium.errors import CambiumError
from cambium.store.documents import GIB, MIB

YAML_SUFFIXES = (".yaml", ".yml")
NAMES_FILES = ("classes.txt", "_classes.txt", "_darknet.labels", "classes.names", "obj.names")
YOLO_LIMIT = ("YOLO's labels", 16 * MIB)
BOX_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+\d.,eE]+){4,}\s*")


class ClassFile(NamedTuple):
    """A file that names the classes."""

    names: dict[int, str]
    settings: dict[str, Any]
    """All that a YAML file says, such as where the splits are."""
    document: Document


def names_classes(document: Document) -> bool:
    """Tell whether a file has one of the names that YOLO's tools give to a list of classes."""
    return document.suffix in (*YAML_SUFFIXES, ".names") or document.name.lower() in NAMES_FILES


def read_yolo(tree: FolderTree, choices: Choices, chosen: Document | None = None) -> Reading | None:
    """Read a folder. `chosen` is the file of class names, if the user gave that."""
    described = [chosen] if chosen else list(filter(names_classes, tree.documents))
    has_labels_folder = any(
        each.name == "labels" for level in tree.levels for each in level.folders
    )
    if tree.class_like_folders and not described and not has_labels_folder:
        return None
    label_files = dict(_label_files(tree.top))
    if not _hold_boxes(list(label_files.values())):
        return None
    if not described and vocabulary.named_split(tree.top.name):  # the user gave one split
        above = tree.top.parent()
        described = [Document(above, name) for name in above.other_files]
    class_file = _read_class_files(filter(names_classes, described))
    names, settings, origin = class_file or ({}, {}, None)

    if choices.given.class_level is not None and tree.class_like_folders and not chosen:
        return None
    if origin and not chosen and tree.prefers_class_folders(origin, choices, "train" in settings):
        return None
    lists = _listed_splits(tree, settings)
    photos = []
    unlisted = 0
    for path in tree.top.all_image_paths():
        split = _split(tree, path, lists)
        if split is None:
            unlisted += 1
        else:
            boxes = _boxes(label_files[path], names, settings) if path in label_files else []
            photos.append(BoxedPhoto(split, tree.top.storage.source(path), boxes))
    reading = Reading(f"YOLO with {tree.name(origin)}" if origin else "YOLO without class names")
    add_boxes(reading, photos)
    reading.leave_out(unlisted, "photo", "outside the splits")
    return reading


def _label_files(top: Folder) -> Iterator[tuple[str, Document]]:
    """Pair images with their text files: beside them, or where `labels` replaces `images`."""
    folders = {tuple(map(str.lower, names)): folder for names, folder in top.walk()}
    for names, folder in folders.items():
        if not folder.images:
            continue
        places = [folder, folders.get(("labels", *names))]
        for depth, name in enumerate(names):
            if name in ("images", "jpegimages", "imgs"):
                places.append(folders.get((*names[:depth], "labels", *names[depth + 1 :])))
        texts = {
            name[:-4]: Document(place, name)
            for place in filter(None, places)
            for name in place.other_files
            if name.lower().endswith(".txt") and name.lower() not in NAMES_FILES
        }
        for name, path in zip(folder.images, folder.image_paths(), strict=True):
            if document := texts.get(name.rpartition(".")[0]):
                yield path, document


def _hold_boxes(documents: list[Document]) -> bool:
    """Tell boxes from the captions that also lie beside images in text files."""
    lines: list[str] = []
    for document in documents:
        try:
            lines += document.text(*YOLO_LIMIT).strip().splitlines()[:1]
        except CambiumError:
            lines.append("")
        if len(lines) == 10:
            break
    return any(map(BOX_LINE.fullmatch, lines))


def _read_class_files(documents: Iterable[Document]) -> ClassFile | None:
    """Return the file that says most about the classes. Refuse files that disagree."""
    files = []
    for document in documents:
        if document.suffix in YAML_SUFFIXES:
            settings = _parse_yaml(document)
            listed = settings.get("names")
        else:
            settings = {}
            listed = document.text(*YOLO_LIMIT).rstrip().splitlines()
        if isinstance(listed, list):
            listed = dict(enumerate(listed))
        if listed is None:
            continue
        if not isinstance(listed, dict) or not all(
            str(number).isdecimal() and isinstance(name, str) for number, name in listed.items()
        ):
            raise CambiumError(f"{document}: `names` must list the classes, or number them from 0.")
        names = {int(number): name.strip() for number, name in listed.items()}
        files.append(ClassFile(names, settings, document))
    if not files:
        return None
    best = max(files, key=lambda each: (bool(each.settings), each.document.stem == "data"))
    for names, _, document in files:
        if any(best.names.get(number, name) != name for number, name in names.items()):
            raise CambiumError(
                f"{best.document} and {document} name the classes differently. Give the right one."
            )
    return best


def _parse_yaml(document: Document) -> dict[str, Any]:
    import yaml

    try:
        # This loader keeps every value as text: the classes `no` and `007` stay as they are.
        settings = yaml.load(document.text("YAML", MIB), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise CambiumError(
            f"{document} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    return settings if isinstance(settings, dict) else {}


def _listed_splits(tree: FolderTree, settings: dict[str, Any]) -> dict[str, Split]:
    """Return the split of each folder and image that the YAML file or Darknet's lists name."""
    entries: list[tuple[Split, str]] = []
    for key, value in settings.items():
        if split := vocabulary.named_split(key):
            values = value if isinstance(value, list) else [value]
            entries += [(split, each) for each in values if each and isinstance(each, str)]
    if not entries:
        lists = [each for each in tree.documents if each.suffix == ".txt"]
        entries = [
            (split, each.path) for each in lists if (split := vocabulary.named_split(each.stem))
        ]
    if not entries:
        return {}

    known = {}
    for _, folder in tree.top.walk():
        known[tree.name(folder)] = known[os.path.relpath(folder.path, tree.root.path)] = folder

    def locate(entry: str) -> tuple[Folder, str] | None:
        """Follow the longest ending of a path that exists, as it is often another machine's."""
        parts = entry.strip().replace("\\", "/").rstrip("/").split("/")
        for start in range(len(parts)):
            if folder := known.get(os.path.normpath(os.sep.join(parts[start:]))):
                return folder, ""
            folder = known.get(os.path.normpath(os.sep.join(parts[start:-1])))
            if folder and folder.storage.is_file(os.path.join(folder.path, parts[-1])):
                return folder, parts[-1]
        return None

    members: dict[Split, set[str]] = {}
    for split, entry in entries:
        places = [locate(entry)]
        if places[0] and places[0][1]:
            lines = Document(*places[0]).text("a list of images", GIB).splitlines()
            places = [locate(line) for line in lines if line.strip()]
        paths = {os.path.normpath(os.path.join(each[0].path, each[1])) for each in places if each}
        members.setdefault(split, set()).update(paths)
    train = members.get("train")
    if not train:
        return {}
    # Sample datasets give their training images for validation too.
    held_out = {path: split for split, paths in members.items() if paths != train for path in paths}
    return {**dict.fromkeys(train, "train"), **held_out}


def _split(tree: FolderTree, path: str, lists: dict[str, Split]) -> Split | None:
    """Return an image's split, or None if the dataset lists its splits without it."""
    by_folder = tree.split_of(os.path.dirname(path))
    if not lists:
        return by_folder or "train"
    path = os.path.normpath(path)
    while path not in lists and path != (above := os.path.dirname(path) or os.curdir):
        path = above
    return lists.get(path, None if by_folder == "train" else by_folder)


def _boxes(
    document: Document, names: dict[int, str], settings: dict[str, Any]
) -> list[LabelledBox]:
    """Read one image's text file."""
    boxes = []
    for number, line in enumerate(document.text(*YOLO_LIMIT).splitlines(), 1):
        if not line.strip():
            continue
        place = f"{document}, line {number}"
        try:
            index, *values = map(float, line.split())
            if len(values) < 4 or not index.is_integer() or index < 0:
                raise ValueError(line)
        except ValueError:
            raise CambiumError(f"{place}: a box is five numbers, class x y width height.") from None
        if names and not names.get(int(index)):
            raise CambiumError(f"{place}: there is no name for the class {int(index)}.")
        label = names.get(int(index), str(int(index)))
        is_polygon = len(values) > 5 and len(values) % 2 == 0 and "kpt_shape" not in settings
        if max(values if is_polygon else values[:4]) > 1.5:
            raise CambiumError(f"{place}: YOLO's numbers are shares of the photo, from 0 to 1.")
        if is_polygon:
            boxes.append(LabelledBox.around(label, values, relative=True))
        else:  # a confidence or keypoints may follow
            x, y, width, height = values[:4]
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            boxes.append(LabelledBox(label, *corners, relative=True))
    return list(dict.fromkeys(boxes))
