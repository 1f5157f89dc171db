"""Reading the keys of a PILOT config, and the groups of them that several methods have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cambium.errors import CambiumError

OLDER_KEYS = {"convnet_type": "backbone_type", "get_original_convnet": "get_original_backbone"}


class Config:
    """Notes which keys are read, so that the others can be reported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {OLDER_KEYS.get(key, key): value for key, value in values.items()}
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise CambiumError(f"The key {key!r} is missing.")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def flag(self, key: str) -> bool:
        if not isinstance(value := self[key], int):
            raise CambiumError(f"{key} must be true or false, not {value!r}.")
        return bool(value)

    def number(self, key: str) -> float:
        if not isinstance(value := self[key], int | float):
            raise CambiumError(f"{key} must be a number, not {value!r}.")
        return value

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        if (value := str(self[key]).lower()) not in meanings:
            raise CambiumError(f"{key} must be one of {', '.join(meanings)}, not {self[key]!r}.")
        return meanings[value]

    def require(self, **shipped: Any) -> None:
        """Refuse other values of these keys, which fail in PILOT or are not offered here."""
        for key, value in shipped.items():
            if self.get(key, value) != value:
                raise CambiumError(f"{key} = {self[key]!r} is not supported; only {value!r} is.")


Part = Callable[[Config], dict[str, Any]]


def renamed(**keys: str) -> Part:
    """Our setting = PILOT's key."""
    return lambda config: {ours: config[theirs] for ours, theirs in keys.items()}


def memory(config: Config) -> dict[str, Any]:
    if config.get("fixed_memory") is not None and config.flag("fixed_memory"):
        return {"memory_per_class": config["memory_per_class"]}
    return {"memory_size": config["memory_size"]}


def steps(config: Config) -> dict[str, Any]:
    return {
        "schedule": "step",
        "milestones": config["milestones"],
        "lr_decay": config["lrate_decay"],
    }


def tuning(config: Config) -> dict[str, Any]:
    return {
        **renamed(epochs="tuned_epoch", lr="init_lr", batch_size="batch_size")(config),
        "weight_decay": config.get("weight_decay", 5e-4),
    }


def schedule(config: Config) -> dict[str, Any]:
    schedules = {"constant": "constant", "steplr": "step", "cosine": "cosine"}
    settings = {"optimizer": config["optimizer"], "schedule": config.choice("scheduler", schedules)}
    if settings["schedule"] == "step":
        settings |= renamed(milestones="init_milestones", lr_decay="init_lr_decay")(config)
    return settings


def plain_vit(config: Config) -> dict[str, Any]:
    config.require(pretrained=True, drop=0, drop_path=0)
    return {}


def first_stage(config: Config) -> dict[str, Any]:
    optimizer = config.choice("optimizer", {"sgd": "sgd", "adam": "adamw"})
    return {"optimizer": optimizer, "min_lr": config.get("min_lr", 1e-8)}


def vpt(config: Config) -> dict[str, Any]:
    return {"tokens": config["prompt_token_num"], "start": "zero"}


@dataclass(frozen=True)
class Translation:
    name: str | Callable[[Config], str]
    parts: tuple[Part, ...] = ()
    suffix: str | Callable[[Config], str] = ""
    """What PILOT needs at the end of the backbone's name."""
    views: Mapping[str, str] = field(default_factory=dict)


LATER = renamed(epochs="epochs", lr="lrate", batch_size="batch_size")
FIRST = renamed(
    first_epochs="init_epoch",
    first_lr="init_lr",
    first_weight_decay="init_weight_decay",
    weight_decay="weight_decay",
)
