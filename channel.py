"""What passes between the rollout workers and the trainer: groups, weights and the staleness limit.

    RolloutChannel                                       TrainerChannel
      acquire_slot ◄──── StalenessManager
      put_group ───────► message queue ─► replay buffer ─► get_batch
      read_weights ◄──── weight buffer ◄────────────────── publish_weights

The parent process builds one `Channel`, and each child wraps it in one of the two endpoints. Their
logic is written on the `Transport` protocol, which the end of this file implements in shared memory
and runtime/distributed_transport.py between nodes. docs/channel.md uses this file alone.
"""

import asyncio
import contextlib
import fcntl
import io
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor

POLL_SECONDS = 0.002
BUCKET_BYTES = 2**30

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass
class WeightUpdate:
    version: int
    tensors: dict[str, Tensor]
    checksum: int  # of the trainer's tensors, before they were copied


@dataclass
class WeightCheck:
    """The message that an engine sends after each update, before any group of that version."""

    engine_index: int
    version: int
    checksum: int  # of the engine's live weights
    expected_checksum: int
    load_seconds: float
    check_seconds: float


@dataclass
class GroupMessage:
    group_index: int  # a lower index started earlier
    group: Any  # of which the channel reads only `dropped`


class Transport(Protocol):
    """Counters, messages and weights that all processes can access."""

    def create_counter(self, initial_value: float) -> Any:
        """Return an object with a shared numeric `value`. Call it before the workers start."""

    def add_to_counters(self, counters: list[Any], amount: int, limit: float) -> int | None:
        """Return the last one's old value, or add nothing if the first would exceed `limit`."""

    def put_message(self, message: Any) -> bool:
        """Return False, without blocking, if the queue is too full for `message`."""

    def drain_messages(self) -> list[Any]:
        """Remove and return all queued messages, in order. Only one process may call this."""

    def get_weight_version(self) -> int: ...  # the version last written, or -1

    def write_weights(self, weights: NamedTensors, version: int) -> None: ...

    def read_weights(self, engine_index: int) -> AbstractContextManager[WeightUpdate]:
        """Yield the newest update. Its tensors are valid until the context exits."""


def compute_checksum(tensors: Iterable[Tensor]) -> Tensor:
    """Sum the elements' bit patterns, as integers of the same width that wrap around.

    The sum is exact, so it detects a change of one bit. It does not depend on order or on zero
    padding, so it is the same after an engine has fused, transposed or padded its layers.
    """
    sums = []
    for tensor in tensors:
        bits = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int32)
        sums.append(bits.sum(dtype=bits.dtype))
    return torch.stack(sums).sum(dtype=sums[0].dtype)


class StalenessManager:
    """AReaL's Eq. 3: a group may start only while submitted < (version + staleness + 1) * B.

    B is `batch_size`, in groups. This bounds how far generation runs ahead of training, but not the
    age of a slow sample. Discarding old samples would be a hidden length penalty.
    """

    def __init__(
        self, transport: Transport, batch_size: int, staleness: int, steps: int, version: int = 0
    ) -> None:
        self.batch_size, self.staleness, self.steps = batch_size, staleness, steps
        self.transport, self.next_group_index = transport, transport.create_counter(0)
        # Running, queued and trained groups. A resumed run has already trained `version` batches.
        self.submitted_count = transport.create_counter(version * batch_size)

    def get_limit(self, version: int) -> int:  # no group starts for a batch after the last step
        return min(version + self.staleness + 1, self.steps) * self.batch_size

    def get_capacity(self, version: int) -> int:
        return max(0, self.get_limit(version) - self.submitted_count.value)

    def acquire_slot(self, version: int) -> int | None:
        """Return a new group index (0, 1, 2, ... over all engines), or None if no slot is free."""
        counters = [self.submitted_count, self.next_group_index]
        return self.transport.add_to_counters(counters, 1, self.get_limit(version))

    def release_slot(self) -> None:
        """Call this for a dropped group, or the trainer would wait for it indefinitely."""
        self.transport.add_to_counters([self.submitted_count], -1, math.inf)


class IdleTimeTracker:
    """A worker's counter holds its idle seconds, minus the start time of an open idle interval."""

    def __init__(self, transport: Transport, worker_count: int) -> None:
        self.counters = [transport.create_counter(0.0) for _ in range(worker_count)]

    def set_idle(self, worker_index: int, is_idle: bool) -> None:
        if is_idle != self.is_idle(worker_index):
            self.counters[worker_index].value += -time.monotonic() if is_idle else time.monotonic()

    def is_idle(self, worker_index: int) -> bool:
        return self.counters[worker_index].value < 0

    def count_busy_workers(self) -> int:
        return sum(counter.value >= 0 for counter in self.counters)

    def get_idle_seconds(self) -> list[float]:
        values, now = [counter.value for counter in self.counters], time.monotonic()
        return [value + now if value < 0 else value for value in values]


class Channel:
    """The state that all processes share. Worker indices count engines first, then ranks."""

    def __init__(
        self, transport: Transport, slots: StalenessManager, engine_count: int, world_size: int = 1
    ) -> None:
        self.transport, self.slots, self.engine_count = transport, slots, engine_count
        self.idle_tracker = IdleTimeTracker(transport, engine_count + world_size)
        self.stop_flag = transport.create_counter(0)

    def request_stop(self) -> None:
        """Make `get_batch` return no more batches. It takes no lock, so a signal handler may."""
        self.stop_flag.value = 1


class RolloutChannel:
    """The endpoint of one engine."""

    def __init__(self, channel: Channel, engine_index: int) -> None:
        self.channel, self.engine_index = channel, engine_index
        self.loaded_version, self.expected_checksum, self.load_seconds = -1, 0, 0.0
        # Slots are shared by all engines. Without this limit the first to ask would take them all.
        total = min(channel.slots.staleness + 1, 2) * channel.slots.batch_size
        self.max_concurrent_groups = math.ceil(total / channel.engine_count)
        self.running_group_count = 0

    @property
    def has_weight_update(self) -> bool:
        return self.channel.transport.get_weight_version() > self.loaded_version

    @contextlib.contextmanager
    def read_weights(self) -> Iterator[WeightUpdate]:
        start_time = time.monotonic()
        with self.channel.transport.read_weights(self.engine_index) as update:
            yield update
        self.loaded_version, self.expected_checksum = update.version, update.checksum
        self.load_seconds = time.monotonic() - start_time

    async def put_weight_check(self, engine_weights: Iterable[Tensor]) -> None:
        start_time = time.monotonic()
        checksums = int(compute_checksum(engine_weights)), self.expected_checksum
        timings = self.load_seconds, time.monotonic() - start_time
        check = WeightCheck(self.engine_index, self.loaded_version, *checksums, *timings)
        await self.put_message(check)

    def acquire_slot(self) -> int | None:
        """Return the index of a group that may start at the loaded version, or None."""
        if self.loaded_version < 0 or self.running_group_count >= self.max_concurrent_groups:
            return None
        group_index = self.channel.slots.acquire_slot(self.loaded_version)
        self.running_group_count += group_index is not None
        return group_index

    async def put_group(self, group_index: int, group: Any) -> None:
        await self.put_message(GroupMessage(group_index, group))
        self.running_group_count -= 1
        if group.dropped:
            self.channel.slots.release_slot()

    async def put_message(self, message: Any) -> None:
        while not self.channel.transport.put_message(message):
            await asyncio.sleep(0.01)

    def set_idle(self, is_idle: bool) -> None:
        self.channel.idle_tracker.set_idle(self.engine_index, is_idle)


class TrainerChannel:
    """The endpoint of one trainer rank. Only rank 0 reads messages and writes weights.

    With several ranks, `process_group` must be a gloo group with a long timeout, because a batch
    can take longer than NCCL's. A version in `pinned_versions` is not overwritten until engine 0
    has loaded it, so that this engine can evaluate it.
    """

    def __init__(
        self, channel: Channel, process_group: Any = None, pinned_versions: Iterable[int] = ()
    ) -> None:
        self.channel, self.process_group = channel, process_group
        self.rank = dist.get_rank(process_group) if process_group else 0
        self.pinned_versions = set(pinned_versions)
        self.unhandled_messages: list[Any] = []
        self.replay_buffer: list[GroupMessage] = []
        self.version, self.publish_seconds = -1, 0.0  # of the last call to publish_weights

    def get_batch(self, batch_size: int, on_message: Callable[[Any], None]) -> list[Any]:
        """Collective. Return the oldest finished groups, or [] after the last step or a stop.

        While it waits, rank 0 passes every message to `on_message`, dropped groups included.
        """
        if self.version >= self.channel.slots.steps:
            return []
        batch = []
        self.set_idle(True)
        if self.rank == 0:
            self.wait_until(lambda: len(self.replay_buffer) >= batch_size, on_message)
            if not self.channel.stop_flag.value:
                self.replay_buffer.sort(key=lambda message: message.group_index)
                batch = [message.group for message in self.replay_buffer[:batch_size]]
                del self.replay_buffer[:batch_size]
        batch = self.broadcast_object(batch)
        self.set_idle(False)
        return batch

    def publish_weights(self, weights: NamedTensors, version: int) -> None:
        """Collective. Every rank iterates `weights`, since that may gather tensors from shards."""
        if self.version in self.pinned_versions and self.rank == 0:
            self.wait_until(lambda: self.version not in self.pinned_versions)
        self.broadcast_object(None)  # a barrier, so that no rank waits for that in NCCL
        start_time = time.monotonic()
        if self.rank == 0:
            self.channel.transport.write_weights(weights, version)
        else:
            for _ in weights:
                pass
        self.version, self.publish_seconds = version, time.monotonic() - start_time

    def wait_until(
        self, condition: Callable[[], bool], on_message: Callable[[Any], None] | None = None
    ) -> None:
        """Rank 0 only. Drain the queue until `condition` holds or a stop is requested.

        Without `on_message`, messages are kept for the next call that has one.
        """
        while True:
            for message in self.channel.transport.drain_messages():
                self.unhandled_messages.append(message)
                if isinstance(message, GroupMessage) and not message.group.dropped:
                    self.replay_buffer.append(message)
                if isinstance(message, WeightCheck) and message.engine_index == 0:
                    self.pinned_versions.discard(message.version)
            if on_message:
                for message in self.unhandled_messages:
                    on_message(message)
                self.unhandled_messages.clear()
            if condition() or self.channel.stop_flag.value:
                return
            time.sleep(POLL_SECONDS)

    def broadcast_object(self, value: Any) -> Any:
        """Collective. Return rank 0's `value`."""
        values = [value]
        if self.process_group:
            dist.broadcast_object_list(values, src=0, group=self.process_group)
        return values[0]

    def set_idle(self, is_idle: bool) -> None:
        self.channel.idle_tracker.set_idle(self.channel.engine_count + self.rank, is_idle)


# ---- The transport for one machine ----

mp = torch.multiprocessing.get_context("spawn")  # CUDA cannot be used after a fork


class ProcessLock:
    """A lock on a file, which the kernel releases if its holder is killed, unlike `mp.Lock`."""

    def __init__(self, file: Connection | None = None) -> None:
        # A Connection is a file descriptor that can be sent to a child process.
        self.file = file or Connection(os.memfd_create("lock"))
        self.thread_lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Connection]]:
        return ProcessLock, (self.file,)

    def __enter__(self) -> None:
        self.thread_lock.acquire()
        fcntl.lockf(self.file, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        fcntl.lockf(self.file, fcntl.LOCK_UN)
        self.thread_lock.release()


class SharedMemoryTransport:
    """A ring buffer of pickled messages, and one copy of the newest weights.

    `template` is a state dict with `keep_vars=True`, of which only shapes and ties are used. A
    `multiprocessing.Queue` is a pipe, whose writer cannot exit before it is read, and which costs a
    file descriptor for each tensor. With `pin_memory`, GPUs copy the weights without staging.
    """

    def __init__(
        self,
        template: Mapping[str, Tensor],
        dtype: torch.dtype,
        engine_count: int,
        queue_bytes: int = 2**26,
        pin_memory: bool = False,
    ) -> None:
        self.ring = torch.empty(queue_bytes, dtype=torch.uint8).share_memory_()
        self.ring_lock, self.counter_lock = ProcessLock(), ProcessLock()
        # Totals since the start, which never wrap around.
        self.written_bytes, self.read_bytes = self.create_counter(0), self.create_counter(0)

        offsets, element_count = {}, 0
        self.aliases = set(template)  # the further names of a tied tensor, which is stored once
        for name, tensor in template.items():
            if id(tensor) not in offsets:
                self.aliases.remove(name)
                offsets[id(tensor)] = element_count
                element_count += tensor.numel()
        self.layout = {name: (offsets[id(t)], t.shape) for name, t in template.items()}
        self.flat_weights = torch.empty(element_count, dtype=dtype).share_memory_()
        # The writer takes every engine's lock, so engines never wait for each other.
        self.weight_locks = [ProcessLock() for _ in range(engine_count)]
        self.version, self.checksum = self.create_counter(-1), self.create_counter(0)
        self.needs_pinning = pin_memory

    def create_counter(self, initial_value: float) -> Any:
        return mp.RawValue("q" if isinstance(initial_value, int) else "d", initial_value)

    def add_to_counters(self, counters: list[Any], amount: int, limit: float) -> int | None:
        with self.counter_lock:
            if counters[0].value + amount > limit:
                return None
            for counter in counters:
                counter.value += amount
            return counters[-1].value - amount

    def put_message(self, message: Any) -> bool:
        data, ring = pickle.dumps(message), self.ring.numpy().data
        if len(data) > len(ring):
            raise ValueError(f"a message of {len(data)} bytes exceeds queue_bytes={len(ring)}")
        with self.ring_lock:
            if self.written_bytes.value - self.read_bytes.value + len(data) > len(ring):
                return False
            start = self.written_bytes.value % len(ring)
            head, tail = data[: len(ring) - start], data[len(ring) - start :]
            ring[start : start + len(head)], ring[: len(tail)] = head, tail
            self.written_bytes.value += len(data)
        return True

    def drain_messages(self) -> list[Any]:
        ring = self.ring.numpy().data
        with self.ring_lock:
            start = self.read_bytes.value % len(ring)
            byte_count = self.written_bytes.value - self.read_bytes.value
            head = ring[start : start + byte_count]
            stream = io.BytesIO(bytes(head) + bytes(ring[: byte_count - len(head)]))
            self.read_bytes.value += byte_count
        messages = []
        while stream.tell() < byte_count:
            messages.append(pickle.load(stream))
        return messages

    def get_weight_version(self) -> int:
        return self.version.value

    def write_weights(self, weights: NamedTensors, version: int) -> None:
        views, checksums = self.get_weight_views(), []
        with contextlib.ExitStack() as stack:
            for lock in self.weight_locks:
                stack.enter_context(lock)
            for bucket in split_buckets(item for item in weights if item[0] not in self.aliases):
                checksums.append(compute_checksum(tensor for _, tensor in bucket))
                for name, tensor in bucket:
                    views.pop(name).copy_(tensor, non_blocking=True)
            if missing_names := views.keys() - self.aliases:
                raise ValueError(f"version {version} lacks the tensors {sorted(missing_names)}")
            # Reading the checksum synchronizes with the GPU, and so with every copy above.
            self.checksum.value = int(compute_checksum(checksums))
            self.version.value = version

    @contextlib.contextmanager
    def read_weights(self, engine_index: int) -> Iterator[WeightUpdate]:
        tensors = self.get_weight_views()
        with self.weight_locks[engine_index]:
            yield WeightUpdate(self.version.value, tensors, self.checksum.value)

    def get_weight_views(self) -> dict[str, Tensor]:
        flat = self.flat_weights
        if self.needs_pinning:  # once in each process that uses the weights
            status = torch.cuda.cudart().cudaHostRegister(flat.data_ptr(), flat.nbytes, 0)
            torch.cuda.check_error(status)
            self.needs_pinning = False
        return {
            name: flat[offset : offset + shape.numel()].view(shape)
            for name, (offset, shape) in self.layout.items()
        }


def split_buckets(weights: NamedTensors) -> Iterator[list[tuple[str, Tensor]]]:
    """Kernels and copies are issued one bucket at a time. On a GPU that is shared with an engine,
    each switch from a copy to a kernel waits for the end of the engine's time slice."""
    bucket, byte_count = [], 0
    for name, tensor in weights:
        bucket.append((name, tensor))
        byte_count += tensor.nbytes
        if byte_count >= BUCKET_BYTES:
            yield bucket
            bucket, byte_count = [], 0
    if bucket:
        yield bucket
