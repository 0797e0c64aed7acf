"""What tests/test_channel.py, which runs on both transports, cannot show on one node."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from node_fixtures import make_node_transports, publish_to_nodes

from channel import RolloutChannel, StalenessManager, compute_checksum
from rollout import Group, Sample
from runtime import distributed_transport
from runtime.distributed_channel import (
    MESSAGE_TYPES,
    DistributedChannel,
    DistributedRolloutChannel,
    DistributedTrainerChannel,
    assign_samples,
    raise_concurrency_limit,
)
from runtime.monitor import compute_batch_metrics
from runtime.recovery import WorkerState
from runtime.sample_summary import summarize_sample
from runtime.tool_metrics import ToolSample


@pytest.fixture(autouse=True)
def use_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_store_listens_only_on_given_address():
    _server, (host, port) = distributed_transport.start_store("127.0.0.1")
    sockets = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert [c.laddr.ip for c in sockets if c.laddr.port == port] == [host]


def test_each_node_with_engines_receives_each_bucket_once(monkeypatch):
    monkeypatch.setattr("channel.BUCKET_BYTES", 100)
    weights = {name: torch.randn(8, 5).bfloat16() for name in "abc"}
    engine_nodes, sizes = [0, 2, 2, 3], []
    _servers, transports = make_node_transports(engine_nodes, weights, dtype=torch.bfloat16)

    def record_size(tensors):
        sizes.append(tensors[0].numel())
        return compute_checksum(tensors)

    monkeypatch.setattr(distributed_transport, "compute_checksum", record_size)
    publish_to_nodes([transports[i] for i in (0, 2, 3)], weights.items(), version=4)
    assert sorted(sizes) == [40] * 3 + [80] * 3  # two buckets, on the sender and two receivers
    assert transports[1].local.flat_weights.numel() == 0
    for engine_index, node_rank in enumerate(engine_nodes):
        with transports[node_rank].read_weights(engine_index) as update:
            assert (update.version, update.checksum) == (4, compute_checksum(weights.values()))
            torch.testing.assert_close(update.tensors, weights, atol=0, rtol=0)


def test_corrupted_bucket_is_not_published():
    _servers, (sender, receiver) = make_node_transports([1])

    class CorruptingGroup:
        def broadcast(self, tensors):
            return sender.weight_groups[0].broadcast([tensors[0] ^ 1])

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(receiver.receive_weights)
        sender.weight_groups = sender.join_weight_groups()[0], CorruptingGroup()
        distributed_transport.broadcast_json(0, sender.weight_groups[0])
        next(sender.send_buckets([("w", torch.ones(1))]))
    with pytest.raises(ValueError, match="starts with w arrived with checksum"):
        future.result()
    assert receiver.get_weight_version() == -1


def test_message_larger_than_store_request_arrives_and_leaves_no_key():
    _servers, (first, second) = make_node_transports([1])
    message = {"text": "x" * 9 * 2**20, "value": np.float32(0.5)}
    assert second.put_message(message) and first.drain_messages() == [message]
    assert second.stores[1].num_keys() == 0
    with pytest.raises(TypeError, match="type set cannot be sent"):
        second.put_message({1})


def test_polling_reads_counter_from_store_at_bounded_rate(monkeypatch):
    _servers, transports = make_node_transports([1])
    writer, reader = (transport.create_counter(3) for transport in transports)
    monkeypatch.setattr(distributed_transport, "COUNTER_CACHE_SECONDS", 1000)
    assert reader.value == 3 and transports[0].add_to_counters([writer], 2, limit=5) == 3
    assert reader.value == 3
    monkeypatch.setattr(distributed_transport, "COUNTER_CACHE_SECONDS", 0)
    assert reader.value == 5


def test_engine_that_loses_race_for_last_slot_returns_it(monkeypatch):
    monkeypatch.setattr(distributed_transport, "COUNTER_CACHE_SECONDS", 1000)
    _servers, transports = make_node_transports([0, 1])
    winner, loser = (StalenessManager(t, batch_size=1, staleness=0, steps=9) for t in transports)
    assert loser.get_capacity(0) == 1 and winner.acquire_slot(0) == 0
    assert [loser.acquire_slot(version) for version in (0, 1, 1)] == [None, 1, None]


def make_channels(world_size, origins=(0.0, 0.0)):
    """The ranks are on node 0, and one engine is on node 1."""
    servers, transports = make_node_transports([1], message_types=MESSAGE_TYPES)
    local_workers = [list(range(1, world_size + 1)), [0]]
    return servers, [
        DistributedChannel(t, StalenessManager(t, 4, 0, 9), 1, world_size, workers, origin)
        for t, workers, origin in zip(transports, local_workers, origins, strict=True)
    ]


def make_group(rng):
    samples = [ToolSample([1, 2], reward=rng.random(), truncated=True) for _ in range(3)]
    for sample in samples:
        for _ in range(rng.randint(1, 9)):
            sample.append(rng.randrange(10**5), -rng.randrange(9) / 4, version=rng.randrange(3))
        sample.observe([7])
    samples[0].advantages = [0.1] * len(samples[0].tokens)
    return Group({"id": 1}, samples, start_time=105.0, end_time=106.0)


def test_each_sample_reaches_one_rank_and_no_token_reaches_the_queue():
    _servers, (trainer_node, engine_node) = make_channels(world_size=3, origins=(10.0, 100.0))
    engine = DistributedRolloutChannel(engine_node, 0, WorkerState(8), 2**20)
    engine.loaded_version, rng, store, messages = 0, random.Random(0), dist.HashStore(), []
    groups = [make_group(rng) for _ in range(4)]
    for group in groups:
        asyncio.run(engine.put_group(engine.acquire_slot(), group))

    def get_batch(rank):
        endpoint = DistributedTrainerChannel(trainer_node)
        endpoint.rank = rank
        endpoint.process_group = dist.ProcessGroupGloo(
            store, rank, 3, distributed_transport.TIMEOUT
        )
        batch = endpoint.get_batch(4, lambda m: messages.append(list(m.group.samples)))
        return endpoint, batch

    with ThreadPoolExecutor(3) as executor:
        batches = [batch for _, batch in list(executor.map(get_batch, range(3)))]
    assert messages == [[]] * 4 and engine_node.transport.stores[1].num_keys() == 0
    for group, *shards in zip(groups, *batches, strict=True):
        for index, sample in enumerate(group.samples):
            copies = [shard.samples[index] for shard in shards if shard.samples]
            assert [copy for copy in copies if copy.prompt] == [sample]
            assert all(copy in (sample, Sample([], reward=sample.reward)) for copy in copies)
    assert compute_batch_metrics(batches[0], 2) == compute_batch_metrics(groups, 2)
    assert (batches[0][0].start_time, batches[0][0].end_time) == (15, 16)


def test_idle_time_is_converted_between_clocks_of_two_nodes(monkeypatch):
    _servers, (trainer_node, engine_node) = make_channels(world_size=1, origins=(10.0, 500.0))
    monkeypatch.setattr(time, "monotonic", lambda: 502.0)
    engine_node.idle_tracker.set_idle(0, True)
    engine_node.transport.stores[0].num_keys()  # which waits until the store has that
    monkeypatch.setattr(time, "monotonic", lambda: 17.0)
    assert trainer_node.idle_tracker.get_idle_seconds() == [5, 0]
    assert [c.idle_tracker.count_busy_workers() for c in (trainer_node, engine_node)] == [1, 0]


@pytest.mark.parametrize(
    "engine_count, staleness, engine_capacity, expected",
    [(384, 8, 64, 12), (384, 8, 5, 5), (384, 0, 64, 2), (8, 8, 64, 128), (1, 8, 10**6, 1024)],
)
def test_concurrency_limit_rises_only_while_engine_has_capacity(
    engine_count, staleness, engine_capacity, expected
):
    slots = SimpleNamespace(staleness=staleness, batch_size=512)
    endpoint = RolloutChannel(SimpleNamespace(slots=slots, engine_count=engine_count), 0)
    raise_concurrency_limit(endpoint, engine_capacity)
    assert endpoint.max_concurrent_groups == expected


def test_ranks_get_equal_token_counts_in_each_minibatch():
    rng, summary = random.Random(0), summarize_sample(Sample([1] * 200))
    batch = [
        [
            summary._replace(completion_length=int(rng.uniform(0.5, 1.5) * mean), reward=reward)
            for reward in rng.choice([[0] * 16, [0, 1] * 8])
        ]
        for mean in (min(rng.lognormvariate(8, 0.8), 16_000) for _ in range(256))
    ]
    assignments = assign_samples(batch, world_size=32, minibatch_count=4)
    pairs = [(g, i) for assignment in assignments for g in assignment for i in assignment[g]]
    assert sorted(pairs) == [(g, i) for g in range(256) for i in range(16)]
    for minibatch in range(4):
        trained = {g for g in range(minibatch, 256, 4) if batch[g][1].reward}
        loads = [
            sum(200 + batch[g][i].completion_length for g in trained & a.keys() for i in a[g])
            for a in assignments
        ]
        assert max(loads) < 1.05 * sum(loads) / 32
