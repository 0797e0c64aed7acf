"""zges.py against worked values and a plain beam search, the PRM, and the command."""

import collections
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import zlib

import model_fixtures
import pytest
import torch
from job_runner import FUNCTIONS_FILE, ROOT, run_example
from safetensors.torch import load_file, save_file

import zges
from demos import tiny_model as tiny_model_module
from demos.zges import equations
from demos.zges import main as command
from demos.zges.prm import SEPARATOR, SYSTEM, ProcessRewardModel
from demos.zges.solver import Solver, extract_vote, format_question, get_builtin_reward_name
from runtime import rewards as builtin_rewards
from runtime.random_model import save_with_tokenizer
from runtime.rewards import compute_math_reward
from zges import Trace

REWARDS = [0.50, 0.58, 0.62, 0.61, 0.55, 0.50]


def test_the_z_scores_and_stops_of_a_worked_example():
    scores = [zges.compute_z_score(REWARDS[:t]) for t in range(2, 7)]
    assert scores == pytest.approx([1.0, 1.0690, 0.6900, -0.5052, -1.2511], abs=5e-5)
    for threshold, step in [(-0.4, 5), (-0.6, 6), (-0.8, 6), (-1.0, 6)]:
        assert next(t for t in range(1, 7) if zges.should_stop(REWARDS[:t], threshold)) == step


def test_stopping_rule_edge_cases():
    assert not any(zges.should_stop(rewards, 0.5) for rewards in ([], [0.3], [0.3] * 5))
    rng = random.Random(0)
    for _ in range(200):
        decrease = sorted([rng.random(), rng.random()], reverse=True)
        assert zges.should_stop(decrease, -0.99) and not zges.should_stop(decrease, -1.0)
        assert not zges.should_stop(decrease, -0.6, min_steps=3)


class ToyModel:
    """A trace's k-th child is deterministic, so two searches can be compared exactly."""

    def __init__(self):
        self.children, self.calls = collections.Counter(), []

    def sample_child(self, trace):
        key = trace.question, trace.steps
        self.children[key] += 1
        rng = random.Random(f"{key} {self.children[key]}")
        step = tuple(rng.choices(range(99), k=rng.randint(1, 3)))
        return Trace(trace.question, (*trace.steps, step), rng.random() < len(trace.steps) / 6)

    def extend(self, traces, to_end):
        self.calls.append(len(traces))
        traces = list(map(self.sample_child, traces))
        while to_end and not all(trace.finished for trace in traces):
            traces = [trace if trace.finished else self.sample_child(trace) for trace in traces]
        return traces

    def score(self, traces):
        return [zlib.crc32(str(trace.steps).encode()) / 2**32 for trace in traces]


@pytest.mark.parametrize("beams, expansion", [(1, 1), (4, 2), (2, 5)])
def test_a_threshold_of_minus_infinity_is_plain_beam_search(beams, expansion):
    toy, reference = ToyModel(), ToyModel()
    searches = zges.beam_search(30, toy.extend, toy.score, beams, expansion, -math.inf)
    assert len(toy.calls) <= 7 and toy.calls[0] == 30 * beams * expansion  # one call for each step
    for question, search in enumerate(searches):
        active, finished = [Trace(question)] * beams, []
        call_count = trace_count = token_count = 0
        while active and len(finished) < beams * expansion:
            candidates = [reference.sample_child(t) for t in active for _ in range(expansion)]
            call_count, trace_count = call_count + 1, trace_count + len(candidates)
            token_count += sum(len(trace.steps[-1]) for trace in candidates)
            finished += [trace.steps for trace in candidates if trace.finished]
            active = [trace for trace in candidates if not trace.finished]
            active = sorted(active, key=lambda trace: -reference.score([trace])[0])[:beams]
        assert [trace.steps for trace in search.finished] == finished
        assert (search.prm_calls, search.scored_trace_count) == (call_count, trace_count)
        assert (search.tokens, search.stopped) == (token_count, False)


def run_scripted_search(finished_ids=(), **settings):
    """Each step is named by its serial number, and the last candidate has the highest reward."""
    serial_numbers = itertools.count()

    def extend(traces, to_end):
        return [
            Trace(0, (*trace.steps, f"{number:02}"), to_end or number in finished_ids)
            for trace, number in zip(traces, serial_numbers, strict=False)
        ]

    def score(traces):
        return [REWARDS[len(t.steps) - 1] + (i - 1.5) / 100 for i, t in enumerate(traces)]

    return zges.beam_search(1, extend, score, beams=2, expansion=2, **settings)[0]


def test_a_stop_decodes_every_candidate_of_the_previous_step():
    search = run_scripted_search(threshold=-0.4)
    assert search.stopped and search.step_rewards == pytest.approx(REWARDS[:5])
    # Step 4 generated 12 to 15, and pruned 12 and 13. Step 5's 16 to 19 are discarded.
    endings = [trace.steps[3:] for trace in search.finished]
    assert endings == [("12", "20"), ("13", "21"), ("14", "22"), ("15", "23")]
    assert (search.prm_calls, search.scored_trace_count, search.tokens) == (6, 24, 48)


def test_a_stop_keeps_only_the_finished_candidates_of_earlier_steps():
    search = run_scripted_search(finished_ids={13, 17}, threshold=-0.4)
    endings = [trace.steps[3:] for trace in search.finished]
    assert endings == [("13",), ("12", "20"), ("14", "21"), ("15", "22")]


def test_a_fixed_stop_decodes_every_candidate_of_its_last_step():
    search = run_scripted_search(threshold=-math.inf, max_steps=2)
    endings = [trace.steps[1:] for trace in search.finished]
    assert endings == [("04", "08"), ("05", "09"), ("06", "10"), ("07", "11")]


@pytest.mark.parametrize("max_steps, trace_count", [(0, 8), (1, 16)])
def test_costs_of_a_fixed_stop(max_steps, trace_count):
    toy = ToyModel()
    for search in zges.beam_search(5, toy.extend, toy.score, 4, 2, -math.inf, max_steps=max_steps):
        assert (search.prm_calls, search.scored_trace_count) == (max_steps + 1, trace_count)
        assert all(trace.finished for trace in search.finished)


def test_majority_weighted_vote_and_best_of_n():
    scored = [("a", 0.1), ("a", 0.1), ("a", 0.1), ("b", 0.5), ("b", 0.5), ("c", 0.9), (None, 0.8)]
    traces = [Trace(0, (answer,), True, reward) for answer, reward in scored + scored[-1:] * 3]

    def get_answer(trace):
        return trace.steps[0]

    selected = (
        zges.vote(traces, get_answer, False),
        zges.vote(traces, get_answer),
        zges.select_best(traces),
    )
    assert list(map(get_answer, selected)) == ["a", "b", "c"]
    assert zges.vote(traces[-2:], get_answer) is traces[-2]


@pytest.mark.parametrize(
    "majority_score, minority_score, expected",
    [
        (math.log(0.9), math.log(0.5), "42"),
        (math.log(0.1), math.log(0.8), "13"),  # 7 * 0.1 < 0.8
        (-1000, -1001, "42"),
        (-0.1, 0.1, "42"),
        (-math.inf, -math.inf, "42"),
        (0, 0, "42"),
    ],
)
def test_vote_accepts_scores_that_are_not_positive(majority_score, minority_score, expected):
    traces = [
        Trace(0, ("13",), True, minority_score),
        *[Trace(0, ("42",), True, majority_score)] * 7,
    ]
    assert zges.vote(traces, lambda trace: trace.steps[0]).steps == (expected,)


def test_completions_without_a_box_vote_under_a_custom_reward():
    def get_majority(texts, reward):
        name = get_builtin_reward_name(command.Options(reward=reward), None)
        traces = [Trace(0, (text,), True) for text in texts]
        return zges.vote(traces, lambda t: extract_vote(t.steps[0], name), False).steps[0]

    assert get_majority(["B", *"AAAAAAA"], "mine.py:reward") == "A"
    tagged = [f"{i} <answer>{letter}</answer>" for i, letter in enumerate("BAA")]
    assert get_majority(tagged, "mine.py:reward") == tagged[1]
    math_reward = f"{builtin_rewards.__file__}:compute_math_reward"
    assert get_majority(["A", "A", "\\boxed{B}"], math_reward) == "\\boxed{B}"


def test_prm_question_has_every_turn_except_the_system_message():
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "sabcd", strict=True)]
    assert format_question(messages).split() == list("abcd")


def test_rollout_labels():
    ends = iter("1010" "0000")  # fmt: skip

    def extend(traces, to_end):
        return [Trace(0, (*trace.steps, next(ends)), True) for trace in traces]

    def is_correct(traces):
        return [float(trace.steps[-1]) for trace in traces]

    traces = [Trace(0, ("a", "b", "1"), True), Trace(0, ("0",), True)]
    assert zges.compute_rollout_labels(traces, extend, is_correct, 4, hard=False) == [
        [0.5, 0, 1],
        [0],
    ]
    ends = iter("1010" "0000")  # fmt: skip
    assert zges.compute_rollout_labels(traces, extend, is_correct, 4) == [[1, 0, 1], [0]]


def test_steps_end_with_the_first_line_after_their_tokens():
    solver = object.__new__(Solver)
    solver.newline_tokens, solver.step_tokens = {0}, 2
    assert solver.split_steps([0, 0, 5, 0, 5, 5, 0, 5]) == ([0, 0, 5, 0], [5, 5, 0], [5])
    solver.step_tokens = 0
    assert solver.split_steps([5, 0, 0, 5, 0]) == ([5, 0], [0], [5, 0])


@pytest.mark.parametrize("task", equations.TASKS)
def test_demo_traces_round_trip_the_tokenizer_and_are_correct_without_errors(task, monkeypatch):
    rng, tokenizer = random.Random(0), tiny_model_module.build_tokenizer(equations.VOCABULARY)

    def measure_accuracy():
        correct_count = 0
        for _ in range(200):
            equation = equations.sample_equation(task, rng)
            words = equation.format_prompt() + equations.sample_completion(equation, rng)
            assert tokenizer.tokenize("".join(words)) == words
            row = {"answer": equation.compute_solution()}
            correct_count += compute_math_reward("".join(words), row)
        return correct_count / 200

    assert 0.3 < measure_accuracy() < 0.7
    monkeypatch.setattr(equations, "SIGN_ERROR_RATE", 0)
    monkeypatch.setattr(equations, "ARITHMETIC_ERROR_RATE", 0)
    assert measure_accuracy() == 1


# ---- The diagnostic ----


def test_step_quality_averages_rollouts_over_all_candidates():
    def extend(traces, to_end):  # of a trace's 4 rollouts, as many are correct as its last step
        return [Trace(0, (int(i % 4 < t.steps[-1]),), True) for i, t in enumerate(traces)]

    steps = [[Trace(0, (1,)), Trace(0, (4,))], [Trace(0, (4, 1), True), Trace(0, (4, 2))]]
    searches = [zges.Search([], candidates=steps), zges.Search([], candidates=[[Trace(0, (0,))]])]
    qualities = zges.measure_step_qualities(searches, extend, lambda ts: [t.steps[-1] for t in ts])
    assert qualities == [[0.625, 0.75], [0]]


def sample_curves(means, seed=0, question_count=60, noise=0.1):
    rng = random.Random(seed)
    return [[rng.gauss(mean, noise) for mean in means] for _ in range(question_count)]


PEAKED = [0.4, 0.5, 0.6, 0.5, 0.4, 0.3]


def test_diagnosis_of_a_peak_that_the_reward_tracks():
    diagnosis = zges.diagnose_search(sample_curves(PEAKED), sample_curves(PEAKED, seed=1))
    assert diagnosis.can_help and diagnosis.peak_step == 3
    margin = 1.96 * 0.1 * math.sqrt(2 / 60)
    for (value, low, high), expected in (diagnosis.rise, 0.2), (diagnosis.decline, 0.3):
        assert low < expected < high and high - value == pytest.approx(margin, rel=0.25)
    expected = statistics.correlation(diagnosis.qualities, diagnosis.rewards)
    assert 0.9 < diagnosis.correlation[1] < diagnosis.correlation[0] == expected


@pytest.mark.parametrize(
    "qualities, rewards, can_help, reason",
    [
        (sample_curves(sorted(PEAKED)), sample_curves(sorted(PEAKED)), False, "declines by less"),
        ([[0, 0]] * 30, [[0.5, 0.5]] * 30, False, "declines by less"),
        (sample_curves(PEAKED), sample_curves([-q for q in PEAKED]), False, "does not track"),
        (sample_curves(PEAKED), [PEAKED, [-q for q in PEAKED]] * 30, None, "correlation includes"),
        (sample_curves([0.5] * 6, noise=0.5), sample_curves(PEAKED), None, "decline includes"),
        (sample_curves(PEAKED)[:5], sample_curves(PEAKED)[:5], None, "at least 20"),
    ],
)
def test_other_verdicts(qualities, rewards, can_help, reason):
    diagnosis = zges.diagnose_search(qualities, rewards)
    assert diagnosis.can_help is can_help and reason in diagnosis.reason


def test_easy_questions_that_finish_first_are_not_a_decline():
    curves = [[0.9] * 2] * 30 + [[0.2] * 8] * 30
    diagnosis = zges.diagnose_search(curves, curves)
    assert diagnosis.qualities == pytest.approx([0.55] * 8) and diagnosis.can_help is False


def test_noise_alone_is_rarely_a_decline(monkeypatch):
    monkeypatch.setattr(zges, "estimate_correlation", lambda *_: (1, 1, 1))
    samples = [sample_curves([0.5] * 15, seed, 30, noise=0.3) for seed in range(200)]
    assert sum(bool(zges.diagnose_search(curves, curves).can_help) for curves in samples) <= 10


@pytest.mark.parametrize(
    "qualities, rewards", [([[1]], [[1]]), ([[1], []], [[1], []]), ([[1], [1]], [[1], [1, 1]])]
)
def test_diagnosis_rejects_curves_of_invalid_lengths(qualities, rewards):
    with pytest.raises(ValueError, match="equal, nonzero lengths"):
        zges.diagnose_search(qualities, rewards)


# ---- The PRM ----


@pytest.fixture
def qwen_prm(tmp_path):
    """Random weights, laid out as Qwen2.5-Math-PRM-7B is: in shards, and naming remote code."""
    model, directory = (
        model_fixtures.make_model("qwen2", max_position_embeddings=200),
        tmp_path / "prm",
    )
    head = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 2))
    save_with_tokenizer(model, directory)
    tokenizer = model_fixtures.PreTrainedTokenizerFast.from_pretrained(directory)
    vocab = json.loads((directory / "tokenizer.json").read_text())
    vocab["model"]["vocab"][SEPARATOR] = separator_id = vocab["model"]["vocab"].pop("<100>")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab["added_tokens"].append(
        {"id": separator_id, "content": SEPARATOR, "special": True, **flags}
    )
    (directory / "tokenizer.json").write_text(json.dumps(vocab))

    (directory / "model.safetensors").unlink()
    shards = {
        "a.safetensors": model.state_dict(),
        "b.safetensors": head.state_dict(prefix="score."),
    }
    for file, weights in shards.items():
        save_file(weights, directory / file)
    index = {name: file for file, weights in shards.items() for name in weights}
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    config = json.loads((directory / "config.json").read_text())
    config["architectures"] = ["Qwen2ForProcessRewardModel"]
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "remote.py").write_text("raise SystemExit('remote code ran')")
    return str(directory), model, head, tokenizer, separator_id


def test_a_prm_in_qwens_layout_scores_as_its_parts_do(qwen_prm):
    directory, model, head, tokenizer, separator = qwen_prm
    prm = ProcessRewardModel.load(directory)
    answers = [["one\n\n", "two"], ["a longer step"], ["x", "", "z"]]
    for steps, rewards in zip(answers, prm(["Q?"] * 3, answers), strict=True):
        ids = tokenizer.encode(SYSTEM + "Q?")
        for step, reward in zip(steps, rewards, strict=True):
            ids += [*tokenizer.encode(step.strip()), separator]
            hidden = model.model(torch.tensor([ids])).last_hidden_state[0, -1]
            assert reward == pytest.approx(head(hidden).softmax(0)[1].item(), abs=1e-5)
    assert len(prm([SEPARATOR], [[f"a{SEPARATOR}b"]])[0]) == 1  # text stays text
    with pytest.raises(ValueError, match="reads at most 200"):
        prm(["Q?"], [["x" * 200]])


def test_a_model_with_no_separator_or_no_head_is_refused(qwen_prm, tiny_model, tmp_path):
    with pytest.raises(ValueError, match="no <extra_0>"):
        ProcessRewardModel.load(tiny_model)
    ProcessRewardModel.load(qwen_prm[0]).save(tmp_path / "incomplete")
    weights = load_file(tmp_path / "incomplete" / "model.safetensors")
    del weights["score.2.weight"]
    save_file(weights, tmp_path / "incomplete" / "model.safetensors")
    with pytest.raises(ValueError, match="no score.2.weight"):
        ProcessRewardModel.load(str(tmp_path / "incomplete"))


def test_prm_applies_the_attention_softcap(tmp_path):
    model, ids = model_fixtures.make_eager_model("gemma2"), torch.arange(5, 25)[None]
    prm = ProcessRewardModel.from_policy(model_fixtures.save_model(model, tmp_path / "policy"))
    prm.save(tmp_path / "prm")
    for network in (prm.network, ProcessRewardModel.load(str(tmp_path / "prm")).network):
        torch.testing.assert_close(network.model(ids)[0], model.base_model(ids)[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_prm_starts_from_the_policy_learns_and_loads_again(kind, tmp_path):
    model, rng = model_fixtures.make_model(kind), random.Random(0)
    prm = ProcessRewardModel.from_policy(model_fixtures.save_model(model, tmp_path / "policy"))
    for actual, expected in zip(prm.network.model.parameters(), model.parameters(), strict=False):
        assert torch.equal(actual[:90], expected[:90])
    steps = [rng.choices(["ok", "ok", "XX"], k=rng.randint(1, 4)) for _ in range(256)]
    labels = [[float("XX" not in s[: i + 1]) for i in range(len(s))] for s in steps]
    prm.fit(["Q"] * 256, steps, labels, lr=1e-3, epochs=5, log=lambda loss: None)
    (rewards,) = prm(["Q"], [["ok", "XX", "ok"]])
    assert rewards[0] > 0.8 and max(rewards[1:]) < 0.2
    prm.save(tmp_path / "prm")
    assert ProcessRewardModel.load(str(tmp_path / "prm"))(["Q"], [["ok", "XX", "ok"]]) == [rewards]


def test_query_scale_changes_only_the_query_projections(tiny_model, tmp_path):
    bodies = [ProcessRewardModel.from_policy(tiny_model, s).network.model for s in (1, 0.5)]
    for (name, original), scaled in zip(
        bodies[0].layers.named_parameters(), bodies[1].layers.parameters(), strict=True
    ):
        assert torch.equal(scaled, original * (0.5 if "q_proj" in name else 1))
    fused_model = model_fixtures.save_model(model_fixtures.make_model("gpt2"), tmp_path / "gpt2")
    with pytest.raises(ValueError, match="needs q_proj"):
        ProcessRewardModel.from_policy(fused_model, 0.5)


# ---- The command ----


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(diagnose=True, seeds=2), "--diagnose takes one seed"),
        (dict(diagnosis_questions=1), "--diagnosis-questions must be"),
        (dict(diagnosis_completions=0), "--diagnosis-completions must be"),
        (dict(prm_query_scale=0), "--prm-query-scale must be"),
        (dict(model="m", data="d", demo_task="guessing"), "--demo-task applies only"),
    ],
)
def test_invalid_options_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        command.Options(**settings).check()


def test_the_file_copied_out_alone_runs_the_example_in_the_docs(tmp_path):
    assert run_example("zges", ["zges.py"], "", tmp_path).count("PRM calls") == 3


@pytest.mark.parametrize(
    "engine",
    [pytest.param("torch", marks=pytest.mark.slow), pytest.param("vllm", marks=pytest.mark.vllm)],
)
def test_the_command_trains_a_prm_and_searches(engine, tiny_model, tmp_path):
    rows = [{"prompt": f"{i}?", "kind": "isdigit"} for i in range(60)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = f"--model {tiny_model} --data {tmp_path}/rows.json --reward {FUNCTIONS_FILE}:reward"
    flags += f" --max-new-tokens 12 --prm-questions 4 --engine {engine} --max-batch 64"
    flags += f" --gpus {int(torch.cuda.is_available())}"
    subprocess.run(
        [sys.executable, ROOT / "zges.py", *flags.split(), "--out", tmp_path / "out"], check=True
    )
    (results,) = json.loads((tmp_path / "out" / "results.json").read_text())["seeds"]
    assert results["best-of-N"]["PRM calls"] == 1 and results["majority"]["PRM calls"] == 0
    assert results["best-of-N"]["traces scored"] == 8 and results["majority"]["traces scored"] == 0
    assert 6 < results["one answer"]["tokens"] <= 12
    assert (
        len(ProcessRewardModel.load(str(tmp_path / "out" / "prm-0"))(["1?"], [["a", "b"]])[0]) == 2
    )


@pytest.mark.vllm
def test_prm_of_a_family_whose_class_vllm_patches(tmp_path):
    model = model_fixtures.save_model(model_fixtures.make_model("gpt_neox"), tmp_path / "model")
    (tmp_path / "rows.json").write_text(
        json.dumps([{"prompt": f"{i}?", "kind": "isdigit"} for i in range(20)])
    )
    flags = f"--model {model} --data {tmp_path}/rows.json --reward {FUNCTIONS_FILE}:reward"
    flags += " --max-new-tokens 4 --prm-questions 2 --questions 2 --engine vllm --max-batch 64"
    flags += f" --gpus {int(torch.cuda.is_available())}"
    # A given PRM is loaded before the engine is built, and a trained one after it.
    for name, more_flags in ("trained", []), ("given", ["--prm", tmp_path / "trained" / "prm-0"]):
        arguments = [*flags.split(), *more_flags, "--out", tmp_path / name]
        subprocess.run([sys.executable, ROOT / "zges.py", *arguments], check=True)
        assert (tmp_path / name / "results.json").exists()
