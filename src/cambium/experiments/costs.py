"""What a method holds beside the backbone's frozen weights."""

from cambium.methods.base import Method
from cambium.parts.memory import ImageMemory
from cambium.parts.reservoir import Reservoir


def parameters(method: Method) -> int:
    """The weights that have been trained. Statistics and closed-form heads are not among them."""
    return sum(parameter.numel() for parameter in method.parameters())


def stored_bytes(method: Method) -> int:
    """All of its state, exemplars included."""
    return sum(tensor.nbytes for tensor in method.state_dict().values())


def exemplars(method: Method) -> int:
    return sum(len(part) for part in method.modules() if isinstance(part, ImageMemory | Reservoir))
