"""Run async_ppo.py as a child process that logs to a file, and pass stop signals on to it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import async_ppo
from runtime import processes
from runtime.config import Config
from runtime.signals import StopRequest

POLL_SECONDS = 0.1
RunJob = Callable[[list[str], Path, StopRequest], int]


def run_job(flags: list[str], log_path: Path, stop_request: StopRequest) -> int:
    """Return the job's exit status. After a stop signal, wait until the job has saved."""
    command = [sys.executable, async_ppo.__file__, *flags]
    with log_path.open("a") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while not stop_request.exit_status:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_SECONDS)
        process.terminate()  # a terminal has already sent it SIGINT, and a second would not save
        return process.wait()


def run_forked_job(flags: list[str], log_path: Path, stop_request: StopRequest) -> int:
    """Like `run_job`, but all jobs share one import of torch and transformers.

    Only for the demo on the built-in engine, whose jobs are nearly as short as those imports.
    The job has one thread per process, and forks after loading its reward and workflow, which is
    unsafe if a user's file has started a thread.
    """
    processes.start_fork_server()
    process = processes.start_process("job", run_job_main, flags, log_path, method="forkserver")
    try:
        while process.exitcode is None:
            if stop_request.exit_status:
                process.terminate()  # repeatedly: it is ignored until the workers start
            process.join(POLL_SECONDS)
        return process.exitcode
    finally:
        processes.kill_process_group(process)


def run_job_main(flags: list[str], log_path: Path) -> None:
    import torch

    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)  # a forked worker would deadlock on the launcher's OpenMP threads
    # This launcher already has the imports of the fork server that it would otherwise start.
    Config.start_method = "fork"  # type: ignore[method-assign, assignment]
    processes.start_fork_server = lambda: None
    sys.argv = [async_ppo.__file__, *flags]
    async_ppo.main()
