"""Test a node: run the real job on a tiny random model, stop it, resume it, and report each check.

python async_ppo.py --gpus 8 --self-test
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime import checkpoint, placement, preflight
from runtime.config import Config, format_flags
from runtime.data_loading import Row
from runtime.monitor import MAX_LOGP_GAP
from runtime.random_model import build_random_model, save_with_tokenizer
from runtime.storage import append_records, read_records

STEP_COUNT, MAX_NEW_TOKENS = 20, 8
TIMEOUT_SECONDS = 600  # for each of the two runs
# These settings describe the node, and come from the user's flags. All others are fixed.
NODE_SETTINGS = (
    "gpus rollout_workers trainer_workers engines_per_gpu tensor_parallel_size engine dtype "
    "compile activation_checkpointing reshard_each_pass"
).split()

CheckResult = tuple[str, bool, str]  # its name, whether it passed, and what was observed


def compute_lowercase_reward(completion: str, row: Row) -> float:
    return sum(map(str.islower, completion)) / MAX_NEW_TOKENS


def run_self_test(config: Config) -> int:
    """Print the result of each check, and return the exit status."""
    placement.split_by_node(config, node_count=1)
    preflight.check_installed(config)
    if config.gpus:
        preflight.check_gpus(config)
    start_time, directory = time.monotonic(), Path(tempfile.mkdtemp(prefix="self-test-"))
    print(f"self-test: two short runs of a tiny model, with logs in {directory}", flush=True)
    failure_count = 0
    for name, has_passed, observation in run_checks(config, directory):
        print(f"{'passed' if has_passed else 'FAILED'}  {name}: {observation}", flush=True)
        failure_count += not has_passed
    if failure_count:
        print(f"self-test failed; the logs are in {directory}")
        return 1
    shutil.rmtree(directory)
    print(f"self-test passed in {time.monotonic() - start_time:.0f} s")
    return 0


def run_checks(config: Config, directory: Path) -> Iterator[CheckResult]:
    import torch
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    torch.manual_seed(0)
    append_records(directory / "rows.jsonl", [{"prompt": f"row {i}:"} for i in range(100)])
    output_directory = directory / "run"
    settings = {name: getattr(config, name) for name in NODE_SETTINGS} | {
        "model": save_with_tokenizer(build_random_model("toy"), directory / "model"),
        "data": directory / "rows.jsonl",
        "reward": f"{__file__}:compute_lowercase_reward",
        "out": output_directory,
        "resume": True,
        "prompts_per_step": 16,
        "samples_per_prompt": 8,
        "max_prompt_tokens": 16,
        "max_new_tokens": MAX_NEW_TOKENS,
        "max_batch": 32,
        "micro_batch_tokens": 512,
        "lr": 1e-3,
        "eval_every": 0,  # the evaluation at the end makes an engine load the last version
    }

    has_finished, observation = run_job(settings | {"steps": STEP_COUNT}, directory / "first.log")
    yield "job", has_finished, observation
    if not has_finished:
        return
    metrics = read_records(output_directory / "metrics.jsonl")
    yield from check_workers(config, read_records(output_directory / "workers.jsonl"))
    yield from check_metrics(config, metrics)
    checkpoint_names = [path.name for path in checkpoint.list_checkpoints(output_directory)]
    yield "save", checkpoint_names == [f"step-{STEP_COUNT}"], f"checkpoints {checkpoint_names}"

    has_finished, observation = run_job(
        settings | {"steps": STEP_COUNT + 2}, directory / "next.log"
    )
    if not has_finished:
        yield "resume", False, observation
        return
    resumed_metrics = read_records(output_directory / "metrics.jsonl")
    reward, first_reward = resumed_metrics[STEP_COUNT]["reward"], metrics[0]["reward"]
    # A job that had started from the initial weights again would have the first reward.
    has_resumed = resumed_metrics[:STEP_COUNT] == metrics and reward > first_reward + 0.1
    yield "resume", has_resumed, f"reward {reward:.2f} at step {STEP_COUNT + 1}; {observation}"


def run_job(settings: dict[str, Any], log_path: Path) -> tuple[bool, str]:
    command = [
        sys.executable,
        str(Path(__file__).parents[1] / "async_ppo.py"),
        *format_flags(settings),
    ]
    start_time = time.monotonic()
    try:
        with log_path.open("w") as log:
            result = subprocess.run(command, stdout=log, stderr=log, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"not finished after {TIMEOUT_SECONDS} s; see {log_path}"
    if result.returncode:
        errors = re.findall(r"error: (.*)", log_path.read_text())
        return False, "; ".join([*errors[-1:], f"see {log_path}"])
    return True, f"ran to step {settings['steps']} in {time.monotonic() - start_time:.0f} s"


def check_workers(config: Config, workers: list[dict[str, Any]]) -> Iterator[CheckResult]:
    import torch

    rollout_gpu_count, world_size = placement.split_workers(config)
    engines = [worker for worker in workers if worker["role"] == "engine"]
    ranks = [worker for worker in workers if worker["role"] == "trainer"]
    backend = "NCCL" if config.gpus else "gloo"
    counts = [rank["all_reduce_count"] for rank in ranks]
    yield backend, counts == [world_size] * world_size, f"an all-reduce of ones gave {counts}"
    if not config.gpus:
        return

    uuids = [str(torch.cuda.get_device_properties(i).uuid) for i in range(config.gpus)]
    engine_gpus = sorted(uuids.index(worker["gpu_uuid"]) for worker in engines)
    rank_gpus = sorted(uuids.index(worker["gpu_uuid"]) for worker in ranks)
    is_as_planned = set(engine_gpus) == set(
        range(0, rollout_gpu_count, config.tensor_parallel_size)
    )
    is_as_planned &= rank_gpus == list(range(config.gpus - world_size, config.gpus))
    observation = f"engines on GPUs {engine_gpus}, trainer ranks on GPUs {rank_gpus}"
    yield "device mapping", is_as_planned, observation
    if config.compile:
        counts = [rank["graph_count"] for rank in ranks]
        observation = f"{counts} graphs by rank; expected one for the blocks and one for the head"
        yield "compilation", counts == [2] * world_size, observation


def check_metrics(config: Config, metrics: list[dict[str, Any]]) -> Iterator[CheckResult]:
    version = metrics[-1]["checked_version"]
    yield "weight updates", version > 0, f"every engine's checksum matched up to version {version}"
    gap = max(record["logp_gap"] or 0 for record in metrics)
    is_close = metrics[0]["logp_gap"] is not None and gap <= MAX_LOGP_GAP[config.dtype]
    yield "log-probs", is_close, f"engine and trainer differ by at most {gap:.2g}"
    first_reward, last_reward = (
        metrics[0]["reward"],
        statistics.fmean(r["reward"] for r in metrics[-3:]),
    )
    yield (
        "learning",
        last_reward > first_reward + 0.2,
        f"reward from {first_reward:.2f} to {last_reward:.2f}",
    )
