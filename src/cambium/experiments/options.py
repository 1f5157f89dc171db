"""The options of a benchmark run.

`cambium run` makes its flags from these fields. So that its help stays quick, torch and NumPy are
imported only inside methods.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cambium import defaults, plugins
from cambium.data.read_options import ReadOptions
from cambium.errors import CambiumError
from cambium.model.options import ModelOptions

if TYPE_CHECKING:
    from cambium.data.view import View
    from cambium.methods.base.method import Method


class RunOptions(ReadOptions, ModelOptions):
    """The options of `cambium.run`, the keys of a recipe, and the flags of `cambium run`."""

    method: Any = defaults.METHOD
    """A method's name or file.py:Class; in Python, a class too."""
    data: Any
    """A named dataset, a folder or a table; in Python, a torch dataset or (images, labels) too."""
    test_data: Any = None
    """The test images, for data without a test split of its own."""
    data_dir: Path | None = None
    """Where the files of a named dataset are, or go."""
    test_share: float = Field(0.2, gt=0, lt=1)
    """The share of each class that is held out where there is no test data."""
    split_seed: NonNegativeInt = 0
    """The seed of that split. It is not `seed`, so that all class orders share one test set."""
    validation: float | None = Field(None, gt=0, lt=1)
    """Hold out this share of the training images, and test on them in place of the test data."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and count them."""
    scenario: Literal["class", "task", "domain"] = "class"
    """Predict among all classes seen, within the image's stage, or the same in new domains."""
    domains: Literal["folders", "permuted", "rotated", "split"] | None = None
    """What makes a domain: by default a folder. "split" labels a stage's classes by position."""
    stages: int | None = Field(None, ge=1, le=1000)
    """The number of permutations or rotations; by default 20."""
    domain_order: tuple[str | int, ...] | None = Field(None, min_length=1)
    """The domains' folders to learn, in order, by name or by index."""
    init_cls: NonNegativeInt | None = None
    """Classes in the first stage; `increment` if 0 or not given."""
    increment: PositiveInt | None = None
    """Classes in each later stage; by default `init_cls`, or a tenth of all and at least 2."""
    stage_sizes: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """Classes in each stage, instead of `init_cls` and `increment`."""
    shuffle: bool = True
    """Order the classes as PILOT does for the seed; otherwise keep the dataset's order."""
    class_order: tuple[str | int, ...] | None = Field(None, min_length=1)
    """The classes to learn, in order, by name or by index."""
    train_per_class: PositiveInt | None = None
    """Use only each class's first so many training images."""
    test_per_class: PositiveInt | None = None
    """Use only each class's first so many test images."""
    boundaries: Literal["given", "withheld", "blurred"] | None = None
    """Score each batch before it is learnt, with the ends of stages told, hidden or blurred."""
    blur: float | None = Field(None, gt=0, le=1)
    """The share of a stage over which it fades into the next; by default half."""
    test_every: PositiveInt | None = None
    """Also record each class's test accuracy after every so many updates."""
    reference: Path | None = None
    """The folder of a joint run, for intransigence. It is run there unless it has been."""
    frozen_baseline: bool = True
    """After training on a pre-trained backbone, also score `simplecil` on the same stages."""
    plugins: tuple[Path, ...] = ()
    """Python files to import first, which register methods, datasets or timm models."""
    out: Path | None = None
    """The folder for results, predictions and the model. The command makes one in runs/."""
    tensorboard: bool = False
    """Log losses and accuracies in `out`, for TensorBoard."""
    overwrite: bool = False
    """Replace another run's results in `out`, and do not resume."""

    @model_validator(mode="after")
    def _one_way_to_size_stages(self) -> Self:
        if self.stage_sizes and (self.init_cls or self.increment):
            raise ValueError("give either stage_sizes, or init_cls and increment")
        return self

    @model_validator(mode="after")
    def _options_fit_the_scenario(self) -> Self:
        domains = (self.domains or "folders") if self.scenario == "domain" else None
        sizes = {"init_cls", "increment", "stage_sizes"}
        applying = {
            None: {"class_order", *sizes},
            "split": {"domains", "class_order", *sizes},
            "folders": {"domains", "domain_order"},
        }.get(domains, {"domains", "class_order", "stages"})
        for name in sorted({"domains", "stages", "domain_order", "class_order", *sizes} - applying):
            if getattr(self, name):
                kind = f"{domains} domains" if domains else f"the {self.scenario} scenario"
                raise ValueError(f"{name} does not apply to {kind}")
        return self

    @model_validator(mode="after")
    def _blur_is_asked_for(self) -> Self:
        if self.blur and self.boundaries != "blurred":
            raise ValueError("blur applies to blurred boundaries")
        return self

    @property
    def reads_domains(self) -> bool:
        """Whether the data has a folder for each domain."""
        return self.scenario == "domain" and self.domains in (None, "folders")

    def for_model(self) -> dict[str, Any]:
        """Return the keyword arguments of `Model`."""
        return {name: getattr(self, name) for name in ModelOptions.model_fields}

    def for_reading(self) -> ReadOptions:
        """Return the options that decide how the data is read."""
        return ReadOptions(**self.model_dump(include=set(ReadOptions.model_fields)))

    def checked_view(self, method: type[Method]) -> View | None:
        """Return the run's view without loading weights, or None if only they can tell it."""
        from cambium.nets import locating, scratch

        if scratch.is_scratch(self.backbone):
            return self.adjusted(
                self.view_for(scratch.usual_view(self.backbone), method.preprocess)
            )
        known = self.named_view(method.preprocess)
        in_files = self.backbone.startswith(locating.HUB_PREFIX) or locating.is_local(self.backbone)
        if known is None and not in_files:
            known = self.view_for(locating.registered(self.backbone)[0].view, method.preprocess)
        view = self.adjusted(known or self._stand_in_view())
        if view.grey:
            raise CambiumError(f"{self.backbone} takes colour; a grey view needs a `scratch:` net.")
        return view if known else None

    def _stand_in_view(self) -> View:
        """Return the smallest view that fits the border, so that no valid `resize` is refused."""
        from cambium.data.view import View

        border = self.view.get("border")
        size = (
            min(2 * border + 1, defaults.MAX_SIZE) if isinstance(border, int) and border > 0 else 1
        )
        return View(size=size, resize=size)

    def method_class(self) -> type[Method]:
        """Import the plugins, check the method's settings, and return the method."""
        from cambium.experiments.callbacks import summary_writer_class
        from cambium.methods.base import registry

        for path in self.plugins:
            plugins.import_file(path)
        method = registry.resolve(self.method)
        self.settings_for(method)
        if self.tensorboard:
            summary_writer_class()
        if self.boundaries:
            method.require_online(self.boundaries == "given")
        return method

    def resolved(self) -> dict[str, Any]:
        """Return every option and hyperparameter as plain data, reading no data or weights."""
        from cambium.engine.hardware import Hardware, listed_devices

        method = self.method_class()
        view = self.checked_view(method)
        hardware = Hardware.choose(listed_devices(self.device)[0], self.precision)
        return self.model_dump(mode="json", fallback=repr) | {
            "method": method.name,
            "settings": self.settings_for(method).model_dump(mode="json"),
            "preprocess": view.model_dump(mode="json")
            if view and self.named_view(method.preprocess)
            else self.preprocess or method.preprocess,
            "device": self.device if "," in self.device else str(hardware.device),
            "precision": hardware.precision,
        }
