"""Ranks that hold only their own samples take the step that one rank takes on the whole batch."""

import copy
import random
from unittest import mock

import pytest
import torch.distributed as dist
from model_fixtures import (
    CRITIC_SETTINGS,
    assert_tensors_close,
    make_groups,
    make_job_config,
    make_model,
    run_on_ranks,
    save_model,
    use_single_rank_group,
)

from rollout import Sample
from runtime import checkpoint, node_checkpoint
from runtime.sharded_batch import enable_sharded_batches
from runtime.trainer_setup import build_trainer
from trainer import gather_full_tensor

QUICK_SETTINGS = [
    {"normalise": "both", "loss_reduction": "sequence", "minibatches": 2, "kl_coef": 0.3}
]
SETTINGS = [
    {},
    {"normalise": "none", "loss_reduction": "constant", "reshard_each_pass": True},
    {"normalise": "batch", "loss_reduction": "sequence", "gamma": 0.9, "minibatches": 3},
    {"group_advantage": "rloo", "loss": "rloo", "minibatches": 4},
    {"group_advantage": "dr-grpo", "loss": "naive", "minibatches": 2, "micro_batch_tokens": 30},
    {"kl_coef": 0.3, "kl_mode": "loss", "loss": "gspo", "entropy_coef": 0.1},
    {"kl_coef": 0.3, "lora_rank": 4},
]
COMPARED_METRICS = "loss grad_norm trained_tokens clip_fraction kl value_loss".split()


def select_shard(groups, rank, owner_count):
    """Scatter the samples over the first `owner_count` ranks."""
    rng, shard = random.Random(0), []
    for group in groups:
        owners = [rng.randrange(owner_count) for _ in group]
        pairs = zip(group, owners, strict=True)
        samples = [s if owner == rank else Sample([], reward=s.reward) for s, owner in pairs]
        shard.append(samples if rank in owners else [])
    shard[0] = shard[0] or [Sample([], reward=0.0)]
    return shard


def train_steps(model_directory, settings, batches, is_sharded):
    """Return the trainer, and its metrics and its gradient at each optimizer step."""
    trainer = build_trainer(model_directory, make_job_config(**settings))
    gradients, metrics = [], []

    def record_gradient(optimizer, *_):
        parameters = enumerate(optimizer.param_groups[0]["params"])
        gradients.append({str(i): gather_full_tensor(p.grad).clone() for i, p in parameters})

    for owner in filter(None, [trainer, trainer.critic]):
        owner.optimizer.register_step_pre_hook(record_gradient)
    if is_sharded:
        enable_sharded_batches(trainer)
    # In the second step one rank has every sample.
    for groups, owner_count in zip(batches, [trainer.world_size, 1, 2], strict=True):
        record = trainer.step(
            select_shard(groups, trainer.rank, owner_count) if is_sharded else groups
        )
        metrics.append({name: record[name] for name in COMPARED_METRICS if name in record})
    return trainer, (metrics, gradients)


def gather_state(state):
    if isinstance(state, dict):
        return {f"{k}/{name}": t for k in state for name, t in gather_state(state[k]).items()}
    return {"": gather_full_tensor(state).clone()}


def train_and_save(model_directory, cases, batches, output_directory):
    results = []
    with mock.patch.object(dist.distributed_c10d, "_object_to_tensor", side_effect=AssertionError):
        for settings in cases:
            trainer, result = train_steps(model_directory, settings, batches, is_sharded=True)
            results.append(result)
        node_checkpoint.write_shards(output_directory, trainer.get_state())
        if trainer.rank == 0:
            checkpoint.commit_checkpoint(output_directory, checkpoint.Progress(step=3), 1)
        dist.barrier()
        resumed = build_trainer(model_directory, make_job_config(**settings))
        (path,) = checkpoint.list_checkpoints(output_directory)
        node_checkpoint.load_checkpoint(path, resumed.get_state())
    return results, gather_state(trainer.get_state()), gather_state(resumed.get_state())


@pytest.mark.parametrize(
    "world_size, cases",
    [
        (2, QUICK_SETTINGS),
        pytest.param(3, SETTINGS, marks=pytest.mark.slow),
        pytest.param(3, [CRITIC_SETTINGS], marks=pytest.mark.slow, id="critic"),
    ],
)
@use_single_rank_group()
def test_gradient_and_checkpoint_equal_those_of_one_rank(world_size, cases, tmp_path):
    model = make_model(tie_word_embeddings=True)
    directory = save_model(model, tmp_path / "model")
    batches = [make_groups(model, seed) for seed in range(3)]
    batches[0][1][0].advantages = [0.5] * len(batches[0][1][0].tokens)
    arguments = directory, cases, copy.deepcopy(batches), tmp_path
    results, saved, loaded = run_on_ranks(train_and_save, world_size, tmp_path, *arguments)[-1]
    for settings, (metrics, gradients) in zip(cases, results, strict=True):
        trainer, expected = train_steps(directory, settings, batches, is_sharded=False)
        for actual_record, expected_record in zip(metrics, expected[0], strict=True):
            assert actual_record == pytest.approx(expected_record, rel=1e-3, abs=1e-4), settings
        for actual_gradient, expected_gradient in zip(gradients, expected[1], strict=True):
            assert_tensors_close(actual_gradient, expected_gradient, tolerance=1e-4)

    assert_tensors_close(loaded, saved, tolerance=0)
    resumed = build_trainer(directory, make_job_config(**settings))
    checkpoint.load_checkpoint(checkpoint.list_checkpoints(tmp_path)[0], resumed.get_state())
    assert_tensors_close(gather_state(resumed.get_state()), saved, tolerance=0)
