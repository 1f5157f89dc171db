"""The choices that define a model, and those that only decide how it is run."""

from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from cambium import defaults
from cambium.data.view import MAX_SIZE, NAMED_VIEWS, View
from cambium.defaults import Precision
from cambium.engine.core import Engine
from cambium.engine.hardware import Hardware
from cambium.errors import CambiumError
from cambium.methods.base import Method
from cambium.nets import scratch
from cambium.nets.backbone import Backbone
from cambium.settings import Settings


class Runtime(Settings):
    device: str = "auto"
    """`auto` (CUDA if there is one), `cpu`, `cuda`, `cuda:N` or `mps`; for a run, a list too."""
    precision: Precision = "auto"
    """`auto` takes what the device is fast at."""
    workers: PositiveInt | None = None
    """Threads that decode images; by default as many as torch computes with."""
    micro_batch: PositiveInt | None = None
    """Images per forward pass in training; by default what suits the device."""
    cache: bool = True
    """Whether the backbone's features are kept on disk."""
    progress: bool = True
    """Whether progress is shown on standard error."""

    def engine(self, backbone: Backbone, view: View, seed: int) -> Engine:
        hardware = Hardware.choose(self.device, self.precision)
        options = self.model_dump(include={"workers", "micro_batch", "cache", "progress"})
        return Engine(backbone, view, hardware, seed, **options)


class ModelOptions(Runtime):
    backbone: str = defaults.BACKBONE
    """A timm name, `hf-hub:owner/repository`, a timm model's folder or file, or `scratch:NET`."""
    weights: Path | None = None
    """A local checkpoint for the backbone's architecture."""
    preprocess: str | View | None = None
    """`backbone`, `uncropped`, a view's name or a `View`; by default the method's choice."""
    image_size: int | None = Field(None, ge=1, le=MAX_SIZE)
    """The side of the net's input, if not the view's own."""
    whole_frame: bool = False
    """Squeeze the whole image into the net's square, instead of cropping its centre."""
    view: dict[str, Any] = Field(default_factory=dict)
    """Fields of the `View` to change, such as `mean` and `std`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The method's hyperparameters."""
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)
    """Decides all randomness."""

    def settings_for(self, method: type[Method]) -> Settings:
        """The method's hyperparameters, checked, with its defaults for this backbone."""
        usual = method.from_scratch if scratch.is_scratch(self.backbone) else {}
        return method.Settings.parse({**usual, **self.settings}, method.name)

    def named_view(self, method_default: str) -> View | None:
        """None stands for the backbone's own."""
        chosen = self.preprocess or method_default
        if isinstance(chosen, View):
            return chosen.replace(augmented=False)
        if chosen not in (known := ["backbone", *NAMED_VIEWS, "uncropped"]):
            raise CambiumError(f"The preprocessing is one of {', '.join(known)}, not {chosen!r}.")
        return NAMED_VIEWS.get(chosen)

    def view_for(self, own: View, method_default: str) -> View:
        """`own` is the backbone's. Uncropped, it keeps the largest square of an image."""
        if (self.preprocess or method_default) == "uncropped":
            return own.replace(resize=own.inside)
        return self.named_view(method_default) or own

    def adjusted(self, view: View) -> View:
        """The view after `image_size`, `whole_frame` and `view`."""
        if "size" in self.view or "augmented" in self.view:
            raise CambiumError("`size` and `augmented` cannot be set in the view; see image_size.")
        view = view.at_size(self.image_size or view.size)
        whole = {"resize": view.inside, "squash": True} if self.whole_frame else {}
        return View.parse(view.model_dump() | whole | self.view, "The view")

    def open(self, method_default: str) -> Engine:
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
