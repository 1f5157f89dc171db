"""A backbone's architecture and description, and how a user's name for it leads to both."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from cambium.data.view import View
from cambium.errors import CambiumError, suggestion
from cambium.store.documents import read_json

HUB_PREFIX = "hf-hub:"
TORCHVISION_PREFIX = "torchvision:"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Architecture(BaseModel):
    """What it takes to build a net without its weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    """timm's name, with the tag if there is one; or `torchvision:` and a name."""
    arguments: dict[str, Any] = {}
    view: View
    """The preprocessing that the weights were trained with."""


class Description(BaseModel):
    """What a saved model and a result record of their backbone, which takes seconds to load."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    hub_name: str | None
    """The name to download it by; None for weights from a local file."""
    fingerprint: str
    """A hash of the checkpoint's tensors."""
    size: int
    """The side of the input in pixels."""
    width: int
    """The length of the pooled feature."""
    depth: int | None
    """The number of blocks of a plain ViT; None for any other net."""


def locate_backbone(backbone: str, weights: Path | None) -> tuple[Architecture, Path]:
    """Return the architecture and the weights' file, which is downloaded if necessary.

    `backbone` is a timm name, `hf-hub:owner/repository[@revision]`, or a folder or file on disk.
    """
    if weights is not None and not weights.is_file():
        raise CambiumError(f"There is no weights file {weights}.")
    if backbone.startswith(HUB_PREFIX):
        repository = backbone.removeprefix(HUB_PREFIX)
        architecture = read_config(_download(repository, ["config.json"]).parent)[0]
        return architecture, weights or _download(repository, list(WEIGHT_FILES))
    if is_local(backbone):
        return _on_disk(Path(backbone), weights)
    architecture, config = registered(backbone)
    return architecture, weights or _published_weights(architecture.name, config)


def is_local(backbone: str) -> bool:
    """Tell whether a backbone is a path.

    A bare name is timm's, even if a folder of that name lies in the working directory.
    """
    if backbone.startswith(HUB_PREFIX):
        return False
    path = Path(backbone)
    return path.name != backbone or path.is_file() or (path / "config.json").is_file()


def is_users_own(name: str) -> bool:
    """Tell whether a user has registered this architecture with timm.

    Its code can change under the same name and weights, so nothing about it is cached.
    """
    timm = sys.modules.get("timm")
    base = name.partition(".")[0]
    if timm is None or not timm.is_model(base):
        return False
    return not timm.models.model_entrypoint(base).__module__.startswith("timm.")


def _on_disk(path: Path, weights: Path | None) -> tuple[Architecture, Path]:
    """Find the architecture and the weights of a folder that timm saved, or of a file."""
    if not path.exists():
        raise CambiumError(
            f"There is no backbone at {path}. For a hub repository, write {HUB_PREFIX}{path}."
        )
    folder = path if path.is_dir() else path.parent
    files = [path, *(folder / name for name in WEIGHT_FILES)]
    weights = weights or next((file for file in files if file.is_file()), None)
    if weights is None:
        raise CambiumError(f"{path} holds neither {' nor '.join(WEIGHT_FILES)}.")
    import timm

    if path.is_file() and timm.is_model(path.stem):
        return registered(path.stem)[0], weights
    if (folder / "config.json").is_file():
        return read_config(folder)[0], weights
    raise CambiumError(
        f"The architecture of {path} is unknown: no config.json from timm lies beside it. "
        f"Give timm's name as the backbone and the file as its weights "
        f"(--backbone NAME --weights {weights})."
    )


def registered(name: str) -> tuple[Architecture, dict[str, Any]]:
    """Return a library's architecture by name, and what it knows of the published weights."""
    if name.startswith(TORCHVISION_PREFIX):
        return _from_torchvision(name.removeprefix(TORCHVISION_PREFIX).lower()), {}
    import timm

    known = timm.list_pretrained()
    base, _, tag = name.partition(".")
    if not timm.is_model(base) or (tag and name not in known):
        raise CambiumError(f"timm has no backbone {name!r}.{suggestion(name, known)}")
    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    exact = f"{base}.{config.tag}" if config.tag else base
    return Architecture(name=exact, view=view_of(config.to_dict())), config.to_dict()


def _from_torchvision(name: str) -> Architecture:
    """Return an architecture with the preprocessing of its first published weights."""
    from torchvision import models

    # Inception's and GoogLeNet's files do not tell whether their input is rescaled once more.
    known = set(models.list_models(models)) - {"inception_v3", "googlenet"}
    if name not in known:
        raise CambiumError(f"torchvision's {name!r} is not offered.{suggestion(name, known)}")
    recipe = next(iter(models.get_model_weights(name))).transforms()
    view = View(
        size=recipe.crop_size[0],
        resize=recipe.resize_size[0],
        interpolation=recipe.interpolation.value,
        mean=recipe.mean,
        std=recipe.std,
        reduce_jpegs=True,
    )
    return Architecture(name=TORCHVISION_PREFIX + name, view=view)


def read_config(folder: Path) -> tuple[Architecture, dict[str, Any]]:
    """Let timm parse a folder's config.json. Return the architecture and its `pretrained_cfg`."""
    from timm.models import PretrainedCfg, _hub

    path = folder / "config.json"
    try:
        written = read_json(path)
        if "architectures" in written and "architecture" not in written:
            raise CambiumError(
                f"{path} describes a model of the transformers library. Cambium takes timm's and "
                "torchvision's."
            )
        given, name, arguments = _hub.load_model_config_from_path(folder)
        # What the file leaves out has timm's general default, not that of the architecture.
        config = dataclasses.asdict(PretrainedCfg())
        config |= {key: value for key, value in given.items() if value is not None}
        view = view_of(config)
        default, default_config = registered(name.partition(".")[0])
        implied = {}
        if config["fixed_input_size"] and view.size != default.view.size:
            implied["img_size"] = view.size
        # Earlier timm versions recorded a transformer's pooling only here.
        if default_config.get("fixed_input_size") and "global_pool" in written:
            implied["global_pool"] = written["global_pool"]
        name = default.name.partition(".")[0]
        return Architecture(name=name, arguments=implied | arguments, view=view), config
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise CambiumError(f"{path} is not a timm model's config.json: {error!r}") from error


def view_of(config: Mapping[str, Any]) -> View:
    """Return the preprocessing that timm's `pretrained_cfg` describes."""
    size = config["input_size"][-1]
    channels = 3 // len(config["mean"])
    return View(
        size=size,
        resize=max(size, int(size / (config.get("crop_pct") or 0.875))),
        squash=config.get("crop_mode") == "squash",
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]) * channels,
        std=tuple(config["std"]) * channels,
        reduce_jpegs=True,
    )


def _published_weights(name: str, config: dict[str, Any]) -> Path:
    if repository := config.get("hf_hub_id"):
        filename = config.get("hf_hub_filename")
        return _download(repository, [filename] if filename else list(WEIGHT_FILES))
    where = f"Download {config['url']} and give" if config.get("url") else "Give"
    raise CambiumError(f"The hub has no weights for {name}. {where} a file with --weights.")


def _download(source: str, filenames: list[str]) -> Path:
    """Return the first of the files that `owner/repository[@revision]` has.

    One that was downloaded before is used without the network.
    """
    import huggingface_hub as hub

    repository, _, pinned = source.partition("@")
    revision = pinned or None
    try:
        for filename in filenames:
            cached = hub.try_to_load_from_cache(repository, filename, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        for filename in filenames[:-1]:
            try:
                return Path(hub.hf_hub_download(repository, filename, revision=revision))
            except hub.errors.RemoteEntryNotFoundError:
                continue
        return Path(hub.hf_hub_download(repository, filenames[-1], revision=revision))
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise CambiumError(
            f"Could not get {source} from the Hugging Face hub ({type(error).__name__}). "
            "Without a network, download it elsewhere and give the file with --weights."
        ) from error
