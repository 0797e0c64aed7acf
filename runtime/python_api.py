"""Run the job from a script or a notebook.

It runs as the command, in a child process. So the same settings give the same run and the same
errors, a script needs no `if __name__ == "__main__"`, and a crash cannot take the caller with it.
"""

import codecs
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from runtime import user_functions
from runtime.cluster import count_nodes
from runtime.config import LIST_FLAGS, Config, format_flags, resolve_config
from runtime.output_directory import make_directory_name
from runtime.storage import read_records

PR_SET_PDEATHSIG = 1


class Metrics(list[dict[str, Any]]):
    """The records of metrics.jsonl, one for each step. `evaluations` has those of evals.jsonl."""

    def __init__(self, output_directory: Path) -> None:
        super().__init__(read_records(output_directory / "metrics.jsonl"))
        self.evaluations = read_records(output_directory / "evals.jsonl")
        self.output_directory = output_directory


def get_given_settings(config: Config) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(config)]
    return {name: getattr(config, name) for name in names if config.is_given(name)}


def run_training(config: Config) -> Metrics:
    """Run the job that `config` describes, with the defaults of the command for all else.

    `reward`, `tools`, `workflow` and `loss` may be functions. It raises ValueError for a setting or
    input that the command refuses, and RuntimeError if the run fails. An interrupt saves it first.
    """
    if count_nodes() > 1:
        raise ValueError("run_training runs on one node; give torchrun async_ppo.py and its flags")
    given = get_given_settings(config)
    with tempfile.TemporaryDirectory() as directory:

        def get_spec(value: Any) -> Any:
            is_function = callable(value)
            return user_functions.save_function(value, Path(directory)) if is_function else value

        for name in given.keys() & {"reward", "tools", "workflow", "loss"}:
            value = given[name]
            given[name] = tuple(map(get_spec, value)) if name in LIST_FLAGS else get_spec(value)
        given["out"] = str(resolve_config(given).out or make_directory_name())
        nones = {name: "None" for name, value in given.items() if value is None}
        exit_status, output = run_command(format_flags(given | nones))
    if exit_status:
        message = output.rpartition("error: ")[2].strip()[-5000:]
        raise (RuntimeError if "\noutput   " in output else ValueError)(message)
    return Metrics(Path(given["out"]))


def run_command(flags: list[str]) -> tuple[int, str]:
    """Copy the output to `sys.stdout`, which a notebook shows. Also return its start and end."""
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        [sys.executable, str(Path(__file__).parents[1] / "async_ppo.py"), *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # so that Ctrl-C reaches it only once, from here
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),  # it saves if the caller dies
    )
    decoder, output, is_interrupted = codecs.getincrementaldecoder("utf-8")("replace"), "", False
    with process:
        while True:
            try:
                if not (data := os.read(process.stdout.fileno(), 2**16)):  # type: ignore[union-attr]
                    break
                print(text := decoder.decode(data), end="", flush=True)
                output = output[:50_000] + (output[50_000:] + text)[-50_000:]
            except KeyboardInterrupt:
                is_interrupted = True
                process.send_signal(signal.SIGINT)
    if is_interrupted:
        raise KeyboardInterrupt
    return process.returncode, output
