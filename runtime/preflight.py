"""Validate a config against the data, the model and the hardware, before any weights are loaded.

`validate_job` runs every check, the fastest first. Each raises ValueError with one line that names
the flag to change.
"""

import ctypes
import dataclasses
import importlib.util
import math
import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runtime import code_problems, code_verifier, download, inputs, placement, processes, sandbox
from runtime.code_tests import compile_tests
from runtime.config import Config
from runtime.data_loading import Row, get_row_name
from runtime.model_inspection import ModelInspection, inspect_model, select_row_subsets
from runtime.output_directory import PreviousRun, find_previous_run
from runtime.placement import GIB, MemoryPlan
from runtime.rewards import compute_code_reward
from runtime.splits import Splits
from runtime.tasks import Task, load_task
from runtime.user_functions import check_functions

PARSED_ROW_COUNT, TRIED_ROW_COUNT = 1000, 16  # of a code task, at launch


@dataclasses.dataclass
class ValidatedJob:
    model: ModelInspection  # its `config` replaces the one that was validated
    model_source: inputs.ModelSource
    reward_model_source: inputs.ModelSource | None
    memory_plan: MemoryPlan
    previous: PreviousRun | None
    splits: Splits
    task: Task


def validate_job(config: Config, node_count: int = 1) -> ValidatedJob:
    config.validate_values()
    rollout_gpu_count, world_size = placement.split_workers(config, node_count)
    placement.split_by_node(config, node_count)
    check_installed(config)
    if node_count > 1:
        print(f"workers  {placement.describe_nodes(config, node_count)}", flush=True)
    elif config.steps:
        split_description = placement.describe_split(config.gpus, rollout_gpu_count, world_size)
        print(f"workers  {split_description}", flush=True)
    if config.gpus:
        gpu_bytes = check_gpus(config)
        check_compiler(config)
    previous = find_previous_run(config)
    # The user's stored functions are in the directory of the run that this one continues.
    stored_config = config.update(out=str(previous.directory) if previous else None)
    check_functions(stored_config)
    with processes.disable_gc():
        splits = inputs.resolve_splits(config, previous)
    task = load_task(stored_config, splits)
    check_functions(stored_config, task.train + task.held_out)
    check_task(config, task)

    if not config.gpus:
        processes.start_fork_server()
        with processes.disable_gc():  # needed later, and free while the server imports
            import matplotlib.backends.backend_agg  # noqa: F401
            import matplotlib.figure  # noqa: F401
            import torch  # noqa: F401
    source, reward_source = inputs.resolve_model(config, previous), None
    if not source.is_stored:
        config = inputs.apply_model_settings(config, source, is_resumed=bool(previous))
        previous = find_previous_run(config)  # now that the commit is known
    check_lora(config)
    if config.reward_model:
        reward_source = inputs.resolve_model(config, previous, "reward_model")
    model = processes.call_in_process(
        inspect_model,
        config.update(
            out=stored_config.out, reward_model=reward_source and reward_source.directory
        ),
        source,
        select_row_subsets(config, task),
        task.instruction,
        method=config.start_method,
    )
    if not source.commit:  # whose weights are downloaded later
        download.list_weight_files(Path(source.directory), f"--model {config.model}")
    config = model.config = config.update(max_prompt_tokens=model.config.max_prompt_tokens)

    parameter_count, memory_plan = model.size.trained_parameter_count, MemoryPlan()
    if config.gpus:
        memory_plan = placement.plan_gpu_memory(
            config, model.size, world_size, gpu_bytes, node_count
        )
        print(f"memory   {placement.describe_plan(memory_plan)}")
    else:
        check_host_memory(config, model.size)
    weight_bytes = parameter_count * placement.get_element_size(config) if config.steps else 0
    check_shared_memory(weight_bytes + placement.get_queue_bytes(config))
    if config.steps:
        checkpoint_bytes = 12 * parameter_count * (1 + config.critic)  # with two Adam moments
        if config.lora_rank:  # the last one is also merged into model/, in float32
            checkpoint_bytes += 4 * model.size.parameter_count
        check_disk_space(config.output_directory, checkpoint_bytes)
    return ValidatedJob(model, source, reward_source, memory_plan, previous, splits, task)


def check_lora(config: Config) -> None:
    config.check_lora_enabled()
    if config.lora_rank and config.uses_vllm and config.gpus and config.dtype != "bfloat16":
        raise ValueError("--lora-rank needs --dtype bfloat16 for vLLM's GPU kernels")


def check_disk_space(output_directory: Path, checkpoint_bytes: int) -> None:
    path = (output_directory / "checkpoints").resolve()
    free_bytes = shutil.disk_usage(next(p for p in [path, *path.parents] if p.exists())).free
    if free_bytes < checkpoint_bytes:
        raise ValueError(
            f"--out {output_directory} has {free_bytes / GIB:.3g} GiB of space left, but a "
            f"checkpoint needs {checkpoint_bytes / GIB:.3g} GiB"
        )


def check_installed(config: Config) -> None:
    if config.tensor_parallel_size > 1 and not config.uses_vllm:
        raise ValueError(
            f"--tensor-parallel-size {config.tensor_parallel_size} needs --engine vllm"
        )
    if config.uses_vllm and not importlib.util.find_spec("vllm"):
        raise ValueError(
            f"{'--gpus' if config.gpus else '--engine vllm'} needs vLLM: run `pip install "
            "vllm==0.32.0`, or pass --engine torch for the slower built-in engine"
        )
    for name in ("wandb", "tensorboard"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise ValueError(f"--{name} needs the {name} package: run `pip install {name}`")


def check_task(config: Config, task: Task) -> None:
    if task.reward is compute_code_reward:
        sandbox.check_sandbox()
    if task.checks_rows:
        check_code_rows(task.train + task.held_out)
    if not config.steps and not task.held_out:
        raise ValueError(
            "--steps 0 only evaluates, but there are no rows to evaluate (--eval-rows)"
        )


def check_code_rows(rows: list[Row]) -> None:
    """Parse the tests of a large sample of `rows`, and run those of a small one."""
    stride = math.ceil(len(rows) / PARSED_ROW_COUNT)
    parsed_rows = list({repr(row): row for row in rows[::stride]}.values())
    shared_rows = []
    for row in filter(code_problems.has_tests, parsed_rows):
        try:
            if compile_tests(code_problems.read_problem(row).tests).shared_state_name:
                shared_rows.append(row)
        except SyntaxError as error:
            name = get_row_name(row)
            raise ValueError(f"--data: the tests of row {name} do not parse: {error}") from None
        except ValueError as error:
            raise ValueError(f"--data: row {get_row_name(row)} {error}") from None

    tried_rows = parsed_rows[:: math.ceil(len(parsed_rows) / TRIED_ROW_COUNT)]
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as executor:
        checks = list(
            zip(tried_rows, executor.map(code_verifier.check_row, tried_rows), strict=True)
        )
    errors = [f"row {get_row_name(row)}: {check.error}" for row, check in checks if check.error]
    if len(errors) > len(checks) / 2:
        raise ValueError(
            f"--data: {len(errors)} of {len(checks)} sampled rows have unusable tests, "
            f"such as {errors[0]}"
        )
    print(f"tests    {len(checks) - len(errors)} of {len(checks)} sampled rows are usable")
    for description in errors:
        print(f"         left out is {description}")
    shared_rows += [row for row, check in checks if check.shares_process and row not in shared_rows]
    if shared_rows:
        print(
            f"tests    {len(shared_rows)} of {len(parsed_rows)} sampled rows need live objects, so "
            "their tests share a process with the completion's code: "
            + ", ".join(map(get_row_name, shared_rows[:5]))
            + (", ..." if len(shared_rows) > 5 else "")
        )


def check_shared_memory(required_bytes: int) -> None:
    """Otherwise a container's default 64 MB of /dev/shm causes SIGBUS during a copy."""
    free_bytes = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else required_bytes
    if free_bytes < required_bytes:
        raise ValueError(
            f"--model and its samples need {required_bytes / GIB:.2f} GiB of shared memory, but "
            f"/dev/shm has {free_bytes / GIB:.2f} GiB free; give Docker "
            f"--shm-size={required_bytes // GIB + 2}g"
        )


def check_gpu_count(gpu_count: int) -> None:
    import torch

    if torch.cuda.device_count() < gpu_count:
        build_note = "" if torch.version.cuda else " (it is a CPU build)"
        raise ValueError(
            f"--gpus {gpu_count}, but torch sees {torch.cuda.device_count()}{build_note}"
        )


def check_gpus(config: Config) -> int:
    """Check the GPU count and the driver. Return the smallest GPU's memory in bytes."""
    import torch

    check_gpu_count(config.gpus)
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    check_driver(version.value, str(torch.version.cuda))  # vLLM pins the torch it was built with
    return min(torch.cuda.get_device_properties(i).total_memory for i in range(config.gpus))


def check_driver(driver_cuda: int, torch_cuda: str) -> None:
    """`driver_cuda` is the newest CUDA version that the driver supports: 12040 for 12.4."""
    if driver_cuda // 1000 < int(torch_cuda.split(".")[0]):
        raise ValueError(
            f"--gpus: the NVIDIA driver runs CUDA up to {driver_cuda // 1000}."
            f"{driver_cuda % 1000 // 10}, but torch and vLLM are built for CUDA {torch_cuda}; "
            "update the driver, or install torch for an older CUDA and pass --engine torch"
        )


def check_compiler(config: Config) -> None:
    """Triton builds a C extension for each kernel, for vLLM as well as for torch.compile."""
    if not (config.compile or config.uses_vllm):
        return
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise ValueError(
            f"--gpus needs a C compiler for Triton's kernels, but {' or '.join(compilers)} is not "
            "on PATH; install one (apt install gcc), or set CC"
        )
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.exists():
        raise ValueError(
            f"--gpus needs Python's headers for Triton's kernels, but {header} does not exist; "
            f"install them (apt install python{sysconfig.get_python_version()}-dev)"
        )


def check_host_memory(config: Config, model: placement.ModelSize) -> None:
    """Check a lower bound for a run on the CPU, so that no run that fits is rejected."""
    # float32 weights, gradients and two Adam moments; as much for a critic; a reference's weights.
    bytes_per_parameter = 16 + 16 * config.critic + 4 * bool(config.kl_coef) if config.steps else 4
    available_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    required_bytes = bytes_per_parameter * model.trained_parameter_count
    required_bytes += placement.get_frozen_bytes(config, model)
    if required_bytes > available_bytes:
        raise ValueError(
            f"the trainer needs at least {required_bytes / GIB:.1f} GiB for --model "
            f"{config.model}, but this machine has {available_bytes / GIB:.1f} GiB; use a smaller "
            "--model"
        )
