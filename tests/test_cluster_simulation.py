"""benchmarks/cluster_simulation.py, against cases whose answers are known."""

import asyncio
import os
import random
import time
from unittest import mock

import pytest

from benchmarks.cluster_costs import PROMPT_TOKENS, Costs, TimedEngine, get_generation_seconds
from benchmarks.cluster_simulation import Cluster, simulate_asynchronous, simulate_synchronous
from benchmarks.coordination import Coordination, measure_steps
from runtime.monitor import Monitor

BATCH_SIZE, LENGTH = 8, 1000


@pytest.mark.parametrize("world_size", [2, 8], ids=["shared memory", "distributed"])
@pytest.mark.parametrize("staleness, pass_seconds", [(0, 0.01), (2, 1e-5)])
def test_step_time_matches_closed_form(staleness, pass_seconds, world_size):
    """All completions have one length. Every engine gets a group, since each takes at most 1."""
    costs = Costs(pass_seconds, token_seconds=1e-4, load_seconds=0.3, publish_seconds=0.2)
    engine_count, batch_size = (4, 4) if world_size == 2 else (8, 8)
    cluster = Cluster(
        costs, engine_count, world_size, batch_size, staleness, lambda _: [LENGTH] * 8
    )
    group_seconds = 8 * (PROMPT_TOKENS + LENGTH) * costs.token_seconds  # one forward pass
    training_seconds = 4.75 * batch_size * group_seconds / world_size
    expected = training_seconds + 0.2 + 0.05  # with staleness, generation is hidden behind it
    if not staleness:
        expected += 0.3 + LENGTH * pass_seconds + group_seconds
    result = asyncio.run(simulate_asynchronous(cluster, Coordination(cpu_seconds=0.05), 5))
    assert result.step_seconds == pytest.approx(expected)
    assert result.tokens_per_second == pytest.approx(batch_size * 8 * LENGTH / expected)


def test_synchronous_step_waits_for_longest_completion():
    costs = Costs(pass_seconds=0.01, token_seconds=0)
    cluster = Cluster(costs, 4, 4, BATCH_SIZE, get_lengths=lambda _: [10, 20, LENGTH])
    assert simulate_synchronous(cluster, 2).step_seconds == pytest.approx(LENGTH * 0.01)


def test_synchronous_step_uses_every_device_in_both_phases():
    cluster = Cluster(Costs(0, token_seconds=1e-4), 6, 2, 16, get_lengths=lambda _: [LENGTH] * 4)
    forward_seconds = 16 * 4 * (PROMPT_TOKENS + LENGTH) * 1e-4 / 8
    assert simulate_synchronous(cluster, 2).step_seconds == pytest.approx(5 * forward_seconds)


def test_skipping_passes_equals_loop_over_passes_with_an_interruption():
    costs = Costs(0.01, 1e-4, 1e-7, 1e-5, load_seconds=0.3, tensor_parallel_size=2)
    lengths, update_time = random.Random(0).choices(range(1, 200), k=20), 2.0
    expected, has_update = 20 * costs.get_forward_seconds(PROMPT_TOKENS) / 2, True
    for position in range(max(lengths)):
        contexts = [PROMPT_TOKENS + position for length in lengths if length > position]
        if has_update and expected >= update_time:
            expected += 0.3 + sum(map(costs.get_forward_seconds, contexts)) / 2
            has_update = False
        expected += 0.01 + len(contexts) * 1e-4 / 2 + sum(contexts) * 1e-5

    engine = TimedEngine(costs)
    engine.waiting.extend(enumerate(lengths))
    engine.schedule_requests()
    while engine.time < update_time:
        engine.decode_until(update_time)
    engine.load_weights()
    while engine.running:
        engine.decode_until(engine.get_next_end_time())
    assert not has_update and engine.time == pytest.approx(expected)


def test_requests_wait_for_kv_cache():
    costs = Costs(0.01, 0, kv_token_count=2 * (PROMPT_TOKENS + LENGTH / 2))
    assert get_generation_seconds(costs, [LENGTH] * 6) == pytest.approx(3 * LENGTH * 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("is_one_node", [True, False])
def test_coordination_includes_time_of_monitor(is_one_node, monkeypatch):
    def use_cpu(*args):
        end_time = time.process_time() + 0.5
        while time.process_time() < end_time:
            pass

    monkeypatch.setattr(Monitor, "log_metrics", use_cpu)
    with mock.patch.dict(os.environ):
        result = measure_steps(2, 2 if is_one_node else 4, [[50] * 4] * 8, 2, is_one_node)
    assert 0.5 <= result.cpu_seconds < 0.7 and result.wall_seconds > 0.4
