"""What the benchmarks share: run a training command and weigh it, and find the machine's limit."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from runtime.config import format_flags
from runtime.processes import CPU_SETTINGS
from runtime.storage import read_records

ROOT = Path(__file__).parents[1]
POLL_SECONDS = 0.05
Command = tuple[list[Any], Path]  # the arguments, and the output directory


@dataclass
class Result:
    metrics: list[dict[str, Any]]
    peak_bytes: int = 0  # of all processes together, with shared pages counted once
    largest_bytes: int = 0  # of the largest one, which is the trainer
    output_directory: Path = Path()
    start_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        """To the end of the last step, so the last save does not count. From launch by default."""
        return self.metrics[-1]["seconds"] - self.start_seconds

    def total(self, column: str) -> float:
        return sum(record[column] for record in self.metrics)

    def skip_steps(self, count: int) -> "Result":
        start_seconds = self.metrics[count - 1]["seconds"] if count else 0.0
        return dataclasses.replace(self, metrics=self.metrics[count:], start_seconds=start_seconds)


class Run:
    """A command that starts at once, and logs each step to `metrics.jsonl` in `out`."""

    def __init__(self, command: list[Any], out: Path) -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        self.out, self.log_path = out, out.with_name(out.name + ".log")
        self.peak_bytes = self.largest_bytes = 0
        # On the CPU every side gets the malloc settings that this project gives itself.
        environment = dict(os.environ) if shutil.which("nvidia-smi") else CPU_SETTINGS | os.environ
        with self.log_path.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)

    def get_result(self) -> Result:
        metrics = read_records(self.out / "metrics.jsonl")
        return Result(metrics, self.peak_bytes, self.largest_bytes, self.out)

    def list_processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def wait_for_step(self, step: int | None = None, measure_memory: bool = True) -> None:
        """Return when the command has logged `step`, or has exited."""
        for poll_count in itertools.count():
            if self.process.poll() is not None or (step and len(self.get_result().metrics) >= step):
                break
            if measure_memory and poll_count % round(1 / POLL_SECONDS) == 0:
                with contextlib.suppress(psutil.Error):  # one exited while it was being read
                    sizes = [process.memory_full_info().pss for process in self.list_processes()]
                    self.peak_bytes = max(self.peak_bytes, sum(sizes))
                    self.largest_bytes = max([self.largest_bytes, *sizes])
            time.sleep(POLL_SECONDS)
        if self.process.returncode:
            sys.exit(f"error: the run in {self.out} failed:\n{self.log_path.read_text()[-2000:]}")

    def send_signal(self, signal_number: int) -> list[psutil.Process]:
        processes = self.list_processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        return processes

    def kill(self) -> None:
        psutil.wait_procs(self.send_signal(signal.SIGKILL), 10)  # until their GPU memory is free


def run(command: list[Any], out: Path, stop_step: int | None = None) -> Result:
    """With `stop_step`, the command is killed after that step, and its memory is not measured."""
    current = Run(command, out)
    current.wait_for_step(stop_step, measure_memory=not stop_step)
    current.kill()
    result = current.get_result()
    return dataclasses.replace(result, metrics=result.metrics[:stop_step])


def run_interleaved(commands: list[Command]) -> list[Result]:
    """Run one step of each command at a time, with the others suspended.

    A shared machine's speed drifts over minutes, which then affects all of them alike. A result's
    `seconds` exclude the time for which its command was suspended.
    """
    runs: list[Run] = []
    step_times: list[list[float]] = []  # for each run, the seconds at the end of each step
    with contextlib.ExitStack() as stack:
        for command, out in commands:
            runs.append(current := Run(command, out))
            stack.callback(current.kill)  # a suspended process would never exit
            current.wait_for_step(1)
            current.send_signal(signal.SIGSTOP)
            step_times.append([record["seconds"] for record in current.get_result().metrics])
        while running := [i for i, each in enumerate(runs) if each.process.returncode is None]:
            current, times = min(
                ((runs[i], step_times[i]) for i in running), key=lambda pair: len(pair[1])
            )
            start_time = time.monotonic()
            current.send_signal(signal.SIGCONT)
            current.wait_for_step(len(times) + 1)
            current.send_signal(signal.SIGSTOP)
            end_seconds = times[-1] + time.monotonic() - start_time
            times += [end_seconds] * (len(current.get_result().metrics) - len(times))
    results = [each.get_result() for each in runs]
    for result, times in zip(results, step_times, strict=True):
        for record, seconds in zip(result.metrics, times, strict=True):
            record["seconds"] = seconds
    return results


def make_our_command(out: Path, settings: dict[str, Any]) -> Command:
    return [sys.executable, "async_ppo.py", "--out", out, *format_flags(settings)], out


def run_ours(out: Path, **settings: Any) -> Result:
    return run(*make_our_command(out, settings))


def product_limit(device: str, dtype_name: str) -> float:
    """FLOP/s of a large matrix product, by the faster of torch's two CPU libraries."""
    import torch

    from runtime import cpu_kernels

    dtype, size = getattr(torch, dtype_name), 2048 if device == "cpu" else 8192
    x, fastest = torch.randn(size, size, device=device, dtype=dtype), float("inf")
    products: list[Any] = (
        [torch.mm, cpu_kernels.multiply_with_onednn]
        if cpu_kernels.supports_onednn(device, dtype)
        else [torch.mm]
    )
    for product in products * 10:
        began = time.perf_counter()
        product(x, x)[0, 0].item()  # waits for a GPU
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest
