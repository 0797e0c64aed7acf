"""The output directory of a paper's command: its lock, its settings and its checkpoint.

A command is a sequence of stages, such as one for each seed and method:

    with ResumableRun(options) as run:
        result = run.run_stage("seed 0", train)    # skipped if an earlier launch finished it

    def train():
        state = run.get_stage_state()              # None, or what was last saved in this stage
        for step in ...:
            run.save_if_due(lambda: {...})         # after a stop signal, it saves and exits

It is built on the same lock, signal handling and atomic writes as async_ppo.py.
"""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from runtime import storage
from runtime.config import FORMAT_VERSION, Config, format_flag, list_given_names
from runtime.output_directory import make_directory_name
from runtime.signals import StopRequest

Options = TypeVar("Options")
Result = TypeVar("Result")

SETTINGS_NAME, CHECKPOINT_NAME = "options.json", "checkpoint.pt"


def read_options(out: str | None) -> dict[str, Any] | None:
    path = Path(out or "") / SETTINGS_NAME
    return json.loads(path.read_text()) if out and path.is_file() else None


def restore_options(options: Options, argv: list[str] | None = None) -> Options:
    """With --resume, give each option that `argv` does not name its value in the stored run."""
    values: dict[str, Any] = vars(options)
    given_names = list_given_names(sys.argv[1:] if argv is None else argv)
    if not values["resume"]:
        return options
    if not values["out"]:
        raise ValueError("--resume needs --out, the output directory of the run")
    if not (saved := read_options(values["out"])):
        if given_names <= {"out", "resume"}:
            raise ValueError(f"--resume: no run was found in --out {values['out']}")
        return options
    # A command is its package, such as demos.lagoon, so that its options may change modules.
    is_same_command = saved["command"].split(".")[:2] == type(options).__module__.split(".")[:2]
    if not is_same_command or saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"--out {values['out']} holds a run of another command or a newer release")
    restored = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in saved["options"].items()
        if name in values.keys() - given_names
    }
    return dataclasses.replace(options, **restored)  # type: ignore[type-var]


def check_output_directory(out: str | None, resume: bool) -> None:
    """Raise ValueError, without writing, if a run in `out` would overwrite files."""
    if not out or not Path(out).exists() or (resume and read_options(out)):
        return
    if read_options(out):
        raise ValueError(f"--out {out} already holds a run; add --resume, or choose another")
    if not Path(out).is_dir() or any(path.name != ".lock" for path in Path(out).iterdir()):
        raise ValueError(f"--out {out} is not an empty directory")


class ResumableRun:
    """`options` is a dataclass with the fields `out`, `resume` and `save_minutes`.

    A resumed run may change only the options in `changeable_names`. `data_fingerprint` is a digest
    of the data that the command read, which must not change either.
    """

    def __init__(
        self, options: Any, changeable_names: Iterable[str] = (), data_fingerprint: str = ""
    ) -> None:
        self.options, self.data_fingerprint = options, data_fingerprint
        self.changeable_names = {"out", "resume", "save_minutes", *changeable_names}
        self.directory = Path(options.out or make_directory_name()).resolve()
        self.stop_request, self.save_time = StopRequest(), time.monotonic()
        self.stage_name = ""
        self.checkpoint: dict[str, Any] = {"results": {}, "states": {}, "step": 0}

    def __enter__(self) -> "ResumableRun":
        self.lock_descriptor = storage.lock_directory(self.directory)
        try:
            check_output_directory(str(self.directory), self.options.resume)
            self.load_checkpoint()
            self.write_options()
        except BaseException:
            os.close(self.lock_descriptor)
            raise
        self.stop_request.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_request.__exit__()
        os.close(self.lock_descriptor)

    def load_checkpoint(self) -> None:
        if (path := self.directory / CHECKPOINT_NAME).exists():
            import torch

            self.checkpoint = torch.load(path, map_location="cpu")

    def write_options(self) -> None:
        values = json.loads(json.dumps(dataclasses.asdict(self.options), default=str))
        if saved := read_options(str(self.directory)):
            for name, value in saved["options"].items():
                if name not in self.changeable_names and values.get(name, value) != value:
                    raise ValueError(f"--resume: the run has {format_flag(name)} {value}")
            if saved["data_fingerprint"] != self.data_fingerprint:
                raise ValueError(f"--resume: the run in {self.directory} was given other data")
            storage.record_changes(
                self.directory, saved["options"], values, self.checkpoint["step"]
            )
        settings = {
            "format_version": FORMAT_VERSION,
            "command": type(self.options).__module__,
            "data_fingerprint": self.data_fingerprint,
            "options": values,
        }
        storage.write_json_atomically(self.directory / SETTINGS_NAME, settings)

    def run_stage(self, name: str, function: Callable[[], Result]) -> Result:
        """Return `function()`, or its stored result: tensors and built-in types only."""
        if name not in self.checkpoint["results"]:
            outer_name, self.stage_name = self.stage_name, name
            self.exit_if_stopped()
            self.checkpoint["results"][name] = function()
            self.checkpoint["states"].pop(name, None)
            self.stage_name = outer_name
            self.write_checkpoint()
        return self.checkpoint["results"][name]

    def get_stage_state(self) -> Any:
        return self.checkpoint["states"].get(self.stage_name)

    def save_if_due(self, get_state: Callable[[], Any]) -> None:
        """Call this between two training steps. After a stop signal it does not return."""
        self.checkpoint["step"] += 1
        is_due = time.monotonic() - self.save_time >= 60 * self.options.save_minutes
        if is_due or self.stop_request.exit_status:
            self.save_state(get_state())
            self.exit_if_stopped()

    def save_state(self, state: Any) -> None:
        """Save now, as after an error. `state` is what `get_stage_state` returns on resuming."""
        self.checkpoint["states"][self.stage_name] = state
        self.write_checkpoint()

    def exit_if_stopped(self) -> None:
        """For a long phase that has nothing to save, such as an evaluation."""
        if self.stop_request.exit_status:
            print(f"stopped; continue with --out {self.directory} --resume")
            sys.exit(self.stop_request.exit_status)

    def write_checkpoint(self) -> None:
        import torch

        def write(path: Path) -> None:
            with path.open("wb") as file:  # given a path, torch would hide the cause of a failure
                torch.save(self.checkpoint, file)

        storage.retry_write(
            lambda: storage.write_atomically(self.directory / CHECKPOINT_NAME, write),
            self.directory,
            Config.disk_timeout,
        )
        self.save_time = time.monotonic()
