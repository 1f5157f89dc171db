"""Folders within class folders, which are splits, batches or finer categories."""

from collections import Counter, defaultdict
from typing import Literal

from cambium.data import names, vocabulary
from cambium.data.layouts.base import Choices
from cambium.data.layouts.tree import Leaf, Tree
from cambium.data.read_options import flag
from cambium.errors import CambiumError, counted, some

Level = int | Literal["last"]
Names = tuple[str, ...]


def name_at(path: Names, level: Level) -> str:
    """Return the folder at a level. A branch that ends sooner gives its last folder."""
    return path[-1] if level == "last" else path[:level][-1]


def _children(paths: list[Names]) -> dict[Names, set[str]]:
    children = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    return children


def with_inner_splits(leaves: list[Leaf]) -> list[Leaf]:
    """Read `cat/train` and `cat/test` as the splits of one class."""
    children = _children([leaf.names for leaf in leaves if leaf.split is None])
    divided = {parent for parent, below in children.items() if parent and _are_splits(below)}
    splits = {vocabulary.named_split(name) for parent in divided for name in children[parent]}
    if splits.isdisjoint({"val", "test"}):
        return leaves

    def resolved(leaf: Leaf) -> Leaf:
        for depth, name in enumerate(leaf.names):
            if leaf.names[:depth] in divided and (split := vocabulary.named_split(name)):
                return Leaf(split, leaf.names[:depth] + leaf.names[depth + 1 :], leaf.folder)
        return leaf

    return list(map(resolved, leaves))


def _are_splits(siblings: set[str]) -> bool:
    splits = set(map(vocabulary.named_split, siblings))
    named = [name for name in siblings if not vocabulary.is_batch(name)]
    return splits > {"train", None} or all(map(vocabulary.named_split, named))


def without_batches(paths: list[Names]) -> list[Names]:
    """Drop the levels below the top whose folders only divide their parent into batches."""
    children = _children(paths)

    def holds_batches(parent: Names) -> bool:
        below = children[parent]
        if all(name.isdecimal() and len(name) < 4 for name in below):
            # Months and days lie within a year. Batches count from 1, and numbered classes from 0.
            counted_off = min(map(int, below)) == 1 and len(children[()]) > 1
            dated = len(parent) > 1 and (parent[-1].isdecimal() or vocabulary.is_batch(parent[-1]))
            return dated or (counted_off and not parent[-1].isdecimal())
        own = names.outline(parent[-1])
        return all(
            vocabulary.is_batch(name) or names.outline(name).rstrip("0123456789") == own
            for name in below
        )

    batched = {parent for parent in list(children) if parent and holds_batches(parent)}
    return [
        tuple(name for depth, name in enumerate(path) if path[:depth] not in batched)
        for path in paths
    ]


def choose_level(
    tree: Tree, leaves: list[Leaf], categories: list[Names], choices: Choices
) -> Level:
    """Return the level that names the classes. `categories` has the paths without batches."""
    depth = max(map(len, categories))
    levels: list[Level] = [*range(1, depth), "last"] if depth > 2 else [*range(1, depth + 1)]
    pairs = zip(leaves, categories, strict=True)
    learnt = [path for leaf, path in pairs if leaf.split in (None, "train")] or categories
    classes = {level: sorted({name_at(path, level) for path in learnt}) for level in levels}
    readings = "\n".join(
        f"  {flag('class_level', level)}: {counted(len(found), 'class')}, {some(found, 4)}"
        for level, found in classes.items()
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
            level: len(known.intersection(map(names.key, found)))
            for level, found in candidates.items()
        }
        if matches[remembered] == max(matches.values()):
            return remembered
    raise CambiumError(
        f"{tree.root} has folders within folders, and more than one level could name the classes. "
        f"Choose one:\n{readings}"
    )


def _is_nested(leaves: list[Leaf], categories: list[Names]) -> bool:
    """Tell whether some top folder keeps most of its images in folders that could be classes."""
    surplus: Counter[str] = Counter()
    for leaf, path in zip(leaves, categories, strict=True):
        surplus[path[0]] += len(leaf.folder.images) * (1 if len(path) > 1 else -1)
    return max(surplus.values()) > 0
