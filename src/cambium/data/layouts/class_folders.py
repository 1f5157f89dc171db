"""Class folders: `<class>/<image>`, within split folders or not, and nested to any depth."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Literal

from cambium.data import names, vocabulary
from cambium.data.archives import is_archive
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.tree import FolderTree, Leaf, leaves_of, split_like_folders
from cambium.data.listing import Folder, in_name_order
from cambium.data.read_options import flag
from cambium.data.splits import HELD_OUT, Split
from cambium.errors import CambiumError, counted, some

# What systems, cameras and labelling tools put beside photos, and nobody takes for one.
COMPANIONS = (".db", ".ini", ".aae", ".xmp", ".txt", ".json", ".xml", ".csv", ".md", "\r")

ClassLevel = int | Literal["last"]
FolderNames = tuple[str, ...]


def read_class_folders(
    tree: FolderTree, choices: Choices, test_labels: Mapping[str, tuple[Split, str]] | None = None
) -> Reading:
    """Label each image by a folder above it.

    `test_labels` has what tables say of the images in a test split that has no class folders.
    """
    reading = Reading("class folders", options=["class_level"])
    leaves, unlabelled = _labelled_leaves(tree, choices, reading)
    leaves = _without_unlabelled(tree, _with_inner_splits(leaves), reading)
    _read_unlabelled_splits(tree, unlabelled, test_labels or {}, reading)
    categories = _without_batches([leaf.names for leaf in leaves])
    level = _choose_level(tree, leaves, categories, choices)
    if level != "last" and level > max(map(len, categories)):
        categories = [leaf.names for leaf in leaves]  # the user asks for what looked like batches
    if level != 1:
        reading.layout += " at the last level" if level == "last" else f" at level {level}"
    if tree.root is not tree.top:
        reading.layout += f" in {tree.name(tree.root)}"

    labelled = zip(leaves, (name_at(path, level) for path in categories), strict=True)
    for (split, label), group in groupby(labelled, lambda pair: (pair[0].split, pair[1])):
        folders = [leaf.folder for leaf, _ in group]
        paths = [path for folder in folders for path in folder.image_paths()]
        if len(folders) > 1:
            paths = in_name_order(paths)
        examples = reading.splits[split or "train"]
        examples.sources += map(tree.top.storage.source, paths)
        examples.labels += [label] * len(paths)
    _note_what_is_passed_over(tree, leaves, reading)
    return reading


def _labelled_leaves(
    tree: FolderTree, choices: Choices, reading: Reading
) -> tuple[list[Leaf], list[Folder]]:
    """Return the folders whose images have a class, and the split folders that have no classes.

    Refuse where the top folders may be splits as well as classes.
    """
    root, splits = tree.root, tree.split_folders
    leaves = []
    unlabelled = []
    for folder, below in zip(splits or [root], tree.leaves_by_parent, strict=True):
        if all(map(_names_no_class, below)):
            unlabelled.append(folder)
        else:
            leaves += below

    others = [folder for folder in root.image_folders if folder not in splits]
    classes = [folder.name for folder in others if not vocabulary.is_container(folder.name)]
    split_names = [folder.name for folder in split_like_folders(root)]
    if not leaves and not classes and len(set(splits.values())) > 1:
        raise _no_labels(tree, "")
    if doubt := _doubt(tree, bool(leaves), classes, split_names):
        known = set(map(names.key, choices.known_classes))
        are_known = bool(split_names) and known.issuperset(map(names.key, split_names))
        if root.image_folders and (choices.given.class_level == 1 or are_known):
            return list(leaves_of(root, None)), []
        raise doubt

    first: dict[Split, Folder] = {}
    for folder, split in splits.items():
        if folder not in unlabelled and first.setdefault(split, folder) is not folder:
            raise CambiumError(f"Both {first[split]} and {folder} hold a {split} split. Give one.")
    if splits:
        _leave_out_folders(tree, reading, others, "outside the splits")
    return leaves, unlabelled


def _doubt(
    tree: FolderTree, has_labels: bool, classes: list[str], split_names: list[str]
) -> CambiumError | None:
    """Return the refusal of top folders that need not be classes. `classes` surely are."""
    root, splits = tree.root, tree.split_folders
    as_classes = f"If they are classes, give {flag('class_level', 1)}."
    if not has_labels and not (splits and classes):
        return _no_labels(tree, as_classes)
    if not has_labels or not splits:
        doubted = [name for name in split_names if splits or not _is_common_class(name, root)]
        if doubted:
            return CambiumError(
                f"In {root}, {some(doubted)} may hold a split without labels, or a class like "
                f"the other folders. Move splits away. {as_classes}"
            )
    elif classes and len(splits) == 1:
        (only,) = splits
        return CambiumError(
            f"{root} holds class folders in {only.name}/ and also images in {some(classes)}. "
            f"Give {only} itself, or arrange all images as train/<class>/ and test/<class>/. If "
            f"{only.name} is a class too, give {flag('class_level', 1)}."
        )
    return None


def _read_unlabelled_splits(
    tree: FolderTree,
    folders: list[Folder],
    labels: Mapping[str, tuple[Split, str]],
    reading: Reading,
) -> None:
    """Add the images that a table labels in splits without class folders. Leave out the rest."""
    unlabelled = []
    for folder in folders:
        for path in folder.all_image_paths():
            if listed := labels.get(os.path.normpath(path)):
                split, label = listed
                reading.add(split, tree.top.storage.source(path), label)
            else:
                unlabelled.append(folder)
    places = map(tree.name, dict.fromkeys(unlabelled))
    reading.leave_out(len(unlabelled), "photo", "without labels", places)


def _without_unlabelled(tree: FolderTree, leaves: list[Leaf], reading: Reading) -> list[Leaf]:
    """Drop the folder in which Roboflow and others keep the images that have no class yet."""
    labelled = [leaf for leaf in leaves if leaf.names[0].lower() not in vocabulary.UNLABELLED]
    if not labelled:
        return leaves
    folders = [leaf.folder for leaf in leaves if leaf.names[0].lower() in vocabulary.UNLABELLED]
    count = sum(len(folder.images) for folder in folders)
    reading.leave_out(count, "photo", "without labels", map(tree.name, folders))
    return labelled


def _names_no_class(leaf: Leaf) -> bool:
    """Tell whether a folder only holds images, as `test/test` and `test/unknown` do."""
    name = leaf.names[0]
    split = leaf.split
    if split in HELD_OUT and (name.lower() == "unknown" or vocabulary.named_split(name) == split):
        return True
    return all(map(vocabulary.is_container, leaf.names))


def _is_common_class(name: str, root: Folder) -> bool:
    """Tell whether a split's name is a likely class: `train`, or `valid` beside `invalid`."""
    siblings = [folder.name.lower() for folder in root.image_folders]
    opposite = any(each.endswith("valid") and each != "valid" for each in siblings)
    return name.lower() == "train" or (name.lower() == "valid" and opposite)


def _no_labels(tree: FolderTree, as_classes: str) -> CambiumError:
    """Return the refusal of a folder without labels, with advice that fits its files."""
    root = tree.root
    advice = "Put each class in a folder of its own, or add a table of paths and labels."
    files = [name for _, folder in root.walk() for name in folder.other_files]
    if archives := list(filter(is_archive, files)):
        advice = f"Give an archive itself, or unpack it first: {some(archives)}."
    elif sum(name.lower().endswith(".xml") for name in files) > 1:
        advice = "Labels in XML files are not supported: export them as COCO or YOLO."
    if root.image_folders:
        folders = some([folder.name for folder in root.image_folders])
        return CambiumError(
            f"No labels were found in {tree.top}: the folders {folders} only hold images. "
            f"{advice} {as_classes}".rstrip()
        )
    others = [name for name in files if not name.lower().endswith(COMPANIONS)]
    if others and not archives and not root.images:
        advice = f"These are not images by their names: {some(others)}."
    return CambiumError(
        f"No labels were found in {tree.top}: it has no class folders with images, as "
        f"<class>/<image>. {advice}"
    )


def _leave_out_folders(
    tree: FolderTree, reading: Reading, folders: list[Folder], reason: str
) -> None:
    count = sum(len(below.images) for folder in folders for _, below in folder.walk())
    reading.leave_out(count, "photo", reason, map(tree.name, folders))


def _note_what_is_passed_over(tree: FolderTree, leaves: list[Leaf], reading: Reading) -> None:
    """Name the images outside the classes, the empty folders and the files of other kinds."""
    beside = [
        folder
        for level in tree.levels[:-1]
        for folder in level.image_folders
        if folder not in tree.levels
    ]
    _leave_out_folders(tree, reading, beside, "beside the data")
    used = {leaf.folder for leaf in leaves}
    splits = {leaf.split for leaf in leaves}
    parents = [parent for split, parent in tree.class_parents if split is None or split in splits]
    loose = [
        path
        for folder in dict.fromkeys([*tree.levels, *parents])
        if folder not in used
        for path in folder.image_paths()
    ]
    reading.leave_out(len(loose), "photo", "outside any class", map(tree.name, loose))
    empty = [
        tree.name(folder)
        for parent in parents
        for folder in set(parent.folders).difference(parent.image_folders)
    ]
    reading.leave_out(len(empty), "folder", "without images", sorted(empty))
    others = [
        tree.name(os.path.join(leaf.folder.path, name))
        for leaf in leaves
        for name in leaf.folder.other_files
        if not name.lower().endswith(COMPANIONS)
    ]
    reading.leave_out(len(others), "file", "without an image's extension", others)


def name_at(path: FolderNames, level: ClassLevel) -> str:
    """Return the folder at a level. A branch that ends sooner gives its last folder."""
    return path[-1] if level == "last" else path[:level][-1]


def _children(paths: list[FolderNames]) -> dict[FolderNames, set[str]]:
    """Return the names of the subfolders of each folder on these paths."""
    children = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    return children


def _with_inner_splits(leaves: list[Leaf]) -> list[Leaf]:
    """Read `cat/train` and `cat/test` as the splits of one class."""
    children = _children([leaf.names for leaf in leaves if leaf.split is None])
    divided = {parent for parent, below in children.items() if parent and _are_splits(below)}
    splits = {vocabulary.named_split(name) for parent in divided for name in children[parent]}
    if splits.isdisjoint(HELD_OUT):
        return leaves

    def resolved(leaf: Leaf) -> Leaf:
        for depth, name in enumerate(leaf.names):
            if leaf.names[:depth] in divided and (split := vocabulary.named_split(name)):
                return Leaf(split, leaf.names[:depth] + leaf.names[depth + 1 :], leaf.folder)
        return leaf

    return list(map(resolved, leaves))


def _are_splits(siblings: set[str]) -> bool:
    """Tell whether the subfolders of one class are its splits."""
    splits = set(map(vocabulary.named_split, siblings))
    named = [name for name in siblings if not vocabulary.is_batch(name)]
    return splits > {"train", None} or all(map(vocabulary.named_split, named))


def _without_batches(paths: list[FolderNames]) -> list[FolderNames]:
    """Drop the levels below the top whose folders only divide their parent into batches."""
    children = _children(paths)

    def holds_batches(parent: FolderNames) -> bool:
        below = children[parent]
        if all(name.isdecimal() and len(name) < 4 for name in below):
            # Months and days lie within a year. Batches count from 1, and numbered classes from 0.
            counted_off = min(map(int, below)) == 1 and len(children[()]) > 1
            dated = len(parent) > 1 and (parent[-1].isdecimal() or vocabulary.is_batch(parent[-1]))
            return dated or (counted_off and not parent[-1].isdecimal())
        parent_name = names.outline(parent[-1])
        return all(
            vocabulary.is_batch(name) or names.outline(name).rstrip("0123456789") == parent_name
            for name in below
        )

    batched = {parent for parent in list(children) if parent and holds_batches(parent)}
    return [
        tuple(name for depth, name in enumerate(path) if path[:depth] not in batched)
        for path in paths
    ]


def _choose_level(
    tree: FolderTree, leaves: list[Leaf], categories: list[FolderNames], choices: Choices
) -> ClassLevel:
    """Return the level that names the classes. `categories` has the paths without batches."""
    depth = max(map(len, categories))
    levels: list[ClassLevel] = [*range(1, depth), "last"] if depth > 2 else [*range(1, depth + 1)]
    pairs = zip(leaves, categories, strict=True)
    learnt = [path for leaf, path in pairs if leaf.split in (None, "train")] or categories
    classes = {level: sorted({name_at(path, level) for path in learnt}) for level in levels}
    readings = "\n".join(
        f"  {flag('class_level', level)}: {counted(len(named), 'class')}, {some(named, 4)}"
        for level, named in classes.items()
    )
    if given := choices.given.class_level:
        if given != "last" and given > max(len(leaf.names) for leaf in leaves):
            raise CambiumError(f"{tree.root} has no folders at level {given}. It has:\n{readings}")
        return given
    remembered = choices.remembered.class_level
    # One and the same subfolder in every class tells nothing apart, unless classes came so before.
    is_uniform = len(classes[1]) > 1 and len({path[1:] for path in categories}) == 1
    if not _is_nested(leaves, categories) or (is_uniform and remembered in (None, 1)):
        return 1
    if remembered == "last" or (remembered and remembered <= depth):
        # Data that is cut at another height has the model's classes at another level.
        known = set(map(names.key, choices.known_classes))
        candidates = {remembered: sorted({name_at(path, remembered) for path in learnt}), **classes}
        matches = {
            level: len(known.intersection(map(names.key, named)))
            for level, named in candidates.items()
        }
        if matches[remembered] == max(matches.values()):
            return remembered
    raise CambiumError(
        f"{tree.root} has folders within folders, and more than one level could name the classes. "
        f"Choose one:\n{readings}"
    )


def _is_nested(leaves: list[Leaf], categories: list[FolderNames]) -> bool:
    """Tell whether some top folder keeps most of its images in folders that could be classes."""
    surplus: Counter[str] = Counter()
    for leaf, path in zip(leaves, categories, strict=True):
        surplus[path[0]] += len(leaf.folder.images) * (1 if len(path) > 1 else -1)
    return max(surplus.values()) > 0
