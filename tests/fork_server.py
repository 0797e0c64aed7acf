"""Run scripts in children of one fork server, which imports torch and transformers once.

It is the server that a job's launcher starts, so it has also imported this project's modules.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

from runtime import processes

ROOT = Path(__file__).parents[1]


def get_context():
    processes.start_fork_server()
    return multiprocessing.get_context("forkserver")


def run_script(path, arguments, log_path, prepare, timeout=600):
    """Call `prepare`, then run `path` as `__main__` in its directory. Return the exit status."""
    inputs = path, [str(argument) for argument in arguments], log_path, prepare, dict(os.environ)
    process = get_context().Process(target=run_child, args=inputs)
    process.start()
    try:
        process.join(timeout)
    finally:
        process.kill()
    return process.exitcode


def run_child(path, arguments, log_path, prepare, environment):
    processes.replace_environment(environment)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
    os.chdir(path.parent)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    sys.argv = [str(path), *arguments]
    prepare()
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def unload_project():
    """Make the checkout unimportable, as it is for a file that was copied out of it."""

    def is_in_project(path):
        return Path(path).resolve().is_relative_to(ROOT) and "site-packages" not in str(path)

    sys.path[:] = [path for path in sys.path if not is_in_project(path)]
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if path and os.path.isabs(path) and is_in_project(path) and name != "__main__":
            del sys.modules[name]


def fork_workers_directly():
    """The launcher already has the imports that its own fork server would make."""
    import torch

    from runtime.config import Config

    torch.set_num_threads(1)  # a child would deadlock on OpenMP threads that the launcher started
    # A child rebuilds torch's thread pool on first use, and transformers' loader threads race.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    os.dup2(1, 2)
    Config.start_method = "fork"
    processes.start_fork_server = lambda: None
