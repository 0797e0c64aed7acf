"""Whole jobs on tiny random models with windows, soft caps, experts or recurrent layers."""

import model_fixtures
import pytest
import torch
from job_runner import assert_launch_fails, make_toy_flags, run_forked
from model_fixtures import make_model, needs_cpu_build, needs_gpu
from transformers import AutoModelForCausalLM

from runtime.export import export_checkpoint

FLAGS = "--steps 3 --entropy-coef 0.01 --kl-coef 0.01 --eval-rows 4 --prompts-per-step 4"
WRAPPED_TYPES = ("gemma3_text", "qwen3_5_text")


def save_published_layout(model_type, directory):
    is_wrapped = model_type in WRAPPED_TYPES
    save = model_fixtures.save_multimodal_model if is_wrapped else model_fixtures.save_model
    return make_toy_flags(save(make_model(model_type), directory / "base"), directory)


def assert_weights_and_logps_agree(job, max_gap):
    metrics = job.read()
    assert metrics[-1]["checked_version"] > 0 and all(record["grad_norm"] for record in metrics)
    assert max(record["logp_gap"] for record in metrics if record["fresh_tokens"]) < max_gap


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_job_trains_on_two_ranks_resumes_and_exports(model_type, tmp_path):
    flags = f"{save_published_layout(model_type, tmp_path)} {FLAGS} --staleness 0"
    is_packed = model_type in model_fixtures.EXTENDED_TYPES
    # Micro-batches this small leave some experts without a token.
    flags += " --trainer-workers 2 --micro-batch-tokens 40" + " --critic" * is_packed
    job = run_forked(tmp_path / "run", flags)
    assert ("trains on packed rows, samples on the fast sampler" in job.output) == is_packed
    assert ("trains on the model's own forward pass" in job.output) != is_packed
    job = run_forked(job.out, "--resume --steps 4 --trainer-workers 1")
    assert len(job.read()) == 4
    assert_weights_and_logps_agree(job, 1e-4)

    export_checkpoint(str(job.out / "checkpoints/step-4"), tmp_path / "exported", "float32")
    directories = job.out / "model", tmp_path / "exported"
    trained, exported = (AutoModelForCausalLM.from_pretrained(d).state_dict() for d in directories)
    torch.testing.assert_close(trained, exported, atol=0, rtol=0)
    for name, initial in make_model(model_type).state_dict().items():
        assert 0 < (trained[name] - initial).abs().max() < 0.01, name


@pytest.mark.slow
def test_critic_is_refused_for_hybrid(tmp_path):
    flags = f"{save_published_layout('qwen3_5_text', tmp_path)} --critic"
    assert_launch_fails(tmp_path / "run", flags, "--critic needs packing, which is off by")


@pytest.mark.vllm
@needs_cpu_build
def test_multimodal_checkpoint_trains_on_vllm(tmp_path):
    flags = f"{save_published_layout('gemma3_text', tmp_path)} {FLAGS} --staleness 0 --engine vllm"
    assert_weights_and_logps_agree(run_forked(tmp_path / "run", flags), 1e-4)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("model_type", [*model_fixtures.EXTENDED_TYPES, "qwen3_5_text"])
def test_job_trains_on_gpu(model_type, engine, tmp_path):
    flags = f"{save_published_layout(model_type, tmp_path)} {FLAGS} --staleness 0 --gpus 1"
    flags += f" --engine {engine} --max-prompt-tokens 64 --max-batch 32 --micro-batch-tokens 1024"
    assert_weights_and_logps_agree(run_forked(tmp_path / "run", flags), 0.05)
