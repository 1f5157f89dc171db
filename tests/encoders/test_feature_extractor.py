"""The lookup of features, with an encoder whose inputs are not images."""

import hashlib
from dataclasses import dataclass

import torch

from cambium.data.sources import ID_BYTES
from cambium.encoders.base import FeatureExtractor


class Words(list):
    @property
    def ids(self):
        return [hashlib.sha256(word.encode()).digest()[:ID_BYTES] for word in self]

    def subset(self, rows):
        return Words(self[row] for row in rows)


@dataclass
class LetterCount:
    letter: str

    def identity(self):
        return f"count-{self.letter}"

    def encode(self, words):
        for row, word in enumerate(words):
            yield slice(row, row + 1), torch.tensor([[float(word.count(self.letter))]])


def counts(letter, words):
    """Return the features that a new run gets, and the number of words that it encoded."""
    extractor = FeatureExtractor(on_disk=True, shown=False)
    encoder = LetterCount(letter)
    tables = [(extractor.open_table(encoder), slice(None))]
    return extractor.look_up(encoder, Words(words), tables)[:, 0].tolist(), extractor.encoded


def test_each_input_is_encoded_once_for_each_identity(empty_cache):
    assert counts("a", ["banana", "pear", "banana"]) == ([3, 1, 3], 2)
    assert counts("a", ["papaya", "pear", "banana"]) == ([3, 1, 3], 1)
    assert counts("n", ["pear", "banana"]) == ([0, 2], 2)
