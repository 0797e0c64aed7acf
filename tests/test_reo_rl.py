"""reo_rl.py against worked values and the authors' frontiers, and its command."""

import asyncio
import functools
import json
import random
import re
import signal
import subprocess
import sys
from unittest import mock

import model_fixtures
import numpy as np
import pytest
import torch
from job_runner import FUNCTIONS_FILE, ROOT, make_toy_flags, run_example

import reo_rl
from demos import commands
from demos.reo_rl import jobs, long_sums
from demos.reo_rl import main as command
from demos.tiny_model import build_tokenizer
from rollout import Rollout
from runtime.rewards import compute_math_reward
from runtime.signals import StopRequest
from runtime.storage import read_records

TOKENIZER = model_fixtures.make_tokenizer()


def test_the_exponential_budgets_and_their_weights():
    budgets = reo_rl.make_exponential_budgets(512, 32768)
    assert budgets == [0, 512, 1176, 2702, 6208, 14263, 32768]
    assert reo_rl.compute_budget_weights(budgets).tolist() == [
        256,
        588,
        1095,
        2516,
        5780.5,
        13280,
        9252.5,
    ]
    assert reo_rl.make_exponential_budgets(1, 4) == [0, 1, 2, 3, 4]  # none twice
    for bad in ([0], [0, 4, 4], [4, 0]):
        with pytest.raises(ValueError, match="rising budgets"):
            reo_rl.compute_budget_weights(bad)


def test_reg_is_the_area_between_the_curves_on_an_uneven_grid():
    rng = np.random.default_rng(0)
    for _ in range(20):
        budgets = np.append(0, rng.integers(1, 50, 6).cumsum())
        curves = rng.random((3, 7))
        frontier = reo_rl.compute_frontier(curves[:2])
        between = np.interp(np.arange(budgets[-1]) + 0.5, budgets, frontier - curves[2]).sum()
        assert reo_rl.efficiency_gap(budgets, frontier, curves[2]) == pytest.approx(between)
        assert reo_rl.efficiency_gap(budgets, frontier, curves[0]) >= 0
    assert reo_rl.efficiency_gap([0, 10], [0, 0], [1, 1]) == -10


@pytest.mark.parametrize(
    "file, areas, errors, picks",
    [
        ("deepseek_r1_distill_qwen_1.5b.json", (7185.9, 15240.6), (0.70, 3.81, 0.21),
         [4096, 12288, 1024, 2048, 9216]),
        ("deepseek_r1_distill_qwen_7b.json", (9101.1, 19759.4), (0.99, 3.76, 0.17),
         [4096, 12288, 1024, 22528, 2048]),
        ("qwen3_4b.jsonl", (8907.4, 20337.6), (1.78, 2.70, 0.94), [6144, 15360, 2048, 24576, 4096]),
        ("qwen3_8b.jsonl", (9325.6, 21120.7), (1.70, 2.48, 0.89), [7168, 3072, 18432, 896, 11264]),
    ],
)  # fmt: skip
def test_the_published_frontiers(file, areas, errors, picks):
    path = model_fixtures.find_data_file(f"reo_frontiers/{file}")
    for max_budget, expected in zip((16384, 32768), areas, strict=True):
        options = command.Options(frontier=path, max_new_tokens=max_budget)
        grid, frontier = command.load_published_frontier(options)
        assert reo_rl.compute_area(grid, frontier) == pytest.approx(expected, abs=0.06)
    for count in range(1, 6):
        assert reo_rl.select_oracle_budgets(grid, frontier, count) == sorted(
            [0, *picks[:count], 32768]
        )
    choices = [
        reo_rl.make_exponential_budgets(512, 32768),
        reo_rl.make_linear_budgets(32768),
        reo_rl.select_oracle_budgets(grid, frontier),
    ]
    actual = [100 * reo_rl.compute_area_error(c, grid, frontier) / expected for c in choices]
    assert actual == pytest.approx(errors, abs=0.006)


@pytest.mark.parametrize(
    "content, message",
    [
        ("[1]", "expected {benchmark"),
        ('{"a": [[0, 8], [0.5]]}', "expected {benchmark"),
        ('{"a": [[0, 8], [5, 50]]}', "from 0 to 1"),
        ('{"a": [[4, 8], [0, 1]]}', "start at 0"),
        ('{"a": [[0, 8, 8], [0, 1, 1]]}', "rising"),
        ('{"a": [[0, 4], [0, 1]]}', "ends before --max-new-tokens 8"),
    ],
)
def test_a_bad_frontier_is_refused(content, message, tmp_path):
    (tmp_path / "f.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        command.load_published_frontier(
            command.Options(frontier=tmp_path / "f.json", max_new_tokens=8)
        )


def test_the_advantages_of_a_worked_example():
    short, long = reo_rl.token_advantages([0, 2, 4, 8], [[0, 1, 1], [0, 0, 1]], [3, 7])
    assert short == [0.1875] * 3 and long == [-0.1875] * 4 + [0] * 3


def test_advantages_match_a_reference_loop():
    rng = random.Random(0)
    for _ in range(30):
        budgets = [0, *sorted(rng.sample(range(1, 30), rng.randint(1, 5)))]
        rewards = [[rng.random() for _ in budgets[1:]] for _ in range(3)]
        lengths = [rng.randint(1, budgets[-1]) for _ in rewards]
        weights = reo_rl.compute_budget_weights(budgets)[1:] / budgets[-1]
        actual = reo_rl.token_advantages(budgets, rewards, lengths)
        for i, length in enumerate(lengths):
            expected = []
            for t in range(length):
                reachable = weights * (np.array(budgets[1:]) > t)
                returns = [reachable @ row for row in rewards]
                expected.append(returns[i] - np.mean(returns))
            assert actual[i] == pytest.approx(expected)
        assert not np.any(reo_rl.token_advantages(budgets, [rewards[0]] * 3, [budgets[-1]] * 3))


@pytest.mark.parametrize(
    "probe, continuation, text",
    [
        ("\\boxed{", "\\frac{1}{2}} or \\boxed{3}", "\\boxed{\\frac{1}{2}}"),
        ("\\boxed{", "\\frac{1}{2", ""),
        ("Answer:", " 5}", "Answer: 5}"),
    ],
)
def test_a_forced_answer_is_read_up_to_its_closing_brace(probe, continuation, text):
    assert reo_rl.extract_forced_answer(probe, continuation) == text


def test_the_length_penalty_ranks_correct_completions_and_leaves_incorrect_ones():
    rewards = reo_rl.apply_length_penalty([1, 1, 0], [10, 30, 99], strength=0.2)
    assert rewards.tolist() == pytest.approx([1 - 0.2 * 0.26894, 1 - 0.2 * 0.73106, 0], abs=1e-5)


ANSWERS = ["7", "aab7", "aaaaa7aaaa", "a7aaaaaa"]  # the last fills the budget, with no end token
BUDGETS, PROBE = [0, 2, 4, 8], "\\boxed{"


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


async def compute_seven_reward(text, row):
    return {"": score_seven(text)}


def make_rollout(script, workflow, max_new_tokens=8):
    return Rollout(
        engine=model_fixtures.ScriptedEngine(script),
        tokenizer=TOKENIZER,
        encode=lambda row: encode_text(row["prompt"]),
        reward=compute_seven_reward,
        stop_tokens=frozenset({model_fixtures.EOS}),
        vocab_size=model_fixtures.VOCAB_SIZE,
        max_prompt_tokens=16,
        max_new_tokens=max_new_tokens,
        workflow=workflow,
    )


def generate_group(rollout, prompt, sample_count):
    async def step_until_done():
        task = asyncio.create_task(rollout.group({"prompt": prompt}, sample_count, temperature=1))
        while not task.done():
            await rollout.step()
        return task.result()

    return asyncio.run(step_until_done())


def make_scripted_model():
    """Forced to answer, it says 7 if it has written a 7 by then."""
    answers = iter(ANSWERS)

    def generate(prompt, greedy):
        return encode_text(
            f"{7 * ('7' in TOKENIZER.decode(prompt))}}} 7" if greedy else next(answers)
        )

    return generate


def score_seven(text):
    return compute_math_reward(
        text if "boxed" in text else f"\\boxed{{{text[-1:]}}}", {"answer": 7}
    )


def test_the_workflow_and_the_measurement_force_and_score_identically():
    expected = [[1, 1, 1], [0, 1, 1], [0, 0, 1], [1, 1, 1]]
    generate = make_scripted_model()
    rewards, lengths = reo_rl.measure(
        lambda prompts, limit, greedy: [generate(prompt, greedy)[:limit] for prompt in prompts],
        lambda _, texts: list(map(score_seven, texts)),
        TOKENIZER, [encode_text("q")] * 4, BUDGETS, PROBE,
    )  # fmt: skip
    assert rewards.tolist() == [[0, *row] for row in expected] and lengths == [1, 4, 8, 8]

    generate = make_scripted_model()
    workflow = functools.partial(reo_rl.workflow, budgets=BUDGETS, probe=PROBE)
    rollout = make_rollout(lambda r: generate(r.prompt, r.temperature == 0), workflow, 64)
    group = generate_group(rollout, "q", 4)
    assert [TOKENIZER.decode(s.tokens) for s in group.samples] == [
        "7</s>", "aab7</s>", "aaaaa7aa", "a7aaaaaa",
    ]  # fmt: skip
    assert [s.advantages for s in group.samples] == reo_rl.token_advantages(
        BUDGETS, expected, [2, 5, 8, 8]
    )
    forced = [TOKENIZER.decode(r.prompt) for r in rollout.engine.requests if r.temperature == 0]
    assert len(forced) == 7 and forced[0] == "qaa\\boxed{"
    assert len(group.reward_parts) == 4  # each distinct text is scored once


def test_a_forced_answer_with_no_room_fails_and_does_not_count_as_wrong():
    workflow = functools.partial(reo_rl.workflow, probe="x" * 14)
    rollout = make_rollout(lambda request: encode_text("a" * 50), workflow)
    assert "no room" in generate_group(rollout, "hi", 2).error


def test_the_file_copied_out_alone_runs_the_example_in_the_docs(tiny_model, tmp_path):
    output = run_example("reo_rl", ["reo_rl.py"], tiny_model, tmp_path)
    assert re.search(r"REG 16\.0\b", output)  # a random model is never right


def run_command(model, directory, *extra_flags, in_process=False):
    rows = [{"prompt": f"{i} 0000", "kind": "isdigit"} for i in range(100)]
    (directory / "rows.json").write_text(json.dumps(rows))
    flags = f"--model {model} --data {directory}/rows.json --reward {FUNCTIONS_FILE}:reward"
    flags += f" --max-new-tokens 8 --max-batch 64 --questions 10 --out {directory}/out"
    argv = [str(ROOT / "reo_rl.py"), *flags.split(), *extra_flags]
    if in_process:
        with mock.patch("sys.argv", argv):
            command.run(commands.parse_options(command.Options()))
    else:
        subprocess.run([sys.executable, *argv], check=True)
    return json.loads((directory / "out" / "results.json").read_text())


@pytest.mark.slow
def test_the_command_trains_and_measures(tiny_model, tmp_path):
    # One sample in ten is rewarded, and the first step needs one that is.
    job_flags = "--job=--steps 2 --prompts-per-step 2 --samples-per-prompt 32"
    extra_flags = ["--train=oracle", "--budgets=2", job_flags]
    extra_flags.append("--probe=\"'\\\n-")  # it must be escaped in the workflow file
    results = run_command(tiny_model, tmp_path, *extra_flags, in_process=True)
    assert [row[""] for row in results["table"]] == [tiny_model, "REO-RL, oracle"]
    metrics = read_records(tmp_path / "out" / "oracle-0" / "metrics.jsonl")
    assert metrics[0]["trained_tokens"] > 0 and metrics[0]["length"] <= 8
    assert metrics[0]["logp_gap"] < 1e-4
    assert "90 training rows" in (tmp_path / "out" / "oracle-0.log").read_text()
    budgets, frontier = reo_rl.read_frontiers(tmp_path / "out" / "frontier.json")["test"]
    assert budgets.tolist() == results["budgets"] and frontier.max() > 0


@pytest.mark.vllm
def test_the_command_measures_on_vllm_against_a_given_frontier(tiny_model, tmp_path):
    (tmp_path / "f.json").write_text(json.dumps({"a": [[0, 4, 16], [0, 1, 1]]}))
    extra_flags = ["--engine=vllm", f"--frontier={tmp_path}/f.json", "--probe=12"]
    extra_flags.append(f"--gpus={int(torch.cuda.is_available())}")
    results = run_command(tiny_model, tmp_path, *extra_flags)
    (row,) = results["table"]
    assert results["budgets"] == [0, 4, 8] and float(row["area"]) > 1
    assert float(row["area"]) + float(row["REG"]) == pytest.approx(6, abs=0.11)


# ---- The demo ----


def test_demo_splits_are_disjoint_and_cover_2_to_40_terms():
    splits = [long_sums.make_rows(name) for name in ("validation", "test", "train")]
    prompts = [{row["prompt"] for row in rows} for rows in splits]
    assert len(set.union(*prompts)) == sum(map(len, prompts))
    for rows in splits:
        digits = [list(map(int, re.findall(r"=(\d)", row["prompt"]))) for row in rows[:39]]
        assert list(map(len, digits)) == list(range(2, 41))
        assert [sum(terms) % 10 for terms in digits] == [row["answer"] for row in rows[:39]]


def test_demo_traces_need_a_token_per_term_and_answer_with_their_last_partial_sum():
    rng, tokenizer, correct_count = random.Random(0), build_tokenizer(long_sums.VOCABULARY), 0
    for term_count in long_sums.TERM_COUNTS:
        digits = long_sums.sample_digits(term_count, "train", rng)
        trace = long_sums.sample_trace(digits, rng)
        words = long_sums.format_question(digits) + trace
        assert tokenizer.tokenize("".join(words)) == words and trace[-3] == command.DEMO.probe
        partial_sums = [word for word in trace[:-3] if word != long_sums.FILLER]
        expected = [f" s{i}={sum(digits[:i]) % 10}" for i in range(1, len(partial_sums) + 1)]
        assert partial_sums == expected
        assert not partial_sums or trace[-2] == partial_sums[-1][-1] + "}"
        correct_count += len(partial_sums) == term_count
    assert 30 < correct_count < 39  # the others answer early


def test_factored_embedding_adds_an_index_part_to_a_digit_part():
    weight = torch.randn(len(long_sums.VOCABULARY), 8)
    rows = dict(zip(long_sums.VOCABULARY, long_sums.FactoredEmbedding()(weight), strict=True))
    torch.testing.assert_close(rows[" s3=2"] - rows[" s3=7"], rows[" s40=2"] - rows[" s40=7"])
    assert torch.pdist(torch.stack(list(rows.values()))).min() > 0.01


def test_a_demo_of_the_earlier_task_resumes_with_that_tasks_job_flags(tmp_path):
    (tmp_path / "world" / "model").mkdir(parents=True)
    (tmp_path / "world" / "test.json").touch()
    with pytest.raises(ValueError, match="earlier release's task"):
        command.get_demo_jobs(str(tmp_path))
    (tmp_path / "world" / "model" / "tokenizer.json").touch()
    assert set(command.get_demo_jobs(str(tmp_path)).values()) == {command.SHORT_SUMS_JOB}
    (tmp_path / "world" / "validation.json").touch()
    assert command.get_demo_jobs(str(tmp_path)) == command.get_demo_jobs(None)
    assert command.get_demo_jobs(None).keys() == command.NAMES.keys()


@pytest.mark.slow
def test_a_forked_job_saves_on_a_stop_request_that_precedes_its_workers(tiny_model, tmp_path):
    flags = f"{make_toy_flags(tiny_model, tmp_path)} --eval-rows 0 --out {tmp_path}/job --resume"
    log_path, stop_request = tmp_path / "job.log", StopRequest()
    stop_request.exit_status = 128 + signal.SIGTERM
    exit_status = jobs.run_forked_job(f"{flags} --steps 200".split(), log_path, stop_request)
    assert exit_status == 128 + signal.SIGTERM and "stopped; continue" in log_path.read_text()
    step_count = len(read_records(tmp_path / "job" / "metrics.jsonl")) + 1
    assert step_count < 200
    exit_status = jobs.run_forked_job(
        f"{flags} --steps {step_count}".split(), log_path, StopRequest()
    )
    assert exit_status == 0 and len(read_records(tmp_path / "job" / "metrics.jsonl")) == step_count
