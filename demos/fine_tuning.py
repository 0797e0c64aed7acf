"""What the commands that fine-tune a transformers model in one process share: dpo and seqco.

OUT/initial_model/ is --model as it was at launch. A resumed run reads that copy, so its reference
and its tokenizer stay the same if --model is changed, moved or deleted.
"""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from demos import commands
from runtime import resumable, storage
from runtime.config import Config, make_absolute
from runtime.progress import keep_refreshing
from runtime.resumable import ResumableRun

Options = TypeVar("Options")
Save = Callable[[Path], Any]  # writes a model and its tokenizer into a directory

INITIAL_MODEL_NAME = "initial_model"


def parse_options(
    options_type: type[Options], get_defaults: Callable[[Options], Options]
) -> Options:
    """Flags override the resumed run's options, which override `get_defaults(flags)`."""
    options: Any = commands.parse_options(get_defaults(commands.parse_flags(options_type())))
    paths = {  # absolute, so that a run can be resumed from another working directory
        name: make_absolute(value, is_function=name == "reward")
        for name, value in vars(options).items()
        if name in ("data", "eval_data", "reward")
    }
    return dataclasses.replace(options, **paths)


def check_launch(options: Any) -> None:
    """Refuse an --out that is in use or read-only before any data or model is loaded."""
    commands.check_common_options(options)
    if options.out and Path(options.out).exists():
        os.close(storage.lock_directory(Path(options.out)))
    if options.lr == 0:
        print("warning: --lr is 0, so no weight will change", file=sys.stderr)


def find_stored_model(options: Any, name: str = INITIAL_MODEL_NAME) -> str | None:
    """Return OUT/`name`, or None if the run is new."""
    if not (options.resume and options.out):
        return None
    if (directory := Path(options.out) / name).is_dir():
        return str(directory)
    if (Path(options.out) / resumable.CHECKPOINT_NAME).exists():
        raise ValueError(f"--resume needs {directory}, the model that the run was launched with")
    return None


def export_model(save: Save, directory: Path) -> None:
    """Replace `directory` atomically."""
    write = functools.partial(storage.write_directory, directory, save)
    storage.retry_write(write, directory, Config.disk_timeout)


def store_model_once(save: Save, directory: Path) -> str:
    if not directory.exists():
        export_model(save, directory)
    return str(directory)


class TrainingStage:
    """The `log`, `state` and `checkpoint` arguments of a training function, inside `run_stage`.

    Whatever ends the `with` block, it saves the last finished step and exports the model.
    """

    def __init__(
        self, run: ResumableRun, log_path: Path, step_count: int | None, export: Callable[[], None]
    ) -> None:
        self.run, self.log_path, self.export = run, log_path, export
        saved = run.get_stage_state() or {"step": 0, "seconds": 0.0, "training": None}
        self.step, self.seconds, self.state = saved["step"], saved["seconds"], saved["training"]
        self.start_time, self.saved_step = time.monotonic() - self.seconds, self.step
        self.get_training_state: Callable[[], Any] | None = None
        log_path.parent.mkdir(exist_ok=True)
        storage.truncate_log(log_path, self.step)  # later steps will be run again
        self.progress_bar = tqdm(total=step_count, initial=self.step, desc=run.stage_name)
        self.refresher = keep_refreshing(self.progress_bar.refresh)

    def __enter__(self) -> "TrainingStage":
        self.refresher.__enter__()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.refresher.__exit__(None, None, None)
        self.progress_bar.close()
        if error_type is None:
            try:
                self.export()
            except Exception:
                self.save_progress()
                raise
        elif issubclass(error_type, Exception) or self.step == self.saved_step:
            # Not after a second Ctrl-C, which may have interrupted the optimizer's step.
            if self.get_training_state:
                self.save_progress()
                self.export()

    def log(self, metrics: dict[str, float]) -> None:
        self.step, self.seconds = self.step + 1, time.monotonic() - self.start_time
        records = [{"step": self.step, "seconds": self.seconds, **metrics}]
        storage.retry_write(
            lambda: storage.append_records(self.log_path, records),
            self.run.directory,
            Config.disk_timeout,
        )
        self.progress_bar.set_postfix(metrics, refresh=False)
        self.progress_bar.update()

    def checkpoint(self, get_training_state: Callable[[], Any]) -> None:
        self.get_training_state = get_training_state
        self.run.save_if_due(self.capture_state)

    def capture_state(self) -> dict[str, Any]:
        assert self.get_training_state
        self.saved_step = self.step
        return {"step": self.step, "seconds": self.seconds, "training": self.get_training_state()}

    def save_progress(self) -> None:
        if self.get_training_state and self.step > self.saved_step:
            self.run.save_state(self.capture_state())

    def exit_if_stopped(self) -> None:
        """For a long phase between two steps, such as sampling."""
        if self.run.stop_request.exit_status:
            self.save_progress()
            self.run.exit_if_stopped()
