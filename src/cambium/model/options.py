"""The options that define a model, and those that only decide how it is run.

The command line makes its flags from these fields. So that its help stays quick, torch and NumPy
are imported only inside methods.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt, TypeAdapter, field_validator

from cambium import defaults
from cambium.defaults import MAX_SIZE, Precision
from cambium.errors import CambiumError
from cambium.settings import Settings

if TYPE_CHECKING:
    from cambium.data.view import View
    from cambium.engine.core import Engine
    from cambium.methods.base.method import Method
    from cambium.nets.backbone import Backbone


class Runtime(Settings):
    """The options that decide where and how a model computes."""

    device: str = "auto"
    """Where to compute: auto (CUDA if present), cpu, cuda, cuda:N or mps. A run takes A,B,..."""
    precision: Precision = "auto"
    """The precision inside nets; auto is what the device is fast at. A model keeps its own."""
    workers: PositiveInt | None = None
    """Threads that decode images; by default as many as torch computes with."""
    micro_batch: PositiveInt | None = None
    """Images per forward pass in training; by default what suits the device."""
    cache: bool = True
    """Keep the backbone's features on disk."""
    progress: bool = True
    """Show progress on standard error."""

    def engine(self, backbone: Backbone, view: View, seed: int) -> Engine:
        """Return an engine that runs this backbone with these options."""
        import torch

        from cambium.encoders.image import ImageFeatures
        from cambium.encoders.screening import ImageValidator
        from cambium.engine.core import Engine
        from cambium.engine.hardware import Hardware

        hardware = Hardware.choose(self.device, self.precision)
        backbone.device = hardware.device
        workers = self.workers or torch.get_num_threads()
        features = ImageFeatures(backbone, hardware, workers, self.cache, self.progress)
        validator = ImageValidator(workers, self.cache, self.progress)
        return Engine(
            backbone,
            view,
            hardware,
            seed,
            features,
            validator,
            workers,
            self.micro_batch,
            self.progress,
        )


class ModelOptions(Runtime):
    """The options that define a new model."""

    backbone: str = defaults.BACKBONE
    """A timm name, hf-hub:owner/repository, a timm model's folder or file, or scratch:NET."""
    weights: Path | None = None
    """A local checkpoint for the backbone's architecture."""
    preprocess: Any = None
    """How images are prepared: by a name, or in Python a `View`. By default the method chooses."""
    image_size: int | None = Field(None, ge=1, le=MAX_SIZE)
    """The side of the net's input, if not the view's own."""
    whole_frame: bool = False
    """Squeeze the whole image into the net's square, instead of cropping its centre."""
    view: dict[str, Any] = Field(default_factory=dict)
    """Details of preprocessing to change: fields of the `View`, such as mean=[0,0,0]."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The method's hyperparameters; see `cambium methods`."""
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)
    """The seed of all randomness."""

    @field_validator("preprocess")
    @classmethod
    def _is_name_or_view(cls, value: object) -> str | View | None:
        from cambium.data.view import View

        return TypeAdapter(str | View | None).validate_python(value)

    def settings_for(self, method: type[Method]) -> Settings:
        """Return the method's hyperparameters, checked, with its defaults for this backbone."""
        from cambium.nets import scratch

        usual = method.from_scratch if scratch.is_scratch(self.backbone) else {}
        return method.Settings.parse({**usual, **self.settings}, method.name)

    def named_view(self, method_default: str) -> View | None:
        """Return the chosen view, or None if it depends on the backbone."""
        from cambium.data.view import NAMED_VIEWS, View

        chosen = self.preprocess or method_default
        if isinstance(chosen, View):
            return chosen.replace(augmented=False)
        if chosen not in (known := ["backbone", *NAMED_VIEWS, "uncropped"]):
            raise CambiumError(f"The preprocessing is one of {', '.join(known)}, not {chosen!r}.")
        return NAMED_VIEWS.get(chosen)

    def view_for(self, backbone_view: View, method_default: str) -> View:
        """Return the chosen view. An uncropped one keeps the largest square of an image."""
        if (self.preprocess or method_default) == "uncropped":
            return backbone_view.replace(resize=backbone_view.inside)
        return self.named_view(method_default) or backbone_view

    def adjusted(self, view: View) -> View:
        """Return the view with `image_size`, `whole_frame` and `view` applied."""
        if "size" in self.view or "augmented" in self.view:
            raise CambiumError("`size` and `augmented` cannot be set in the view; see image_size.")
        view = view.at_size(self.image_size or view.size)
        whole = {"resize": view.inside, "squash": True} if self.whole_frame else {}
        return view.parse(view.model_dump() | whole | self.view, "The view")

    def open(self, method_default: str) -> Engine:
        """Open the backbone, and return an engine for it."""
        from cambium.engine.hardware import Hardware
        from cambium.nets import scratch
        from cambium.nets.backbone import Backbone

        view = self.named_view(method_default)
        Hardware.choose(self.device, self.precision)  # a wrong device is refused before a download
        if scratch.is_scratch(self.backbone):
            if self.weights:
                raise CambiumError(f"{self.backbone} starts at random, and takes no weights.")
            usual = scratch.usual_view(self.backbone)
            view = self.adjusted(self.view_for(usual, method_default))
            return self.engine(Backbone.untrained(self.backbone, view, self.seed), view, self.seed)
        size = self.image_size or (view.size if view else None)
        backbone = Backbone.open(self.backbone, self.weights, size)
        view = self.adjusted(self.view_for(backbone.description.architecture.view, method_default))
        if view.grey:
            raise CambiumError(f"{backbone.name} takes colour; a grey view needs a `scratch:` net.")
        return self.engine(backbone, view, self.seed)
