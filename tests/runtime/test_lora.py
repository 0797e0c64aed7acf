"""LoRA in the trainer and the engines. The reference is peft's own unpadded forward pass."""

import copy
import gc

import pytest
import torch
from model_fixtures import (
    add_request,
    assert_logps_match_versions,
    assert_tensors_close,
    collect_samples,
    make_groups,
    make_job_config,
    make_model,
    needs_gpu,
    run_on_ranks,
    run_reference_step,
    save_model,
    use_single_rank_group,
)
from transformers import AutoModelForCausalLM

from channel import compute_checksum
from rollout import TransformersEngine
from runtime import lora, placement
from runtime.config import GPU_RECIPE, Config, resolve_config
from runtime.lora_engines import AdapterEngine, VllmAdapterEngine
from runtime.lora_flags import LoraFlags
from runtime.torch_engine import TorchEngine
from runtime.trainer_setup import build_ppo_config, build_trainer
from trainer import gather_full_tensor

SETTINGS = {"lora_rank": 4, "lora_alpha": 6.0}  # a scale of 1.5 is not exact in bfloat16
FLAGS = LoraFlags(**SETTINGS)
GPU_MARKS = [pytest.mark.gpu, needs_gpu]
VLLM_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_adapted_model(model, seed=None, scale=0.05, flags=FLAGS):
    """Return a copy with an adapter. With `seed` its B is random, as after training."""
    lora.add_adapter(model := copy.deepcopy(model), flags)
    if seed is not None:
        torch.manual_seed(seed)
        for name, weight in lora.get_adapter_weights(model).items():
            weight.data += scale * torch.randn_like(weight) * (".lora_B." in name)
    return model


def get_update(model, dtype=torch.float32):
    return {n: w.detach().to(dtype) for n, w in lora.get_adapter_weights(model).items()}


def train_adapter(model_directory, batches, settings):
    trainer = build_trainer(model_directory, make_job_config(**SETTINGS | settings))
    metrics = [trainer.step(groups) for groups in batches]
    weights = lora.get_adapter_weights(trainer.model)
    weights = {name: gather_full_tensor(w.detach()).cpu() for name, w in weights.items()}
    return weights, metrics, sorted(dict(trainer.weights()))


def train_reference_adapter(model, batches, settings):
    model, config = make_adapted_model(model), build_ppo_config(make_job_config(**settings))
    parameters = lora.get_adapter_weights(model).values()
    optimizer = torch.optim.AdamW(parameters, config.lr, eps=config.adam_eps, weight_decay=0)
    for groups in batches:
        run_reference_step(model, groups, config, optimizer)
    return get_update(model)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_steps_match_reference_and_publish_only_adapter(model_type, tmp_path):
    model, settings = make_model(model_type), {"minibatches": 2}
    batches = [make_groups(model, seed) for seed in range(2)]
    weights, _, published_names = train_adapter(save_model(model, tmp_path), batches, settings)
    assert_tensors_close(weights, expected := train_reference_adapter(model, batches, settings))
    assert published_names == sorted(expected) and all(".lora_" in name for name in expected)
    assert all(weight.abs().max() > 1e-3 for weight in weights.values())


def train_with_both_shardings(model_directory, batches):
    settings = [
        {"reshard_each_pass": reshard, "micro_batch_tokens": 40} for reshard in (False, True)
    ]
    return [train_adapter(model_directory, batches, s)[0] for s in settings]


def test_two_ranks_match_reference_with_replicated_and_sharded_base(tmp_path):
    model = make_model(tie_word_embeddings=True)
    batches = [make_groups(model, seed) for seed in range(2)]
    arguments = save_model(model, tmp_path / "model"), batches
    for weights in run_on_ranks(train_with_both_shardings, 2, tmp_path, *arguments)[0]:
        assert_tensors_close(weights, train_reference_adapter(model, batches, {}))


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=GPU_MARKS)])
@use_single_rank_group()
def test_base_is_stored_once_in_compute_dtype_and_is_kl_reference(tiny_model, gpus):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    config = make_job_config(**SETTINGS, dtype="bfloat16", kl_coef=0.1, lr=0.03, gpus=gpus)
    trainer, groups = build_trainer(tiny_model, config), make_groups(model, logp_noise=0)
    frozen = [weight for weight in trainer.model.parameters() if not weight.requires_grad]
    assert {(type(w), w.dtype) for w in frozen} == {(torch.nn.Parameter, torch.bfloat16)}
    adapter_size = sum(map(torch.numel, lora.get_adapter_weights(trainer.model).values()))
    assert sum(map(torch.numel, trainer.reference.values())) == adapter_size
    assert all(".lora_" in name for name in trainer.get_state())

    # The samples' log-probs are the base model's, so their KL from the reference stays near 0.
    first, second = trainer.step(groups), trainer.step(groups)
    assert second["kl"] == first["kl"] == pytest.approx(0, abs=0.1)
    assert second["behavior_kl"] > 100 * first["behavior_kl"]


@pytest.fixture(
    params=[
        "torch",
        "torch-bfloat16",
        "transformers",
        pytest.param("torch-cuda-bfloat16", marks=GPU_MARKS),
        pytest.param(
            "vllm-bfloat16", marks=[pytest.mark.vllm, *GPU_MARKS[: torch.cuda.is_available()]]
        ),
    ]
)
def make_engine(request, tmp_path):
    dtype = torch.bfloat16 if "bfloat16" in request.param else torch.float32

    def build_engine(model):
        directory = save_model(model, tmp_path)
        if "transformers" in request.param:
            return AdapterEngine(TransformersEngine(copy.deepcopy(model)), FLAGS)
        if "torch" in request.param:
            device = "cuda" if "cuda" in request.param else "cpu"
            return AdapterEngine(TorchEngine(directory, device=device, dtype=dtype), FLAGS)
        gc.collect()  # an earlier engine's finalizer would destroy this engine's process groups
        options = {"kv_cache_bytes": 2**26} if VLLM_DEVICE == "cuda" else {}
        options |= {"context": 256, "device": VLLM_DEVICE, "gpu_memory": 0.01, "max_batch": 8}
        return VllmAdapterEngine(directory, FLAGS, dtype=dtype, **options)

    build_engine.dtype = dtype
    return build_engine


@pytest.mark.parametrize("model_type", ["llama", "phi3"])  # the second has fused layers
def test_engine_matches_each_version_across_two_interruptions(make_engine, model_type):
    model, dtype = make_model(model_type), make_engine.dtype
    engine = make_engine(model)
    models = [make_adapted_model(model), *(make_adapted_model(model, seed) for seed in (1, 2))]
    request_ids = []
    for version, adapted_model in enumerate(models):
        engine.load_weights(update := get_update(adapted_model, dtype), version)
        assert compute_checksum(engine.read_weights()).item() == compute_checksum(update.values())
        request_ids.append(add_request(engine, [1, 5, 6, 7 + version], 30))
        for _ in range(5):
            assert not engine.step()
    samples = collect_samples(engine, request_ids)
    assert set(samples[0].versions) == {0, 1, 2}
    tolerance = 1e-4 if dtype == torch.float32 else 0.06
    for sample in samples:
        assert_logps_match_versions(sample, models, tolerance=tolerance)
    with pytest.raises(AssertionError):  # the adapters differ by more than the tolerance
        assert_logps_match_versions(samples[0], [models[1]] * 3, tolerance=tolerance)


def test_update_below_bfloat16_resolution_reaches_engine(make_engine):
    """Each weight of the base is 1/16 or -1/16, which bfloat16 cannot change by less than 2^-12."""
    model = make_model()
    for weight in model.model.layers.parameters():
        weight.data = weight.data.sign() / 16 if weight.ndim == 2 else weight.data
    adapted_model = make_adapted_model(model)
    for name, weight in lora.get_adapter_weights(adapted_model).items():
        weight.data.fill_(0.002 if ".lora_B." in name else 0.008)
    merged = copy.deepcopy(adapted_model).bfloat16()
    for layer in (layer for layer in merged.modules() if hasattr(layer, "lora_A")):
        layer.merge()
        assert (layer.weight.abs() == 1 / 16).all()  # so a merge would lose the whole update

    engine, logps = make_engine(model), []
    for version, version_model in enumerate([make_adapted_model(model)] * 2 + [adapted_model]):
        engine.load_weights(get_update(version_model, make_engine.dtype), version)
        request_id = add_request(engine, list(range(3, 60)), 8, temperature=0)
        logps.append(collect_samples(engine, [request_id])[0].logps)
    assert logps[0] == logps[1] != pytest.approx(logps[2], abs=1e-4)


def test_repeated_merging_does_not_drift():
    model = make_model()
    engine = AdapterEngine(TransformersEngine(copy.deepcopy(model)), FLAGS)
    update = get_update(make_adapted_model(model))
    for version in range(100):
        engine.load_weights({n: torch.randn_like(w) / 20 for n, w in update.items()}, version)
    engine.load_weights(update, 100)
    assert_tensors_close(lora.get_base_weights(engine.model), model.state_dict(), tolerance=1e-6)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "qwen3_moe", "mamba", "qwen3_5_text"])
def test_exported_adapter_merges_to_same_function(model_type, tmp_path):
    """With 20 or more layers, peft would store only the ends of their names."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes |= {"shared_expert_intermediate_size": 16, "num_hidden_layers": 3}
    model = make_model(model_type, **sizes if model_type == "qwen2_moe" else {})
    adapted_model, ids = make_adapted_model(model, seed=0), torch.tensor([[1, 5, 9, 40]])
    lora.export_adapter(adapted_model, get_update(adapted_model), {}, tmp_path)
    initial_logits, expected = model(ids).logits, adapted_model(ids).logits
    merged_logits = lora.merge_adapter(model, tmp_path)(ids).logits
    torch.testing.assert_close(merged_logits, expected, atol=1e-4, rtol=0)
    assert (expected - initial_logits).abs().max() > 0.01


def test_targets_select_layers_by_name():
    model = make_model()
    assert len(lora.list_target_layers(model, ())) == 14
    names = lora.list_target_layers(model, ("q_proj", "1.mlp.up_proj"))
    assert [name.removeprefix("model.layers.") for name in names] == [
        "0.self_attn.q_proj", "1.self_attn.q_proj", "1.mlp.up_proj",
    ]  # fmt: skip
    for target in ("proj", "lm_head", "q_proj,v_proj"):
        with pytest.raises(ValueError, match=f"no {target}; choose from down_proj gate_proj"):
            lora.list_target_layers(model, (target,))


def test_default_lr_is_ten_times_that_of_full_training():
    assert resolve_config({"lora_rank": 8}).lr == pytest.approx(2e-4)
    assert resolve_config({"lora_rank": 8, "gpus": 1}).lr == pytest.approx(1.7e-4)
    assert resolve_config({"lora_rank": 8, "lr": 1e-5}).lr == 1e-5


def test_7b_model_fits_one_80_gb_gpu_only_with_lora():
    shape, gpu_bytes = (7_615_616_512, 28, 3584, 18944, 3584, 512, 152064), 79 * 2**30
    config = Config(**GPU_RECIPE, gpus=1, max_prompt_tokens=1024)
    with pytest.raises(ValueError, match="each trainer rank needs"):
        placement.plan_gpu_memory(config, placement.ModelSize(*shape), 1, gpu_bytes)
    size = placement.ModelSize(*shape, adapter_parameter_count=40_370_176)
    plan = placement.plan_gpu_memory(config.update(lora_rank=16), size, 1, gpu_bytes)
    assert plan.trainer_limit_bytes > 2 * shape[0] and plan.kv_cache_bytes > 8 * 2**30
