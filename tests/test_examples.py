import shutil
import statistics
import subprocess
import sys

import pytest
import torch
from job_runner import ROOT
from model_fixtures import TOKENIZER, encode_text, generate_group

from examples import calculator, losses, minimal, tutorial
from rollout import NOT_SAMPLED, Group, Sample


def test_calculator_output_is_in_context_but_masked():
    turns = map(encode_text, ["x=", "12*(3+4)=", " so 84-4=", "."])
    group = generate_group(
        lambda request: next(turns), sample_count=1, workflow=calculator.workflow, max_new_tokens=40
    )
    (sample,) = group.samples
    assert TOKENIZER.decode(sample.tokens) == "x=12*(3+4)= 84 so 84-4= 80.</s>"
    masked_indices = [i for i, is_trained in enumerate(sample.mask) if not is_trained]
    assert TOKENIZER.decode([sample.tokens[i] for i in masked_indices]) == " 84 80"
    assert {sample.versions[i] for i in masked_indices} == {NOT_SAMPLED}


def test_calculator_turns_share_max_new_tokens():
    tokens = encode_text("1+1=")
    group = generate_group(lambda request: tokens, workflow=calculator.workflow, max_new_tokens=12)
    assert [(len(s.tokens), s.truncated) for s in group.samples] == [(12, True)] * 2


@pytest.mark.parametrize(
    "text, expected",
    [
        ("so 1,200 / 8 =", "150"), ("0.1 + 0.2=", "0.3"), ("-3 - 4 =", "-7"), ("1/0=", None),
        ("9**9**9**9=", None), ("x =", None), ("(1+=", None), ("open('f')=", None),
    ],
)  # fmt: skip
def test_calculator_evaluates_only_arithmetic(text, expected):
    assert calculator.calculate(text) == expected


def test_the_decoupled_loss_is_ppo_on_fresh_samples_and_beats_it_on_stale_ones():
    def train(compute_loss, age):
        return losses.train_policy(compute_loss, lr=0.1, steps=15, updates_per_step=8, age=age)

    fresh = train(losses.compute_ppo_loss, 0)
    assert train(losses.compute_decoupled_loss, 0) == pytest.approx(fresh, abs=1e-4)
    assert min(fresh[-1], train(losses.compute_decoupled_loss, 16)[-1]) > 0.9
    assert train(losses.compute_ppo_loss, 16)[-1] < 0.3


def test_the_exact_accuracy_of_a_table_is_its_mean_sampled_reward():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.eye(minimal.VOCAB_SIZE).roll(1, 1)
    sequences = torch.cat([losses.sample_sequences(logits, generator) for _ in range(10)])
    reward = statistics.fmean(map(minimal.compute_reward, sequences.tolist()))
    assert 0.5 < losses.compute_accuracy(logits) == pytest.approx(reward, abs=0.02)


def test_each_lesson_draws_its_picture(tmp_path, monkeypatch):
    samples = [Sample([0], [1, 2], versions=[0, 0])]
    history = [minimal.Step([Group({}, samples, start_time=0, end_time=1)], 1, 2)]
    monkeypatch.setattr(minimal, "run_training", lambda options: history)
    monkeypatch.setattr(tutorial, "LOSS_STEPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for lesson in "decoupled", "overlap", "interruption":
        tutorial.run_lesson(lesson, tmp_path)
        assert (tmp_path / f"{lesson}.png").stat().st_size > 5_000


@pytest.mark.slow
def test_the_minimal_example_learns_beside_three_core_files(tmp_path):
    for file in "examples/minimal.py", "channel.py", "rollout.py", "trainer.py":
        shutil.copy(ROOT / file, tmp_path)
    script = tmp_path / "minimal.py"
    assert len(script.read_text().splitlines()) <= 200
    output = subprocess.check_output([sys.executable, script, "--steps", "40"], cwd=tmp_path)
    assert float(output.split(b"reward")[-1].split()[0]) > 0.25  # from 0.05
