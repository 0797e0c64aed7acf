"""What the amcn, lagoon, red, reo_rl and zges commands share: locks, resumption and validation."""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import model_fixtures
import pytest
import torch
from job_runner import FUNCTIONS_FILE, ROOT
from safetensors.torch import load_file

import amcn
import lagoon
import red
import reo_rl
import zges
from demos import commands, reasoning
from demos.amcn import counties
from demos.amcn import main as amcn_command
from demos.amcn import methods as amcn_methods
from demos.lagoon import pipeline as lagoon_command
from demos.red import main as red_command
from demos.reo_rl import long_sums
from demos.reo_rl import main as reo_rl_command
from demos.zges import main as zges_command
from demos.zges.prm import ProcessRewardModel
from runtime import offline_generation, storage
from runtime.model_paths import ModelPaths
from runtime.torch_engine import TorchEngine

COMMANDS = [amcn_command, lagoon_command, red_command, reo_rl_command, zges_command]


def raise_error(*args, **kwargs):
    raise RuntimeError("planted")


def count_calls(monkeypatch, owner, name, stop_indices=()):
    """Return a list that grows with each call. SIGTERM is raised in the calls at `stop_indices`."""
    function, calls = getattr(owner, name), []

    def record_call(*args, **kwargs):
        if len(calls) in stop_indices:
            signal.raise_signal(signal.SIGTERM)
        calls.append(None)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def run_with_stops(command, options, stop_count):
    for launch_index in range(stop_count):
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            command.run(replace(options, resume=launch_index > 0))
    command.run(replace(options, resume=True))


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


# ---- Launching ----


@pytest.mark.parametrize("command", COMMANDS)
def test_locked_or_unwritable_output_directory_is_refused(command, tmp_path):
    descriptor = storage.lock_directory(tmp_path / "out")
    with pytest.raises(ValueError, match="is locked by another process"):
        command.run(command.Options(out=str(tmp_path / "out")))
    os.close(descriptor)
    (tmp_path / "file").touch()  # unlike a mode, this also stops root
    with pytest.raises(ValueError, match="is not writable"):
        command.run(command.Options(out=str(tmp_path / "file" / "out")))


def test_repeated_flags_are_joined_or_refused(monkeypatch):
    def parse_flags(command, flags):
        monkeypatch.setattr(sys, "argv", ["command", *flags.split()])
        return commands.parse_options(command.Options())

    options = parse_flags(amcn_command, "--flows=a --years 1 --flows b c --seed 3 --years=2")
    assert (options.flows, options.years, options.seed) == (("a", "b", "c"), (1, 2), 3)
    for flags in "--reward a --reward=b", "--eval_data a --eval-data b", "--data a --data b":
        with pytest.raises(ValueError, match="was given twice"):
            parse_flags(zges_command, flags)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: amcn_command.run(amcn_command.Options(split="typo")), "--split must be in"),
        (lambda: lagoon_command.run(lagoon_command.Options(methods=("x",))), "--methods must be"),
        (lambda: red_command.run(red_command.Options(rounds=0)), "--rounds must be"),
        (lambda: red_command.run(red_command.Options(resume=True)), "--resume needs --out"),
        (lambda: zges_command.Options(prm_lr=0).check(), "--prm-lr must be"),
        (lambda: reo_rl_command.Options(job="--eval_data=a").check(), "cannot have --eval-data"),
        (lambda: replace(reo_rl_command.DEMO, job="--steps 0").check(), "train nothing"),
        (lambda: replace(reo_rl_command.DEMO, job="--samples-per-prompt 1 --normalise batch")
         .check(), "compare samples"),
        (lambda: lagoon.Settings(method="typo"), "method must be"),
        (lambda: lagoon.Settings(steps=0), "steps must be"),
        (lambda: lagoon.train(None, torch.full((2, 1), math.nan)), "frames must be"),
        (lambda: red.Settings(rounds=0), "rounds must be"),
        (lambda: red.Settings(own_ratio=math.nan), "own_ratio must be"),
        (lambda: amcn.Settings(epochs=0), "epochs >= 1"),
        (lambda: amcn.discover([], 1, 0), "count and fan_out"),
        (lambda: zges.beam_search(1, None, None, beams=0), "must be at least 1"),
        (lambda: zges.beam_search(1, None, None, threshold=0.6), "threshold <= 0"),
        (lambda: zges.beam_search(1, lambda traces, _: traces, lambda _: [math.nan] * 8), "NaN"),
        (lambda: zges.vote([zges.Trace(0)], str), "NaN"),
        (lambda: zges.compute_rollout_labels([], None, None, 0), "completions must be"),
        (lambda: ProcessRewardModel.fit(None, ["q"], [["a"]], [[1]], lr=0), "lr > 0"),
        (lambda: reo_rl.make_exponential_budgets(9, 8), "min_budget <= max_budget"),
        (lambda: reo_rl.measure(None, None, None, [], [8, 4]), "rising budgets"),
        (lambda: reo_rl.token_advantages([2, 4], [[1], [0]], [2, 2]), "must run from 0"),
        (lambda: reo_rl.apply_length_penalty([1], [1], 2), "strength must be"),
    ],
)  # fmt: skip
def test_python_interface_refuses_invalid_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "labels, validation, message",
    [([0, 1, 2], [1, 2], "1 nodes are in both"), ([0, 1, 2], [], "validation at least 1"),
     ([0, 1, math.nan], [2], "must be finite")],
)  # fmt: skip
def test_amcn_refuses_unusable_validation_nodes(labels, validation, message):
    splits = torch.tensor([0, 1]), torch.tensor(validation, dtype=torch.long)
    with pytest.raises(ValueError, match=message):
        amcn.fit(None, torch.ones(3, 1), torch.tensor(labels), *splits, amcn.Settings())


def test_failure_before_any_checkpoint_leaves_the_directory_usable(tmp_path):
    with pytest.raises(RuntimeError), commands.TrainingRun(red_command.Options(out=str(tmp_path))):
        raise_error()
    red_command.Options(out=str(tmp_path), rounds=1).check()


# ---- AMCN, LAGOON and RED ----


def test_amcn_skips_finished_fits_and_survives_a_plot_error(tmp_path, monkeypatch, capsys):
    datasets = [counties.generate_counties(seed, 60) for seed in (0, 1)]
    monkeypatch.setattr(amcn_command, "load_counties", lambda options: datasets[0])
    monkeypatch.setattr(amcn_methods, "SETTINGS", {"amcn": amcn.Settings(epochs=2)})
    monkeypatch.setattr(amcn_command, "plot_errors", raise_error)
    options = amcn_command.Options(methods=("gcn",), seeds=2, out=str(tmp_path / "stopped"))
    amcn_command.run(replace(options, out=str(tmp_path / "expected")))
    fits = count_calls(monkeypatch, amcn, "fit", [1, 2])
    run_with_stops(amcn_command, options, 2)
    assert len(fits) == 4 and "could not draw" in capsys.readouterr().err
    for name in "predictions-0.csv", "predictions-1.csv":
        assert (tmp_path / "stopped" / name).read_text() == (
            tmp_path / "expected" / name
        ).read_text()

    with pytest.raises(ValueError, match="already holds a run"):
        amcn_command.run(options)
    datasets.pop(0)
    with pytest.raises(ValueError, match="other data"):
        amcn_command.run(replace(options, resume=True))


def test_lagoon_resumes_inside_ppo_with_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(lagoon_command.animation, "write_animation", raise_error)
    monkeypatch.setattr(lagoon_command.Experiment, "export_policy", lambda *args: None)
    monkeypatch.setattr(lagoon_command, "TESTS", {"full model": lagoon_command.TESTS["full model"]})
    clip = lagoon_command.motions.procedural(0.5, speed=3)
    monkeypatch.setattr(
        lagoon_command, "find_motion", lambda _: (lagoon_command.motions.BUILT_IN[0], clip)
    )
    options = lagoon_command.Options(steps=250, robots=2, episodes=1, out=str(tmp_path / "stopped"))
    expected = lagoon_command.run(replace(options, out=str(tmp_path / "expected")))
    updates = count_calls(monkeypatch, lagoon, "run_ppo_update", [1])
    run_with_stops(lagoon_command, options, 1)
    results = read_results(tmp_path / "stopped")
    assert results["table"] == expected["table"]
    assert (
        len(updates)
        == len(results["training"]["lagoon"])
        == len(expected["training"]["lagoon"])
        > 2
    )


@pytest.mark.slow
def test_red_resumes_inside_each_method_with_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(red_command, "plot_wins", raise_error)
    options = red_command.Options(
        full=True, rounds=2, batch_games=2, synthetic_games=6, test_games=6, encoder="lstm"
    )
    red_command.run(replace(options, out=str(tmp_path / "expected")))
    updates = count_calls(monkeypatch, red.PPO, "update", [3, 13, 23, 33])
    run_with_stops(red_command, replace(options, out=str(tmp_path / "stopped")), 4)
    assert len(updates) == 40
    assert (
        read_results(tmp_path / "stopped")["seeds"] == read_results(tmp_path / "expected")["seeds"]
    )
    assert_equal_policies(tmp_path, ["rl", "irl", "joint", "red"])


def assert_equal_policies(directory, methods):
    for method in methods:
        weights = [
            red.Policy.load(directory / name / f"{method}-0.pt").state_dict()
            for name in ("stopped", "expected")
        ]
        torch.testing.assert_close(*weights, atol=0, rtol=0)


class OneStepGame:
    def __init__(self, game_count=8, seed=0, reward=1.0):
        self.game_count, self.reward = game_count, reward

    def reset(self):
        return torch.rand(self.game_count, 1), torch.ones(self.game_count, 2, dtype=torch.bool)

    def step(self, actions):
        return *self.reset(), self.reward * actions, torch.ones(self.game_count, dtype=torch.bool)


def test_error_in_a_users_game_keeps_the_finished_rounds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(red_command, "plot_wins", raise_error)
    monkeypatch.setattr(red_command, "UserFunction", lambda flag, spec: OneStepGame)
    row = {"observation": [0], "command": "go " * 33, "action": 0}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 20)
    options = red_command.Options(
        game="game.py:Game",
        demonstrations=f"{tmp_path}/rows.jsonl",
        rounds=2,
        batch_games=8,
        test_games=6,
        encoder="lstm",
    )
    red_command.run(replace(options, out=str(tmp_path / "expected")))
    output = capsys.readouterr().out
    assert "20 commands are truncated" in output and "2 of 2 validation rows equal" in output

    options, updates = (
        replace(options, out=str(tmp_path / "stopped")),
        count_calls(monkeypatch, red.PPO, "update"),
    )
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="planted"):
        step = OneStepGame.step
        patch.setattr(
            OneStepGame, "step", lambda *args: (raise_error if len(updates) == 17 else step)(*args)
        )
        red_command.run(options)
    red_command.run(replace(options, resume=True))
    assert len(updates) == 17 + 5  # only RED's second round is repeated
    assert_equal_policies(tmp_path, ["rl", "red"])


def test_red_does_not_train_on_value_errors_or_nan_rewards():
    policy, settings = red.Policy(1, 2, ["go"]), red.Settings(rounds=1, value_warmup=1, entropy=0)
    with pytest.warns(UserWarning, match="every reward so far is 0"):
        trained = red.rl(policy, None, OneStepGame(reward=0.0), settings)
    torch.testing.assert_close(trained.state_dict(), policy.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="not finite"):
        red.play(policy, OneStepGame(reward=math.nan))


# ---- ZGES and REO-RL ----


@pytest.fixture
def reasoning_settings(tiny_model, tmp_path):
    rows = [{"prompt": f"{i} 0000", "kind": "isdigit"} for i in range(40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return dict(
        model=tiny_model, data=f"{tmp_path}/rows.json", reward=f"{FUNCTIONS_FILE}:reward",
        max_new_tokens=6, questions=2, out=f"{tmp_path}/stopped",
    )  # fmt: skip


@pytest.fixture
def zges_options(reasoning_settings, monkeypatch):
    def check_answers(self, rows, texts):  # in this process, since a reward pool is slow to start
        return [float(sum(map(ord, text)) % 2) for text in texts]

    monkeypatch.setattr(reasoning.Questions, "check_answers", check_answers)
    monkeypatch.setattr(zges_command.report, "plot_steps", raise_error)
    # The tests count the engine's calls, to which the probe of each launch would add.
    monkeypatch.setattr(offline_generation, "choose_paths", lambda *_, **__: ModelPaths())
    return zges_command.Options(
        **reasoning_settings, beams=2, prm_questions=2, prm_epochs=3, prm_lr=1e-3, step_tokens=2
    )


def test_zges_resumes_labeling_training_and_search_with_the_same_result(
    zges_options, tmp_path, monkeypatch
):
    requests = count_calls(monkeypatch, TorchEngine, "add_request")
    zges_command.run(replace(zges_options, out=f"{tmp_path}/expected"))
    request_count = len(requests)

    for launch_index, (owner, name) in enumerate(
        [(reasoning.Questions, "check_answers"), (zges, "vote")]
    ):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="planted"):
            patch.setattr(owner, name, raise_error)
            if launch_index:  # first stop after the PRM's second update
                updates = count_calls(monkeypatch, torch.nn.utils, "clip_grad_norm_")
                count_calls(patch, torch.optim.AdamW, "zero_grad", [1])
                with pytest.raises(SystemExit):
                    zges_command.run(replace(zges_options, resume=True))
            zges_command.run(replace(zges_options, resume=True))
    zges_command.run(replace(zges_options, resume=True))

    assert len(requests) == 2 * request_count and len(updates) == 3
    directories = tmp_path / "stopped", tmp_path / "expected"
    assert read_results(directories[0])["seeds"] == read_results(directories[1])["seeds"]
    weights = [load_file(directory / "prm-0" / "model.safetensors") for directory in directories]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_zges_resumes_a_diagnosis_and_reuses_its_prm(zges_options, tmp_path, monkeypatch):
    monkeypatch.setattr(zges_command.report, "plot_quality", raise_error)
    options, directory = replace(zges_options, diagnose=True, resume=True), tmp_path / "stopped"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="planted"):
        patch.setattr(zges, "measure_step_qualities", raise_error)
        zges_command.run(options)
    monkeypatch.setattr(ProcessRewardModel, "fit", raise_error)
    with monkeypatch.context() as patch:
        patch.setattr(ProcessRewardModel, "__call__", raise_error)  # its scores are replayed
        zges_command.run(options)
    diagnosis = json.loads((directory / "diagnosis.json").read_text())
    assert diagnosis["can_help"] is None and "at least 20" in diagnosis["reason"]
    assert 0 < diagnosis["qualities"][0] < 1 and not (directory / "results.json").exists()
    zges_command.run(replace(options, diagnose=False))
    assert read_results(directory)["seeds"][0]["best-of-N"]["traces scored"] == 4


def test_zges_reruns_only_the_searches_of_an_earlier_release(zges_options, tmp_path, monkeypatch):
    directory = tmp_path / "stopped"
    zges_command.run(zges_options)
    expected = read_results(directory)["seeds"]
    settings = json.loads((directory / "options.json").read_text())
    del settings["options"]["demo_task"], settings["options"]["prm_query_scale"]
    (directory / "options.json").write_text(json.dumps(settings))
    checkpoint = torch.load(directory / "checkpoint.pt")
    # That release's stages were "seed 0" and "seed 0, METHOD", with another stopping rule.
    results = {"seed 0": None} | checkpoint["results"]
    checkpoint["results"] = {name.replace("search by ", ""): results[name] for name in results}
    torch.save(checkpoint, directory / "checkpoint.pt")

    monkeypatch.setattr(ProcessRewardModel, "fit", raise_error)
    searches = count_calls(monkeypatch, zges, "beam_search")
    zges_command.run(replace(zges_options, resume=True, prm_query_scale=0.01))
    assert len(searches) == 4 and read_results(directory)["seeds"] == expected
    assert read_results(directory)["options"]["prm_query_scale"] == 1


def test_zges_keeps_the_finished_prefix_of_an_interrupted_generation(zges_options, monkeypatch):
    options, counter = replace(zges_options, max_batch=1, prm_samples=3), itertools.count()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        count_calls(patch, TorchEngine, "step", [20])
        zges_command.run(options)
    checkpoint = torch.load(f"{options.out}/checkpoint.pt")
    (state,) = checkpoint["states"].values()
    assert 0 < len(state["lengths"]) < 6

    def check_traces(traces, *args):
        tokens = [token for trace in traces for step in trace.steps for token in step]
        assert len(traces) == 6 and tokens[: len(state["tokens"])] == state["tokens"].tolist()
        assert next(counter) == 6 - len(state["lengths"])
        raise_error()

    add_request = TorchEngine.add_request
    monkeypatch.setattr(
        TorchEngine, "add_request", lambda *args: (next(counter), add_request(*args))
    )
    monkeypatch.setattr(zges, "compute_rollout_labels", check_traces)
    with pytest.raises(RuntimeError, match="planted"):
        zges_command.run(replace(options, resume=True))


def test_demo_pretraining_resumes_with_the_same_result(tmp_path, monkeypatch):
    def pretrain_model(iterate):
        return long_sums.pretrain_model(3, iterate).state_dict()

    def run_pretraining():
        with commands.TrainingRun(reasoning.Shared(out=str(tmp_path), resume=True)) as run:
            return run.run_stage("pretraining", lambda: pretrain_model(run.iterate))

    expected = pretrain_model(lambda items, _: items)
    updates = count_calls(monkeypatch, torch.nn.utils, "clip_grad_norm_", [1])
    with pytest.raises(SystemExit):
        run_pretraining()
    torch.testing.assert_close(run_pretraining(), expected, atol=0, rtol=0)
    assert len(updates) == 3


def test_fingerprint_changes_with_the_models_weights(reasoning_settings, tmp_path):
    def compute_fingerprint(model):
        options = reasoning.Shared(**reasoning_settings | {"model": model})
        return reasoning.Questions(options, trains=True).compute_fingerprint()

    model = model_fixtures.make_model()
    before = compute_fingerprint(model_fixtures.save_model(model, tmp_path / "model"))
    assert compute_fingerprint(model_fixtures.save_model(model, tmp_path / "copy")) == before
    model.lm_head.weight.data += 1
    assert compute_fingerprint(model_fixtures.save_model(model, tmp_path / "model")) != before


def test_overlapping_and_overlong_rows_are_left_out_and_counted(
    reasoning_settings, tmp_path, capsys
):
    prompts = ["1 0000", "2 0000", "x" * 5000]
    (tmp_path / "test.json").write_text(
        json.dumps([{"prompt": p, "kind": "isdigit"} for p in prompts])
    )
    settings = reasoning_settings | {"eval_data": f"{tmp_path}/test.json", "questions": 3}
    questions = reasoning.Questions(reasoning.Shared(**settings), trains=True)
    training_prompts = {row["prompt"] for row in questions.get_training_rows(99)}
    assert len(training_prompts) == 38 and training_prompts.isdisjoint(prompts)
    output = capsys.readouterr().out
    assert "2 training rows are also test rows" in output and "1 of 3 test rows exceed" in output


@pytest.mark.slow
def test_code_rows_with_unusable_tests_are_left_out(tiny_model, bubblewrap, tmp_path, capsys):
    tests = ["assert f() == 1", "assert True", "assert f() == 2"]
    rows = [{"prompt": f"Write f {i}.", "test": test} for i, test in enumerate(tests)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = reasoning.Shared(model=tiny_model, data=f"{tmp_path}/rows.json", max_new_tokens=8)
    assert [row["test"] for row in reasoning.Questions(options, trains=False).test] == tests[::2]
    assert "1 of 3 test rows have unusable tests" in capsys.readouterr().out


def test_oracle_budgets_are_not_fitted_to_the_test_frontier(
    reasoning_settings, tmp_path, monkeypatch
):
    def measure_model(options, questions, model, sets, grid, training_run):
        return [
            {"accuracy": [0.25 * (rows is not questions.test)] * len(grid), "tokens": 1}
            for rows in sets
        ]

    frontiers = []
    monkeypatch.setattr(reo_rl_command, "measure_model", measure_model)
    monkeypatch.setattr(reo_rl_command, "train_model", lambda *args: frontiers.append(args[3]))
    monkeypatch.setattr(reo_rl_command.report, "plot_frontier", raise_error)
    (tmp_path / "frontier.json").write_text(json.dumps({"test": [[0, 8], [0, 1]]}))
    options = reo_rl_command.Options(
        **reasoning_settings, train=("oracle",), frontier=tmp_path / "frontier.json"
    )
    reo_rl_command.run(options)
    reo_rl_command.run(replace(options, resume=True))
    assert [frontier.tolist() for frontier in frontiers] == [[0.25, 0.25]]


@pytest.mark.slow
def test_reo_rl_passes_a_stop_signal_to_its_job_and_resumes(reasoning_settings, tmp_path):
    command = [sys.executable, ROOT / "reo_rl.py"]
    flags = [f"--{name}={value}" for name, value in reasoning_settings.items()]
    flags += ["--train=linear", "--budgets=1", "--job=--steps 12 --prompts-per-step 2"]
    job_directory, deadline = tmp_path / "stopped" / "linear-0", time.monotonic() + 300
    with subprocess.Popen([*command, *flags]) as process:
        while not storage.read_records(job_directory / "metrics.jsonl"):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    first_metrics = storage.read_records(job_directory / "metrics.jsonl")
    assert len(first_metrics) < 12

    output = subprocess.check_output(
        [*command, "--out", tmp_path / "stopped", "--resume"], text=True
    )
    metrics = storage.read_records(job_directory / "metrics.jsonl")
    assert metrics[: len(first_metrics)] == first_metrics
    assert [record["step"] for record in metrics] == list(range(1, 13))
    empty_step_count = sum(not record["trained_tokens"] for record in metrics)
    assert (f"{empty_step_count} of its 12 steps had no gradient" in output) == (
        empty_step_count > 0
    )
    assert output.count("measuring") == 1 and len(read_results(tmp_path / "stopped")["table"]) == 2
