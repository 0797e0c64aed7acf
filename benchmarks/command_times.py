"""Time every command and feature as a user calls it: --help, and a small and a large input.

The inputs are random, and the models tiny and untrained, so what shows is each command's own cost:
starting, reading, checking, scoring and writing. Nothing is learned.

    python -m benchmarks.command_times
    python -m benchmarks.command_times amcn red --no-large
"""

import contextlib
import os
import pty
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from benchmarks import command_inputs as inputs
from benchmarks.measure import ROOT
from runtime import reporting
from runtime.algorithms import ALGORITHMS

HELP_MODULES = "async_ppo dpo reo_rl zges lagoon red seqco amcn runtime.export runtime.plotting"
PYTHON_CALL = "import async_ppo, runtime.config as c; async_ppo.run_training(c.parse_flags())"


@dataclass(frozen=True)
class Case:
    name: str
    write_input: Callable[[Path, int], str]
    unit: str
    sizes: tuple[int, int]
    flags: str = ""
    program: tuple[str, ...] = ("async_ppo.py",)


def make_batch_case(name: str, flags: str) -> Case:
    return Case(name, inputs.write_batch, "prompts a step", (8, 80), flags)


CASES = [
    Case("rows", inputs.write_training_rows, "rows", (100, 1_000_000)),
    *(make_batch_case(name, f"--algorithm {name} --minibatches 2") for name in ALGORITHMS),
    make_batch_case("critic", "--critic --kl-coef 0.1 --minibatches 2"),
    make_batch_case("lora", "--lora-rank 16 --minibatches 2"),
    Case("reward-model", inputs.write_reward_model, "prompts a step", (8, 80)),
    Case("tools", inputs.write_tool_task, "prompts a step", (8, 80)),
    Case("evaluation", inputs.write_test_rows, "rows", (256, 2560)),
    Case("code", inputs.write_code_problems, "problems", (16, 160)),
    Case("saving", inputs.write_model_to_save, "M parameters", (10, 100)),
    Case("resuming", inputs.write_run_to_resume, "rows", (100, 1_000_000)),
    Case("python", inputs.write_batch, "prompts a step", (8, 80), program=("-c", PYTHON_CALL)),
    Case(
        "export", inputs.write_checkpoint, "M parameters", (10, 100), "", ("-m", "runtime.export")
    ),
    Case("curves", inputs.write_metrics, "steps", (100, 100_000), "", ("-m", "runtime.plotting")),
    Case("dpo", inputs.write_pairs, "pairs", (100, 10_000), "", ("dpo.py",)),
    Case("dpo-reward", inputs.write_pairs, "pairs", (100, 10_000), "--method reward", ("dpo.py",)),
    Case(
        "dpo-iterative",
        inputs.write_dpo_prompts,
        "prompts",
        (100, 1000),
        "--method iterative",
        ("dpo.py",),
    ),
    Case("reo_rl", inputs.write_budget_questions, "questions", (10, 500), "", ("reo_rl.py",)),
    Case("zges", inputs.write_search_questions, "questions", (5, 100), "", ("zges.py",)),
    Case("lagoon", inputs.write_motion, "s of motion", (1, 20), "", ("lagoon.py",)),
    Case("red", inputs.write_demonstrations, "steps", (1000, 300_000), "", ("red.py",)),
    Case("seqco", inputs.write_articles, "articles", (100, 100_000), "", ("seqco.py",)),
    Case("amcn", inputs.write_migration_files, "counties", (100, 3000), "", ("amcn.py",)),
]


def time_command(*arguments: str) -> tuple[float, float]:
    """Run Python in a terminal. Return its seconds, and the longest interval without output."""
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))  # tqdm draws nothing in a terminal of no size
    times, output = [time.monotonic()], b""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # EIO, once every process has closed the terminal
            while chunk := os.read(reader, 2**16):
                times.append(time.monotonic())
                output = output[-2000:] + chunk
    os.close(reader)
    times.append(time.monotonic())
    if process.returncode:
        sys.exit(f"error: {' '.join(arguments)} failed:\n{output.decode(errors='replace')}")
    return times[-1] - times[0], float(np.diff(times).max())


def time_case(case: Case, size: int) -> str:
    from transformers import set_seed

    with tempfile.TemporaryDirectory() as directory:
        inputs.rng.seed(size)
        set_seed(0)
        flags = f"{case.write_input(Path(directory), size)} {case.flags}"
        flags += "" if case.name == "export" else f" --out {directory}/out"
        seconds, silence_seconds = time_command(*case.program, *flags.split())
    return f"{seconds:.1f} ({silence_seconds:.1f})"


def print_help_times() -> None:
    commands: dict[str, tuple[str, ...]] = {"import torch": ("-c", "import torch")}
    commands |= {module: ("-m", module, "--help") for module in HELP_MODULES.split()}
    seconds = {name: min(time_command(*c)[0] for _ in range(3)) for name, c in commands.items()}
    print("Seconds for --help, the fastest of 3")
    reporting.print_table([{name: f"{value:.1f}" for name, value in seconds.items()}])


def main(names: tyro.conf.Positional[tuple[str, ...]] = (), large: bool = True) -> None:
    """Args:
    names: the cases to time, such as amcn or help. The default is all of them
    large: also time the large inputs
    """
    from transformers import logging

    known_names = ["help", *(case.name for case in CASES)]
    if unknown_names := set(names) - set(known_names):
        sys.exit(f"error: there is no case {min(unknown_names)}; expected one of {known_names}")
    logging.disable_progress_bar()
    names, table = names or tuple(known_names), []
    if "help" in names:
        print_help_times()
    for case in (case for case in CASES if case.name in names):
        small_size, large_size = case.sizes
        row = {"Case": case.name, "Inputs": f"{small_size:,} and {large_size:,} {case.unit}"}
        row["Small"] = time_case(case, small_size)
        row["Large"] = time_case(case, large_size) if large else ""
        print(*row.values(), file=sys.stderr)
        table.append(row)
    if table:
        print("Seconds to the end (and the longest interval without output)")
        reporting.print_table(table)


if __name__ == "__main__":
    tyro.cli(main)
