import numpy as np
from helpers import digits

from cambium import View
from cambium.parts.memory import Reservoir


def test_a_reservoir_keeps_every_item_equally_often():
    images, held = digits(range(8), slice(1)), np.zeros(8)
    for seed in range(600):
        memory, rng = Reservoir(2), np.random.default_rng(seed)
        memory.offer(images.subset(slice(3)), rng)
        memory.offer(images.subset(slice(3, None)), rng)
        held[memory.images(View()).labels] += 1
    assert np.abs(held / 600 - 2 / 8).max() < 0.055  # three standard errors


def test_a_loaded_memory_has_the_same_images_and_counter():
    images, memory, loaded = digits([4, 7], slice(2)), Reservoir(9), Reservoir(9)
    memory.offer(images, np.random.default_rng(0))
    loaded.load_state_dict(memory.state_dict())
    stored = loaded.images(View())
    assert (stored.ids, stored.labels.tolist(), loaded.offered) == (images.ids, [4, 4, 7, 7], 4)
