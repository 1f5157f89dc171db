"""Runs the command in a process of its own, where something goes wrong at a chosen moment."""

import contextlib
import io
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass

from cambium import methods

WRITING = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}
PRELOADED = [
    *("cambium.cli.main", "cambium.experiments.rl.runner", "cambium.experiments.sweeps.runner"),
    *(
        "cambium.report.comparison.page",
        "cambium.report.plots",
        "cambium.experiments.ultrametric.plots",
    ),
    *("cambium.nets.building", "cambium.service.export", "cambium.service.update"),
    *("matplotlib.backends.backend_agg", "torch._dynamo", "torch.onnx._internal.exporter._compat"),
    *(f"cambium.methods.{module.name}" for module in pkgutil.iter_modules(methods.__path__)),
]


@dataclass
class Ending:
    status: int | str | None
    """None if it was killed."""
    writes: int = 0
    printed: str = ""


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def fill_the_disk():
    """From now on the kernel lets no file grow beyond a few bytes."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (20, resource.RLIM_INFINITY))


def cap_memory():
    """At 600 MB more than the process has now."""
    import resource

    with open("/proc/self/statm", "rb") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 600 * 2**20, resource.RLIM_INFINITY))


def cut_the_network():
    def refuse(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise OSError(101, "Network is unreachable")

    sys.addaudithook(refuse)
    time.sleep = lambda seconds: None  # the hub's client retries for half a minute


def protect_the_cache():
    """Root may write anywhere, so permissions would not do."""

    def refuse(event, arguments):
        path = _written(event, arguments)
        if path and path.startswith(os.environ["CAMBIUM_CACHE"]):
            raise OSError(30, "Read-only file system", path)

    sys.addaudithook(refuse)


def start(folder, *arguments, mishap=None, at=0):
    """The mishap comes before the command's write number `at` in `folder`; with 0, at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ours, theirs = context.Pipe(duplex=False)
    job = (theirs, str(folder), list(map(str, arguments)), dict(os.environ), mishap, at)
    process = context.Process(target=_command, args=job)
    process.start()
    theirs.close()

    def finish():
        process.join(120)
        assert process.exitcode is not None or process.kill(), "The command hangs."
        return ours.recv() if process.exitcode == 0 else Ending(None)

    return finish


def command(*arguments, **options):
    return start(*arguments, **options)()


def _written(event, arguments):
    opened = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (opened or event in WRITING) and not isinstance(arguments[0], int):
        return os.path.abspath(os.fsdecode(arguments[0]))
    return None


def _command(pipe, folder, arguments, environment, mishap, at):
    from cambium.cli.main import main

    ending, printed = Ending(0), io.StringIO()

    def count(event, details):
        if (_written(event, details) or "").startswith(folder):
            ending.writes += 1
            if ending.writes == at:
                mishap()

    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["cambium", *arguments]
    sys.addaudithook(count)
    if mishap and not at:
        mishap()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main()
        except SystemExit as stop:
            ending.status = stop.code
        except BaseException:
            ending.status = traceback.format_exc()
    ending.printed = printed.getvalue()[-10_000:]  # the pipe is read only after the end
    ending.status = ending.status[-10_000:] if isinstance(ending.status, str) else ending.status
    pipe.send(ending)
