"""The whole job, from the command line."""

import json
import struct
import subprocess
import sys

import model_fixtures
import pytest
import torch
from job_runner import FUNCTIONS_FILE, ROOT, Job, replace_reward, run, run_forked
from transformers import AutoModelForCausalLM, AutoTokenizer

from runtime import plotting


def assert_task_learned(job, steps, expect_interruption=True):
    """Return the logp_gap of each step after the first that has one."""
    metrics, evals = job.read(), job.read("evals")
    assert [record["step"] for record in metrics] == list(range(1, steps + 1))
    # A policy that ignored the prompt could reach 0.5 at most.
    assert evals[0]["reward"] < 0.3 and evals[-1]["reward"] > 0.7
    assert evals[-1]["step"] == steps
    assert any(record["interrupted"] for record in metrics) or not expect_interruption
    return [record["logp_gap"] for record in metrics[1:] if record["logp_gap"] is not None]


def test_two_rollout_workers_and_two_ranks_learn_toy_task(toy_flags, tmp_path):
    # Few steps: once the task is solved, Adam amplifies the few nonzero gradients.
    flags = "--rollout-workers 2 --trainer-workers 2 --steps 30 --lr 4e-4 --temperature 0.7"
    flags += " --eval-every 10"
    job = run(tmp_path / "run", f"{toy_flags} {flags} --micro-batch-tokens 200 --max-batch 8")
    assert max(assert_task_learned(job, 30)) < 1e-4
    job.assert_gone_within(10)
    assert "step 30: held-out reward" in job.output

    tokenizer = AutoTokenizer.from_pretrained(job.out / "model")
    for name in ("model", "best"):
        model = AutoModelForCausalLM.from_pretrained(job.out / name)
        for prompt, predicate in [("200 0000", str.isdigit), ("200 AAAA", str.isupper)]:
            logits = model(torch.tensor([tokenizer.encode(prompt)])).logits
            assert predicate(tokenizer.decode(logits[0, -1].argmax()))
    assert json.loads((job.out / "config.json").read_text())["format_version"] == 2
    assert len(job.read("samples")) == 30 * 64
    assert (job.out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_ppo_with_critic_and_kl_term_learns_on_two_ranks_and_resumes(toy_flags, tmp_path):
    recipe = "--critic --kl-coef 0.005 --reference-ema 0.1 --gae-lambda 0.9 --minibatches 2"
    flags = f"{toy_flags} {recipe} --trainer-workers 2 --steps 30 --lr 4e-4 --temperature 0.7"
    job = run_forked(tmp_path / "run", flags)
    assert_task_learned(job, 30, expect_interruption=False)  # the trainer is the bottleneck
    assert "view tensor" not in job.output
    before = job.read()
    kls = [record["kl"] for record in before]
    assert abs(kls[0]) < 1e-3 and kls[-1] < max(kls) / 2  # the EMA reference tracks the policy
    assert before[-1]["value_loss"] < before[0]["value_loss"] / 2

    # A reinitialized critic would have a high value_loss, and a reinitialized reference a high KL.
    after = run_forked(job.out, "--resume --steps 31 --trainer-workers 1 --eval-rows 0").read()[-1]
    assert after["value_loss"] < before[0]["value_loss"] / 2 and after["kl"] < max(kls) / 2
    rejected = run_forked(job.out, "--resume --no-critic --gae-lambda 1", status=1)
    assert "cannot turn --critic" in rejected.output


@pytest.mark.vllm
@model_fixtures.needs_cpu_build
def test_job_learns_on_vllm(toy_flags, tmp_path):
    flags = "--engine vllm --steps 30 --lr 4e-4 --temperature 0.7 --max-batch 24"
    job = run(tmp_path / "run", f"{toy_flags} {flags}")
    assert max(assert_task_learned(job, 30)) < 1e-4
    job.assert_gone_within(10)


@pytest.mark.gpu
@model_fixtures.needs_gpu
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("gpus", [1, 4])
def test_job_learns_on_gpus(engine, gpus, toy_flags, tmp_path):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    sizes = "--prompts-per-step 8 --samples-per-prompt 8 --max-prompt-tokens 64 --max-batch 8"
    job = run(tmp_path / "run", f"{toy_flags} --gpus {gpus} --engine {engine} --steps 60 {sizes}")
    assert max(assert_task_learned(job, 60), default=0) < 0.05
    assert "leaked" not in job.output and job.read()[-1]["checked_version"] >= 57


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--trainer-workers 2", marks=pytest.mark.slow),
        pytest.param(
            "--gpus 1 --engines-per-gpu 2",
            marks=[pytest.mark.vllm, pytest.mark.gpu, model_fixtures.needs_gpu],
        ),
    ],
)
def test_self_test_passes(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = run(tmp_path / "run", f"--self-test {flags}").output
    print(output)
    assert "passed  resume" in output and "self-test passed" in output
    assert ("passed  device mapping" in output) == ("--gpus" in flags)


def test_concurrent_jobs_finish_without_leaks_and_plot_together(toy_flags, tmp_path):
    training_flags = replace_reward(toy_flags, f"{FUNCTIONS_FILE}:compute_reward_parts")
    training_flags += f" --steps 3 --staleness 0 --workflow {FUNCTIONS_FILE}:show_progress_bar"
    evaluation_flags = f"{toy_flags} --steps 0 --eval-samples 3 --eval-temperature 0"
    evaluation_flags += " --rollout-workers 2"
    with (
        Job(tmp_path / "a$b$", training_flags) as training,  # matplotlib parses $...$ as math
        Job(tmp_path / "c", evaluation_flags) as evaluation,
    ):
        for job in (evaluation, training):
            job.finish().assert_gone_within(10)
            assert "leaked" not in job.output  # the resource tracker's warning about semaphores
    assert len(training.read()) == 3
    for record in training.read():
        assert record["age_max"] == record["interrupted"] == 0 and record["logp_gap"] < 1e-4
        assert record["reward"] == pytest.approx(record["reward/kind"] + record["reward/bonus"])
    assert [(r["step"], r["rows"]) for r in evaluation.read("evals")] == [(0, 32)]
    assert not evaluation.read() and not (evaluation.out / "model").exists()
    assert [record["role"] for record in evaluation.read("workers")] == ["engine"] * 2
    assert len(evaluation.read("eval_samples")) == 32 * 3

    image_path = tmp_path / "both.png"
    command = [sys.executable, "-m", "runtime.plotting", training.out, evaluation.out]
    subprocess.run([*command, "--out", image_path], cwd=ROOT, check=True)
    assert image_path.stat().st_size > 10_000

    # With --staleness 0, the groups of step n are generated between the starts of steps n-1 and n.
    step_start_times = {r["step"]: r["seconds"] - r["train_seconds"] for r in training.read()}
    for sample in training.read("samples"):
        step, (start_time, end_time) = sample["step"], sample["span"]
        assert step_start_times.get(step - 1, 0) < start_time < end_time < step_start_times[step]
    plotting.plot_timeline(training.out, tmp_path / "timeline.png", 2, 3)
    assert (tmp_path / "timeline.png").stat().st_size > 5_000
    with pytest.raises(ValueError, match="no group's times in steps 4 to 9"):
        plotting.plot_timeline(training.out, image_path, 4, 9)


def read_wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, and a 7-byte header per fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        size, fragment_type = struct.unpack_from("<HB", data, offset + 4)
        payload += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if fragment_type in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""
        if -offset % 2**15 < 7:
            offset += -offset % 2**15


@pytest.mark.slow
def test_resume_continues_same_wandb_run(toy_flags, tmp_path):
    run(tmp_path / "run", f"{toy_flags} --steps 2 --wandb test")
    job = run(tmp_path / "run", "--resume --steps 4")
    files, steps = sorted(job.out.glob("wandb/offline-run-*/*.wandb")), []
    run_id = json.loads((job.out / "config.json").read_text())["run_id"]
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    for file in files:
        for record in read_wandb_records(file):
            logged = {i.key or i.nested_key[0]: i.value_json for i in record.history.item}
            if "reward" in logged:
                steps.append(int(logged["step"]))
    assert steps == [1, 2, 3, 4]


@pytest.mark.slow
def test_gsm8k_recipe_with_pretrained_model(tmp_path):
    train = model_fixtures.find_data_file("gsm8k/train.jsonl")
    test = model_fixtures.find_data_file("gsm8k/test.jsonl")
    recipe = "--clip 0.4 --normalise both --staleness 2 --activation-checkpointing"
    sizes = "--steps 1 --prompts-per-step 2 --samples-per-prompt 4 --eval-rows 2"
    # The model's reward is almost always 0 here, so the overlong penalty provides the gradient.
    lengths = "--max-new-tokens 96 --overlong-penalty 1 --overlong-tokens 96"
    flags = f"--task gsm8k --data {train} --eval-data {test} {recipe} {sizes} {lengths}"
    job = run(tmp_path / "run", flags)
    assert "7,473 training rows" in job.output and len(job.read("evals")) == 2
    assert job.read()[0]["logp_gap"] < 1e-4


@pytest.mark.slow
def test_calculator_example_with_pretrained_model(tmp_path):
    flags = f"--workflow {ROOT}/examples/calculator.py:workflow --prompts-per-step 4 --steps 1"
    job = run(tmp_path / "run", f"{flags} --eval-rows 0")
    assert job.read()[0]["logp_gap"] < 1e-4
    tokenizer = AutoTokenizer.from_pretrained(model_fixtures.SMOLLM)
    completions = [tokenizer.encode(sample["completion"]) for sample in job.read("samples")]
    assert sum(map(len, completions)) > job.read()[0]["tokens"]  # the rest is tool output


@pytest.mark.slow
def test_code_task_on_humaneval(tiny_model, tmp_path):
    data = model_fixtures.find_data_file("humaneval/HumanEval.jsonl.gz")
    job = run(
        tmp_path / "run",
        f"--model {tiny_model} --data {data} --steps 2 --max-new-tokens 8 --max-prompt-tokens 512",
    )
    assert "to be skipped" in job.output
    assert sum(record["too_long"] for record in job.read()) > 0
    assert [(record["reward"], record["failed"]) for record in job.read()] == [(0, 0)] * 2
