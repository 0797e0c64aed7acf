"""Validate the flags, fix the run's inputs, allocate the channel, and start the workers.

This process neither generates nor trains. It is the only one that acts on a stop signal, by asking
the trainer to save and stop. Under torchrun, node_launcher.py runs these steps on each node.
"""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime import (
    cluster,
    inputs,
    placement,
    plotting,
    preflight,
    processes,
    reporting,
    storage,
    workers,
)
from runtime.checkpoint import Progress
from runtime.config import Config, parse_flags
from runtime.export import export_final_model
from runtime.output_directory import lock_output_directory, make_directory_name, write_settings
from runtime.placement import WorkerPlacement
from runtime.progress import show_elapsed_time
from runtime.signals import StopRequest
from runtime.splits import compute_fingerprint
from runtime.storage import read_records
from runtime.supervisor import Supervisor
from runtime.user_functions import store_code
from runtime.worker_context import WorkerContext

if TYPE_CHECKING:
    from channel import Channel

PLOT_SECONDS = 60


@dataclasses.dataclass
class StoredRun:
    """What follows from the contents of the output directory."""

    start: Progress
    eval_versions: frozenset[int]
    template: dict[str, Any]  # the names, shapes and ties of a weight update


def run_job(rollout_loop: workers.RolloutLoop, training_loop: workers.TrainingLoop) -> int:
    """Run the two loops as the command line specifies. Return the exit status."""
    launch_time = time.monotonic()
    with reporting.exit_on_input_error():
        node_count = cluster.count_nodes()
    if node_count > 1:
        from runtime.node_launcher import run_node

        return run_node(launch_time, rollout_loop, training_loop)
    cluster.pop_torchrun_variables()
    with reporting.exit_on_input_error():
        config = parse_flags()
        if config.self_test:
            from runtime.self_test import run_self_test

            return run_self_test(config)
        with show_elapsed_time("checking and storing the inputs"):
            context = prepare_job(config, launch_time)
    return run_workers(context, rollout_loop, training_loop)


def prepare_job(config: Config, launch_time: float) -> WorkerContext:
    """Nothing is written to the output directory until every check has passed."""
    config = config.update(out=config.out or make_directory_name())
    if config.gpus:
        set_compile_cache_directory()
    job = preflight.validate_job(config)
    config, run = job.model.config, store_run(job)

    import torch

    from channel import Channel, SharedMemoryTransport, StalenessManager

    placements = placement.place_workers(config, job.memory_plan.engines_per_gpu)
    roles = [worker.role for worker in placements]
    engine_count, world_size = roles.count("engine"), roles.count("trainer")
    transport = SharedMemoryTransport(
        run.template,
        getattr(torch, config.dtype),
        engine_count,
        placement.get_queue_bytes(config),
        pin_memory=config.gpus > 0,
    )
    slots = StalenessManager(
        transport, config.prompts_per_step, config.staleness, config.steps, run.start.step
    )
    return build_context(job, run, Channel(transport, slots, engine_count, world_size), launch_time)


def store_run(job: preflight.ValidatedJob) -> StoredRun:
    """Lock and fill the output directory, and describe the job."""
    import torch

    config = job.model.config
    engine_name = "vLLM" if config.uses_vllm else "the built-in sampler"
    parameter_count = job.model.size.parameter_count
    print(f"model    {config.model}, {parameter_count:,} parameters, on {engine_name}")
    if description := job.model.paths.describe(config.steps > 0, not config.uses_vllm):
        print(f"         {description}")
    if adapter_count := job.model.size.adapter_parameter_count:
        print(f"adapter  rank {config.lora_rank}, {adapter_count:,} parameters")
    start = lock_output_directory(config, job.previous)
    model_directory = inputs.store_model(job.model_source, config, "model", job.model.is_multimodal)
    is_scoring_new = store_inputs(config, job, start.step)
    eval_versions = list_eval_versions(config) if job.task.held_out else frozenset()
    if job.task.held_out and start.step == config.steps and (is_scoring_new or not config.steps):
        eval_versions |= {start.step}  # with nothing to train, a new score is what was asked for
    template = inputs.untie_separate_head(model_directory, job.model.template)
    template = job.model.adapter_template or template  # what each weight update holds
    print_description(config, job, get_selection(job))
    resume_note = f", from step {start.step}" if start.step else ""
    resume_note += ", where no run was found" if config.resume and not job.previous else ""
    print(f"output   {config.output_directory}{resume_note}", flush=True)
    return StoredRun(start, eval_versions, template if config.steps else {"unused": torch.empty(1)})


def get_selection(job: preflight.ValidatedJob) -> str:
    return job.splits.selection if getattr(job.task, job.splits.selection) else ""


def build_context(
    job: preflight.ValidatedJob, run: StoredRun, channel: "Channel", launch_time: float
) -> WorkerContext:
    from runtime.recovery import WorkerState

    config = job.model.config
    return WorkerContext(
        config,
        channel,
        launch_time,
        run.start,
        run.eval_versions,
        len(channel.idle_tracker.counters) - channel.engine_count,
        str((config.output_directory / "inputs" / "model").absolute()),
        job.memory_plan,
        tuple(WorkerState(2 * config.prompts_per_step) for _ in range(channel.engine_count)),
        get_selection(job),
        paths=job.model.paths,
    )


def store_inputs(config: Config, job: preflight.ValidatedJob, step: int) -> bool:
    """Fill the rest of inputs/, and write config.json. Return whether the scoring has changed."""
    digests: dict[str, Any] = {f"{n}_code": None for n in ("reward", "workflow", "loss", "tools")}
    digests |= {f"{name}_code": digest for name, digest in store_code(config).items()}
    if source := job.reward_model_source:
        directory = inputs.store_model(source, config, "reward_model")
        saved = job.previous.settings if job.previous and source.is_stored else {}
        digests["reward_model_files"] = saved.get("reward_model_files") or (
            inputs.compute_model_digest(directory)
        )
    inputs.store_splits(config.output_directory, job.splits)
    digests["data_fingerprint"] = job.splits.fingerprint
    digests["held_out_rows"] = compute_fingerprint(job.splits.held_out)[:16]
    digests["selection_rows"] = compute_fingerprint(getattr(job.splits, job.splits.selection))[:16]
    return write_settings(config, job.previous, digests, step)


def print_description(config: Config, job: preflight.ValidatedJob, selection: str) -> None:
    notes = list(job.splits.notes)
    if config.eval_every and config.steps and not selection:
        notes.append("no rows were set aside from training to choose best/, so there is none")
    print(f"data     {job.model.data_description}", *notes, sep="\n         ")
    rewards = [*config.reward, *filter(None, [config.reward_model])]
    description = ", ".join(rewards) or f"the built-in one for {job.splits.task_name}"
    workflow_note = ", where --workflow calls it" if config.workflow else ""
    print(f"reward   {description}{workflow_note}")
    if config.steps and not config.lr:
        print("note     --lr is 0, so the weights will not change")


def list_eval_versions(config: Config) -> frozenset[int]:
    versions = {0, config.steps, *range(0, config.steps, config.eval_every or config.steps + 1)}
    evaluated = {record["step"] for record in read_records(config.output_directory / "evals.jsonl")}
    return frozenset(versions - evaluated)


def set_compile_cache_directory() -> None:
    """torch reads this as it is imported. Its default is under /tmp, which a reboot clears."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_directory / "async-ppo"))


def run_workers(
    context: WorkerContext,
    rollout_loop: workers.RolloutLoop,
    training_loop: workers.TrainingLoop,
    build_supervisor: Callable[..., Supervisor] = Supervisor,
) -> int:
    """Start this node's workers, and wait until the run has ended. Return the exit status."""
    config, output_directory = context.config, context.config.output_directory
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # loopback only
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not config.gpus:
        os.environ.update(processes.CPU_SETTINGS | os.environ)
    if not config.steps:
        from runtime.evaluation import run_evaluation_loop

        rollout_loop = run_evaluation_loop
    entry_points: dict[str, Any] = {
        "trainer": ("trainer rank", workers.run_trainer_worker, training_loop),
        "engine": ("rollout worker", workers.run_rollout_worker, rollout_loop),
        "receiver": ("the weight receiver of node", workers.run_receiver_worker, None),
    }

    def start_worker(worker: WorkerPlacement, restart_count: int) -> Any:
        name, function, loop = entry_points[worker.role]
        arguments = (
            function,
            dataclasses.replace(context, restart_count=restart_count),
            worker,
            loop,
        )
        return processes.start_process(
            f"{name} {worker.index}", workers.run_worker, *arguments, method=config.start_method
        )

    engines_per_gpu = context.memory_plan.engines_per_gpu
    placements = placement.place_workers(config, engines_per_gpu, context.node_count)
    local_workers = [worker for worker in placements if worker.node_rank == context.node_rank]
    supervisor = build_supervisor(context, local_workers, start_worker)
    stop_request = StopRequest(context.channel.request_stop).__enter__()  # until this process exits
    try:
        with supervisor:
            supervisor.start_workers()
            if context.node_rank:
                while not supervisor.poll(timeout=0.5):
                    pass
            else:
                (supervise_training if config.steps else collect_evaluation)(context, supervisor)
    except SystemExit:
        if not stop_request.exit_status:  # a failed rank, and not a second Ctrl-C
            merge_final_adapter(context, has_failed=True)
        raise
    finally:
        if context.node_rank == 0:
            (output_directory / ".rendezvous").unlink(missing_ok=True)
            plot_curves(output_directory)
    exit_status = supervisor.share_result(stop_request.exit_status)
    if exit_status or supervisor.error:
        print(f"stopped; continue with --out {output_directory} --resume")
    merge_error = merge_final_adapter(context, has_failed=bool(supervisor.error))
    if error := supervisor.error or merge_error:
        sys.exit(reporting.escape_control_characters(f"error: {error}"))
    return exit_status


def merge_final_adapter(context: WorkerContext, has_failed: bool) -> str:
    """Write model/ from adapter/, once the workers have freed their memory. Return any error."""
    config, directory = context.config, context.config.output_directory
    if context.node_rank or not config.lora_rank or not (directory / "adapter").exists():
        return ""
    if has_failed and context.node_count > 1:  # torchrun restarts the job, and must not wait
        return ""
    print(f"merging the adapter into {directory / 'model'}")
    arguments = directory, context.model_directory, 0 if has_failed else config.disk_timeout
    try:
        with show_elapsed_time("merging"):
            processes.call_in_process(export_final_model, *arguments, method=config.start_method)
    except (ValueError, OSError) as error:
        return " ".join(str(error).split())
    return ""


def supervise_training(context: WorkerContext, supervisor: Supervisor) -> None:
    with show_elapsed_time("starting the workers"):  # then rank 0 shows the steps
        while context.channel.transport.get_weight_version() < 0 and not supervisor.poll(0.1):
            pass
    plot_time = time.monotonic()
    while not supervisor.poll(timeout=0.5):
        if time.monotonic() - plot_time > PLOT_SECONDS:
            plot_curves(context.config.output_directory)
            plot_time = time.monotonic()


def collect_evaluation(context: WorkerContext, supervisor: Supervisor) -> None:
    from runtime.evaluation_log import EvaluationLog
    from runtime.run_log import RunLog

    log = RunLog(context)
    evaluation_log = EvaluationLog(context, log)
    try:
        with show_elapsed_time("evaluating") as status_line:
            while evaluation_log.pending_results and not context.channel.stop_flag.value:
                supervisor.poll(timeout=0.02)
                for result in context.channel.transport.drain_messages():
                    evaluation_log.handle_result(result)
                    status_line.description = (
                        evaluation_log.describe_progress(result) or "finishing"
                    )
    except (ValueError, OSError) as error:
        supervisor.error = str(error)
    log.finish(has_failed=bool(supervisor.error))


def plot_curves(directory: Path) -> None:
    plot = functools.partial(plotting.plot_curves, [directory], image_format="png")
    with reporting.report_plot_errors("curves.png"):
        storage.write_atomically(directory / "curves.png", plot)
