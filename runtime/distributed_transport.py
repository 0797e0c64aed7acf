"""The channel's transport between nodes, on torch.distributed. Nothing in it is a pickle.

    counters, messages   in node 0's TCPStore. A message is JSON
    payloads             in the TCPStore of the node that wrote them, until one reader takes them
    weights              broadcast in buckets to one receiver on each node that has engines, which
                         writes them to that node's `SharedMemoryTransport`

Each node builds the same objects in the same order, and passes them to its own processes:

    server, address = start_store("10.0.0.2")  # then exchange the addresses, by node rank
    transport = DistributedTransport(addresses, node_rank, engine_nodes, template, dtype)
    channel = Channel(transport, StalenessManager(transport, ...), len(engine_nodes), world_size)

Trainer rank 0 runs on node 0. Each other node in `engine_nodes` runs `transport.receive_weights()`
in a loop, in a process or thread of its own. distributed_channel.py has the job's endpoints.
"""

import dataclasses
import datetime
import json
import math
import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from channel import (
    GroupMessage,
    NamedTensors,
    SharedMemoryTransport,
    WeightCheck,
    WeightUpdate,
    compute_checksum,
    split_buckets,
)
from runtime.json_collectives import broadcast_json

COUNTER_CACHE_SECONDS = 0.1
MAX_REQUEST_BYTES = 2**22  # a TCPStore rejects a value of over 8 MiB
# The launcher detects a dead node. A live one may be silent for as long as a step takes.
TIMEOUT = datetime.timedelta(days=20)
TYPE_KEY = "\0type"

Address = tuple[str, int]  # an IPv4 address and a port


def start_store(host: str) -> tuple[dist.TCPStore, Address]:
    """Serve a store while the result is referenced. By itself it would bind every interface."""
    listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    options: Any = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore(host, port, is_master=True, **options), (host, port)


def connect_client(address: Address) -> dist.TCPStore:
    store = dist.TCPStore(*address)
    store.set_timeout(TIMEOUT)
    return store


class StoreClients:
    """Each process connects to a node's store when it first needs that one."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self.addresses = addresses
        self.clients: dict[tuple[int, int], dist.TCPStore] = {}

    def __reduce__(self) -> tuple[type, tuple[Sequence[Address]]]:
        return StoreClients, (self.addresses,)

    def __getitem__(self, node_rank: int) -> Any:
        key = os.getpid(), node_rank  # a forked process must not use its parent's socket
        if key not in self.clients:
            self.clients[key] = connect_client(self.addresses[node_rank])
        return self.clients[key]


class StoreCounter:
    """An integer in node 0's store. Reads are cached, since engines poll after every token."""

    def __init__(self, stores: StoreClients, key: str, initial_value: int) -> None:
        self.stores, self.key, self.initial_value = stores, key, initial_value
        self.cached_value, self.read_time = initial_value, -math.inf

    def add_amount(self, amount: int) -> int:
        value = self.initial_value + self.stores[0].add(self.key, amount)
        self.cached_value, self.read_time = value, time.monotonic()
        return value

    @property
    def value(self) -> int:
        is_expired = time.monotonic() - self.read_time > COUNTER_CACHE_SECONDS
        return self.add_amount(0) if is_expired else self.cached_value

    @value.setter
    def value(self, value: int) -> None:
        self.stores[0].set(self.key, str(value - self.initial_value))
        self.add_amount(0)


class DistributedTransport:
    """`engine_nodes` has the node rank of each engine. Weights move between `device`s.

    A message holds JSON's types, and the channel's dataclasses or those in `message_types`.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        node_rank: int,
        engine_nodes: Sequence[int],
        template: Mapping[str, Tensor],
        dtype: torch.dtype,
        queue_bytes: int = 2**26,
        message_types: Iterable[type] = (),
        device: str = "cpu",
    ) -> None:
        self.stores, self.node_rank = StoreClients(addresses), node_rank
        self.dtype, self.device, self.queue_bytes = dtype, device, queue_bytes
        self.message_types = {t.__name__: t for t in (GroupMessage, WeightCheck, *message_types)}
        self.counter_count = 0
        self.local_engines = [i for i, node in enumerate(engine_nodes) if node == node_rank]
        self.weight_nodes = sorted({0, *engine_nodes})
        self.weight_groups: tuple[Any, Any] | None = None
        if not self.local_engines:  # keep the names and the ties, but allocate nothing
            empty_tensors = {id(tensor): torch.empty(0) for tensor in template.values()}
            template = {name: empty_tensors[id(tensor)] for name, tensor in template.items()}
        pin_memory = device == "cuda" and bool(self.local_engines)
        self.local = SharedMemoryTransport(template, dtype, len(self.local_engines), 1, pin_memory)

    def connect_store(self, prefix: str) -> dist.Store:
        """Return a part of node 0's store for a process group, whose waits block no other call."""
        return dist.PrefixStore(prefix, connect_client(self.stores.addresses[0]))

    # ---- Counters ----

    def create_counter(self, initial_value: float) -> Any:
        """A float counter holds readings of this host's clock, so it stays on this node."""
        if isinstance(initial_value, float):
            return self.local.create_counter(initial_value)
        self.counter_count += 1
        return StoreCounter(self.stores, f"counter/{self.counter_count}", initial_value)

    def add_to_counters(self, counters: list[Any], amount: int, limit: float) -> int | None:
        """Hundreds of engines would queue for a lock, so one that exceeds `limit` takes it back."""
        first, *others = counters
        if first.value + amount > limit:
            return None
        if (value := first.add_amount(amount)) > limit:
            first.add_amount(-amount)
            return None
        for counter in others:
            value = counter.add_amount(amount)
        return value - amount

    # ---- Messages ----

    def encode_message(self, message: Any) -> bytes:
        def encode_object(value: Any) -> Any:
            if hasattr(value, "tolist"):  # such as a numpy scalar from a user's workflow
                return value.tolist()
            if (name := type(value).__name__) not in self.message_types:
                raise TypeError(f"a value of type {name} cannot be sent to another node")
            fields = dataclasses.fields(value)
            return {TYPE_KEY: name} | {field.name: getattr(value, field.name) for field in fields}

        return json.dumps(message, default=encode_object).encode()

    def decode_message(self, data: bytes) -> Any:
        def decode_object(fields: dict[str, Any]) -> Any:
            name = fields.pop(TYPE_KEY, None)
            return self.message_types[name](**fields) if name else fields

        return json.loads(data, object_hook=decode_object)

    def put_message(self, message: Any) -> bool:
        data, store = self.encode_message(message), self.stores[0]
        if len(data) > self.queue_bytes:
            raise ValueError(
                f"a message of {len(data)} bytes exceeds queue_bytes={self.queue_bytes}"
            )
        if store.add("queued_bytes", len(data)) > self.queue_bytes:
            store.add("queued_bytes", -len(data))
            return False
        if len(data) > MAX_REQUEST_BYTES:  # no JSON text starts with @
            data = b"@" + self.put_payloads([data]).encode()
        store.queue_push("messages", data)
        store.queue_len("messages")  # a push has no reply, so this confirms it
        return True

    def drain_messages(self) -> list[Any]:
        store, entries = self.stores[0], list[bytes]()
        for _ in range(store.queue_len("messages")):
            data = store.queue_pop("messages")
            entries += self.take_payloads(data[1:].decode(), [0]) if data[:1] == b"@" else [data]
        if entries:
            store.add("queued_bytes", -sum(map(len, entries)))
        return list(map(self.decode_message, entries))

    def put_payloads(self, payloads: Sequence[bytes]) -> str:
        """Keep `payloads` on this node, and return the handle with which any node can take them."""
        store, handle = self.stores[self.node_rank], f"{self.node_rank}/{secrets.token_hex(8)}"
        for index, data in enumerate(payloads):
            for start in range(0, len(data), MAX_REQUEST_BYTES):
                store.append(f"{handle}/{index}", data[start : start + MAX_REQUEST_BYTES])
        store.num_keys()  # an append has no reply, so this confirms them all
        return handle

    def take_payloads(self, handle: str, indices: Iterable[int]) -> list[bytes]:
        store = self.stores[int(handle.partition("/")[0])]
        payloads = store.multi_get(keys := [f"{handle}/{index}" for index in indices])
        for key in keys:
            store.delete_key(key)
        return payloads

    # ---- Weights ----

    def get_weight_version(self) -> int:
        return self.local.get_weight_version()

    def read_weights(self, engine_index: int) -> AbstractContextManager[WeightUpdate]:
        return self.local.read_weights(self.local_engines.index(engine_index))

    def join_weight_groups(self) -> tuple[Any, Any]:
        """Return the groups for headers and for buckets.

        A receiver waits for a header in gloo, because waiting in NCCL would occupy its GPU.
        """
        if not self.weight_groups:
            members = self.weight_nodes.index(self.node_rank), len(self.weight_nodes)
            header_store, bucket_store = map(self.connect_store, ["headers", "buckets"])
            bucket_group: Any
            header_group = bucket_group = dist.ProcessGroupGloo(header_store, *members, TIMEOUT)
            if self.device == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = TIMEOUT
                bucket_group = dist.ProcessGroupNCCL(bucket_store, *members, options)
            self.weight_groups = header_group, bucket_group
        return self.weight_groups

    def write_weights(self, weights: NamedTensors, version: int) -> None:
        """Node 0 only. When this returns, every engine can read `version`."""
        header_group, _ = self.join_weight_groups()
        broadcast_json(version, header_group)
        self.local.write_weights(self.send_buckets(weights), version)
        header_group.barrier().wait()

    def receive_weights(self) -> None:
        """Wait for the next call of `write_weights`, and store its version on this node."""
        header_group, _ = self.join_weight_groups()
        version = broadcast_json(None, header_group)
        self.local.write_weights(self.receive_buckets(), version)
        header_group.barrier().wait()

    def send_buckets(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Broadcast `weights`, and yield what this node has to store of them."""
        header_group, bucket_group = self.join_weight_groups()
        for bucket in split_buckets(item for item in weights if item[0] not in self.local.aliases):
            flat = torch.cat([t.detach().flatten().to(self.device, self.dtype) for _, t in bucket])
            header = {"names": [name for name, _ in bucket], "size": len(flat)}
            broadcast_json(header | {"checksum": int(compute_checksum([flat]))}, header_group)
            bucket_group.broadcast([flat.view(torch.uint8)]).wait()
            for name, tensor in bucket:
                yield name, tensor if self.local_engines else torch.empty(0)
        broadcast_json(None, header_group)

    def receive_buckets(self) -> Iterator[tuple[str, Tensor]]:
        header_group, bucket_group = self.join_weight_groups()
        while header := broadcast_json(None, header_group):
            flat = torch.empty(header["size"], dtype=self.dtype, device=self.device)
            bucket_group.broadcast([flat.view(torch.uint8)]).wait()
            # The engines' own check starts from the tensors that this node stores.
            if (checksum := int(compute_checksum([flat]))) != header["checksum"]:
                raise ValueError(
                    f"the bucket that starts with {header['names'][0]} arrived with checksum "
                    f"{checksum}, and the trainer's is {header['checksum']}"
                )
            shapes = [self.local.layout[name][1] for name in header["names"]]
            parts = flat.split([shape.numel() for shape in shapes])
            yield from zip(header["names"], map(Tensor.view, parts, shapes), strict=True)
