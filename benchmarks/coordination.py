"""Measure the real time between two training steps, for benchmarks/cluster_simulation.py.

The training loop, the monitor, the channel's endpoints and the transport are the real ones, over
loopback. This process is rank 0, serves node 0's store, and sends the engines' groups during each
step. The other ranks are threads of a second process, and a third holds the payloads. A step
computes nothing, and the weights are one number.
"""

import asyncio
import datetime
import functools
import io
import itertools
import math
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import async_ppo
from benchmarks import cluster_costs
from channel import Channel, SharedMemoryTransport, StalenessManager, TrainerChannel
from rollout import Group, Sample, decode_completion
from runtime import distributed_channel, placement, processes
from runtime.config import Config
from runtime.distributed_transport import Address, DistributedTransport, start_store
from runtime.monitor import DistributedMonitor, Monitor
from runtime.recovery import RecoverableRolloutChannel, WorkerState
from runtime.worker_context import WorkerContext

STEP_COUNT = 3  # the intervals between them are timed
TIMEOUT = datetime.timedelta(minutes=5)  # of a collective, in case a thread has failed
VOCAB_SIZE = 152_064
WEIGHTS = {"w": torch.zeros(1)}


@dataclass
class Coordination:
    cpu_seconds: float = 0.0  # per step: all of rank 0's, plus the mean of the other ranks'
    wall_seconds: float = 0.0  # per step. An upper bound, since the other ranks share one core
    engine_token_seconds: float = 0.0  # of CPU time, per token that an engine sends


def measure_coordination(
    engine_count: int, world_size: int, batch_size: int, is_one_node: bool
) -> Coordination:
    lengths = list(map(cluster_costs.sample_lengths, range(batch_size)))
    if is_one_node:  # every rank receives the whole batch, concurrently, so one represents all
        return measure_steps(engine_count, 2, lengths, Config.log_groups, is_one_node)
    # One process cannot hold the samples of every rank. So first all ranks take part, and only the
    # logged groups have their real lengths; then one rank takes its share at the real lengths.
    short_lengths = [[1] * len(group) for group in lengths]
    short_lengths[: Config.log_groups] = lengths[: Config.log_groups]
    all_ranks = measure_steps(engine_count, world_size, short_lengths, Config.log_groups, False)
    one_rank = measure_steps(1, 1, lengths[: math.ceil(batch_size / world_size)], 0, False)
    return Coordination(
        all_ranks.cpu_seconds + one_rank.cpu_seconds,
        all_ranks.wall_seconds + one_rank.wall_seconds,
        one_rank.engine_token_seconds,
    )


def measure_steps(
    engine_count: int, world_size: int, lengths: list[list[int]], log_groups: int, is_one_node: bool
) -> Coordination:
    """`lengths` has those of each group's completions, in every step."""
    # With lazy connections, the threads need a socket only for each pair that communicates.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_GLOO_LAZY_INIT="1")
    processes.start_fork_server()
    with ExitStack() as stack:
        children = []

        def start_child(function: Callable[..., None], *args: Any) -> None:
            child = processes.start_process(function.__name__, function, *args, method="forkserver")
            stack.callback(processes.kill_process_group, child)
            children.append(psutil.Process(child.pid))

        config = Config(
            out=stack.enter_context(tempfile.TemporaryDirectory()), steps=STEP_COUNT, staleness=1,
            prompts_per_step=len(lengths), samples_per_prompt=cluster_costs.SAMPLES_PER_PROMPT,
            max_new_tokens=cluster_costs.MAX_NEW_TOKENS, minibatches=cluster_costs.MINIBATCH_COUNT,
            log_groups=log_groups, save_minutes=math.inf,
        )  # fmt: skip
        addresses = []
        if not is_one_node:
            server, address = start_store("127.0.0.1")  # it serves while it is referenced
            reader, writer = multiprocessing.Pipe()
            start_child(serve_store, writer)
            addresses = [address, *[reader.recv()] * 2]
        first_node, engine_node, rank_node = build_contexts(
            config, engine_count, world_size, addresses
        )
        start_child(run_other_ranks, rank_node)
        engines = Engines(engine_node, lengths)
        first_node.channel.transport.write_weights(WEIGHTS.items(), 0)
        asyncio.run(engines.send_batch())
        result = Coordination()

        def add_clocks(sign: float) -> None:
            other_seconds = sum(sum(child.cpu_times()[:2]) for child in children)
            cpu_seconds = time.process_time() + other_seconds / max(1, world_size - 1)
            result.cpu_seconds += sign * cpu_seconds / (STEP_COUNT - 1)
            result.wall_seconds += sign * time.monotonic() / (STEP_COUNT - 1)

        def run_untimed_step(step: int) -> None:
            if step > 1:
                add_clocks(1)
            if step < STEP_COUNT:
                asyncio.run(engines.send_batch())
                add_clocks(-1)

        with redirect_stderr(io.StringIO()):  # the monitor's progress bar
            run_rank(first_node, 0, build_decode(), run_untimed_step)
    result.engine_token_seconds = engines.cpu_seconds / (STEP_COUNT * sum(map(sum, lengths)))
    return result


def serve_store(writer: Connection) -> None:
    server, address = start_store("127.0.0.1")
    writer.send(address)
    signal.pause()


def build_contexts(
    config: Config, engine_count: int, world_size: int, addresses: Sequence[Address]
) -> list[WorkerContext]:
    """Return those of rank 0, the engines and the other ranks, which are three nodes or one."""
    queue_bytes, now = placement.get_queue_bytes(config), time.monotonic()
    limits = config.prompts_per_step, config.staleness, config.steps

    def build_node_channel(node_rank: int) -> Channel:
        transport = DistributedTransport(
            addresses, node_rank, [1] * engine_count, WEIGHTS, torch.float32, queue_bytes,
            distributed_channel.MESSAGE_TYPES,
        )  # fmt: skip
        worker_nodes = [1] * engine_count + [0] + [2] * (world_size - 1)
        workers = [index for index, node in enumerate(worker_nodes) if node == node_rank]
        return distributed_channel.DistributedChannel(
            transport, StalenessManager(transport, *limits), engine_count, world_size, workers, now
        )

    if addresses:
        channels = list(map(build_node_channel, range(3)))
    else:
        local = SharedMemoryTransport(WEIGHTS, torch.float32, engine_count, queue_bytes)
        channels = [Channel(local, StalenessManager(local, *limits), engine_count, world_size)] * 3
    return [WorkerContext(config, channel, now, world_size=world_size) for channel in channels]


class Engines:
    """The endpoints of all engines, which send synthetic groups without generating them."""

    def __init__(self, context: WorkerContext, lengths: list[list[int]]) -> None:
        channel: Any = context.channel
        endpoint_class = RecoverableRolloutChannel
        if isinstance(channel.transport, DistributedTransport):
            endpoint_class = distributed_channel.DistributedRolloutChannel
            threading.Thread(target=receive_versions, args=[channel.transport], daemon=True).start()
        queue_bytes = placement.get_queue_bytes(context.config)
        self.endpoints = [
            endpoint_class(channel, index, WorkerState(2 * len(lengths)), queue_bytes)
            for index in range(channel.engine_count)
        ]
        self.lengths, self.generator, self.cpu_seconds = lengths, random.Random(0), 0.0
        self.tokens = self.generator.choices(range(VOCAB_SIZE), k=cluster_costs.MAX_NEW_TOKENS)

    def make_sample(self, length: int, version: int) -> Sample:
        prompt, tokens = self.tokens[: cluster_costs.PROMPT_TOKENS], self.tokens[:length]
        lists = [-0.123456789] * length, [version] * length, [True] * length
        return Sample(prompt, tokens, *lists, reward=self.generator.choice([0.0, 1.0]))

    async def send_batch(self) -> None:
        for endpoint in self.endpoints:
            with endpoint.read_weights() as update:
                await endpoint.put_weight_check(update.tensors.values())
        for endpoint, lengths in zip(itertools.cycle(self.endpoints), self.lengths):
            samples = [self.make_sample(length, endpoint.loaded_version) for length in lengths]
            group = Group({"prompt": "word " * cluster_costs.PROMPT_TOKENS, "answer": "1"}, samples)
            group.reward_parts = [{"": sample.reward} for sample in samples]
            group.end_time, start_time = time.monotonic(), time.process_time()
            group_index = endpoint.acquire_slot()
            assert group_index is not None
            await endpoint.put_group(group_index, group)
            self.cpu_seconds += time.process_time() - start_time


def receive_versions(transport: DistributedTransport) -> None:
    while transport.get_weight_version() < STEP_COUNT:
        transport.receive_weights()


@functools.cache
def build_decode() -> Callable[..., str]:
    """Return a real tokenizer's `decode`, over synthetic words of about 4 characters."""
    words = models.WordLevel({f"{token:x}": token for token in range(VOCAB_SIZE)}, unk_token="0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    return lambda tokens, is_prompt=False: decode_completion(tokenizer, frozenset(), tokens)


class IdleTrainer:
    """Its step synchronizes the ranks, as FSDP would, and calls `on_step`."""

    version, loss_error = 0, None

    def __init__(self, process_group: Any, on_step: Callable[[int], None]) -> None:
        self.process_group, self.on_step = process_group, on_step

    def step(self, groups: list[list[Sample]]) -> dict[str, Any]:
        self.version += 1
        self.sample_advantages = [0.0] * sum(map(len, groups))
        self.process_group.barrier().wait()
        self.on_step(self.version)
        self.process_group.barrier().wait()
        return {"logp_gap": None, "fresh_tokens": 0, "grad_norm": 1.0}

    def get_state(self) -> dict[str, Any]:
        return {}

    def weights(self) -> Any:
        return WEIGHTS.items()


def run_rank(
    context: WorkerContext, rank: int, decode: Callable[..., str], on_step: Callable[[int], None]
) -> None:
    config, channel = context.config, context.channel
    store = dist.FileStore(str(config.output_directory / ".rendezvous"), -1)
    with ExitStack() as stack:
        endpoint: TrainerChannel
        if isinstance(channel, distributed_channel.DistributedChannel):
            endpoint = distributed_channel.DistributedTrainerChannel(
                channel, minibatch_count=config.minibatches
            )
            # A process has only one default group, so a thread cannot use `init_process_group`.
            endpoint.process_group = dist.ProcessGroupGloo(store, rank, context.world_size, TIMEOUT)
            endpoint.rank = rank
            monitor_class: type[Monitor] = DistributedMonitor
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=context.world_size)
            stack.callback(dist.destroy_process_group)
            endpoint, monitor_class = TrainerChannel(channel, dist.group.WORLD), Monitor
        trainer: Any = IdleTrainer(endpoint.process_group, on_step)
        monitor = monitor_class(context, endpoint, trainer, decode, lambda *_: None)
        async_ppo.run_training_loop(config, endpoint, trainer, monitor)
        monitor.bar.close()
        if monitor.error:
            raise RuntimeError(monitor.error)
        endpoint.process_group.barrier().wait()  # no rank may close its sockets earlier


def run_other_ranks(context: WorkerContext) -> None:
    decode = build_decode()
    for rank in range(1, context.world_size):
        threading.Thread(target=run_rank, args=(context, rank, decode, lambda step: None)).start()
    signal.pause()
