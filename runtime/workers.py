"""The main function of each worker process: build the objects that its loop needs, then run it.

A rollout worker builds an engine, a reward and an evaluator. A trainer rank joins the process group
and builds its shard of the trainer, and a monitor. Each sets CUDA_VISIBLE_DEVICES before it
initializes CUDA. The launcher also imports this module, so torch is imported inside the functions.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import fcntl
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime import checkpoint, inputs, placement, processes
from runtime.engine_setup import build_engine
from runtime.placement import WorkerPlacement
from runtime.progress import keep_refreshing
from runtime.reporting import escape_control_characters
from runtime.rollout_setup import open_rollout
from runtime.storage import append_records
from runtime.tasks import load_task
from runtime.worker_context import WorkerContext

if TYPE_CHECKING:
    from channel import RolloutChannel
    from rollout import Engine
    from trainer import Trainer

GC_THRESHOLD = 50_000

RolloutLoop = Callable[..., Coroutine[Any, Any, None]]  # async_ppo.run_rollout_loop
TrainingLoop = Callable[..., None]  # async_ppo.run_training_loop


def run_worker(main: Callable[..., None], context: WorkerContext, *arguments: Any) -> None:
    try:
        main(context, *arguments)
    except Exception:
        wait_for_failed_peer(context)
        raise


def wait_for_failed_peer(context: WorkerContext) -> None:
    """A lost connection is another process's failure. Its report ends this one meanwhile."""
    if context.node_count > 1 and processes.is_connection_error():
        time.sleep(context.config.node_timeout + 10)


def use_network_interface(context: WorkerContext) -> None:
    """Engines do not call this: vLLM's own groups stay on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = context.network_interface
    os.environ["NCCL_SOCKET_IFNAME"] = f"={context.network_interface}"  # or it matches a prefix


def set_visible_gpus(gpu_ids: tuple[int, ...]) -> None:
    """`gpu_ids` index the GPUs that the job was given. This has no effect once CUDA has started."""
    job_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [job_gpus.split(",")[i] if job_gpus else str(i) for i in gpu_ids]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def report_progress(context: WorkerContext, role: str, index: int, message: str) -> None:
    """Start-up on a GPU takes a minute, so the first worker of each role prints its phase."""
    if context.config.gpus and index == 0:
        print(f"{role:<8} {time.monotonic() - context.launch_time:3.0f} s: {message}", flush=True)


def record_ready(context: WorkerContext, role: str, index: int, **details: Any) -> None:
    import torch

    record = {"role": role, "index": index, "seconds": time.monotonic() - context.launch_time}
    if context.config.gpus:
        record["gpu_uuid"] = str(torch.cuda.get_device_properties(None).uuid)
        record["peak_bytes"] = torch.cuda.max_memory_allocated()
    if context.node_count > 1:
        record["node"] = context.node_rank
    path = context.config.output_directory / "workers.jsonl"
    with contextlib.suppress(OSError), path.open("a") as file:  # the trainer reports a full disk
        fcntl.flock(file, fcntl.LOCK_EX)  # NFS does not append atomically
        append_records(path, [record | details])
    report_progress(context, role, index, "ready")


# ---- A rollout worker ----


def run_rollout_worker(context: WorkerContext, worker: WorkerPlacement, loop: RolloutLoop) -> None:
    config, state = context.config, context.worker_states[worker.index]
    set_visible_gpus(worker.gpu_ids)
    with processes.disable_gc():
        task = load_task(config, inputs.read_splits(config.output_directory))
    task.start = context.start
    peers = placement.place_workers(config, context.memory_plan.engines_per_gpu, context.node_count)
    engine_count = sum((w.role, w.node_rank) == ("engine", context.node_rank) for w in peers)
    cores_per_engine = len(os.sched_getaffinity(0)) // engine_count
    reward_worker_count = config.reward_workers or min(8, max(1, cores_per_engine // 2))
    if config.reward_model:
        config = config.update(reward_model=str(config.output_directory / "inputs/reward_model"))

    def start_engine() -> "Engine":
        if config.uses_vllm:
            phase = ", compiling and capturing CUDA graphs" if config.compile else ""
            report_progress(context, "engine", worker.index, f"starting vLLM{phase}")
        return build_engine(context, worker.index)

    with open_rollout(
        config, task, context.model_directory, reward_worker_count, start_engine
    ) as rollout:
        from runtime.evaluation import Evaluator
        from runtime.stop_strings import enable_stop_strings
        from runtime.workflow_timeout import TimedWorkflow

        if config.stop:
            enable_stop_strings(rollout, config.stop)
        rollout.workflow = workflow = TimedWorkflow(rollout.workflow, config.workflow_timeout)
        if config.uses_vllm:  # it allocates several objects per token; the default threshold is 700
            gc.set_threshold(GC_THRESHOLD)
        channel = build_rollout_channel(context, worker.index)
        evaluator = Evaluator(context, channel, rollout, task)
        record_ready(context, "engine", worker.index)

        async def run_loop() -> None:
            workflow.start_watchdog(state)
            await loop(config, channel, rollout, task, evaluator)

        try:
            asyncio.new_event_loop().run_until_complete(run_loop())
        except BaseException:  # an orderly exit would wait for workflows and threads that hang
            wait_for_failed_peer(context)
            print(escape_control_characters(traceback.format_exc()), end="", file=sys.stderr)
            os._exit(1)


def build_rollout_channel(context: WorkerContext, index: int) -> "RolloutChannel":
    from runtime.recovery import RecoverableRolloutChannel

    state, queue_bytes = context.worker_states[index], placement.get_queue_bytes(context.config)
    if context.node_count == 1:
        return RecoverableRolloutChannel(context.channel, index, state, queue_bytes)
    from runtime.distributed_channel import DistributedRolloutChannel, raise_concurrency_limit

    channel = DistributedRolloutChannel(context.channel, index, state, queue_bytes)
    raise_concurrency_limit(channel, context.config.max_batch // context.config.samples_per_prompt)
    return channel


def run_receiver_worker(context: WorkerContext, worker: WorkerPlacement, loop: None) -> None:
    """Store each version of the weights for the engines of a node other than rank 0's."""
    set_visible_gpus(worker.gpu_ids)
    use_network_interface(context)
    transport: Any = context.channel.transport
    while True:
        transport.receive_weights()


# ---- A trainer rank ----


def run_trainer_worker(context: WorkerContext, worker: WorkerPlacement, loop: TrainingLoop) -> None:
    config, rank, world_size = context.config, worker.index, context.world_size
    set_visible_gpus(worker.gpu_ids)
    use_network_interface(context)
    if config.gpus:  # micro-batches differ in length, which would fragment fixed segments
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with processes.disable_gc():
        import torch
        import torch.distributed as dist

        from channel import TrainerChannel
        from rollout import decode_completion
        from runtime import cpu_kernels, models
        from runtime.monitor import DistributedMonitor, Monitor
        from runtime.trainer_setup import list_networks

    if config.gpus:
        torch.cuda.set_device(worker.device_index)
    shared: Any = context.channel
    if context.node_count == 1:
        store: Any = dist.FileStore(str(config.output_directory / ".rendezvous"), world_size)
    else:
        store = shared.transport.connect_store("trainer")
    backend = "cpu:gloo,cuda:nccl" if config.gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    long_timeout_group = None
    if world_size > 1:
        long_timeout_group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=365))

    try:
        trainer = start_trainer(context, rank)
    except torch.OutOfMemoryError:
        sys.exit(
            f"error: trainer rank {rank} ran out of GPU memory on a trial micro-batch of "
            f"{placement.get_max_pass_tokens(config)} tokens; check that no other job uses the "
            "GPU, pass --activation-checkpointing or --reshard-each-pass, or lower "
            "--micro-batch-tokens or --max-prompt-tokens"
        )
    dist.all_reduce(count := torch.ones((), device=config.device))
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    record_ready(context, "trainer", rank, all_reduce_count=int(count), graph_count=graph_count)
    if not config.gpus:
        count_busy_workers = context.channel.idle_tracker.count_busy_workers
        cpu_kernels.share_cores(list_networks(trainer), count_busy_workers)

    tokenizer = models.load_tokenizer(context.model_directory)
    stop_tokens = models.load_stop_tokens(context.model_directory, tokenizer)

    def decode(tokens: list[int], is_prompt: bool = False) -> str:
        return decode_completion(tokenizer, frozenset() if is_prompt else stop_tokens, tokens)

    def write_model(weights: dict[str, Any], directory: Path) -> None:
        models.save_model(context.model_directory, weights, tokenizer, directory)

    if context.node_count == 1:
        channel = TrainerChannel(shared, long_timeout_group, context.eval_versions)
        monitor = Monitor(context, channel, trainer, decode, write_model)
    else:
        from runtime.distributed_channel import DistributedTrainerChannel

        channel = DistributedTrainerChannel(
            shared, long_timeout_group, context.eval_versions, config.minibatches
        )
        monitor = DistributedMonitor(context, channel, trainer, decode, write_model)
    with keep_refreshing(monitor.bar.refresh):
        monitor.run_training(lambda: loop(config, channel, trainer, monitor))
        dist.destroy_process_group()
        monitor.finish_run()


def start_trainer(context: WorkerContext, rank: int) -> "Trainer":
    """Build the trainer within the memory plan, resume it, and on GPUs run a trial micro-batch."""
    import torch

    from runtime.trainer_setup import build_trainer, run_trial_micro_batch

    config, plan = context.config, context.memory_plan
    if config.gpus:
        config = dataclasses.replace(
            config,
            activation_checkpointing=plan.activation_checkpointing,
            reshard_each_pass=plan.reshard_each_pass,
        )
        # Or the allocator's cache could grow into memory that an engine needs later.
        gpu_bytes = torch.cuda.get_device_properties(None).total_memory
        torch.cuda.set_per_process_memory_fraction(plan.trainer_limit_bytes / gpu_bytes)

    report_progress(context, "trainer", rank, "loading the model")
    trainer = build_trainer(context.model_directory, config, context.paths)
    load_checkpoint = checkpoint.load_checkpoint
    if context.node_count > 1:
        from runtime import node_checkpoint, sharded_batch

        sharded_batch.enable_sharded_batches(trainer)
        load_checkpoint = node_checkpoint.load_checkpoint
    if context.start.step:
        newest = checkpoint.list_checkpoints(config.output_directory)[-1]
        load_checkpoint(newest, trainer.get_state())
        trainer.version = context.start.step
    if config.gpus and trainer.version < config.steps:
        phase = "compiling, and running" if config.compile else "running"
        report_progress(context, "trainer", rank, f"{phase} the largest micro-batch")
        run_trial_micro_batch(trainer, placement.get_max_pass_tokens(config), config.max_length)
    return trainer
