"""Which GPU each worker uses, and how its memory is divided."""

import dataclasses
import random

import pytest

from runtime import placement
from runtime.config import Config, parse_flags
from runtime.placement import GIB, ModelSize

SMALL_MODEL = ModelSize(1_543_714_304, 28, 1536, 8960, 1536, 256, 151_936)  # Qwen2.5-1.5B
LARGE_MODEL = ModelSize(7_615_616_512, 28, 3584, 18944, 3584, 512, 152_064)  # Qwen2.5-7B
H100_BYTES = int(79.1 * GIB)


def make_plan(flags, model=SMALL_MODEL, gpu_bytes=H100_BYTES):
    config = parse_flags(flags.split())
    return placement.plan_gpu_memory(config, model, placement.split_workers(config)[1], gpu_bytes)


@pytest.mark.parametrize(
    "flags, model, gpu_gib, recomputes, reshards",
    [
        ("--gpus 1", SMALL_MODEL, 79.1, False, False),
        ("--gpus 8", SMALL_MODEL, 79.1, False, False),
        ("--gpus 8 --activation-checkpointing", SMALL_MODEL, 79.1, True, False),
        ("--gpus 8 --reshard-each-pass", SMALL_MODEL, 79.1, False, True),
        ("--gpus 8", SMALL_MODEL, 44, False, True),
        ("--gpus 1", SMALL_MODEL, 60, True, True),
        ("--gpus 8", SMALL_MODEL, 24, True, True),
        ("--gpus 8 --max-new-tokens 8192 --max-prompt-tokens 1024", LARGE_MODEL, 79.1, True, True),
    ],
)
def test_slower_settings_are_chosen_only_when_memory_is_insufficient(
    flags, model, gpu_gib, recomputes, reshards
):
    plan = make_plan(flags, model, int(gpu_gib * GIB))
    assert (plan.activation_checkpointing, plan.reshard_each_pass) == (recomputes, reshards)


def test_colocated_engine_gets_remaining_memory():
    small, large = (make_plan(f"--gpus 1 --micro-batch-tokens {n}") for n in (6000, 10_000))
    assert small.kv_cache_bytes > large.kv_cache_bytes + 5 * GIB
    with_reward_model = dataclasses.replace(SMALL_MODEL, reward_parameter_count=GIB // 2)
    plan = make_plan("--gpus 1 --micro-batch-tokens 6000", with_reward_model)
    assert plan.kv_cache_bytes == small.kv_cache_bytes - GIB
    assert make_plan("--gpus 1 --engine-memory 0.2").engine_bytes == int(0.2 * H100_BYTES)


@pytest.mark.parametrize(
    "flags, model, expected",
    [
        ("--gpus 8", SMALL_MODEL, 2),
        ("--gpus 8", LARGE_MODEL, 1),
        ("--gpus 8 --engine torch", SMALL_MODEL, 1),
        ("--gpus 8 --engines-per-gpu 3", SMALL_MODEL, 3),
        ("--gpus 1", SMALL_MODEL, 1),
    ],
)
def test_engines_per_gpu_depends_on_model_and_flags(flags, model, expected):
    assert make_plan(flags, model).engines_per_gpu == expected


@pytest.mark.parametrize(
    "flags, model, message",
    [
        ("--gpus 2", LARGE_MODEL, "each trainer rank needs .* --trainer-workers"),
        ("--gpus 1 --engine-memory 0.9", SMALL_MODEL, "each trainer rank needs"),
        ("--gpus 8 --engines-per-gpu 4", LARGE_MODEL, "each engine needs .* --engines-per-gpu"),
        ("--gpus 1 --engine-memory 0.02", SMALL_MODEL, "each engine needs .* --engine-memory"),
    ],
)
def test_insufficient_memory_is_rejected(flags, model, message):
    with pytest.raises(ValueError, match=message):
        make_plan(flags, model)


def test_accepted_plans_fit_in_gpu_memory():
    rng, accepted_count = random.Random(0), 0
    for _ in range(60):
        gpu_bytes = rng.randint(30, 140) * GIB
        flags = f"--gpus 1 --engines-per-gpu {rng.randint(1, 3)} --max-batch {rng.randint(1, 2000)}"
        flags += rng.choice(["", " --critic", " --no-compile", " --max-new-tokens 16000"])
        try:
            plan = make_plan(flags, SMALL_MODEL, gpu_bytes)
        except ValueError:
            continue
        accepted_count += 1
        assert plan.trainer_limit_bytes + plan.engines_per_gpu * plan.engine_bytes < gpu_bytes
        assert plan.engine_bytes > plan.kv_cache_bytes + 2 * SMALL_MODEL.parameter_count > 0
    assert accepted_count > 20


@pytest.mark.parametrize(
    "gpu_count, settings, expected",
    [
        (8, {}, (4, 4)), (3, {}, (2, 1)), (2, {}, (1, 1)), (1, {}, (1, 1)), (0, {}, (1, 1)),
        (8, {"rollout_workers": 6}, (6, 2)), (8, {"trainer_workers": 6}, (2, 6)),
        (0, {"rollout_workers": 2, "trainer_workers": 3}, (2, 3)),
    ],
)  # fmt: skip
def test_split_workers_returns_rollout_and_trainer_counts(gpu_count, settings, expected):
    assert placement.split_workers(Config(gpus=gpu_count, **settings)) == expected


@pytest.mark.parametrize(
    "settings, engines_per_gpu, rank_gpu_ids, engine_gpu_ids",
    [
        ({"gpus": 0}, 1, [()], [()]),
        ({"gpus": 0, "rollout_workers": 3, "trainer_workers": 2}, 1, [()] * 2, [()] * 3),
        ({"gpus": 1}, 1, [(0,)], [(0,)]),
        ({"gpus": 1}, 2, [(0,)], [(0,), (0,)]),
        ({"gpus": 3}, 1, [(2,)], [(0,), (1,)]),
        ({"gpus": 3}, 2, [(2,)], [(0,), (0,), (1,), (1,)]),
        ({"gpus": 8}, 1, [(4, 5, 6, 7)] * 4, [(0,), (1,), (2,), (3,)]),
        ({"gpus": 8}, 2, [(4, 5, 6, 7)] * 4, [(0,), (0,), (1,), (1,), (2,), (2,), (3,), (3,)]),
        ({"gpus": 8, "trainer_workers": 6}, 1, [(2, 3, 4, 5, 6, 7)] * 6, [(0,), (1,)]),
    ],
)
def test_place_workers_assigns_first_gpus_to_engines_and_last_to_ranks(
    settings, engines_per_gpu, rank_gpu_ids, engine_gpu_ids
):
    workers = placement.place_workers(Config(**settings), engines_per_gpu)
    expected = [("trainer", rank, gpu_ids) for rank, gpu_ids in enumerate(rank_gpu_ids)]
    expected += [("engine", index, gpu_ids) for index, gpu_ids in enumerate(engine_gpu_ids)]
    assert [(worker.role, worker.index, worker.gpu_ids) for worker in workers] == expected


def describe_placement(node_count, engines_per_gpu=1, **settings):
    workers = placement.place_workers(Config(**settings), engines_per_gpu, node_count)
    return [(w.role[0], w.index, w.node_rank, w.gpu_ids, w.device_index) for w in workers]


def test_ranks_fill_first_nodes_and_other_nodes_with_engines_get_receiver():
    assert describe_placement(3, gpus=2, trainer_workers=3) == [
        ("t", 0, 0, (0, 1), 0), ("t", 1, 0, (0, 1), 1), ("t", 2, 1, (1,), 0),
        ("e", 0, 1, (0,), 0), ("e", 1, 2, (0,), 0), ("e", 2, 2, (1,), 0),
        ("r", 1, 1, (0,), 0), ("r", 2, 2, (0,), 0),
    ]  # fmt: skip
    assert [worker[:3] for worker in describe_placement(2, gpus=1)] == [
        ("t", 0, 0), ("e", 0, 1), ("r", 1, 1),
    ]  # fmt: skip
    assert placement.describe_nodes(Config(gpus=8, trainer_workers=12), 5) == (
        "on node 0, 0 generating and 8 training; on node 1, 4 generating and 4 training; "
        "on each of nodes 2 to 4, 8 generating and 0 training"
    )


@pytest.mark.parametrize(
    "node_count, settings, expected",
    [
        (1, {"gpus": 8}, [(0, (0, 1)), (0, (2, 3))]),
        (1, {"gpus": 2, "steps": 0}, [(0, (0, 1))]),
        (2, {"gpus": 4, "trainer_workers": 2}, [(0, (0, 1)), (1, (0, 1)), (1, (2, 3))]),
        (1, {"rollout_workers": 3}, [(0, ())] * 3),
    ],
)
def test_tensor_parallel_engine_has_gpus_of_one_node(node_count, settings, expected):
    workers = describe_placement(node_count, tensor_parallel_size=2, **settings)
    assert [worker[2:4] for worker in workers if worker[0] == "e"] == expected


@pytest.mark.parametrize(
    "node_count, settings, message",
    [
        (1, {"gpus": 6, "tensor_parallel_size": 2}, "2 must divide the 3 GPUs that generate;"),
        (1, {"gpus": 1, "tensor_parallel_size": 2}, "2 must divide the 1 GPUs"),
        (2, {"gpus": 4, "tensor_parallel_size": 3, "rollout_workers": 6}, "2 GPUs .* on node 0"),
        (2, {"gpus": 8, "rollout_workers": 4, "trainer_workers": 4}, "--gpus 8 x 2 nodes"),
        (3, {"rollout_workers": 1, "trainer_workers": 1}, "one of the 3 nodes without a worker"),
    ],
)
def test_counts_that_do_not_fit_nodes_are_refused(node_count, settings, message):
    with pytest.raises(ValueError, match=message):
        describe_placement(node_count, **settings)


def test_tensor_parallel_size_divides_weights_and_kv_cache():
    model = dataclasses.replace(LARGE_MODEL, head_size=128)  # so it has 4 key heads
    one, two, four, eight = (
        make_plan(f"--gpus 16 --max-batch 8 --tensor-parallel-size {k}", model)
        for k in (1, 2, 4, 8)
    )
    assert one.kv_cache_bytes == 2 * two.kv_cache_bytes == 4 * four.kv_cache_bytes
    assert eight.kv_cache_bytes == four.kv_cache_bytes
    one_fixed, two_fixed = (plan.engine_bytes - plan.kv_cache_bytes for plan in (one, two))
    assert one_fixed - two_fixed == model.parameter_count  # half of 2 bytes for each


def test_engines_on_several_nodes_leave_memory_for_receiver():
    config = parse_flags("--gpus 1 --engine-memory 1 --engines-per-gpu 1".split())
    plan = placement.plan_gpu_memory(config, SMALL_MODEL, 1, H100_BYTES, node_count=2)
    assert plan.engine_bytes == H100_BYTES - placement.estimate_receiver_bytes(config, SMALL_MODEL)
    assert plan.trainer_limit_bytes == H100_BYTES - placement.PROCESS_BYTES
