"""A rollout worker's endpoint, which records the groups that it holds for a replacement worker.

A replacement generates those groups again, under the same indices. They keep their slots and start
at a version that is no older, so Eq. 3 still holds, and no row is skipped or trained on twice.
"""

import multiprocessing
import pickle
import reprlib
from typing import TYPE_CHECKING, Any

from channel import Channel, RolloutChannel
from runtime.data_loading import Row

if TYPE_CHECKING:
    from rollout import Group

FREE = -1
UNCERTAIN = -2  # during the moment in which a slot or a group changes hands
MAX_VALUE_LENGTH = 20_000  # characters of one column, in the logs
MESSAGE_HEADER_BYTES = 256


class WorkerState:
    """Shared by the launcher and each process that runs as one rollout worker."""

    def __init__(self, max_group_count: int) -> None:
        self.group_indices = multiprocessing.RawArray("q", [FREE] * max_group_count)
        self.heartbeat_count = multiprocessing.RawValue("q", 0)  # 0 until it has started
        self.status = multiprocessing.RawArray("c", 512)  # what it is running, as text

    @property
    def is_recoverable(self) -> bool:
        return UNCERTAIN not in self.group_indices


class Pickled:
    """Unpickles as `value`, which is serialized here, so that its size and any error are known."""

    def __init__(self, value: Any, dropped: str | None = None) -> None:
        self.data, self.dropped = pickle.dumps(value), dropped

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self.data,)


def abbreviate_value(value: Any, depth: int = 6) -> Any:
    """Return `value` in JSON's types, with long texts and lists cut and marked."""
    if isinstance(value, str) and len(value) > MAX_VALUE_LENGTH:
        return f"{value[:MAX_VALUE_LENGTH]}... ({len(value):,} characters)"
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, dict) and depth and len(value) <= 100:
        return {str(key): abbreviate_value(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        items = [abbreviate_value(item, depth - 1) for item in value[:100]]
        return items + [f"... ({len(value):,} items)"] * (len(value) > 100)
    is_large = isinstance(value, dict | list | tuple | bytes)
    return reprlib.repr(value) if is_large else str(value)[:MAX_VALUE_LENGTH]


def abbreviate_row(row: Row) -> Row:
    """The trainer needs a row only for the logs, and a column may be larger than the queue."""
    abbreviated = {name: abbreviate_value(value) for name, value in row.items()}
    if len(pickle.dumps(abbreviated)) > 5 * MAX_VALUE_LENGTH:
        return {name: abbreviate_value(value, depth=0) for name, value in row.items()}
    return abbreviated


class RecoverableRolloutChannel(RolloutChannel):
    def __init__(
        self, channel: Channel, engine_index: int, state: WorkerState, queue_bytes: int
    ) -> None:
        super().__init__(channel, engine_index)
        self.state, self.max_message_bytes = state, queue_bytes - MESSAGE_HEADER_BYTES
        entries = list(enumerate(state.group_indices))
        self.entry_by_group_index = {index: entry for entry, index in entries if index != FREE}
        self.free_entries = [entry for entry, index in entries if index == FREE]
        self.inherited_indices = sorted(self.entry_by_group_index, reverse=True)

    def acquire_slot(self) -> int | None:
        if self.inherited_indices and self.loaded_version >= 0:
            self.running_group_count += 1
            return self.inherited_indices.pop()
        is_full = self.running_group_count >= self.max_concurrent_groups
        if is_full or not self.channel.slots.get_capacity(self.loaded_version):
            return None  # the usual case, which must not mark an entry as uncertain
        entry = self.free_entries[-1]
        self.state.group_indices[entry] = UNCERTAIN
        group_index = super().acquire_slot()
        self.state.group_indices[entry] = FREE if group_index is None else group_index
        if group_index is not None:
            self.entry_by_group_index[group_index] = self.free_entries.pop()
        return group_index

    async def put_group(self, group_index: int, group: "Group") -> None:
        group.row, group.error = abbreviate_row(group.row), group.error[-MAX_VALUE_LENGTH:]
        try:
            serialized = self.serialize_group(group)
        except Exception as error:  # a workflow can attach anything to a sample
            group = type(group)(group.row, dropped="failed")
            group.error = f"the group cannot be sent to the trainer: {error}"
            serialized = self.serialize_group(group)
        entry = self.entry_by_group_index.pop(group_index)
        self.state.group_indices[entry] = UNCERTAIN
        await super().put_group(group_index, serialized)
        self.state.group_indices[entry] = FREE
        self.free_entries.append(entry)

    def serialize_group(self, group: "Group") -> Any:
        """Return what the transport is given for `group`, or raise if it could not send that."""
        pickled = Pickled(group, group.dropped)
        self.check_message_size(len(pickled.data))
        return pickled

    def check_message_size(self, size: int) -> None:
        if size > self.max_message_bytes:
            raise ValueError(f"it has {size:,} bytes, and the queue {self.max_message_bytes:,}")

    def set_idle(self, is_idle: bool) -> None:
        self.state.heartbeat_count.value += 1
        super().set_idle(is_idle)
