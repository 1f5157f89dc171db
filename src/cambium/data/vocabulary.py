"""What the names of folders and files say about their content: a split, a batch, or nothing."""

import re
from collections.abc import Iterable
from functools import lru_cache

from cambium.data.splits import Split

WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_a-zA-Z]+")
SPLIT_WORDS: dict[Split, str] = {
    "train": "train|training|trainval",
    "val": "val|valid|validate|validation|dev|eval|evaluation",
    "test": "test|testing|holdout|heldout",
}


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNLABELLED = word_set("unlabeled unlabelled")
# Words for a collection of images as a whole: `flower_photos`, `dataset-resized`.
COLLECTION_WORDS = word_set("images imgs photos pics pictures data dataset datasets")
# A folder whose name has only these words and numbers holds files, and names no class.
CONTAINER_WORDS = COLLECTION_WORDS | word_set(
    "image img files jpg jpeg png frames samples sample examples input raw all resized set split "
    "splits seg obj labels annotations masks meta metadata lists batch dcim upload uploads media "
    "export archive assets docs figures pred predict prediction unlabeled unlabelled extra"
)
# Within a class, these words tell batches or views of the same thing apart.
BATCH_WORDS = CONTAINER_WORDS | word_set(
    "session shoot day week month year round run take part lot scan capture import delivery visit "
    "shift roll cam camera phone video clip seq sequence folder new old more added copy original "
    "originals augmented edited misc v am pm morning afternoon evening front back side top "
    "tray shelf slide site trip dump backup download downloads recording burst "
    "first second third a b c q w t z "
    "jan feb mar apr may jun jul aug sep sept oct nov dec january february march april june july "
    "august september october november december "
    "monday tuesday wednesday thursday friday saturday sunday"
)
YEAR = r"(19|20)\d\d"
DATE = re.compile(
    rf"(?<!\d)({YEAR}([-_. ]\d\d?|[01]\d[0-3]\d(\d{{6}})?)"
    rf"|\d\d?[-_. ]\d\d?[-_. ]({YEAR}|\d\d))(?!\d)"
)
CAMERA_FOLDER = re.compile(r"[1-9]\d\d[A-Z_][A-Z\d_]{4}")  # 100APPLE, as the DCF standard has it


@lru_cache(2**12)
def words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words and numbers: `trainLabels_2` gives train, labels, 2."""
    return tuple(word.lower() for word in WORD.findall(name))


@lru_cache(2**12)
def split_of_word(word: str) -> Split | None:
    for split, spellings in SPLIT_WORDS.items():
        if re.fullmatch(f"({spellings})(set|data|images|imgs)?", word):
            return split
    return None


def mentioned_split(name: str) -> Split | None:
    """Return the one split that a name mentions, as `instances_val2017` and `test_tube` do."""
    splits = {split_of_word(word) for word in words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    """Return the words of a name that are neither splits nor numbers."""
    return tuple(word for word in words(name) if not split_of_word(word) and not word.isdigit())


def named_split(name: str) -> Split | None:
    """Return the split that a name means by itself: `seg_train` does, and `test_tube` does not."""
    return mentioned_split(name) if CONTAINER_WORDS.issuperset(other_words(name)) else None


def split_of_path(names: Iterable[str]) -> Split | None:
    """Return the split of the outermost folder that names one. An inner `train` may be a class."""
    return next(filter(None, map(named_split, names)), None)


def is_container(name: str) -> bool:
    """Tell whether a name only says that files are kept there: `images`, `DCIM`, `2024-05-01`."""
    if CAMERA_FOLDER.fullmatch(name) or DATE.fullmatch(name):
        return True
    remaining = other_words(name)
    return bool(remaining) and CONTAINER_WORDS.issuperset(remaining)


def is_collection(name: str) -> bool:
    """Tell whether a name may stand for a whole dataset, as `PetImages` does."""
    return is_container(name) or not COLLECTION_WORDS.isdisjoint(words(name))


def is_batch(name: str) -> bool:
    """Tell whether a folder within a class is named as a batch: `2019`, `session 2`, `front`."""
    if CAMERA_FOLDER.fullmatch(name) or DATE.search(name) or re.fullmatch(YEAR, name):
        return True
    letters = [word for word in words(name) if not word.isdigit()]
    if "batch" in letters or "session" in letters:
        return True
    if len(letters) == 1 and len(letters[0]) == 1:  # `v2` is a batch; `A` and `A4` may be classes
        return letters[0] in "vq" and len(name) > 1
    return bool(letters) and BATCH_WORDS.issuperset(letters)
