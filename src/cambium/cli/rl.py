"""`cambium rl` and `cambium challenge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import cambium
from cambium.cli import flags
from cambium.cli.flags import Format, flag, text
from cambium.cli.run import RUNS_FOLDER


def rl(
    config: Annotated[Path | None, text("FILE", "A recipe; flags override it.")] = None,
    method: Annotated[str | None, text("finetune|ewc|der-dark", "[default: der-dark]")] = None,
    tasks: Annotated[
        list[str] | None,
        text("ID", "An environment; repeat it for each task.  [default: eight CartPoles]", "--env"),
    ] = None,
    vary: Annotated[
        str | None, text("ID", "Instead, one whose attributes change at random.")
    ] = None,
    attributes: Annotated[
        list[str] | None, text("NAME", "One of those attributes.", "--attribute")
    ] = None,
    stages: Annotated[int | None, text("N", "The number of such tasks.  [default: 8]")] = None,
    pixels: Annotated[bool | None, flag("--pixels", "Observe rendered frames.")] = None,
    steps: Annotated[int | None, text("N", "In each task.  [default: 20000]")] = None,
    test_episodes: Annotated[
        int | None, text("N", "In each test of a task.  [default: 50]")
    ] = None,
    best_reward: Annotated[float | None, text("X", "An episode's best, for the CL score.")] = None,
    settings: Annotated[
        list[str] | None, text("KEY=VALUE", "A setting of the method.", "--set")
    ] = None,
    ppo: Annotated[list[str] | None, text("KEY=VALUE", "A setting of PPO.")] = None,
    seed: flags.Seeds = None,
    device: flags.Device = None,
    progress: flags.Progress = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = None,
    plugins: flags.Plugins = None,
    output: flags.Output = Format.TABLE,
) -> None:
    """Run an agent through a sequence of changing environments."""
    parsed = {"settings": flags.assigned(settings), "ppo": flags.assigned(ppo)}
    given = flags.given(**locals() | parsed | dict.fromkeys(("parsed", "config", "output")))
    if seed:
        given["seed"] = [part.strip() for part in ",".join(seed).split(",")]

    from rich.console import Console

    from cambium.experiments.rl.folder import PLOT, require_own_files
    from cambium.experiments.rl.runner import execute, runs_of
    from cambium.report import rewards

    runs = runs_of(config, given)
    for out in filter(None, (options.out for options in runs)):
        require_own_files(out)
    for options in runs:
        result = execute(options, RUNS_FOLDER)
        assert result.folder is not None
        rewards.save_plot(result, result.folder / PLOT)
        if output is Format.JSON:
            print(result.model_dump_json())
        else:
            print(rewards.title(result), end="\n\n")
            Console().print(rewards.table(result))
            print(f"\n{rewards.summary(result)}\n\nResults, plot and agent: {result.folder}\n")


def challenge(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="One method's runs of both tracks.")
    ],
    output: flags.Output = Format.TABLE,
) -> None:
    """Give the CVPR 2021 challenge's overall score."""
    found = cambium.challenge(*folders)
    if output is Format.JSON:
        flags.print_json(found)
    else:
        print(
            f"{found.method}: supervised {found.supervised:.4f}, reinforcement "
            f"{found.reinforcement:.4f}, overall {found.overall:.4f}"
        )
