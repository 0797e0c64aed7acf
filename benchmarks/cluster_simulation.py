"""SIMULATED: asynchronous against synchronous RL, on 8 to 512 devices. No GPU is involved.

Engines and trainer advance a simulated clock by the costs that benchmarks/cluster_costs.py assumes.
The real channel decides which groups start and which are trained on. Its real time per step, which
benchmarks/coordination.py measures, is added to that clock unscaled. docs/scaling.md has the table.

    python -m benchmarks.cluster_simulation
    python -m benchmarks.cluster_simulation --models 1.5B --devices 128
"""

import asyncio
import heapq
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import tyro
from tqdm import tqdm

from benchmarks import cluster_costs
from benchmarks.cluster_costs import Costs, TimedEngine, get_generation_seconds, sample_lengths
from benchmarks.coordination import WEIGHTS, Coordination, measure_coordination
from channel import Channel, RolloutChannel, SharedMemoryTransport, StalenessManager, TrainerChannel
from runtime import reporting
from runtime.distributed_channel import raise_concurrency_limit
from runtime.distributed_transport import DistributedTransport, start_store

WARM_UP_STEPS = 12  # more than the staleness limit, so that the replay buffer has settled
PAPER_RESULTS = {  # Table 1: synchronous and asynchronous seconds per step
    ("1.5B", 128): (590.4, 213.1),
    ("7B", 192): (830.9, 365.8),
    ("32B", 384): (3066.0, 1866.0),
}


@dataclass
class Cluster:
    costs: Costs
    engine_count: int
    world_size: int
    batch_size: int
    staleness: int = cluster_costs.STALENESS
    get_lengths: Callable[[int], list[int]] = sample_lengths  # of a group, by its index

    @property
    def device_count(self) -> int:
        return self.engine_count * self.costs.tensor_parallel_size + self.world_size

    @property
    def is_one_node(self) -> bool:
        return self.device_count <= cluster_costs.DEVICES_PER_NODE


@dataclass
class Throughput:
    step_seconds: float
    tokens_per_second: float  # generated tokens that were trained on, as in the paper
    trainer_idle: float = 0.0  # the share of the time in which it waited for groups


@dataclass
class SimulatedGroup:
    lengths: list[int]
    unfinished_count: int
    dropped: None = None


class RolloutWorker:
    def __init__(self, cluster: Cluster, endpoint: RolloutChannel, token_seconds: float) -> None:
        self.cluster, self.endpoint, self.token_seconds = cluster, endpoint, token_seconds
        self.engine = TimedEngine(cluster.costs)
        self.groups: dict[int, SimulatedGroup] = {}

    async def run_until(self, time: float) -> bool:
        """Decode, then act as async_ppo.run_rollout_loop does. Return whether a group was sent."""
        engine, endpoint, has_sent_group = self.engine, self.endpoint, False
        for index in engine.decode_until(time):
            group = self.groups[index]
            group.unfinished_count -= 1
            if not group.unfinished_count:
                await endpoint.put_group(index, self.groups.pop(index))
                engine.time += self.token_seconds * sum(group.lengths)
                has_sent_group = True
        if endpoint.has_weight_update:
            with endpoint.read_weights():
                engine.load_weights()
        while (group_index := endpoint.acquire_slot()) is not None:
            lengths = self.cluster.get_lengths(group_index)
            self.groups[group_index] = SimulatedGroup(lengths, len(lengths))
            engine.waiting.extend((group_index, length) for length in lengths)
        engine.schedule_requests()
        return has_sent_group


async def simulate_asynchronous(
    cluster: Cluster, coordination: Coordination, step_count: int
) -> Throughput:
    engine_count, batch_size, costs = cluster.engine_count, cluster.batch_size, cluster.costs
    transport: Any
    if cluster.is_one_node:
        transport = SharedMemoryTransport(WEIGHTS, torch.float32, engine_count)
    else:
        server, address = start_store("127.0.0.1")
        transport = DistributedTransport(
            [address], 0, [0] * engine_count, WEIGHTS, torch.float32, message_types=[SimulatedGroup]
        )
    # Without a last step, generation does not wind down within the measured ones.
    slots = StalenessManager(transport, batch_size, cluster.staleness, steps=10**9)
    channel = Channel(transport, slots, engine_count, cluster.world_size)
    trainer, generator = TrainerChannel(channel), random.Random(0)
    workers = [
        RolloutWorker(cluster, RolloutChannel(channel, index), coordination.engine_token_seconds)
        for index in range(engine_count)
    ]
    if not cluster.is_one_node:  # as the job does
        for worker in workers:
            group_count = cluster_costs.MAX_BATCH // cluster_costs.SAMPLES_PER_PROMPT
            raise_concurrency_limit(worker.endpoint, group_count)
    events: list[tuple[float, int]] = []  # a heap: when each engine next ends a completion

    async def run_worker(index: int, time: float) -> None:
        if await workers[index].run_until(time):
            trainer.wait_until(lambda: True)  # drains the queue once
        heapq.heappush(events, (workers[index].engine.get_next_end_time(), index))

    now, start_time, token_count, idle_seconds = 0.0, 0.0, 0, 0.0
    for version in range(WARM_UP_STEPS + step_count):
        if version == WARM_UP_STEPS:
            start_time, token_count, idle_seconds = now, 0, 0.0
        trainer.publish_weights(WEIGHTS.items(), version)
        events.clear()
        for index in generator.sample(range(engine_count), engine_count):  # they race for slots
            await run_worker(index, now)

        publish_time = now
        while len(trainer.replay_buffer) < batch_size:
            now, index = heapq.heappop(events)
            await run_worker(index, now)
        idle_seconds += now - publish_time

        batch = trainer.get_batch(batch_size, on_message=lambda message: None)
        lengths = [length for group in batch for length in group.lengths]
        token_count += sum(lengths)
        now += costs.get_training_seconds(lengths, cluster.world_size, has_proximal_pass=True)
        now += coordination.cpu_seconds + costs.publish_seconds
        while events[0][0] <= now:
            time, index = heapq.heappop(events)
            await run_worker(index, time)
    seconds = now - start_time
    return Throughput(seconds / step_count, token_count / seconds, idle_seconds / seconds)


def simulate_synchronous(cluster: Cluster, step_count: int) -> Throughput:
    """All devices generate a batch, and then all train on it.

    Moving weights, freeing memory and coordination cost it nothing, and it has no proximal pass.
    """
    costs, batch_size, seconds, token_count = cluster.costs, cluster.batch_size, 0.0, 0
    engine_count = cluster.device_count // costs.tensor_parallel_size
    for step in range(WARM_UP_STEPS, WARM_UP_STEPS + step_count):
        group_indices = range(step * batch_size, (step + 1) * batch_size)
        lengths = [length for index in group_indices for length in cluster.get_lengths(index)]
        shares = (lengths[index::engine_count] for index in range(engine_count))
        seconds += max(get_generation_seconds(costs, share) for share in shares)
        seconds += costs.get_training_seconds(lengths, cluster.device_count, False)
        token_count += sum(lengths)
    return Throughput(seconds / step_count, token_count / seconds)


def compare_systems(cluster: Cluster, step_count: int) -> tuple[list[float], dict[str, str]]:
    """Return the tokens per second and device of both systems, and the table's cells."""
    coordination = measure_coordination(
        cluster.engine_count, cluster.world_size, cluster.batch_size, cluster.is_one_node
    )
    ours = asyncio.run(simulate_asynchronous(cluster, coordination, step_count))
    baseline = simulate_synchronous(cluster, step_count)
    engine_share = coordination.engine_token_seconds * ours.tokens_per_second / cluster.engine_count
    return [result.tokens_per_second / cluster.device_count for result in (ours, baseline)], {
        "generate + train": f"{cluster.device_count - cluster.world_size} + {cluster.world_size}",
        "s/step": f"{ours.step_seconds:.0f}",
        "k tokens/s": f"{ours.tokens_per_second / 1000:.0f}",
        "synchronous": f"{baseline.tokens_per_second / 1000:.0f}",
        "ratio": f"{ours.tokens_per_second / baseline.tokens_per_second:.2f}",
        "trainer idle": f"{ours.trainer_idle:.0%}",
        "weights": f"{cluster.costs.publish_seconds / ours.step_seconds:.1%}",
        "coordination": f"{coordination.cpu_seconds / ours.step_seconds:.2%}",
        "its CPU s": f"{coordination.cpu_seconds:.2f}",
        "its wall s": f"{coordination.wall_seconds:.1f}",
        "in engines": f"{engine_share:.2%}",
    }


def main(
    models: tuple[Literal["1.5B", "7B", "32B"], ...] = ("1.5B", "7B", "32B"),
    devices: tuple[int, ...] = (),
    steps: int = 24,
) -> None:
    """By default each model runs on 8, 64 and 512 devices, and on as many as in the paper."""
    if steps < 1 or any(count < 1 or count % cluster_costs.DEVICES_PER_NODE for count in devices):
        raise SystemExit("error: --steps must be positive, and --devices positive multiples of 8")
    table: list[dict[str, Any]] = []
    for name in models:
        model, first_rates = cluster_costs.MODELS[name], list[float]()
        paper_counts = [count for paper_name, count in PAPER_RESULTS if paper_name == name]
        for device_count in tqdm(sorted(devices or [8, 64, 512, *paper_counts]), name):
            table.append(row := {"model": name, "devices": device_count})
            if not (split := cluster_costs.split_devices(model, device_count)):
                row["generate + train"] = "does not fit"
                continue
            batch_size = min(
                cluster_costs.MAX_PROMPTS_PER_STEP, cluster_costs.PROMPTS_PER_DEVICE * device_count
            )
            cluster = Cluster(Costs.from_model(model, device_count), *split, batch_size)
            rates, cells = compare_systems(cluster, steps)
            first_rates = first_rates or rates  # on the fewest devices
            row |= cells | {
                "efficiency": f"{rates[0] / first_rates[0]:.0%}",
                "synchronous efficiency": f"{rates[1] / first_rates[1]:.0%}",
            }
            if seconds := PAPER_RESULTS.get((name, device_count)):
                row["paper's s/step, ratio"] = f"{seconds[1]:.0f}, {seconds[0] / seconds[1]:.2f}"
    print("SIMULATED, except for the seconds of coordination and the paper's column")
    reporting.print_table(table)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
