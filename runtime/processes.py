"""Start worker processes, and ensure that none outlives the run.

An orphaned engine keeps its GPU memory, so every child is killed when its parent exits, even if the
parent received SIGKILL.
"""

import atexit
import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from tqdm import tqdm

from runtime.signals import STOP_SIGNALS, ignore_output_errors

REPORTED_ERROR_STATUS = 113  # the exit status of a child that has printed its own error

# For a process that computes on the CPU. They are read from its environment as it starts.
CPU_SETTINGS = {
    # By default malloc unmaps each large tensor, so the next one incurs page faults. The last
    # three tunables let freed chunks coalesce and be reused; without them the heap grows.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x10000000000:"
    "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:"
    "glibc.malloc.arena_max=1",
    # oneDNN caches a kernel for each shape, and few packed sequences have the same length.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def restart_with_cpu_settings() -> None:
    """Re-execute this command with CPU_SETTINGS in its environment, unless they are all set."""
    if CPU_SETTINGS.keys() - os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], CPU_SETTINGS | os.environ)


@contextlib.contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the garbage collector, then freeze the objects that were created meanwhile.

    Imports and data sets create many objects that are never freed. Scanning them takes a fifth of
    the time to import torch and transformers, and a third of the time to parse JSON rows.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def block_stop_signals() -> Iterator[None]:
    """A child inherits the signal mask, which protects it until it has installed its handlers."""
    multiprocessing.resource_tracker.ensure_running()  # starting it would clear the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_fork_server() -> None:
    """Import torch and transformers once for all workers, concurrently with preflight checks.

    The launcher is not forked, since a user's file that it imported may have started threads.
    """
    environment = dict(os.environ)
    # The server must import this project's modules, not same-named ones in the working directory.
    import_path = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    os.environ.update(CPU_SETTINGS | environment | import_path | {"CUDA_VISIBLE_DEVICES": ""})
    multiprocessing.forkserver.set_forkserver_preload(["runtime.preload"])
    with block_stop_signals():
        multiprocessing.forkserver.ensure_running()
    replace_environment(environment)


def replace_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def start_process(
    name: str, function: Callable[..., None], *args: Any, method: str = "spawn"
) -> BaseProcess:
    """Call `function(*args)` in a new process. The caller must call `kill_process_group` on it."""
    context: Any = multiprocessing.get_context(method)
    process = context.Process(
        name=name, target=run_child_process, args=(dict(os.environ), function, *args)
    )
    with block_stop_signals():
        process.start()
    return process


def call_in_process(function: Callable[..., Any], *args: Any, method: str = "spawn") -> Any:
    """Return `function(*args)` from a new process. Its ValueError or OSError raises ValueError."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = start_process(function.__name__, send_result, writer, function, *args, method=method)
    writer.close()
    try:
        result = reader.recv()
    except EOFError:
        process.join()
        raise OSError(describe_exit_status(process)) from None
    finally:
        kill_process_group(process)
    if isinstance(result, Exception):
        raise result
    return result


def send_result(writer: Connection, function: Callable[..., Any], *args: Any) -> None:
    try:
        writer.send(function(*args))
    except (ValueError, OSError) as error:
        writer.send(ValueError(str(error)))


def run_child_process(
    environment: dict[str, str], function: Callable[..., None], *args: Any
) -> None:
    replace_environment(environment)  # a fork server's children start with the server's
    ignore_output_errors()
    # tqdm's own lock is a named semaphore, which a killed process would leak.
    tqdm.set_lock(threading.RLock())
    os.setsid()  # a new process group, so that its descendants can be killed with it
    # A scheduler signals every process of a job. Only the launcher should act on that.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # This shell reads a pipe that closes when the parent exits, then kills the group. A thread
    # alone would be unreliable: it cannot run while a C call holds the GIL.
    parent = multiprocessing.parent_process()
    assert parent is not None
    script = "trap '' INT HUP QUIT TERM USR1 USR2 XCPU; read _; kill -9 0"
    subprocess.Popen(["sh", "-c", script], stdin=parent.sentinel)
    threading.Thread(target=exit_with_parent, args=[parent.sentinel], daemon=True).start()
    try:
        function(*args)
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, str):
            raise
        print(exit_request.code, file=sys.stderr, flush=True)
        os._exit(REPORTED_ERROR_STATUS)
    # Its work is done, so skip the interpreter's teardown. If one of gloo's threads frees a tensor
    # during that, the process aborts, and a finished run would end as a failure.
    atexit.register(os._exit, 0)


def exit_with_parent(sentinel: int) -> None:
    """In case the shell was killed: an orphaned trainer would write into the next launch's logs."""
    wait([sentinel])
    os.killpg(0, signal.SIGKILL)


def kill_process_group(process: BaseProcess) -> None:
    assert process.pid is not None
    process.kill()
    with contextlib.suppress(ProcessLookupError):  # it had not called setsid yet
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


def is_connection_error() -> bool:
    """Whether the current exception is torch.distributed's. gloo's have no type of their own."""
    return bool(re.search(r"\bDist\w*Error\b|/gloo/", traceback.format_exc()))


def describe_exit_status(process: BaseProcess) -> str:
    exit_code = process.exitcode or 0
    if exit_code == -signal.SIGKILL:
        return f"{process.name} was killed by SIGKILL (out of memory?)"
    if exit_code < 0:
        return f"{process.name} was killed by {signal.Signals(-exit_code).name}"
    return f"{process.name} exited with status {exit_code}"
