"""The kinds of experiment that a sweep can run, behind one interface."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from cambium import plugins
from cambium.data.read_options import ReadOptions
from cambium.encoders.screening import ImageValidator
from cambium.errors import CambiumError
from cambium.experiments import benchmark_data, configs, runner
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.options import RunOptions
from cambium.experiments.results import Summary
from cambium.experiments.run_dir import BenchmarkDir
from cambium.experiments.ultrametric import examples
from cambium.experiments.ultrametric import runner as ultrametric
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.methods.base import registry
from cambium.model.options import Runtime
from cambium.nets import scratch
from cambium.nets.backbone import Backbone
from cambium.store.files import inside

Values = dict[str, Any]
Scores = dict[str, float | None]


class ExperimentKind(ABC):
    """One kind of experiment. `values` are a run's options, and perhaps a `config` to override."""

    @abstractmethod
    def check(self, values: Values) -> list[int]:
        """Refuse wrong options without loading anything, and return the seeds."""

    @abstractmethod
    def facts(self, values: Values) -> object:
        """Return all that decides the result, on whichever machine: settings, data and source."""

    @abstractmethod
    def execute(self, values: Values, folder: Path) -> Scores:
        """Run or resume in the folder, and return the scores that a choice can go by."""

    def show_data(self, runs: list[Values]) -> None:  # noqa: B027
        """Print what was found in each dataset of these runs, once."""

    def require_own_model(self, folder: Path) -> None:  # noqa: B027
        """Refuse a run's folder in which someone has gone on with the run's model."""

    def held_out(self, share: float, seeds: list[int]) -> Values:
        """Return the options under which a run may be used to choose hyperparameters."""
        raise CambiumError("This kind of experiment has no validation data to choose on.")

    def placed(self, device: str) -> Values:
        """Return the options that put a run on this device."""
        return {"device": device}


def _split_config(values: Values) -> tuple[str | None, Values]:
    if not isinstance(config := values.get("config"), str | None):
        raise CambiumError(f"config names one file, unlike {config!r}. A list goes under [grid].")
    return config, {key: value for key, value in values.items() if key != "config"}


class BenchmarkKind(ExperimentKind):
    """The runs of `cambium run`."""

    def __init__(self) -> None:
        self._data: dict[str, BenchmarkData] = {}

    def check(self, values: Values) -> list[int]:
        runs = configs.one_per_seed(*_split_config(values))
        runs[0].checked_view(runs[0].method_class())
        return [options.seed for options in runs]

    def facts(self, values: Values) -> object:
        (options,) = configs.one_per_seed(*_split_config(values))
        method = options.method_class()
        weights = None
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

    def execute(self, values: Values, folder: Path) -> Scores:
        runs = configs.one_per_seed(*_split_config(values | {"out": folder}))
        (result,) = runner.execute(
            runs, None, self._images(runs[0]), inside(folder.parent, ".encoding")
        )
        scores = result.model_dump(include={"final_accuracy", "average_accuracy"})
        for name, curve in result.other_curves().items():
            scores |= {f"{name} {key}": value for key, value in Summary.of(curve)}
        return scores

    def show_data(self, runs: list[Values]) -> None:
        deciding = {"data", "test_data", "data_dir", *ReadOptions.model_fields}
        options = (configs.one_per_seed(*_split_config(values))[0] for values in runs)
        for each in {each.model_dump_json(include=deciding): each for each in options}.values():
            with suppress(CambiumError, OSError):  # the run itself will name the fault
                benchmark_data.list_images(each, shown=True)

    def require_own_model(self, folder: Path) -> None:
        BenchmarkDir(folder).require_own_model()

    def held_out(self, share: float, seeds: list[int]) -> Values:
        return {"validation": share}

    def forget_data(self) -> None:
        self._data = {}

    def _images(self, options: RunOptions) -> BenchmarkData:
        """Return the data. The last two sets are kept: listing one can take longer than a run."""
        key = options.model_dump_json(include=benchmark_data.DECIDING)
        if key not in self._data:
            listed = benchmark_data.list_images(options)
            screen = ImageValidator(options.workers or 2, options.cache, False)
            self._data = dict(list(self._data.items())[-1:])
            self._data[key] = benchmark_data.prepare(listed, options, screen)
        return self._data[key]


class RLKind(ExperimentKind):
    """The runs of `cambium rl`. Its libraries are an extra, so they are imported late."""

    def check(self, values: Values) -> list[int]:
        from cambium.experiments.rl.runner import runs_of

        self.facts(values)
        return [options.seed for options in runs_of(*_split_config(values))]

    def facts(self, values: Values) -> object:
        from cambium.experiments.rl import agent, methods, runner

        options = runner.runs_of(*_split_config(values))[0]
        method = methods.agent_method(options.method)
        return [
            options.model_dump(mode="json", exclude={"device", "progress"}),
            method.Settings.parse(options.settings, method.name).model_dump(mode="json"),
            agent.PPOSettings.parse(options.ppo, "PPO").model_dump(mode="json"),
            registry.source_fingerprint(method),
            [plugins.import_file(path).__name__ for path in options.plugins],  # a hash of each
        ]

    def execute(self, values: Values, folder: Path) -> Scores:
        from cambium.experiments.rl import runner

        result = runner.train_agent(runner.runs_of(*_split_config(values | {"out": folder}))[0])
        return {"final_accuracy": result.final_reward, "average_accuracy": result.online_reward}

    def require_own_model(self, folder: Path) -> None:
        from cambium.experiments.rl.results import AgentDir

        AgentDir(folder).require_own_model()

    def held_out(self, share: float, seeds: list[int]) -> Values:
        """Choose on a seed that is not reported, since an agent has no data to hold out."""
        return {"seed": max(seeds) + 1}


class UltrametricKind(ExperimentKind):
    """The runs of `cambium ultrametric`."""

    def check(self, values: Values) -> list[int]:
        runs = self._runs(values)
        if runs[0].method:
            method = registry.resolve(runs[0].method)
            method.Settings.parse(runs[0].settings, method.name)
        return [options.seed for options in runs]

    def facts(self, values: Values) -> object:
        (options,) = self._runs(values)
        data = examples.load_examples(options)
        return [
            options.model_dump(mode="json", exclude={"gpu", "progress"}),
            options.method and registry.source_fingerprint(registry.resolve(options.method)),
            benchmark_data.fingerprint(data.train, data.test),
            options.labels and options.labels.read_bytes().hex(),
        ]

    def execute(self, values: Values, folder: Path) -> Scores:
        ultrametric.train_repeats(*self._runs(values | {"out": folder}))
        return {}

    def placed(self, device: str) -> Values:
        return {"gpu": device.startswith("cuda")}

    def _runs(self, values: Values) -> list[UltrametricOptions]:
        return configs.for_each_seed(UltrametricOptions, configs.merged(*_split_config(values)))


BENCHMARK = BenchmarkKind()
KINDS: dict[str, ExperimentKind] = {
    "run": BENCHMARK,
    "rl": RLKind(),
    "ultrametric": UltrametricKind(),
}
