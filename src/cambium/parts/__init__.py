"""The parts that methods are built from: heads, losses, adapters, prompts and memories."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that a method pays only for its parts.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
