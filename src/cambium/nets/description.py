"""What is known of a backbone without loading it, which takes seconds."""

from pydantic import BaseModel, ConfigDict

from cambium.nets.locating import Architecture


class Description(BaseModel):
    """What a saved model and a result record of their backbone."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    hub_name: str | None
    """The name to download it by; None for weights from a local file."""
    fingerprint: str
    """Of the checkpoint's tensors."""
    size: int
    """The side of the input in pixels."""
    width: int
    """The length of the pooled feature."""
    depth: int | None
    """The number of blocks of a plain ViT; None for any other net."""
