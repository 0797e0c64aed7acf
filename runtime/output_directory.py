"""The output directory (--out): validate it, lock it, truncate its logs, record its settings.

docs/runs.md lists its files. Nothing is deleted from it that this program did not write.
"""

import json
import math
import os
import secrets
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runtime import checkpoint, storage
from runtime.checkpoint import Progress
from runtime.config import (
    FORMAT_VERSION,
    LIST_FLAGS,
    Config,
    format_flag,
    get_run_directory,
    read_settings,
)
from runtime.lora_flags import LORA_FLAG_NAMES

LOG_NAMES = ("metrics.jsonl", "evals.jsonl", "samples.jsonl", "eval_samples.jsonl")
RESULT_NAMES = (*LOG_NAMES, "failures.jsonl", "model", "adapter", "best", "checkpoints")
OTHER_NAMES = ("inputs", "changes.jsonl", "workers.jsonl", "curves.png")
SCORING_SETTINGS = (
    "reward_code reward_weights reward_model_files workflow_code selection_rows eval_rows "
    "eval_samples eval_temperature max_new_tokens max_prompt_tokens system_prompt "
    "chat_template template_options stop"
).split()
# Only with --tools, so that the stored scores of other runs remain comparable.
TOOL_SCORING_SETTINGS = ("tools_code", "max_turns", "tool_timeout", "max_tool_chars")
DIGEST_NAMES = {
    "tools": "tools_code",
    "reward": "reward_code",
    "workflow": "workflow_code",
    "reward_model": "reward_model_files",
    "eval_data": "selection_rows",
}


@dataclass(frozen=True)
class PreviousRun:
    """The run that this launch continues: in --out, or the one that has --resume-from."""

    directory: Path
    settings: dict[str, Any]
    checkpoint_path: Path | None


def make_directory_name() -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def has_contents(path: Path) -> bool:
    """A user may create checkpoints/ in advance, as a link to another disk."""
    return any(p.name != ".incomplete" for p in path.iterdir()) if path.is_dir() else path.exists()


def find_previous_run(config: Config) -> PreviousRun | None:
    """Raise ValueError if running in --out would overwrite files, or mix two runs."""
    directory = config.output_directory
    saved = read_settings(directory)
    has_results = any(has_contents(directory / name) for name in RESULT_NAMES)
    if not saved and (has_results or any(has_contents(directory / n) for n in OTHER_NAMES)):
        raise ValueError(
            f"--out {directory} has files that a run would overwrite; choose another directory"
        )
    if has_results and not config.resume:
        raise ValueError(
            f"--out {directory} already holds a run; add --resume, or choose another directory"
        )
    checkpoints = checkpoint.list_checkpoints(directory)
    if config.resume_from and checkpoints:  # a requeue script may repeat its first command
        if (saved or {}).get("origin") != os.path.abspath(config.resume_from):
            raise ValueError(f"--resume-from needs a new --out, but {directory} holds a run")
    elif config.resume_from:
        directory, checkpoints = get_run_directory(config.resume_from), [Path(config.resume_from)]
        saved = read_settings(directory)
    if not (config.resume or config.resume_from):
        return None  # any files are from a launch that failed before it had a result
    if not saved:
        return None
    for path in (directory / "adapter", directory / "model"):
        if not checkpoints and has_contents(path):
            raise ValueError(
                f"--resume: {directory} has a trained model but no checkpoint left. "
                f"To continue from it, use --model {path} with another --out"
            )
    previous = PreviousRun(directory, saved, checkpoints[-1] if checkpoints else None)
    if has_results or checkpoints:
        check_compatibility(config, previous)
    return previous


def check_compatibility(config: Config, previous: PreviousRun) -> None:
    directory, saved = previous.directory, previous.settings
    for name in ("model", "model_revision", "task", "seed"):
        value = getattr(config, name)
        if value is not None and saved.get(name) not in (None, value, os.path.abspath(str(value))):
            raise ValueError(
                f"--resume: the run in {directory} has {format_flag(name)} {saved[name]}"
            )
    if not previous.checkpoint_path:
        return
    for name in ("critic", "reference_ema"):  # each adds tensors to the checkpoint
        if bool(saved.get(name)) != bool(getattr(config, name)):
            raise ValueError(
                f"--resume cannot turn {format_flag(name)} on or off. To do so, use --model "
                f"{previous.checkpoint_path} with another --out"
            )
    stored = Config(**{name: saved[name] for name in LORA_FLAG_NAMES if name in saved})
    for name in LORA_FLAG_NAMES:
        if config.get_lora_settings()[name] != stored.get_lora_settings()[name]:
            raise ValueError(
                f"--resume cannot change {format_flag(name)}. To do so, use --model "
                f"{previous.checkpoint_path} with another --out"
            )
    if (step := checkpoint.read_progress(previous.checkpoint_path).step) > config.steps:
        raise ValueError(f"--steps is {config.steps}, but the run in {directory} is at step {step}")


def lock_output_directory(config: Config, previous: PreviousRun | None) -> Progress:
    """Lock --out until this process exits, and return the progress to start from."""
    directory = config.output_directory
    storage.lock_directory(directory)
    if find_previous_run(config) != previous:
        raise ValueError(f"--out {directory} was changed by another process during the launch")
    if not previous:  # first, since it marks the other files as this program's
        settings = {"format_version": FORMAT_VERSION, **serialize_config(config)}
        storage.write_json_atomically(directory / "config.json", settings)
        shutil.rmtree(directory / "inputs", ignore_errors=True)
    elif previous.directory != directory:
        copy_run(previous, directory)

    (directory / ".rendezvous").unlink(missing_ok=True)  # a killed run's FileStore
    for name in ("model", "adapter", "best"):
        storage.recover_directory(directory / name)
    shutil.rmtree(checkpoint.get_temporary_directory(directory), ignore_errors=True)
    if previous and previous.settings["format_version"] == 1:  # its incomplete files
        for name in ("saving.tmp", "model.tmp", "candidates"):
            shutil.rmtree(directory / "checkpoints" / name, ignore_errors=True)
    path = previous and previous.checkpoint_path
    progress = checkpoint.read_progress(path) if path else Progress()
    # Steps after the checkpoint will be run again, and must not appear twice.
    if config.steps:  # an evaluation alone replaces its results only when it has new ones
        for name in LOG_NAMES:
            storage.truncate_log(directory / name, progress.step if path else -1)
    for name in ("failures.jsonl", "changes.jsonl"):
        storage.truncate_log(directory / name, math.inf)
    return progress


def copy_run(previous: PreviousRun, directory: Path) -> None:
    """The checkpoint is copied last, so an interrupted copy is repeated by the same command."""
    assert previous.checkpoint_path
    step = checkpoint.read_progress(previous.checkpoint_path).step
    origin = os.path.abspath(previous.checkpoint_path)
    settings = previous.settings | {"run_id": None, "origin": origin}
    storage.write_json_atomically(directory / "config.json", settings)
    shutil.rmtree(directory / "inputs", ignore_errors=True)
    if (previous.directory / "inputs").exists():
        storage.copy_directory(previous.directory / "inputs", directory / "inputs")
    for name in (*LOG_NAMES, "changes.jsonl"):
        records = storage.read_records(previous.directory / name)
        if name == "changes.jsonl":  # the copy has the latest settings, from this step on
            records = [record | {"step": min(step, record["step"])} for record in records]
        storage.write_records(directory / name, [r for r in records if r["step"] <= step])
    storage.copy_directory(previous.checkpoint_path, directory / "checkpoints" / f"step-{step}")


def serialize_config(config: Config) -> dict[str, Any]:
    """A flag that may be repeated is stored as null, as its one value, or as a list."""
    settings = json.loads(json.dumps(asdict(config)))
    for name in LIST_FLAGS:
        settings[name] = settings[name] if len(settings[name]) > 1 else [*settings[name], None][0]
    return settings


def write_settings(
    config: Config, previous: PreviousRun | None, digests: dict[str, str | None], step: int
) -> bool:
    """Write config.json, with the `digests` of what is in inputs/, and record what has changed.

    Return whether a change affects the held-out scores.
    """
    directory, settings = config.output_directory, serialize_config(config) | digests
    saved = previous.settings if previous else {}
    if previous:
        before = digests | serialize_config(Config()) | saved  # format 1 lacks some of these
        before["data_fingerprint"] = digests["data_fingerprint"]
        if saved["format_version"] == 1:
            for name, digest_name in DIGEST_NAMES.items():
                if saved.get(name) != settings[name]:
                    before[digest_name] = "unknown"
            migrate_best_record(directory / "best" / "eval.json", before)
        storage.record_changes(directory, before, settings, step)
    stored = read_settings(directory) or {}  # `saved` may be that of --resume-from
    run_id = stored.get("run_id") or secrets.token_hex(8)
    metadata = {"format_version": FORMAT_VERSION, "run_id": run_id, "origin": stored.get("origin")}
    storage.write_json_atomically(directory / "config.json", metadata | settings)
    return bool(previous) and (
        get_scoring_settings(before) != get_scoring_settings(settings)
        or before.get("held_out_rows") != settings.get("held_out_rows")
    )


def get_scoring_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Two held-out scores can be compared only if these are equal."""
    scoring = {name: settings.get(name) for name in SCORING_SETTINGS}
    if settings.get("tools"):
        scoring |= {name: settings.get(name) for name in TOOL_SCORING_SETTINGS}
    if scoring["eval_temperature"] is None:
        scoring["eval_temperature"] = settings.get("temperature")
    return scoring


def migrate_best_record(path: Path, settings: dict[str, Any]) -> None:
    """Format 1 left failed rows out of a score, so such a score is comparable with no other."""
    if path.exists() and not (record := json.loads(path.read_text())).get("failed"):
        storage.write_json_atomically(path, {"scoring": get_scoring_settings(settings)} | record)
