"""What a sweep needs of each kind of experiment."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from cambium import plugins
from cambium.data.read_options import ReadOptions
from cambium.encoders.screening import ImageValidator
from cambium.errors import CambiumError
from cambium.experiments import benchmark_data, configs, run_folder, runner
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.options import RunOptions
from cambium.experiments.results import Summary
from cambium.experiments.ultrametric import examples
from cambium.experiments.ultrametric import runner as ultrametric
from cambium.experiments.ultrametric.options import Options as UltrametricOptions
from cambium.methods import registry
from cambium.model.options import Runtime
from cambium.nets import scratch
from cambium.nets.backbone import Backbone
from cambium.store.files import inside

Values = dict[str, Any]


class Kind(ABC):
    """`values` are a run's options, and perhaps the `config` that they override."""

    @abstractmethod
    def check(self, values: Values) -> list[int]:
        """Refuses wrong options without loading anything. Returns the seeds."""

    @abstractmethod
    def facts(self, values: Values) -> object:
        """All that decides the result, on whichever machine: settings, data and source."""

    @abstractmethod
    def execute(self, values: Values, folder: Path) -> dict[str, float | None]:
        """Goes on with what the folder holds. Returns the scores that a choice can go by."""

    def show_data(self, runs: list[Values]) -> None:  # noqa: B027
        """Prints what was found in each dataset of these runs, once."""

    def require_replaceable(self, folder: Path) -> None:  # noqa: B027
        """Refuses a run's folder in which someone has gone on with the run's model."""

    def held_out(self, share: float, seeds: list[int]) -> Values:
        """The options under which a run may be used to choose hyperparameters."""
        raise CambiumError("This kind of experiment has no validation data to choose on.")

    def placed(self, device: str) -> Values:
        return {"device": device}


def _split(values: Values) -> tuple[str | None, Values]:
    if not isinstance(config := values.get("config"), str | None):
        raise CambiumError(f"config names one file, unlike {config!r}. A list goes under [grid].")
    return config, {key: value for key, value in values.items() if key != "config"}


class Images(Kind):
    """`cambium run`: stages and streams."""

    def __init__(self) -> None:
        self._data: dict[str, BenchmarkData] = {}

    def check(self, values: Values) -> list[int]:
        runs = configs.one_per_seed(*_split(values))
        runs[0].checked_view(runs[0].method_class())
        return [options.seed for options in runs]

    def facts(self, values: Values) -> object:
        (options,) = configs.one_per_seed(*_split(values))
        method, weights = options.method_class(), None
        if not scratch.is_scratch(options.backbone):
            weights = Backbone.open(options.backbone, options.weights).description.fingerprint
        incidental = {*Runtime.model_fields, "tensorboard", "settings"} - {"precision"}
        incidental |= {"frozen_baseline", *ReadOptions.model_fields}  # the data's fingerprint tells
        return [
            options.model_dump(mode="json", exclude=incidental),
            options.settings_for(method).model_dump(mode="json"),
            registry.source_fingerprint(method),
            self._images(options).description["fingerprint"],
            weights,
        ]

    def execute(self, values: Values, folder: Path) -> dict[str, float | None]:
        runs = configs.one_per_seed(*_split(values | {"out": folder}))
        (result,) = runner.execute(
            runs, None, self._images(runs[0]), inside(folder.parent, ".encoding")
        )
        scores = result.model_dump(include={"final_accuracy", "average_accuracy"})
        for name, curve in result.other_curves().items():
            scores |= {f"{name} {key}": value for key, value in Summary.of(curve)}
        return scores

    def show_data(self, runs: list[Values]) -> None:
        deciding = {"data", "test_data", "data_dir", *ReadOptions.model_fields}
        options = (configs.one_per_seed(*_split(values))[0] for values in runs)
        for each in {each.model_dump_json(include=deciding): each for each in options}.values():
            with suppress(CambiumError, OSError):  # the run itself will name the fault
                benchmark_data.list_images(each, shown=True)

    def require_replaceable(self, folder: Path) -> None:
        run_folder.require_own_model(folder)

    def held_out(self, share: float, seeds: list[int]) -> Values:
        return {"validation": share}

    def forget_data(self) -> None:
        self._data = {}

    def _images(self, options: RunOptions) -> BenchmarkData:
        """The latest two sets are kept: listing one can take longer than a run on it."""
        key = options.model_dump_json(include=benchmark_data.DECIDING)
        if key not in self._data:
            listed, screen = (
                benchmark_data.list_images(options),
                ImageValidator(options.workers or 2, options.cache, False),
            )
            self._data = dict(list(self._data.items())[-1:])
            self._data[key] = benchmark_data.prepare(listed, options, screen)
        return self._data[key]


class Agents(Kind):
    """`cambium rl`. Its libraries are an extra, so they are imported late."""

    def check(self, values: Values) -> list[int]:
        from cambium.experiments.rl.runner import runs_of

        self.facts(values)
        return [options.seed for options in runs_of(*_split(values))]

    def facts(self, values: Values) -> object:
        from cambium.experiments.rl import agent, methods, runner

        options = runner.runs_of(*_split(values))[0]
        method = methods.by_name(options.method)
        return [
            options.model_dump(mode="json", exclude={"device", "progress"}),
            method.Settings.parse(options.settings, method.name).model_dump(mode="json"),
            agent.Learning.parse(options.ppo, "PPO").model_dump(mode="json"),
            registry.source_fingerprint(method),
            [plugins.import_file(path).__name__ for path in options.plugins],  # a hash of each
        ]

    def execute(self, values: Values, folder: Path) -> dict[str, float | None]:
        from cambium.experiments.rl import runner

        result = runner.execute(runner.runs_of(*_split(values | {"out": folder}))[0])
        return {"final_accuracy": result.final_reward, "average_accuracy": result.online_reward}

    def require_replaceable(self, folder: Path) -> None:
        from cambium.experiments.rl import folder as agent_folder

        agent_folder.require_own_agent(folder)

    def held_out(self, share: float, seeds: list[int]) -> Values:
        """An agent has no data to hold out, so it is chosen on a seed that is not reported."""
        return {"seed": max(seeds) + 1}


class Ultrametric(Kind):
    """`cambium ultrametric`."""

    def check(self, values: Values) -> list[int]:
        runs = self._runs(values)
        if runs[0].method:
            method = registry.resolve(runs[0].method)
            method.Settings.parse(runs[0].settings, method.name)
        return [options.seed for options in runs]

    def facts(self, values: Values) -> object:
        (options,) = self._runs(values)
        found = examples.load(options)
        return [
            options.model_dump(mode="json", exclude={"gpu", "progress"}),
            options.method and registry.source_fingerprint(registry.resolve(options.method)),
            benchmark_data.fingerprint(found.train, found.test),
            options.labels and options.labels.read_bytes().hex(),
        ]

    def execute(self, values: Values, folder: Path) -> dict[str, float | None]:
        ultrametric.run(*self._runs(values | {"out": folder}))
        return {}

    def placed(self, device: str) -> Values:
        return {"gpu": device.startswith("cuda")}

    def _runs(self, values: Values) -> list[UltrametricOptions]:
        return configs.for_each_seed(UltrametricOptions, configs.merged(*_split(values)))


IMAGES = Images()
KINDS: dict[str, Kind] = {"run": IMAGES, "rl": Agents(), "ultrametric": Ultrametric()}
