import asyncio
import os
import random
import resource
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from node_fixtures import TwoNodeTransport

from channel import (
    Channel,
    GroupMessage,
    IdleTimeTracker,
    RolloutChannel,
    SharedMemoryTransport,
    StalenessManager,
    TrainerChannel,
    WeightCheck,
    compute_checksum,
    mp,
)
from rollout import Group, Sample


@pytest.fixture(params=["shared_memory", "distributed"])
def make_transport(request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    transports = []  # their stores serve for as long as they are referenced

    def make_transport(template=None, engine_count=1, queue_bytes=10_000):
        template = template or {"w": torch.empty(1)}
        if request.param == "shared_memory":
            return SharedMemoryTransport(template, torch.float32, engine_count, queue_bytes)
        options = {"queue_bytes": queue_bytes, "message_types": [Group, Sample]}
        transports.append(TwoNodeTransport(template, engine_count, **options))
        return transports[-1]

    return make_transport


@pytest.fixture
def make_endpoints(make_transport):
    def make_endpoints(engine_count=1, batch_size=2, staleness=1, steps=10, pinned_versions=()):
        """Return a `TrainerChannel`, then one `RolloutChannel` per engine."""
        transport = make_transport(engine_count=engine_count)
        slots = StalenessManager(transport, batch_size, staleness, steps)
        channel = Channel(transport, slots, engine_count)
        engines = [RolloutChannel(channel, i) for i in range(engine_count)]
        return TrainerChannel(channel, pinned_versions=pinned_versions), *engines

    return make_endpoints


def publish_version(trainer, version):
    trainer.publish_weights([("w", torch.tensor([float(version)]))], version)


def load_weights(engine):
    """Load the newest version as the rollout loop does, and return the value of its weight."""
    with engine.read_weights() as update:
        weight = update.tensors["w"].clone()
    asyncio.run(engine.put_weight_check([weight]))
    return weight.item()


def acquire_all_slots(engine):
    return list(iter(engine.acquire_slot, None))


def put_group(engine, group_index, dropped=None):
    asyncio.run(engine.put_group(group_index, Group({"index": group_index}, dropped=dropped)))


def list_group_indices(batch):
    return [group.row["index"] for group in batch]


@pytest.fixture
def poll_actions(monkeypatch):
    """A list of callables. Each replaces one sleep of the trainer, and all must have been called.

    A sleep with no callable left fails the test, instead of blocking it indefinitely.
    """
    actions = []

    def run_next_action(seconds):
        assert actions, "the trainer is still waiting"
        actions.pop(0)()

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=run_next_action)
    monkeypatch.setattr("channel.time", clock)
    yield actions
    assert not actions, "the trainer stopped waiting too early"


# ---- Slots ----


@pytest.mark.parametrize(
    "staleness, version, capacity", [(0, 0, 4), (2, 0, 12), (2, 100, 12), (2, 999, 4)]
)
def test_capacity_at_start_after_resume_and_at_last_step(
    staleness, version, capacity, make_transport
):
    slots = StalenessManager(make_transport(), 4, staleness, steps=1000, version=version)
    group_indices = [slots.acquire_slot(version) for _ in range(capacity + 1)]
    assert group_indices == [*range(capacity), None]


def test_released_slot_is_acquired_with_new_group_index(make_transport):
    slots = StalenessManager(make_transport(), batch_size=2, staleness=0, steps=10)
    assert [slots.acquire_slot(0), slots.acquire_slot(0)] == [0, 1]
    slots.release_slot()
    assert slots.get_capacity(0) == 1
    assert slots.acquire_slot(0) == 2


def test_capacity_depends_on_callers_version(make_transport):
    slots = StalenessManager(make_transport(), batch_size=1, staleness=0, steps=10)
    assert [slots.acquire_slot(version) for version in (0, 0, 1, 0)] == [0, None, 1, None]


@pytest.mark.parametrize("staleness", [0, 1])
def test_first_of_two_engines_cannot_acquire_every_slot(staleness, make_endpoints):
    trainer, first, second = make_endpoints(engine_count=2, batch_size=4, staleness=staleness)
    publish_version(trainer, 0)
    load_weights(first)
    load_weights(second)
    slot_count = 4 * (staleness + 1)
    assert acquire_all_slots(first) == list(range(slot_count // 2))
    assert acquire_all_slots(second) == list(range(slot_count // 2, slot_count))


def test_finished_group_frees_engine_concurrency_and_only_dropped_group_frees_slot(make_endpoints):
    trainer, engine = make_endpoints(batch_size=1, staleness=2)
    publish_version(trainer, 0)
    load_weights(engine)
    assert acquire_all_slots(engine) == [0, 1]  # max_concurrent_groups is 2, of 3 slots
    put_group(engine, 0)
    assert acquire_all_slots(engine) == [2]
    put_group(engine, 1)
    assert acquire_all_slots(engine) == []
    put_group(engine, 2, dropped="filtered")
    assert acquire_all_slots(engine) == [3]


def test_no_slot_before_engine_loads_weights(make_endpoints):
    # With staleness 1, Eq. 3 alone would give a batch of slots to version -1.
    trainer, engine = make_endpoints(staleness=1)
    assert not engine.has_weight_update and engine.acquire_slot() is None
    publish_version(trainer, 0)
    assert engine.has_weight_update and engine.acquire_slot() is None
    load_weights(engine)
    assert not engine.has_weight_update and engine.acquire_slot() == 0


# ---- Batches ----


def test_batch_contains_oldest_groups(poll_actions, make_endpoints):
    trainer, engine = make_endpoints()
    for group_index in (7, 3, 9, 0, 5, 1):
        put_group(engine, group_index)
    assert list_group_indices(trainer.get_batch(4, lambda message: None)) == [0, 1, 3, 5]
    assert list_group_indices(trainer.get_batch(2, lambda message: None)) == [7, 9]


def test_on_message_receives_dropped_groups_while_batch_is_awaited(poll_actions, make_endpoints):
    trainer, engine = make_endpoints()
    messages = []

    def complete_batch():
        assert [message.group.dropped for message in messages] == ["failed", None, "filtered"]
        put_group(engine, 3)

    put_group(engine, 0, dropped="failed")
    put_group(engine, 1)
    poll_actions += [lambda: put_group(engine, 2, dropped="filtered"), complete_batch]
    assert list_group_indices(trainer.get_batch(2, messages.append)) == [1, 3]
    assert [message.group_index for message in messages] == [0, 1, 2, 3]


def test_get_batch_returns_empty_list_after_last_step(poll_actions, make_endpoints):
    trainer, engine = make_endpoints(steps=3)
    put_group(engine, 0)
    put_group(engine, 1)
    publish_version(trainer, 2)
    assert list_group_indices(trainer.get_batch(1, lambda message: None)) == [0]
    publish_version(trainer, 3)
    assert trainer.get_batch(1, lambda message: None) == []


@pytest.mark.parametrize("is_batch_ready", [False, True])
def test_get_batch_returns_empty_list_after_stop(is_batch_ready, poll_actions, make_endpoints):
    trainer, engine = make_endpoints()
    put_group(engine, 0)
    if is_batch_ready:
        put_group(engine, 1)
        trainer.channel.request_stop()
    else:
        poll_actions.append(trainer.channel.request_stop)
    assert trainer.get_batch(2, lambda message: None) == []


# ---- Pinned versions ----


def test_pinned_version_is_kept_until_engine_zero_loads_it(poll_actions, make_endpoints):
    trainer, first, second = make_endpoints(engine_count=2, pinned_versions=[1])
    publish_version(trainer, 0)
    publish_version(trainer, 1)  # does not wait, since version 0 is not pinned
    loaded = []
    poll_actions += [
        lambda: loaded.append(load_weights(second)),
        lambda: loaded.append(load_weights(first)),
    ]
    publish_version(trainer, 2)
    assert loaded == [1, 1] and load_weights(first) == 2


def test_messages_drained_while_pinned_reach_on_message_later_in_order(
    poll_actions, make_endpoints
):
    trainer, engine = make_endpoints(pinned_versions=[0])
    transport = trainer.channel.transport
    publish_version(trainer, 0)

    def put_large_group(group_index):
        """The queue holds only one of these, so each needs the previous one to be drained."""
        group = Group({"index": group_index, "padding": "x" * 6000})
        assert transport.put_message(GroupMessage(group_index, group))

    poll_actions += [
        lambda: put_large_group(2),
        lambda: put_large_group(0),
        lambda: put_group(engine, 1, dropped="failed"),
        lambda: load_weights(engine),
    ]
    publish_version(trainer, 1)
    put_group(engine, 3)
    messages = []
    assert list_group_indices(trainer.get_batch(2, messages.append)) == [0, 2]
    assert list_group_indices(trainer.get_batch(1, messages.append)) == [3]
    assert isinstance(messages.pop(3), WeightCheck)
    assert [message.group_index for message in messages] == [2, 0, 1, 3]


def test_stop_ends_wait_for_pinned_version(poll_actions, make_endpoints):
    trainer, engine = make_endpoints(pinned_versions=[0])
    publish_version(trainer, 0)
    poll_actions.append(trainer.channel.request_stop)
    publish_version(trainer, 1)
    assert load_weights(engine) == 1


# ---- The message queue ----


def send_sample_for_each_slot(slots, transport):
    while (group_index := slots.acquire_slot(0)) is not None:
        while not transport.put_message(Sample([group_index] * 50)):
            time.sleep(0.001)


@pytest.mark.parametrize(
    "make_transport",
    ["shared_memory", pytest.param("distributed", marks=pytest.mark.slow)],
    indirect=True,
)
def test_two_processes_get_unique_group_indices_and_messages_use_no_descriptors(make_transport):
    transport = make_transport()
    slots = StalenessManager(transport, batch_size=2000, staleness=0, steps=1)
    assert transport.drain_messages() == []  # which opens any connection that it needs
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    writers = [
        mp.Process(target=send_sample_for_each_slot, args=(slots, transport)) for _ in range(2)
    ]
    for writer in writers:
        writer.start()
    descriptor_count, samples = len(os.listdir("/proc/self/fd")), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        while any(writer.is_alive() for writer in writers):
            samples += transport.drain_messages()
            time.sleep(0.001)
        samples += transport.drain_messages()  # messages outlive their writers
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(sample.prompt for sample in samples) == [[i] * 50 for i in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count


@pytest.mark.parametrize("seed", range(5))
def test_ring_buffer_matches_reference_list(seed, make_transport):
    rng, transport = random.Random(seed), make_transport(queue_bytes=500)
    expected, rejected_count = [], 0
    for _ in range(500):
        message = rng.randbytes(rng.randint(0, 100)).hex()
        if transport.put_message(message):
            expected.append(message)
        else:
            rejected_count += 1
        if rng.random() < 0.3:
            assert transport.drain_messages() == expected
            expected = []
    assert rejected_count


def test_message_larger_than_queue_raises(make_transport):
    with pytest.raises(ValueError, match="exceeds queue_bytes=100"):
        make_transport(queue_bytes=100).put_message("x" * 200)


# ---- Weights ----


def test_readers_never_see_partially_written_weights(make_transport):
    template = {"a": torch.empty(3), "b": torch.empty(2, 2)}
    transport, observations = make_transport(template, engine_count=2), []

    def generate_weights_slowly(version):
        for name, tensor in template.items():
            time.sleep(0.001)
            yield name, torch.full_like(tensor, version)

    def read_until_last_version(engine_index):
        version = -1
        while version < 30:
            with transport.read_weights(engine_index) as update:
                version, first = update.version, update.tensors["a"][0].item()
                time.sleep(0.001)
                observations.append((version, first, update.tensors["b"][1, 1].item()))
            time.sleep(0.001)

    transport.write_weights(generate_weights_slowly(0), 0)
    readers = [
        threading.Thread(target=read_until_last_version, args=(i,), daemon=True) for i in range(2)
    ]
    for reader in readers:
        reader.start()
    for version in range(1, 31):
        transport.write_weights(generate_weights_slowly(version), version)
        time.sleep(0.001)
    for reader in readers:
        reader.join()
    assert len(set(observations)) > 2 and all(version == a == b for version, a, b in observations)


def test_missing_tensor_raises_and_publishes_no_version(make_transport):
    transport = make_transport({"a": torch.empty(1), "head": torch.empty(1)})
    with pytest.raises(ValueError, match="head"):
        transport.write_weights([("a", torch.ones(1))], version=0)
    assert transport.get_weight_version() == -1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("seed", range(10))
def test_checksum_detects_one_bit_and_ignores_layout(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors = [torch.randn(rng.randint(1, 300), 7).to(dtype) for _ in range(3)]
    expected = compute_checksum(tensors)
    fused_and_padded = torch.cat([*tensors[::-1], torch.zeros(5, 7, dtype=dtype)]).T
    assert compute_checksum([fused_and_padded]) == expected
    element = rng.choice(tensors).view(-1)[rng.randrange(7)]
    element.copy_(element.nextafter(torch.tensor(9, dtype=dtype)))
    assert compute_checksum(tensors) != expected


@pytest.mark.parametrize("bucket_bytes", [1, 100_000, 2**30])
def test_tied_matrix_is_copied_and_checksummed_once(bucket_bytes, monkeypatch, make_transport):
    import model_fixtures  # here, so that the spawned writers above do not import transformers

    monkeypatch.setattr("channel.BUCKET_BYTES", bucket_bytes)
    model = model_fixtures.make_model(tie_word_embeddings=True)
    transport = make_transport(model.state_dict(keep_vars=True))
    weights = model.state_dict() | {"lm_head.weight": torch.zeros(128, 128)}  # must not be read
    transport.write_weights(weights.items(), version=0)
    with transport.read_weights(0) as update:
        torch.testing.assert_close(update.tensors, dict(model.state_dict()), atol=0, rtol=0)
        assert update.checksum == compute_checksum(model.parameters())


# ---- Idle time ----


def test_idle_seconds_accumulate_over_intervals(monkeypatch, make_transport):
    tracker, times = IdleTimeTracker(make_transport(), 2), iter([1.0, 3.0, 10.0, 14.0])
    monkeypatch.setattr("channel.time", SimpleNamespace(monotonic=lambda: next(times)))
    for is_idle in (True, True, False, True):
        tracker.set_idle(0, is_idle)
    assert tracker.count_busy_workers() == 1
    assert tracker.get_idle_seconds() == [6, 0]
