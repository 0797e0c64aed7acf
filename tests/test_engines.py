"""One suite for all engines. The reference is the model's own uncached forward pass."""

import copy
import gc
import itertools
import json
import random

import pytest
import torch
from model_fixtures import (
    EXTENDED_TYPES,
    HYBRID_TYPES,
    MODEL_TYPES,
    PLAIN_TYPES,
    add_request,
    assert_logps_match_versions,
    collect_samples,
    make_eager_model,
    make_model,
    needs_gpu,
    save_model,
)
from transformers import AutoModelForCausalLM

from channel import compute_checksum
from rollout import TransformersEngine, VllmEngine
from runtime.torch_engine import TorchEngine
from runtime.vllm_cpu import VllmCpuEngine

VLLM_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VLLM_ENGINE_CLASS = VllmEngine if VLLM_DEVICE == "cuda" else VllmCpuEngine
GPU_MARKS = [pytest.mark.gpu, needs_gpu]
# In bfloat16 the largest error seen on these models is about 0.02, and a stale KV cache gives 0.3.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
ENGINES = [
    "torch",
    pytest.param("torch-cuda", marks=GPU_MARKS),
    pytest.param("torch-cuda-bfloat16", marks=GPU_MARKS),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("vllm-cuda-bfloat16", marks=[pytest.mark.vllm, *GPU_MARKS]),
    "transformers",
    pytest.param("transformers-cuda", marks=GPU_MARKS),
]


@pytest.fixture(params=ENGINES)
def make_engine(request, monkeypatch):
    """GPU_RECIPE runs vllm-cuda-bfloat16: FlashAttention, CUDA graphs and async scheduling."""
    dtype = torch.bfloat16 if "bfloat16" in request.param else torch.float32
    device = "cuda" if "cuda" in request.param else "cpu"
    # In float32 vLLM's attention is a Triton kernel, whose products default to TF32's 10 bits.
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")

    def build_engine(model_directory, max_batch=64, **options):
        if "transformers" in request.param:
            model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
            model.set_attn_implementation("eager")
            return TransformersEngine(model.to(device), **options)
        options |= {"dtype": dtype, "max_batch": max_batch}
        if "torch" in request.param:
            return TorchEngine(model_directory, device=device, **options)
        gc.collect()  # an earlier engine's finalizer would destroy this engine's process groups
        from vllm.distributed import destroy_model_parallel
        from vllm.model_executor.models import registry

        # vLLM inspects each new architecture in a subprocess, whose imports outlast the test.
        monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
        destroy_model_parallel()  # the groups of a dense model lack the one for experts
        options |= {"context": 256, "device": VLLM_DEVICE, "gpu_memory": 0.01}
        if VLLM_DEVICE == "cuda":
            options |= {"kv_cache_bytes": 2**26, "compile": dtype == torch.bfloat16}
        return VLLM_ENGINE_CLASS(model_directory, **options)

    build_engine.dtype, build_engine.tolerance = dtype, TOLERANCES[dtype]
    # Async scheduling returns each token one call of `step` later.
    build_engine.delay = int("vllm" in request.param and VLLM_DEVICE == "cuda")
    return build_engine


def get_weights(model, dtype):
    """Return a state dict in `dtype`, as the weight buffer holds it."""
    return copy.deepcopy(model).to(dtype).state_dict()


def check_two_weight_updates(make_engine, models, directory):
    engine = make_engine(save_model(models[0], directory))
    for model in models:  # vLLM runs some types on transformers' classes, patched to read this
        model.base_model.do_not_compile = True
    long_prompt = [3 + i % 120 for i in range(200)]  # longer than a block of vLLM's prefix cache
    prompts = [long_prompt] * 3 + [[5], [120, 7, 127]]
    request_ids = [add_request(engine, prompt, 12) for prompt in prompts]
    for version, step_count in [(1, 5), (2, 4)]:
        for _ in range(step_count):
            assert not engine.step()
        expected = compute_checksum(p.to(make_engine.dtype) for p in models[version].parameters())
        assert int(compute_checksum(engine.read_weights())) != expected
        engine.load_weights(get_weights(models[version], make_engine.dtype), version)
        assert int(compute_checksum(engine.read_weights())) == expected

    delay = make_engine.delay  # the token in flight at a weight update is sampled again
    for sample in collect_samples(engine, request_ids):
        # 12 in total: preemption does not reset max_new_tokens.
        assert sample.versions == [0] * (5 - delay) + [1] * (4 - delay) + [2] * (3 + 2 * delay)
        assert sample.truncated
        assert_logps_match_versions(sample, models, tolerance=make_engine.tolerance)
    # The prefix cache must hold nothing that older versions computed for this prompt.
    (sample,) = collect_samples(engine, [add_request(engine, long_prompt, 3)])
    assert sample.versions == [2] * 3
    assert_logps_match_versions(sample, models, tolerance=make_engine.tolerance)


ARCHITECTURES = [("llama", True), ("llama", False), ("qwen2", True), ("gpt2", True)]
ARCHITECTURES += [(name, name == "gemma") for name in PLAIN_TYPES if name not in ("llama", "gpt2")]
ARCHITECTURES += [(name, "gemma" in name) for name in EXTENDED_TYPES]


@pytest.mark.parametrize("model_type, is_tied", ARCHITECTURES)
def test_logps_match_versions_across_two_weight_updates(make_engine, model_type, is_tied, tmp_path):
    models = [make_eager_model(model_type, seed, tie_word_embeddings=is_tied) for seed in range(3)]
    check_two_weight_updates(make_engine, models, tmp_path)


@pytest.mark.parametrize("model_type", [*HYBRID_TYPES, "mixtral"])
@pytest.mark.parametrize("make_engine", ["transformers"], indirect=True)
def test_logps_match_versions_for_further_model_types(make_engine, model_type, tmp_path):
    models = [make_model(model_type, seed) for seed in range(3)]
    check_two_weight_updates(make_engine, models, tmp_path)


@pytest.mark.vllm
@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("make_engine", ["vllm-cuda-bfloat16"], indirect=True)
def test_logps_match_versions_for_hybrid_on_vllm(make_engine, tmp_path):
    """The CPU build needs torchvision for this family, which does not import beside its torch."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    models = [make_model("qwen3_5_text", seed, **sizes) for seed in range(3)]
    check_two_weight_updates(make_engine, models, tmp_path)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_torch_and_transformers_engines_agree_across_weight_update(model_type, tmp_path):
    model, new_weights = make_eager_model(model_type), make_model(model_type, seed=1).state_dict()
    prompts = [list(range(3, 40)), list(range(3, 40)), [5], [120, 7, 127]]

    def generate_greedily(engine):
        request_ids = [add_request(engine, ids, 7 + i, 0) for i, ids in enumerate(prompts)]
        for _ in range(4):
            assert not engine.step()
        engine.load_weights(new_weights, 1)
        return collect_samples(engine, request_ids)

    torch_samples = generate_greedily(TorchEngine(save_model(model, tmp_path)))
    transformers_samples = generate_greedily(TransformersEngine(model))
    for actual, expected in zip(torch_samples, transformers_samples, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.versions == expected.versions == [0] * 4 + [1] * (len(actual.tokens) - 4)
        assert actual.logps == pytest.approx(expected.logps, abs=1e-4)


@pytest.mark.parametrize("make_engine", ["torch", "transformers"], indirect=True)
def test_checksum_covers_buffers_of_state_dict(make_engine, tmp_path):
    model = make_model("glm4_moe")
    engine = make_engine(save_model(model, tmp_path))
    model.model.layers[1].mlp.gate.e_score_correction_bias.uniform_()
    engine.load_weights(model.state_dict(), 1)
    assert compute_checksum(engine.read_weights()) == compute_checksum(model.state_dict().values())


def test_random_requests_and_weight_updates(make_engine, tmp_path):
    rng, models = random.Random(0), [make_model(seed=seed) for seed in range(3)]
    engine = make_engine(save_model(models[0], tmp_path), max_batch=8)
    requests, finished, versions = {}, {}, [models[0]]
    for step in itertools.count():
        if step < 60 and rng.random() < 0.4:
            prompt = rng.choices(range(128), k=rng.randint(1, 40))
            request = (prompt, rng.randint(1, 25), rng.choice([0.7, 1.3]), range(10))
            requests |= {add_request(engine, *request): request for _ in range(rng.randint(1, 4))}
        if rng.random() < 0.1:
            versions.append(models[len(versions) % 3])
            engine.load_weights(get_weights(versions[-1], make_engine.dtype), len(versions) - 1)
        finished |= engine.step()
        if step >= 60 and len(finished) == len(requests):
            break

    for request_id, (prompt, limit, temperature, stop_tokens) in requests.items():
        sample = finished[request_id]
        assert sample.prompt == prompt and not set(sample.tokens[:-1]) & set(stop_tokens)
        assert sample.truncated == (sample.tokens[-1] not in stop_tokens)
        assert len(sample.tokens) == limit if sample.truncated else len(sample.tokens) <= limit
        assert_logps_match_versions(sample, versions, temperature, make_engine.tolerance)
    assert any(len(set(sample.versions)) > 1 for sample in finished.values())


def test_short_requests_finish_before_an_earlier_long_request(make_engine, tiny_model):
    engine = make_engine(tiny_model, max_batch=2)
    _, *short_ids = [add_request(engine, [5, 6], length) for length in (100, 2, 2, 2, 2)]
    assert [request_id for _ in range(30) for request_id in engine.step()] == short_ids


def test_generation_config_sampling_settings_are_ignored(make_engine, tmp_path):
    model = make_model()
    model_directory = save_model(model, tmp_path)
    settings = {"do_sample": True, "top_k": 1, "top_p": 0.1, "repetition_penalty": 1.3}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    engine = make_engine(model_directory)
    samples = collect_samples(engine, [add_request(engine, [5, 6, 5], 8) for _ in range(16)])
    assert len({tuple(sample.tokens) for sample in samples}) == 16
    for sample in samples:
        assert_logps_match_versions(sample, [model], tolerance=make_engine.tolerance)


def test_tokens_follow_model_distribution_and_zero_temperature_is_greedy(make_engine, tmp_path):
    model = make_model()
    engine = make_engine(save_model(model, tmp_path))
    probs = (model(torch.tensor([[5, 6]])).logits[0, -1] / 0.7).softmax(-1).detach()
    samples = collect_samples(engine, [add_request(engine, [5, 6], 1) for _ in range(3000)])
    counts = torch.tensor([sample.tokens[0] for sample in samples]).bincount(minlength=128)
    assert ((counts - 3000 * probs) ** 2 / (3000 * probs)).sum() < 200  # chi-square, mean 127
    (greedy,) = collect_samples(engine, [add_request(engine, [5, 6], 1, temperature=0)])
    assert greedy.tokens == [probs.argmax()]


def test_seed_determines_completion(make_engine, tiny_model):
    def generate_tokens(seed):
        engine = make_engine(tiny_model, seed=seed)
        return collect_samples(engine, [add_request(engine, [5, 6], 10)])[0].tokens

    assert generate_tokens(1) == generate_tokens(1) != generate_tokens(2)
