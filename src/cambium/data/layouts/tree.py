"""The shape of a folder of data: the levels around it, its split folders and its documents."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from cambium.data import vocabulary
from cambium.data.archives import is_archive
from cambium.data.layouts.base import Choices
from cambium.data.listing import Document, Folder
from cambium.data.read_options import flag
from cambium.data.splits import Split
from cambium.errors import CambiumError, some

LABEL_FILE_WORDS = vocabulary.word_set(
    "labels label metadata annotations annotation groundtruth truth"
)
MOST_DOCUMENTS = 50  # of one kind in a folder; more are one for each image, and list no images
SEARCH_DEPTH = 8  # that are passed through, or searched for documents


class Leaf(NamedTuple):
    """A folder with images, which the folders above it may label."""

    split: Split | None
    names: tuple[str, ...]
    """The folders from the top of the split down to this one."""
    folder: Folder


class FolderTree:
    """The structure of a folder that a user gave, or of the content of an archive."""

    def __init__(self, top: Folder) -> None:
        self.top = top
        self.levels = [top]
        while len(self.levels) < SEARCH_DEPTH and (inner := _dataset_within(self.levels[-1])):
            self.levels.append(inner)
        self.root = self.levels[-1]
        """The folder where the data begins."""
        self.split_folders = split_folders(self.root)

    def name(self, path: object) -> str:
        """Shorten a path below the top, for a message."""
        return os.path.relpath(str(path), self.top.path)

    def split_of(self, folder: str) -> Split | None:
        """Return the split that a folder lies in, by its path."""
        names = os.path.relpath(folder, self.root.path).split(os.sep)
        outer = (split for each, split in self.split_folders.items() if each.name == names[0])
        return next(outer, None) or vocabulary.split_of_path(names)

    def split_of_document(self, document: Document) -> Split | None:
        """Return the split that a document's name or folder gives it."""
        return vocabulary.mentioned_split(document.stem) or self.split_of(document.folder.path)

    @cached_property
    def class_parents(self) -> list[tuple[Split | None, Folder]]:
        """The folders whose subfolders would be the classes."""
        if not self.split_folders:
            return [(None, self.root)]
        return [(split, unwrapped(folder)) for folder, split in self.split_folders.items()]

    @cached_property
    def leaves_by_parent(self) -> list[list[Leaf]]:
        return [list(leaves_of(parent, split)) for split, parent in self.class_parents]

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [leaf for leaves in self.leaves_by_parent for leaf in leaves]

    @cached_property
    def top_names(self) -> list[str]:
        """The names of the top folders that hold images, below any splits."""
        return list(dict.fromkeys(leaf.names[0] for leaf in self.leaves))

    @cached_property
    def class_like_folders(self) -> list[str]:
        """The names of the top folders, if there are several that look like classes."""
        names = [
            name
            for name in self.top_names
            if not vocabulary.is_collection(name) and not vocabulary.is_batch(name)
        ]
        return names if len(names) > 1 else []

    def prefers_class_folders(self, boxes: Document, choices: Choices, has_splits: bool) -> bool:
        """Choose between the boxes in a document and class folders. Refuse if both would do.

        Boxes that come with splits of their own are a dataset, however its images are filed.
        """
        if not self.class_like_folders:
            return False
        if choices.given.class_level is not None:
            return True
        if has_splits:
            return False
        if choices.remembered.class_level == 1:
            return True
        raise CambiumError(
            f"{self.top} has both boxes and class folders. Choose one:\n"
            f"  {boxes}, given instead of the folder: each box is an example\n"
            f"  {flag('class_level', 1)}: whole photos of {some(self.class_like_folders, 4)}"
        )

    @cached_property
    def documents(self) -> list[Document]:
        """The files that may label the images. Class folders are not searched for them."""
        return list(self._documents(self.top, SEARCH_DEPTH))

    def _documents(self, folder: Folder, depth: int) -> Iterator[Document]:
        yield from _documents_in(folder)
        for below in folder.folders if depth else ():
            if below.leads_up():
                continue
            if (
                below in self.levels
                or below in self.split_folders
                or folder.image_folders == [below]
                or vocabulary.is_collection(below.name)
                or vocabulary.named_split(below.name)
            ):
                yield from self._documents(below, depth - 1)
            elif folder is self.root:
                yield from filter(is_named_as_labels, _documents_in(below))


def is_named_as_labels(document: Document) -> bool:
    """Tell whether a file has one of the names that tools give to labels."""
    return (
        document.stem == "_classes"
        or not LABEL_FILE_WORDS.isdisjoint(vocabulary.words(document.stem))
        or vocabulary.named_split(document.stem) is not None
    )


def _documents_in(folder: Folder) -> Iterator[Document]:
    """Yield a folder's documents, without those that belong to single images."""
    by_suffix = defaultdict(list)
    for name in folder.other_files:
        by_suffix[name.rpartition(".")[2]].append(name)
    stems = {name.rpartition(".")[0] for name in folder.images} if by_suffix else set()
    for names in by_suffix.values():
        general = [name for name in names if name.rpartition(".")[0] not in stems]
        if len(general) > MOST_DOCUMENTS:
            general = [name for name in general if name == "classes.txt"]
        yield from (Document(folder, name) for name in general)


def leaves_of(parent: Folder, split: Split | None) -> Iterator[Leaf]:
    """Yield each folder with images below `parent`."""
    for top in parent.image_folders:
        for names, folder in top.walk():
            if folder.images:
                yield Leaf(split, (top.name, *names), folder)


def has_named_folders(folder: Folder) -> bool:
    """Tell whether a folder has subfolders of images that are not just batches."""
    return any(not vocabulary.is_batch(below.name) for below in folder.image_folders)


def split_like_folders(root: Folder) -> dict[Folder, Split]:
    """Return the subfolders named as splits, alone or in a pair as `cars_train` and `cars_test`."""
    mentioned = {
        folder: split
        for folder in root.image_folders
        if (split := vocabulary.mentioned_split(folder.name))
    }
    splits_by_rest = defaultdict(set)
    for folder, split in mentioned.items():
        splits_by_rest[vocabulary.other_words(folder.name)].add(split)
    only_splits = len(mentioned) == len(root.image_folders) and len(set(mentioned.values())) > 1
    return {
        folder: split
        for folder, split in mentioned.items()
        if vocabulary.named_split(folder.name)
        or len(splits_by_rest[vocabulary.other_words(folder.name)]) > 1
        or (only_splits and any(map(has_named_folders, mentioned)))
    }


def split_folders(root: Folder) -> dict[Folder, Split]:
    """Return the split folders, or none if `root` holds classes, of which one may be `train`."""
    splits = split_like_folders(root)
    others = [folder for folder in root.image_folders if folder not in splits]
    if all(vocabulary.is_container(folder.name) for folder in others):
        return splits
    if any(map(has_named_folders, splits)) or len(set(splits.values())) > 1:
        return splits
    return {}


def split_roots(root: Folder) -> dict[Split, Folder]:
    """Return where each split's subfolders lie, or nothing if `root` is not divided into splits."""
    splits = split_folders(root).items()
    roots = {split: unwrapped(folder) for folder, split in splits if folder.image_folders}
    if roots and "train" not in roots:
        raise CambiumError(f"{root} has a folder of test or validation images, but no train/.")
    return roots


def unwrapped(folder: Folder) -> Folder:
    """Pass through the lone folders that unpacking or tidying adds above the classes."""
    for _ in range(SEARCH_DEPTH):
        if len(folder.image_folders) != 1 or not _is_wrapper(folder.image_folders[0], folder):
            break
        folder = folder.image_folders[0]
    return folder


def _is_wrapper(only: Folder, parent: Folder) -> bool:
    """Tell whether a lone folder would wrongly pass for the only class."""
    if _holds_splits(only) or len(set(split_folders(only).values())) > 1:
        return True
    if len(parent.images) > 1 or not only.image_folders:
        return False
    if vocabulary.named_split(only.name):
        return vocabulary.named_split(parent.name) == vocabulary.named_split(only.name)
    if only.name == parent.name:
        return not only.images
    if vocabulary.is_container(only.name):
        return True
    if is_archive(parent.name):  # its classes may lie deeper, as in CUB_200_2011/images/
        return has_named_folders(only) or has_named_folders(unwrapped(only))
    return has_named_folders(only) and vocabulary.is_collection(only.name)


def _holds_splits(folder: Folder) -> bool:
    """Tell whether a folder has a training split that is more than one class's images."""
    for _ in range(SEARCH_DEPTH):
        if any(split == "train" and each.folders for each, split in split_folders(folder).items()):
            return True
        if len(folder.image_folders) != 1:
            break
        folder = folder.image_folders[0]
    return False


def _dataset_within(folder: Folder) -> Folder | None:
    """Return the one subfolder that holds the data, where the others only illustrate it."""
    below = folder.image_folders
    if len(below) == 1:
        return below[0] if _is_wrapper(below[0], folder) else None
    if split_like_folders(folder):
        return None
    named = [each for each in below if not vocabulary.is_container(each.name)]
    if len(named) > 1:
        return None
    datasets = [each for each in below if _holds_splits(each)] or [
        each for each in below if vocabulary.is_collection(each.name) and has_named_folders(each)
    ]
    if len(datasets) == 1 and named in ([], datasets):
        return datasets[0]
    return None
