"""The channel's endpoints in a job on several nodes, where no token passes through rank 0.

An engine leaves each sample's tensors on its own node, and sends rank 0 a summary of the group.
Rank 0 assigns the samples of a batch to the ranks, and each rank fetches its own. On each node:

    transport = DistributedTransport(..., message_types=MESSAGE_TYPES)
    channel = DistributedChannel(transport, slots, engine_count, world_size, local_workers, origin)
    DistributedRolloutChannel(channel, engine_index, WorkerState(2 * batch_size), queue_bytes)
    DistributedTrainerChannel(channel, gloo_group, pinned_versions, minibatch_count)
"""

import dataclasses
import heapq
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from channel import Channel, IdleTimeTracker, RolloutChannel, StalenessManager, TrainerChannel
from rollout import Group, Sample
from runtime.distributed_transport import DistributedTransport
from runtime.evaluation import RowResult
from runtime.json_collectives import broadcast_json, scatter_json
from runtime.recovery import RecoverableRolloutChannel
from runtime.sample_summary import RemoteGroup, SampleSummary, summarize_group
from runtime.tool_metrics import ToolSample

MESSAGE_TYPES = (RemoteGroup, RowResult)
TENSOR_DTYPES = {
    "prompt": np.int32, "tokens": np.int32, "logps": np.float32, "versions": np.int32,
    "mask": np.bool_, "advantages": np.float64,
}  # fmt: skip
JSON_FIELDS = ("reward", "truncated", "is_scored", "reward_parts", "tool_counts")
PARTS_PER_RANK = 8  # more parts balance the ranks better, and fewer share more prompts

Assignment = dict[int, list[int]]  # a group's index in the batch -> indices of its samples


class DistributedIdleTracker(IdleTimeTracker):
    """A worker also writes each change of its state to node 0's store, in the job's time."""

    def __init__(
        self, transport: DistributedTransport, count: int, local_workers: list[int], origin: float
    ) -> None:
        super().__init__(transport, count)
        self.stores, self.local_workers, self.origin = transport.stores, local_workers, origin
        for worker_index in local_workers:
            self.publish_state(worker_index)

    def set_idle(self, worker_index: int, is_idle: bool) -> None:
        if is_idle != self.is_idle(worker_index):
            super().set_idle(worker_index, is_idle)
            self.publish_state(worker_index)

    def publish_state(self, worker_index: int) -> None:
        is_idle = self.is_idle(worker_index)
        seconds = self.counters[worker_index].value + is_idle * self.origin
        self.stores[0].set(f"idle/{worker_index}", json.dumps([seconds, is_idle]))

    def count_busy_workers(self) -> int:
        """Count those that share this node's cores."""
        return sum(not self.is_idle(worker_index) for worker_index in self.local_workers)

    def get_idle_seconds(self) -> list[float]:
        states = self.stores[0].multi_get([f"idle/{i}" for i in range(len(self.counters))])
        now = time.monotonic() - self.origin
        return [seconds + is_idle * now for seconds, is_idle in map(json.loads, states)]


class DistributedChannel(Channel):
    """`local_workers` are this node's worker indices. `time_origin` is the same instant on every
    node, as this node's time.monotonic() shows it."""

    transport: DistributedTransport

    def __init__(
        self,
        transport: DistributedTransport,
        slots: StalenessManager,
        engine_count: int,
        world_size: int,
        local_workers: list[int],
        time_origin: float,
    ) -> None:
        super().__init__(transport, slots, engine_count, world_size)
        self.time_origin, worker_count = time_origin, engine_count + world_size
        self.idle_tracker = DistributedIdleTracker(
            transport, worker_count, local_workers, time_origin
        )


# ---- From an engine ----


def encode_sample(sample: Sample, transport: DistributedTransport) -> bytes:
    arrays: dict[str, Any] = {
        name: np.array(values, dtype)
        for name, dtype in TENSOR_DTYPES.items()
        if (values := getattr(sample, name)) is not None
    }
    fields = {name: getattr(sample, name) for name in JSON_FIELDS if hasattr(sample, name)}
    arrays["json"] = np.frombuffer(transport.encode_message(fields), np.uint8)
    return safetensors.numpy.save(arrays)


def decode_sample(data: bytes) -> Sample:
    arrays = safetensors.numpy.load(data)
    fields = json.loads(arrays.pop("json").tobytes())
    fields |= {name: array.tolist() for name, array in arrays.items()}
    return (ToolSample if "tool_counts" in fields else Sample)(**fields)


def raise_concurrency_limit(endpoint: RolloutChannel, groups_per_engine_batch: int) -> None:
    """With hundreds of engines, a share of two batches leaves each nearly empty.

    So let it take its share of all that --staleness allows, up to what it generates concurrently.
    """
    slots, engine_count = endpoint.channel.slots, endpoint.channel.engine_count
    share = math.ceil((slots.staleness + 1) * slots.batch_size / engine_count)
    limit = min(share, groups_per_engine_batch, 2 * slots.batch_size)  # the size of a WorkerState
    endpoint.max_concurrent_groups = max(endpoint.max_concurrent_groups, limit)


class DistributedRolloutChannel(RecoverableRolloutChannel):
    channel: DistributedChannel

    def serialize_group(self, group: Group) -> RemoteGroup:
        transport, origin = self.channel.transport, self.channel.time_origin
        remote = RemoteGroup(**{f.name: getattr(group, f.name) for f in dataclasses.fields(Group)})
        remote.samples, remote.summaries = [], summarize_group(group)
        remote.start_time, remote.end_time = group.start_time - origin, group.end_time - origin
        self.check_message_size(len(transport.encode_message(remote)))
        if not group.dropped:
            payloads = [encode_sample(sample, transport) for sample in group.samples]
            remote.handle = transport.put_payloads(payloads)
        return remote


# ---- To the ranks ----


def split_samples(summaries: list[SampleSummary], limit: float) -> Iterator[tuple[int, list[int]]]:
    """Yield the token count and the sample indices of each part of a group."""
    token_count, indices = 0, list[int]()
    for index, summary in enumerate(summaries):
        length = summary.prompt_length + summary.completion_length
        if indices and token_count + length > limit:
            yield token_count, indices
            token_count, indices = 0, []
        token_count += length
        indices.append(index)
    yield token_count, indices


def assign_samples(
    batch: list[list[SampleSummary]], world_size: int, minibatch_count: int
) -> list[Assignment]:
    """Give each rank about as many tokens of each minibatch.

    Groups with equal rewards are balanced separately, since the trainer usually skips them.
    """
    assignments: list[Assignment] = [defaultdict(list) for _ in range(world_size)]
    classes = defaultdict(list)
    for group_index, summaries in enumerate(batch):
        has_equal_rewards = len({summary.reward for summary in summaries}) == 1
        classes[group_index % minibatch_count, has_equal_rewards].append(group_index)
    for group_indices in classes.values():
        total = sum(s.prompt_length + s.completion_length for i in group_indices for s in batch[i])
        limit = total / (world_size * PARTS_PER_RANK)
        parts = [(*part, i) for i in group_indices for part in split_samples(batch[i], limit)]
        loads = [(0, rank) for rank in range(world_size)]  # a heap
        for token_count, sample_indices, group_index in sorted(parts, reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + token_count, rank))
            assignments[rank][group_index] += sample_indices
    return assignments


class DistributedTrainerChannel(TrainerChannel):
    """Its batches have the form that sharded_batch.py describes."""

    channel: DistributedChannel

    def __init__(
        self,
        channel: DistributedChannel,
        process_group: Any = None,
        pinned_versions: Iterable[int] = (),
        minibatch_count: int = 1,
    ) -> None:
        super().__init__(channel, process_group, pinned_versions)
        self.minibatch_count = minibatch_count

    def broadcast_object(self, value: Any) -> Any:
        """Collective. Return rank 0's `value`, or of a batch, which is a list, this rank's part."""
        if isinstance(value, list):
            return self.distribute_batch(value)
        return broadcast_json(value, self.process_group) if self.process_group else value

    def distribute_batch(self, batch: list[RemoteGroup]) -> list[Any]:
        plans = self.plan_batch(batch) if self.rank == 0 else []
        plan = scatter_json(plans, self.process_group) if self.process_group else plans[0]
        groups = batch or [RemoteGroup({}) for _ in range(plan["group_count"])]
        for group_index, handle, rewards, indices in plan["groups"]:
            samples = groups[group_index].samples = [Sample([], reward=r) for r in rewards]
            payloads = self.channel.transport.take_payloads(handle, indices)
            for index, data in zip(indices, payloads, strict=True):
                samples[index] = decode_sample(data)
        if groups and not plan["groups"]:
            groups[0].samples = [Sample([], reward=0.0)]
        for group in batch:  # from the job's time to this host's
            group.start_time += self.channel.time_origin
            group.end_time += self.channel.time_origin
        return groups

    def plan_batch(self, batch: list[RemoteGroup]) -> list[dict[str, Any]]:
        """Return for each rank where its samples are, and the rewards of their whole groups."""
        world_size = self.process_group.size() if self.process_group else 1
        summaries = [group.summaries for group in batch]
        rewards = [[summary.reward for summary in group] for group in summaries]
        return [
            {
                "group_count": len(batch),
                "groups": [(i, batch[i].handle, rewards[i], own) for i, own in assignment.items()],
            }
            for assignment in assign_samples(summaries, world_size, self.minibatch_count)
        ]
