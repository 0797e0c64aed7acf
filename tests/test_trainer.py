"""The trainer, compared with a reference implementation that processes one sequence per pass.

`build_trainer` gives the job's trainer: PackedForward and the CPU kernels. `Trainer` itself gives
the default, PaddedForward.
"""

import copy
import dataclasses
import math
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from model_fixtures import (
    CRITIC_SETTINGS,
    MODEL_TYPES,
    PADDED_TEST_TYPES,
    assert_tensors_close,
    compute_reference_logps,
    destroy_process_group,
    gather_all_weights,
    init_single_rank_group,
    make_eager_model,
    make_groups,
    make_job_config,
    make_model,
    make_ppo_config,
    make_sample,
    needs_gpu,
    run_on_ranks,
    run_reference_step,
    save_model,
    use_single_rank_group,
)

from packing import PackedForward, pack_sequences
from runtime import checkpoint
from runtime.trainer_setup import build_trainer
from trainer import (
    Example,
    PaddedForward,
    PPOConfig,
    Trainer,
    allocate_bins,
    allocate_bins_evenly,
    compute_advantages,
    decoupled_ppo_loss,
    gather_full_tensor,
    normalize_advantages,
    split_group,
    split_micro_batches,
)


@pytest.fixture(scope="module", autouse=True)
def single_rank_group():
    with use_single_rank_group():
        yield


def run_step_with_gradient(trainer, groups):
    """Return the step's metrics, and the gradient of its last minibatch."""
    gradient = {}

    def record_gradient(*_):
        for name, parameter in trainer.model.named_parameters():
            if parameter.grad is not None:
                gradient[name] = gather_full_tensor(parameter.grad).cpu().clone()

    with trainer.optimizer.register_step_pre_hook(record_gradient):
        return trainer.step(groups), gradient


def compute_relative_error(actual, expected):
    errors = torch.cat([(actual[name] - expected[name]).flatten() for name in expected])
    return errors.norm() / torch.cat([tensor.flatten() for tensor in expected.values()]).norm()


# ---- The loss and the advantages ----


def compute_loss_and_gradient(current, proximal, behavior, advantage=1.0, **options):
    logp, logp_prox, logp_behav = torch.tensor([[current], [proximal], [behavior]]).log()
    logp, advantages = logp.clone().requires_grad_(), torch.tensor([advantage])
    loss = decoupled_ppo_loss(logp, logp_prox, logp_behav, advantages, 0.2, **options)
    return loss.item(), torch.autograd.grad(loss.sum(), logp)[0].item()


@pytest.mark.parametrize(
    "probabilities, options, expected",
    [
        ((0.4, 0.4, 0.2), {}, (-2, -2)),
        ((0.6, 0.4, 0.2), {}, (-2.4, 0)),
        ((0.6, 0.4, 0.2), {"clip_high": 0.6}, (-3, -3)),
        ((0.6, 0.4, 0.2), {"advantage": -1.0}, (3, 3)),
        ((0.2, 0.4, 0.2), {"advantage": -1.0, "clip_high": 0.6}, (1.6, 0)),
        ((0.4, 0.2, 0.2), {}, (-1.2, 0)),  # plain PPO: already clipped before any update
        ((0.6, 0.6, 0.1), {"weight_cap": 5}, (0, 0)),
        ((0.4, 0.4, 0.1), {"weight_cap": 5}, (-4, -4)),
    ],
)
def test_decoupled_loss_value_and_gradient(probabilities, options, expected):
    assert compute_loss_and_gradient(*probabilities, **options) == pytest.approx(expected, abs=1e-5)


def test_normalize_advantages_returns_zeros_without_variance():
    assert normalize_advantages(torch.tensor([1.0, 0, 0, 0])).tolist() == [1.5, -0.5, -0.5, -0.5]
    assert normalize_advantages(torch.full((7,), 0.35)).tolist() == [0] * 7
    nearly_equal = torch.tensor([0.1 + 0.2, 0.3], dtype=torch.float64)
    assert normalize_advantages(nearly_equal).tolist() == [0, 0]
    assert normalize_advantages(torch.tensor([3.0])).tolist() == [0]


@pytest.mark.parametrize("mode", ["none", "group", "batch", "both"])
def test_advantage_normalization_modes(mode):
    groups = [
        [make_sample([1], [5], reward=1), make_sample([1], [5, 6, 7], reward=0)],
        [make_sample([2], [5], reward=4), make_sample([2], [6], reward=4)],
    ]
    rewards = torch.tensor([1.0, 0, 0, 0, 4, 4])
    by_group = torch.tensor([1.0, -1, -1, -1, 0, 0]) / math.sqrt(2)
    expected = {
        "none": rewards,
        "group": by_group,
        "batch": (rewards - rewards.mean()) / rewards.std(),
        "both": (by_group - by_group.mean()) / by_group.std(),
    }
    advantages = compute_advantages(groups, PPOConfig(normalise=mode))
    torch.testing.assert_close(torch.cat(advantages), expected[mode])


def test_sample_advantages_replace_reward_but_not_kl_penalty():
    sample = make_sample([1], [5, 6, 7], reward=9)
    sample.advantages, sample.mask[1] = [0.5, 8.0, -1.0], False
    assert compute_advantages([[sample]], PPOConfig())[0].tolist() == [0.5, -1.0]
    kls = [torch.tensor([1.0, 2.0])]
    assert compute_advantages([[sample]], PPOConfig(kl_coef=0.5), kls)[0].tolist() == [-1, -2]


def test_stop_token_is_a_target_even_if_it_is_the_pad_token():
    example = Example.from_sample(make_sample([5, 2, 6], [7, 2]), version=0)
    assert example.input_ids == [5, 2, 6, 7]
    assert example.logit_indices.tolist() == [2, 3] and example.target_ids.tolist() == [7, 2]


# ---- Micro-batches ----


def make_random_examples(rng, max_length):
    # Two token ids give shared prefixes, duplicates, and sequences that are prefixes of others.
    lengths = [rng.randint(1, max_length) for _ in range(rng.randint(1, 9))]
    return [Example.from_sample(make_sample(rng.choices([5, 6], k=n), [7]), 0) for n in lengths]


@pytest.fixture(scope="module")
def networks():
    return {cls: cls(make_model()) for cls in (PaddedForward, PackedForward)}


@pytest.mark.parametrize("seed", range(30))
def test_split_group_returns_packed_sizes_within_capacity(seed, networks):
    examples = make_random_examples(random.Random(seed), max_length=7)
    parts = split_group(examples, 9, lambda ids: networks[PackedForward].count_tokens(ids, 7))
    assert Counter(example for _, members in parts for example in members) == Counter(examples)
    for size, members in parts:
        assert size == len(pack_sequences([e.input_ids for e in members]).input_ids) <= 9


def test_allocate_bins_follows_algorithm_1():
    assert allocate_bins([2, 7, 4, 3, 5], capacity=10, min_bin_count=2) == [[1, 3], [4, 2], [0]]


@pytest.mark.parametrize("seed", range(30))
def test_ranks_get_equal_bin_counts_and_only_single_items_exceed_capacity(seed):
    rng = random.Random(seed)
    sizes, world_size = [rng.randint(1, 130) for _ in range(rng.randint(0, 20))], rng.randint(1, 4)
    bins = allocate_bins_evenly(sizes, 100, world_size)
    assert len(bins) % world_size == 0
    assert sorted(i for members in bins for i in members) == list(range(len(sizes)))
    assert all(len(members) == 1 or sum(sizes[i] for i in members) <= 100 for members in bins)


@pytest.mark.parametrize("forward_class", [PaddedForward, PackedForward])
def test_only_single_sequences_exceed_micro_batch_tokens(forward_class, networks, monkeypatch):
    network, token_counts, cases = networks[forward_class], [], set()

    def record_input_size(input_ids, *inputs, **options):
        token_counts.append(input_ids.numel())  # including any padding
        return torch.zeros(len(inputs[-1]))

    monkeypatch.setattr(network, "forward", record_input_size)
    for seed in range(100):
        rng = random.Random(seed)
        groups = [make_random_examples(rng, rng.randint(1, 40)) for _ in range(rng.randint(1, 5))]
        capacity = rng.randint(1, 150)
        micro_batches = split_micro_batches(network, groups, capacity)
        examples = [example for example in sum(micro_batches, []) if not example.is_dummy]
        assert Counter(examples) == Counter(sum(groups, [])), seed
        for micro_batch in micro_batches:
            network.forward_sequences(micro_batch)
            cases.add((len(micro_batch) > 1, token_counts[-1] > capacity))
            assert len(micro_batch) == 1 or token_counts[-1] <= capacity, seed
    assert {(True, False), (False, True)} <= cases


def test_zero_advantage_samples_are_skipped_and_prompts_are_computed_once(tiny_model):
    trainer, token_counts = build_trainer(tiny_model, make_job_config()), []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    varied_rewards = [make_sample([9] * 50, [5 + i] * 3, reward=i) for i in range(4)]
    equal_rewards = [make_sample([8] * 50, [5 + i] * 3, reward=1) for i in range(4)]
    trainer.step([varied_rewards, equal_rewards])
    assert token_counts == [50 + 4 * 2]


def test_duplicate_samples_share_logits(tiny_model):
    """Otherwise a group of duplicates would need more memory than the trial micro-batch."""
    trainer, shapes = build_trainer(tiny_model, make_job_config()), []
    trainer.actor.register_forward_hook(lambda _, inputs, logps: shapes.append(logps.shape))
    trainer.step([[make_sample([9], [5, 6, 7], reward=i) for i in range(8)]])
    assert shapes == [(3,)]


# ---- The gradient on one rank ----

GRADIENT_SETTINGS = [
    {"micro_batch_tokens": 1},  # one sample per pass: no packing, padding or shared prefix
    {"micro_batch_tokens": 40},
    {"micro_batch_tokens": 10_000},
    {"activation_checkpointing": True},
    {"normalise": "both"},  # no advantage is zero, so no sample is skipped
    {"minibatches": 2, "clip": 0.05, "clip_high": 0.1, "weight_cap": 1.3},
    {"minibatches": 4, "micro_batch_tokens": 40},  # minibatch 2 has only zero advantages
    {"minibatches": 2, "loss": "naive"},
]


def assert_step_matches_reference(trainer, model):
    groups = make_groups(model)
    metrics, gradient = run_step_with_gradient(trainer, groups)
    expected = run_reference_step(model, groups, trainer.config)
    assert max(tensor.abs().max() for tensor in expected.values()) > 0.01
    assert_tensors_close(gradient, expected)
    assert_tensors_close(trainer.weights(), model.state_dict())
    assert (metrics["clip_fraction"] > 0) == (trainer.config.minibatches > 1)


@pytest.mark.parametrize("overrides", GRADIENT_SETTINGS, ids=str)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_packed_gradient_matches_reference(model_type, overrides, tmp_path):
    model = make_model(model_type)
    trainer = build_trainer(save_model(model, tmp_path), make_job_config(**overrides))
    assert_step_matches_reference(trainer, model)


@pytest.mark.parametrize(
    "model_type, overrides",
    [("llama", overrides) for overrides in GRADIENT_SETTINGS]
    + [(name, {"activation_checkpointing": True}) for name in ["gpt2", *PADDED_TEST_TYPES]],
    ids=str,
)
def test_padded_gradient_matches_reference(model_type, overrides):
    model = make_model(model_type)
    trainer = Trainer(copy.deepcopy(model), make_ppo_config(**overrides))
    assert_step_matches_reference(trainer, model)


@pytest.mark.parametrize("dtype, max_error", [("float32", 1e-4), ("bfloat16", 0.05)])
def test_trainer_works_without_process_group(dtype, max_error, tiny_model, request):
    destroy_process_group()
    request.addfinalizer(init_single_rank_group)
    model, config = make_model(tie_word_embeddings=True), make_ppo_config(dtype=dtype)
    trainer, groups = Trainer(tiny_model, config), make_groups(model)
    _, gradient = run_step_with_gradient(trainer, groups)
    assert compute_relative_error(gradient, run_reference_step(model, groups, config)) < max_error
    assert {tensor.dtype for _, tensor in trainer.weights()} == {getattr(torch, dtype)}
    assert dist.is_initialized() == (dtype == "bfloat16")  # only FSDP needs a group


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # without and with FSDP
@pytest.mark.parametrize("forward_class", [PaddedForward, PackedForward])
def test_frozen_parameters_are_neither_updated_nor_saved(forward_class, dtype):
    model = make_model()
    for module in (model.model.embed_tokens, model.model.layers[0], model.model.layers[1].mlp):
        module.requires_grad_(False)
    trainable_names = {name for name, p in model.named_parameters() if p.requires_grad}
    initial, groups = copy.deepcopy(model.state_dict()), make_groups(model)
    config = make_ppo_config(dtype=dtype, weight_decay=0.1)  # decay needs no gradient
    trainer = Trainer(model, config, forward_class=forward_class)
    trainer.step(groups)
    weights = {name: gather_full_tensor(t) for name, t in trainer.model.state_dict().items()}
    changed_names = {name for name in initial if not torch.equal(weights[name], initial[name])}
    assert changed_names == trainer.get_state().keys() == trainable_names
    assert dict(trainer.weights()).keys() == initial.keys()


def test_parameter_frozen_after_construction_does_not_decay():
    model = make_model()
    trainer, frozen = Trainer(model, make_ppo_config(weight_decay=0.1)), model.model.norm.weight
    expected = frozen.requires_grad_(False).clone()
    trainer.step([[make_sample([9], [5 + i], reward=i) for i in range(2)]])
    assert torch.equal(frozen, expected)


# ---- The gradient on several ranks ----


def train_cases(cases, output_directory):
    """Take a step for each case. Then save the last case's checkpoint, and take another step."""
    results = []
    for model, config, groups in cases:
        if isinstance(config, PPOConfig):
            trainer = Trainer(copy.deepcopy(model), config)  # `model` is in shared memory
        else:
            trainer = build_trainer(model.name_or_path, config)
        grad_modes = []  # one per forward pass
        trainer.actor.register_forward_hook(
            lambda *_, modes=grad_modes: modes.append(torch.is_grad_enabled())
        )
        _, gradient = run_step_with_gradient(trainer, groups)
        results.append((gradient, dict(trainer.weights()), grad_modes))
    checkpoint.write_shards(output_directory, trainer.get_state())
    if trainer.rank == 0:
        checkpoint.commit_checkpoint(output_directory, checkpoint.Progress(step=1), 1)
    trainer.step(groups)
    return results, dict(trainer.weights())


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_sharded_step_matches_reference_and_resumes_on_one_rank(world_size, tmp_path):
    """One test covers both forward classes, because starting the ranks takes most of its time."""
    tied, untied = [make_model(tie_word_embeddings=is_tied) for is_tied in (True, False)]
    tied.name_or_path = save_model(tied, tmp_path / "tied")
    untied.name_or_path = save_model(untied, tmp_path / "untied")
    uneven = [[make_sample([3 + i] * 90, [5] * 5, reward=i, logp=-5) for i in range(5)]]
    uneven[0].append(make_sample([9] * 15, [6] * 5, reward=9, logp=-5))
    llama_cases = [
        (tied, {}, make_groups(tied)[:1]),  # one micro-batch, so a rank has no samples
        (tied, {"micro_batch_tokens": 100}, uneven),
        (untied, {"minibatches": 2}, make_groups(untied)[:2]),  # nor any in the proximal pass
        (tied, {"micro_batch_tokens": 40, "reshard_each_pass": True}, uneven),
        (tied, {"micro_batch_tokens": 40}, make_groups(tied)),
    ]
    # Minibatch 1 is a single micro-batch, so a rank runs the one-token dummy example.
    padded_config = make_ppo_config(minibatches=2, micro_batch_tokens=200)
    cases = [(m, padded_config, make_groups(m)[:2]) for m in map(make_model, PADDED_TEST_TYPES)]
    for make_config in (make_ppo_config, make_job_config):
        cases += [(model, make_config(**options), groups) for model, options, groups in llama_cases]
    outputs = run_on_ranks(train_cases, world_size, tmp_path, cases, tmp_path)

    for i, (initial_model, config, groups) in enumerate(cases):
        model = copy.deepcopy(initial_model)
        expected = run_reference_step(model, groups, config)
        rank_results = [results[i] for results, _ in outputs]
        for gradient, weights, grad_modes in rank_results:
            assert_tensors_close(gradient, expected)
            assert_tensors_close(weights, model.state_dict())
            assert grad_modes == rank_results[0][2]
            if initial_model in (tied, untied):
                head, embedding = weights["lm_head.weight"], weights["model.embed_tokens.weight"]
                assert torch.equal(head, embedding) == (initial_model is tied)

    resumed = build_trainer(tied.name_or_path, config)
    checkpoint.load_checkpoint(checkpoint.list_checkpoints(tmp_path)[-1], resumed.get_state())
    resumed.version = 1
    resumed.step(groups)
    assert_tensors_close(resumed.weights(), outputs[0][1])


@pytest.mark.parametrize("reshard_each_pass, count", [(False, 1), (True, 4)])
def test_fsdp_gather_and_reduce_counts(reshard_each_pass, count, tiny_model, monkeypatch):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group_module

    calls = Counter()
    reduce, to_unsharded = group_module.foreach_reduce, group_module.FSDPParamGroup._to_unsharded
    monkeypatch.setattr(
        group_module, "foreach_reduce", lambda *args: calls.update(["reduce"]) or reduce(*args)
    )
    monkeypatch.setattr(
        group_module.FSDPParamGroup,
        "_to_unsharded",
        lambda group: calls.update(["gather"] * group.is_sharded) or to_unsharded(group),
    )
    config = make_job_config(dtype="bfloat16", micro_batch_tokens=1)
    config = dataclasses.replace(config, reshard_each_pass=reshard_each_pass)
    trainer = build_trainer(tiny_model, config)
    trainer.step([[make_sample([9], [5 + i] * 3, reward=i) for i in range(4)]])
    unit_count = 3  # two blocks and the root
    assert calls["reduce"] == unit_count * count
    assert calls["gather"] == (unit_count + 2 * reshard_each_pass) * count


# ---- The optimizer's state ----


def test_resume_after_three_steps_matches_six_uninterrupted_steps(tiny_model, tmp_path):
    model, config = make_model(), make_job_config(warmup_steps=5, weight_decay=0.1)
    batches = [make_groups(model, seed) for seed in range(6)]
    original, resumed = build_trainer(tiny_model, config), build_trainer(tiny_model, config)
    learning_rates = [original.step(batch)["lr"] for batch in batches[:3]]
    checkpoint.write_shards(tmp_path, original.get_state())
    checkpoint.commit_checkpoint(tmp_path, checkpoint.Progress(step=3), 1)
    checkpoint.load_checkpoint(checkpoint.list_checkpoints(tmp_path)[-1], resumed.get_state())
    resumed.version = 3
    for batch in batches[3:]:
        original.step(batch)
        learning_rates.append(resumed.step(batch)["lr"])
    assert learning_rates == pytest.approx([2e-4, 4e-4, 6e-4, 8e-4, 1e-3, 1e-3])
    assert_tensors_close(resumed.get_state(), original.get_state(), tolerance=1e-7)


def test_small_updates_accumulate_in_float32_master_weights(tmp_path):
    model = make_model()
    torch.nn.init.ones_(model.model.norm.weight)
    config = make_job_config(dtype="bfloat16", lr=1e-5, weight_decay=1.0)
    trainer = build_trainer(save_model(model.bfloat16(), tmp_path), config)
    for _ in range(100):  # the gradient is zero, and weight decay subtracts 1e-5 per step
        trainer.step([[make_sample([1], [5], version=-2)]])
    state = trainer.get_state()
    assert {t.dtype for tensors in state.values() for t in tensors.values()} == {torch.float32}
    norm_weight = state["model.norm.weight"]["weight"].full_tensor()
    assert norm_weight[0].item() == pytest.approx(0.9990, abs=1e-5)


def test_reference_ema_is_float32_under_bfloat16(tiny_model):
    config = make_job_config(**CRITIC_SETTINGS | {"dtype": "bfloat16", "reference_ema": 1e-3})
    trainer = build_trainer(tiny_model, config)
    initial = gather_all_weights(trainer)[2]["model.norm.weight"].clone()
    assert trainer.step(make_groups(make_model()))["value_loss"] > 0
    actor, _, reference = (w.get("model.norm.weight") for w in gather_all_weights(trainer))
    assert (reference - initial).abs().max() > 5e-7
    torch.testing.assert_close(reference, initial.lerp(actor, 1e-3), atol=2e-7, rtol=0)


def test_nonfinite_gradient_changes_neither_weights_nor_adam_state(tiny_model):
    trainer, groups = build_trainer(tiny_model, make_job_config()), make_groups(make_model())
    trainer.step(groups)
    expected = copy.deepcopy(trainer.get_state())
    groups[0][0].logps[0] = math.nan
    metrics = trainer.step(groups)
    assert metrics["skipped_updates"] == 1 and metrics["grad_norm"] is None
    assert_tensors_close(trainer.get_state(), expected, tolerance=0)


# ---- Metrics ----


@pytest.mark.parametrize("is_loaded", [False, True])
def test_dropout_is_disabled(is_loaded, tmp_path):
    model = make_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    groups = make_groups(model, logp_noise=0)
    if is_loaded:
        trainer = Trainer(model.train(), make_ppo_config(loss="naive"))
    else:
        trainer = build_trainer(save_model(model, tmp_path), make_job_config(loss="naive"))
    metrics = trainer.step(groups)
    assert metrics["logp_gap"] < 1e-5 and metrics["clip_fraction"] == 0


def test_model_loaded_by_name_applies_the_attention_softcap(tmp_path):
    model = make_eager_model("gemma2")
    trainer = Trainer(save_model(model, tmp_path), make_ppo_config())
    assert trainer.step(make_groups(model, logp_noise=0))["logp_gap"] < 1e-5


@pytest.mark.parametrize("reward_scale", [1, 0])
def test_logp_gap_detects_engine_with_different_weights(tiny_model, reward_scale):
    groups = make_groups(make_model(seed=1), logp_noise=0)
    for i, sample in enumerate(sum(groups, [])):
        sample.reward = reward_scale * i
    trainer = build_trainer(tiny_model, make_job_config())
    assert trainer.step(groups)["logp_gap"] > 0.1
    assert trainer.step(groups)["logp_gap"] is None  # at version 1, no token is fresh


def test_stale_batch_reports_behavior_kl_and_effective_sample_size(tiny_model):
    model = make_model(tie_word_embeddings=True)
    group = [make_sample([1, 9], [5 + i, 6], reward=i, version=-2) for i in range(2)]
    for sample, weights in zip(group, [(1, 1), (2, 4)], strict=True):
        logps = compute_reference_logps(model, sample, 0.7).tolist()
        sample.logps = [logp - math.log(w) for logp, w in zip(logps, weights, strict=True)]
    metrics = build_trainer(tiny_model, make_job_config()).step([group])
    assert metrics["logp_gap"] is None
    assert metrics["behavior_kl"] == pytest.approx((1 + 3 - math.log(8)) / 4, abs=1e-4)
    assert metrics["effective_sample_size"] == pytest.approx(8**2 / (4 * 22), abs=1e-4)

    group[1].reward = 0  # all advantages are zero, so only the first sample is compared
    metrics = build_trainer(tiny_model, make_job_config()).step([group])
    assert metrics["behavior_kl"] == pytest.approx(0, abs=1e-4)
    assert metrics["effective_sample_size"] == pytest.approx(1, abs=1e-4)


# ---- The gradient on a GPU ----


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "overrides",
    [
        {"dtype": "bfloat16"},  # as in GPU_RECIPE
        {"dtype": "bfloat16", "activation_checkpointing": True, "reshard_each_pass": True},
        {"dtype": "bfloat16", "compile": False},
        {"dtype": "float32", "minibatches": 2},
        {"dtype": "float32", "compile": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("micro_batch_tokens", [40, 10_000])
def test_gpu_gradient_matches_reference(overrides, micro_batch_tokens, tmp_path):
    model = make_model("qwen2")
    config = make_job_config(gpus=1, micro_batch_tokens=micro_batch_tokens, **overrides)
    groups = make_groups(model, logp_noise=0, max_length=300)  # several blocks of the mask
    trainer = build_trainer(save_model(model, tmp_path), config)
    assert trainer.actor.is_compiled == config.compile
    metrics, gradient = run_step_with_gradient(trainer, groups)
    max_gap, max_error = (0.02, 0.1) if config.dtype == "bfloat16" else (1e-4, 1e-3)
    assert metrics["logp_gap"] < max_gap
    for name, expected in run_reference_step(model, groups, config).items():
        assert (gradient[name] - expected).norm() <= max_error * expected.norm(), name


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_compiled_gradient_matches_reference_for_every_model_type(model_type, tmp_path):
    torch._dynamo.reset()
    model, config = make_eager_model(model_type), make_job_config(gpus=1, dtype="bfloat16")
    groups = make_groups(model, logp_noise=0, max_length=300)
    trainer = build_trainer(save_model(model, tmp_path), config)
    _, gradient = run_step_with_gradient(trainer, groups)
    assert compute_relative_error(gradient, run_reference_step(model, groups, config)) < 0.05


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype, max_error", [("float32", 1e-3), ("bfloat16", 0.05)])
def test_padded_gpu_gradient_matches_reference(dtype, max_error):
    model, config = make_model("granite"), make_ppo_config(dtype=dtype)
    groups = make_groups(model, logp_noise=0)
    _, gradient = run_step_with_gradient(Trainer(copy.deepcopy(model), config, "cuda"), groups)
    assert compute_relative_error(gradient, run_reference_step(model, groups, config)) < max_error
