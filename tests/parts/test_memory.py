import numpy as np
import pytest
import torch
from helpers import TINY, digits, encoded, noise
from PIL import Image

import cambium
from cambium import View
from cambium.data.objects import read_pair
from cambium.data.stage import Stage
from cambium.model.migrations import current_state
from cambium.parts import memory as memories
from cambium.parts.exemplars import Budget, Exemplars, nearest_to_mean
from cambium.parts.memory import ImageMemory, Reservoir, greedily_balanced


def held(memory):
    return memory.at(torch.arange(len(memory)))


def test_a_reservoir_keeps_every_item_equally_often():
    counts = np.zeros(8)
    for seed in range(2000):
        memory, rng = Reservoir(2), np.random.default_rng(seed)
        for items in torch.arange(8).split([3, 5]):
            memory.offer(rng, labels=items)
        counts[held(memory)["labels"]] += 1
    assert np.abs(counts / 2000 - 2 / 8).max() < 0.03  # three standard errors


def test_a_reservoirs_rows_stay_together_as_it_grows_widens_and_is_loaded(monkeypatch):
    monkeypatch.setattr(memories, "FIRST_ROWS", 4)
    memory, rng = Reservoir(30), np.random.default_rng(0)
    for numbers in torch.arange(1, 61).split(6):
        width = 1 if numbers[0] < 30 else 2
        memory.offer(rng, labels=numbers, logits=numbers[:, None].repeat(1, width))
        memory, state = Reservoir(30), memory.state_dict()
        memory.load_state_dict(state)
    labels, logits = held(memory).values()
    assert (memory.offered, len(labels.unique())) == (60, 30)
    assert torch.equal(logits, torch.stack([labels, labels * (labels > 30)], 1))
    assert len(memory.sample(99, rng)["labels"].unique()) == 30


def test_balanced_memories_even_out_a_skewed_stream():
    labels, rng = np.repeat([0, 1, 2], [900, 300, 300]), np.random.default_rng(0)
    memory = Reservoir(60, "balanced")
    for part in torch.tensor(labels).split(10):
        memory.offer(rng, labels=part)
    assert held(memory)["labels"].bincount().max() < 29  # a plain reservoir has 36
    kept = greedily_balanced(np.append(labels, 3), 61, rng)
    assert len(set(kept)) == 61
    assert sorted(np.bincount(np.append(labels, 3)[kept])) == [1, 20, 20, 20]


def mixed_images():
    return read_pair(
        [noise(0), encoded(Image.fromarray(noise(1)), "JPEG"), noise(2)[..., 0]], [0, 1, 1]
    )


def test_a_loaded_memory_has_the_same_files():
    images, memory, loaded = mixed_images(), ImageMemory(), ImageMemory()
    memory.add(images.subset([0]))
    memory.add(images.subset([1, 2]))
    loaded.load_state_dict(memory.state_dict())
    stored = loaded.images(View())
    assert (stored.ids, stored.labels.tolist()) == (images.ids, [0, 1, 1])


def test_exemplars_of_format_1_open_whole():
    images, method = mixed_images(), cambium.Model("icarl", **TINY).method
    (prefix,) = [f"{name}." for name, part in method.named_modules() if type(part) is Exemplars]
    memory = method.get_submodule(prefix[:-1])
    files = [torch.tensor(list(source.read()), dtype=torch.uint8) for source in images.sources]
    state = {f"file{slot}": file for slot, file in enumerate(files)}
    state |= {"labels": torch.tensor([0, 1, 1]), "centres": torch.eye(2)}
    state = current_state({prefix + name: tensor for name, tensor in state.items()}, 1, method)
    memory.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in state.items()})
    assert memory.images(View()).ids == images.ids
    assert memory(torch.eye(2)).tolist() == [[1, 0], [0, 1]]
    memory.update(Stage(1, 2, 3, images=read_pair([noise(3)] * 3, [0, 1, 2]).subset([2])), ones)
    assert memory.images(View()).ids[:3] == images.ids


def ones(images):
    return torch.ones(len(images), 2)


@pytest.mark.parametrize("selector", ["herding", "nearest", "random"])
def test_each_domain_keeps_its_share_of_a_class(selector):
    memory = Exemplars(Budget(memory_per_class=8, selector=selector))
    visits = [digits([0], slice(*ends)) for ends in ((0, 40), (40, 60), (60, 80))]
    for index, images in enumerate(visits):
        memory.update(Stage(index, min(index, 1), 1, images=images), ones)
    kept = set(memory.images(View()).ids)
    assert [len(kept & set(images.ids)) for images in visits] == [4, 2, 2]


def test_the_nearest_to_the_mean_come_first():
    assert nearest_to_mean(torch.tensor([[0.0], [10], [4], [7], [9]]), 3) == [3, 2, 4]
