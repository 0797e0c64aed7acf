"""dpo.py against its definitions and its obvious version, and its command."""

import asyncio
import copy
import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import model_fixtures
import pytest
import torch
from job_runner import FUNCTIONS_FILE, ROOT, run_example, run_forked
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
)

import dpo
from demos import fine_tuning
from demos.dpo import dataset, methods, preference_grid
from demos.dpo import main as command
from demos.dpo.models import load_classifier, load_policy
from demos.dpo.options import Options
from rollout import Group
from runtime import processes, reward_model, rewards, rollout_setup, storage
from runtime.config import Config, format_flags
from runtime.lora_flags import LoraFlags
from runtime.tasks import load_task

TOKENIZER = model_fixtures.make_tokenizer()
USER, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("user", "Q?"), ("assistant", "yes"), ("assistant", "no")]
)


def test_the_dpo_loss():
    chosen, rejected, ref_chosen, ref_rejected = torch.tensor(
        [[-1, -3], [-5, -3], [-2, -3], [-3, -3]]
    )
    loss = dpo.dpo_loss(chosen, rejected, ref_chosen, ref_rejected, beta=0.5)
    assert loss.item() == pytest.approx((math.log(1 + math.exp(-1.5)) + math.log(2)) / 2)
    assert dpo.bradley_terry_loss(torch.zeros(1), torch.tensor([1e4])).item() == 1e4


@pytest.mark.parametrize(
    "row, prompt, chosen",
    [
        ({"prompt": "Q?", "chosen": " yes", "rejected": " no"}, "<s>Q?", " yes</s>"),
        ({"prompt": "Q?", "chosen": " yes</s>", "rejected": " no"}, "<s>Q?", " yes</s>"),
        ({"chosen": "Q? yes", "rejected": "Q? no"}, "<s>Q?", " yes</s>"),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, "<s>u:Q?\na:", "yes\na:"),
        ({"prompt": [USER], "chosen": "yes", "rejected": "no"}, "<s>u:Q?\na:", "yes\na:"),
        ({"prompt": "Q?", "chosen": [YES], "rejected": [NO]}, "<s>u:Q?\na:", "yes\na:"),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, "<s>u:Q?\na:", "yes\na:"),
        ({"prompt": "Q?", "chosen": [USER, YES], "rejected": [USER, NO]}, "<s>u:Q?\na:", "yes\na:"),
    ],
)
def test_every_layout_of_trls(row, prompt, chosen):
    pair = dpo.encode_pair(row, TOKENIZER)
    assert TOKENIZER.decode(pair.chosen[: pair.prompt_length]) == prompt
    assert TOKENIZER.decode(pair.chosen[pair.prompt_length :]) == chosen


def random_pairs(count):
    rng, pairs = random.Random(0), []
    for _ in range(count):
        prompt = [1, *rng.choices([5, 6], k=rng.randint(0, 9))]
        answers = (rng.choices([7, 8, 9], k=rng.randint(1, 8)) for _ in range(2))
        pairs.append(dpo.Pair(*(prompt + answer for answer in answers), len(prompt)))
    return pairs


@pytest.mark.gpu
@model_fixtures.needs_gpu
def test_packed_log_probs_and_their_gradient_on_a_gpu(tmp_path):
    plain, pairs = model_fixtures.make_model(), random_pairs(9)
    model, logps = load_policy(model_fixtures.save_model(plain, tmp_path), "cuda")
    actual, expected = logps(pairs), dpo.padded_logps(plain, pairs)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.1, rtol=0)  # bfloat16 autocast
    actual.sum().backward(), expected.sum().backward()
    for parameter, reference in zip(model.parameters(), plain.parameters(), strict=True):
        assert (parameter.grad.cpu() - reference.grad).norm() < 0.1 * reference.grad.norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("tokens", [1, 50, 10_000])
def test_packed_training_equals_a_plain_loop_with_a_second_model(kind, tokens, tmp_path):
    plain, pairs, log = model_fixtures.make_model(kind), random_pairs(9), []
    model, logps = load_policy(model_fixtures.save_model(plain, tmp_path), "cpu")
    torch.testing.assert_close(logps(pairs), dpo.padded_logps(plain, pairs))
    gradients = []
    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(
        lambda weight: gradients.append(weight.grad.clone())
    )
    settings = dpo.Settings(0.5, 1e-4, epochs=3, micro_batch_tokens=tokens, max_grad_norm=math.inf)
    dpo.train_dpo(model, logps, pairs, settings, log.append)

    def total(model, ids, start):
        return model_fixtures.compute_reference_logps(
            model, model_fixtures.make_sample(ids[:start], ids[start:]), 1
        ).sum()

    reference = copy.deepcopy(plain).requires_grad_(False)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-4, weight_decay=0)
    for record in log:
        loss = 0
        for p in pairs:
            a, b = (
                total(plain, ids, p.prompt_length) - total(reference, ids, p.prompt_length)
                for ids in (p.chosen, p.rejected)
            )
            loss = loss - torch.sigmoid(0.5 * (a - b)).log() / len(pairs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert len(log) == 3 and log[-1]["loss"] < 0.6
    expected = plain.get_input_embeddings().weight.grad
    torch.testing.assert_close(gradients[-1], expected, atol=1e-4, rtol=1e-3)


def test_each_round_of_iterative_dpo_starts_from_a_new_reference():
    model, log = model_fixtures.make_model(), []
    arguments = [[1, 5]], lambda: [[[7], [8], [9]]], lambda answers: [[0.5, 1, 0]]
    before = model(torch.tensor([[1, 5]])).logits[0, -1]
    settings = dpo.Settings(lr=1e-3, epochs=2)
    dpo.iterative_dpo(
        model, lambda p: dpo.padded_logps(model, p), *arguments, 2, settings, log.append
    )
    assert [r["loss"] == pytest.approx(math.log(2)) for r in log] == [True, False] * 2
    change = model(torch.tensor([[1, 5]])).logits[0, -1] - before
    assert change[8] > change[7] > change[9]


def train_with_padding(model, pairs=None, **settings):
    pairs, logps = random_pairs(4) if pairs is None else pairs, partial(dpo.padded_logps, model)
    dpo.train_dpo(model, logps, pairs, dpo.Settings(**settings), lambda metrics: None)
    return model.state_dict()


def test_bfloat16_model_trains_as_in_float32():
    model = model_fixtures.make_model(hidden_size=16).bfloat16()
    expected = train_with_padding(copy.deepcopy(model).float())
    model_fixtures.assert_tensors_close(train_with_padding(model), expected, tolerance=0)


def test_gradient_checkpointing_stays_on_with_dropout_off():
    # OPT applies dropout in the checkpointed layer itself, not in a submodule.
    model = model_fixtures.make_model("opt", hidden_size=16, ffn_dim=16, dropout=0.5).train()
    expected, calls = train_with_padding(copy.deepcopy(model), lr=1e-3), []
    model.gradient_checkpointing_enable()
    model.model.decoder.layers[0].fc1.register_forward_pre_hook(lambda *_: calls.append(1))
    model_fixtures.assert_tensors_close(train_with_padding(model, lr=1e-3), expected)
    assert len(calls) == 1 + 2 * 2  # the reference, then a pass and its recomputation per step
    assert not any(module.training for module in model.modules())


def test_frozen_parameter_stays_and_a_frozen_model_is_refused():
    model = model_fixtures.make_model(hidden_size=16)
    weight = model.lm_head.weight.requires_grad_(False)
    expected, weight.grad = weight.clone(), torch.ones_like(weight)  # left by an earlier pass
    train_with_padding(model, lr=0.1)
    assert weight.equal(expected)
    with pytest.raises(ValueError, match="no parameter"):
        train_with_padding(model.requires_grad_(False))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"epochs": 0}, "--epochs must be"),
        ({"beta": 0}, "--beta must be"),
        ({"lr": math.nan}, "--lr must be"),
        ({"max_grad_norm": 1e-30}, "--max-grad-norm must be"),
        ({"pairs": []}, "none of the 0 pairs"),
        ({"pairs": [dpo.Pair([1, 5], [1, 5], 1)]}, "none of the 1 pairs"),
        ({"pairs": [dpo.Pair([1, 5], [1, 6], 0)]}, "prompt_length"),
    ],
)
def test_train_dpo_refuses_arguments_that_train_on_nothing(arguments, message):
    with pytest.raises(ValueError, match=message):
        train_with_padding(model_fixtures.make_model(hidden_size=16), **arguments)


def test_iterative_dpo_refuses_bad_rewards_and_ends_when_a_later_round_has_no_pairs():
    model, log = model_fixtures.make_model(hidden_size=16), []

    def train(*rewards_by_round):
        rewards = iter(rewards_by_round)
        dpo.iterative_dpo(
            model, partial(dpo.padded_logps, model), [[1, 5]], lambda: [[[7], [8]]],
            lambda _: [next(rewards)], len(rewards_by_round), dpo.Settings(epochs=1), log.append,
        )  # fmt: skip

    for rewards_by_round, message in [
        ([], "--rounds"),
        ([[1, 1]], "no pairs"),
        ([[math.nan, 1]], "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(*rewards_by_round)
    with pytest.warns(UserWarning, match="round 2 has no pairs"):
        train([0, 1], [1, 1], [0, 1])
    assert [record["round"] for record in log] == [1]


def test_the_theory():
    reference, minimiser, optimum = preference_grid.evaluate_counterexample()
    assert reference["DPO loss"] == pytest.approx(math.log(2))
    assert (minimiser["DPO loss"], minimiser["KL"]) == (0, math.inf)
    assert optimum["DPO loss"] < 1e-3 and (optimum["p(y1)"], optimum["p(y3)"]) == (1, 0)
    grid = preference_grid.run_grid_experiment(seed=100, pairs_per_prompt=6)
    assert grid["covered"].sum() == 56
    assert min(grid[name].diag().mean() for name in ("DPO", "PPO")) > 0.5


def test_beta_decays_geometrically_or_stays_constant():
    assert preference_grid.GridSettings(1, 0.1, 10).list_betas(3) == pytest.approx([10, 1, 0.1])
    assert preference_grid.GridSettings(1, 0.1).list_betas(2) == pytest.approx([0.1, 0.1])


def test_grid_dpo_with_a_constant_beta_equals_train_dpo(monkeypatch):
    monkeypatch.setattr(preference_grid, "STEPS", 5)
    problem = preference_grid.GridProblem(seed=100, pairs_per_prompt=2)
    policy = copy.deepcopy(problem.reference)

    def compute_logps(pairs):
        prompts, completions = torch.tensor([[p.chosen, p.rejected] for p in pairs]).unbind(2)
        return policy().log_softmax(1)[prompts, completions]

    dpo.train_dpo(policy, compute_logps, problem.pairs, dpo.Settings(2, 1e-2, 5), lambda _: None)
    actual = problem.train_dpo(preference_grid.GridSettings(lr=1e-2, beta=2))
    torch.testing.assert_close(actual, policy().softmax(1), atol=1e-4, rtol=0)


def test_resumed_grid_reuses_only_results_of_the_same_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(preference_grid, "STEPS", 4)
    monkeypatch.setattr(preference_grid, "plot_grids", raise_error)
    expected_table = run_dpo(tmp_path, seeds=1)
    monkeypatch.setattr(preference_grid, "run_grid_experiment", raise_error)
    assert run_dpo(tmp_path, seeds=1, resume=True) == expected_table
    monkeypatch.setitem(preference_grid.TUNED_SETTINGS, "DPO", preference_grid.GridSettings(1, 1))
    with pytest.raises(RuntimeError, match="injected"):
        run_dpo(tmp_path, seeds=1, resume=True)


# ---- Reward models ----


def save_classifier(kind, labels, directory):
    if kind == "bert":
        shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = BertConfig(vocab_size=128, hidden_size=32, max_position_embeddings=40, **shape)
    else:
        config = model_fixtures.make_model(kind).config  # it has no pad token
    config.num_labels, config.initializer_range = labels, 0.3
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.set_attn_implementation("eager")  # SDPA would ignore Gemma 2's soft cap
    return model, model_fixtures.save_model(model, directory)


@pytest.mark.parametrize("kind, labels", [("llama", 1), ("gpt2", 1), ("bert", 2), ("gemma2", 1)])
def test_calls_share_a_pass_and_score_as_they_would_alone(kind, labels, tmp_path):
    plain, name = save_classifier(kind, labels, tmp_path)
    reward_model.validate_reward_model(name, max_new_tokens=8)
    scorer, passes = reward_model.RewardModel(name), []
    scorer.model.register_forward_hook(lambda *_: passes.append(1))
    answers = ["", "a", "no", "a much longer one"]

    async def score_all():
        return await asyncio.gather(*(scorer("Q?", answer) for answer in answers))

    scores = asyncio.run(score_all())
    for answer, score in zip(answers, scores, strict=True):
        ids = TOKENIZER.encode(f"u:Q?\na:{answer}\na:")
        logits = plain(torch.tensor([ids])).logits[0].tolist()
        assert score == pytest.approx(logits[0] if labels == 1 else logits[1] - logits[0], abs=1e-3)
    assert len(passes) == 1 and len(set(scores)) == 4


@pytest.mark.parametrize(
    "kind, lora_rank, is_packed",
    [("llama", 0, True), ("qwen2", 2, True), ("gemma3_text", 0, True), ("gpt2", 0, False),
     ("gemma2", 0, True), ("bert", 0, False), ("qwen3_5_text", 0, False)],
)  # fmt: skip
def test_reward_scores_and_gradient_equal_transformers(kind, lora_rank, is_packed, tmp_path):
    (plain, name), pairs = save_classifier(kind, 1, tmp_path), random_pairs(5)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model, score = load_classifier(name, tokenizer, "cpu", LoraFlags(lora_rank=lora_rank))
    assert (model.config._attn_implementation == "packed") == is_packed
    plain.config.pad_token_id = pad_token_id = model.config.pad_token_id
    pairs[0].chosen += [pad_token_id] * 2  # as when the end token is also the padding token
    pairs[1].rejected += [pad_token_id, 7]
    pairs[2].chosen = pairs[2].rejected[:-1] + [pad_token_id]
    sequences = [ids for pair in pairs for ids in (pair.chosen, pair.rejected)]
    expected = torch.cat([plain(torch.tensor([ids])).logits[0] for ids in sequences]).view(-1, 2)
    scores = score(pairs)
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-3)
    if not lora_rank:
        for pair_scores in (scores, expected):
            dpo.bradley_terry_loss(*pair_scores.T).backward()
        actual, reference = (m.get_input_embeddings().weight.grad for m in (model, plain))
        assert (actual - reference).norm() < 1e-3 * reference.norm()


def test_a_reward_model_adds_to_a_reward_function_and_the_sum_is_clipped(tmp_path):
    config = Config(reward_model=save_classifier("llama", 1, tmp_path)[1], reward_clip=20)

    async def pool(completion, row):
        return {"mine": 100.0}

    reward = rollout_setup.build_reward(config, load_task(config), pool)
    parts = asyncio.run(reward("4", {"prompt": "Q?"}))
    alone = reward_model.RewardModel(config.reward_model)
    assert parts == {
        "mine": 100,
        "model": alone.score_sequences([alone.encode_completion("Q?", "4")])[0],
    }
    group = Group(
        {}, [model_fixtures.make_sample([1], [5], reward=r) for r in (sum(parts.values()), 3, -50)]
    )
    rewards.shape_rewards(group, config)
    assert [sample.reward for sample in group.samples] == [20, 3, -20]


def test_a_reward_model_truncates_nothing_and_guesses_no_label(tmp_path):
    _, name = save_classifier("bert", 2, tmp_path / "two")
    with pytest.raises(ValueError, match="reads at most 40"):
        reward_model.RewardModel(name).encode_completion("Q?", "x" * 40)
    with pytest.raises(ValueError, match="--max-new-tokens is 40"):
        reward_model.validate_reward_model(name, max_new_tokens=40)
    with pytest.raises(ValueError, match="3 labels"):
        reward_model.validate_reward_model(
            save_classifier("bert", 3, tmp_path / "three")[1], max_new_tokens=8
        )


# ---- The command ----


@pytest.fixture
def pairs_file(tmp_path):
    """Digits are preferred to anything else."""
    rng, rows = random.Random(0), []
    for i in range(300):
        answers = [
            "".join(rng.choices(model_fixtures.CHARACTERS[:30], k=rng.randint(3, 8)))
            for _ in range(2)
        ]
        rejected, chosen = sorted(answers, key=lambda a: sum(map(str.isdigit, a)) / len(a))
        rows.append({"prompt": f"{i}:", "chosen": chosen, "rejected": rejected, "kind": "isdigit"})
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    return str(tmp_path / "pairs.json")


def run_dpo(out, **options):
    command.run_command(Options(out=str(out), **options))
    return json.loads((out / "results.json").read_text())["table"]


def test_as_chat_makes_turns_of_text_in_a_spreadsheet(tmp_path):
    (tmp_path / "pairs.csv").write_text("Question,Chosen,Rejected\nQ?,yes,no\n")
    (row,) = dataset.load_dataset(Options(data=f"{tmp_path}/pairs.csv", as_chat=True)).train
    assert (row["prompt"], row["chosen"], row["rejected"]) == ([USER], [YES], [NO])


def test_dpo_learns_and_saves_a_plain_model(tiny_model, pairs_file, tmp_path):
    before, after = run_dpo(tmp_path / "dpo", model=tiny_model, data=pairs_file, lr=1e-3)
    assert before["held-out accuracy"] == 0.5 and after["held-out accuracy"] > 0.75
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dpo" / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "dpo" / "model")
    chances = model(torch.tensor([tokenizer.encode("7:")])).logits[0, -1].softmax(0)
    assert chances[3:13].mean() > 2 * chances[13:33].mean()  # digits, then letters
    with pytest.raises(ValueError, match="already holds a run"):
        run_dpo(tmp_path / "dpo", model=tiny_model, data=pairs_file)


def test_a_reward_model_from_pairs_drives_iterative_dpo_and_ppo(
    tiny_model, pairs_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(command, "plot_loss", raise_error)  # saves time
    shared = {"model": tiny_model, "data": pairs_file, "lr": 1e-3}
    _, after = run_dpo(tmp_path / "rm", **shared, method="reward")
    assert after["held-out accuracy"] > 0.75
    learnt = tmp_path / "rm" / "model"
    assert reward_model.RewardModel(str(learnt)).encode_completion("1:", "2") == TOKENIZER.encode(
        "1:2"
    )

    iterative = {"method": "iterative", "rounds": 1, "max_new_tokens": 6}
    before, after = run_dpo(tmp_path / "it", **shared, **iterative, reward_model=str(learnt))
    assert after["held-out reward"] > before["held-out reward"] + 0.5

    flags = f"--model {tiny_model} --data {tmp_path}/rm/prompts.jsonl --reward-model {learnt}"
    job = run_forked(
        tmp_path / "ppo", f"{flags} --no-chat-template --max-new-tokens 6 --steps 8 --lr 1e-3"
    )
    before, after = job.read("evals")
    assert after["reward"] > before["reward"] + 0.5
    assert all(r["reward"] == pytest.approx(r["reward/model"]) for r in job.read())


@pytest.mark.slow
def test_iterative_dpo_with_a_reward_function_from_the_shell(tiny_model, pairs_file, tmp_path):
    flags = f"--model {tiny_model} --data {pairs_file} --method iterative"
    flags += f" --reward {FUNCTIONS_FILE}:reward"
    flags += f" --rounds 2 --max-new-tokens 8 --lr 1e-3 --out {tmp_path}/run"
    subprocess.run([sys.executable, ROOT / "dpo.py", *flags.split()], check=True)
    before, after = json.loads((tmp_path / "run" / "results.json").read_text())["table"]
    assert after["held-out reward"] > before["held-out reward"] + 0.2


@pytest.mark.parametrize(
    "rows, words",
    [
        ([], "no rows"),
        ([{"prompt": "a", "chosen": "b"}], "row 1: there is no column 'rejected'"),
        ([{"prompt": "a", "chosen": None, "rejected": "b"}], "'chosen' is None"),
        ([{"prompt": "a", "chosen": "", "rejected": "b"}], "row 1: 'chosen' is '', which has no"),
        ([{"prompt": "a", "chosen": "b", "rejected": " "}], "row 1: 'rejected' is ' ', which has"),
        ([{"prompt": "a", "chosen": [YES | {"content": None}], "rejected": [NO]}], "no completion"),
        ([{"chosen": [USER, YES, USER], "rejected": [USER, NO]}], "no completion"),
        ([{"prompt": "a", "chosen": 3, "rejected": "b"}], "'chosen' is 3"),
        ([{"prompt": "", "chosen": "ab", "rejected": "ac"}], "'prompt' is ''"),
        ([{"input": "a", "chosen": "b", "rejected": "c"}], "no prompt"),
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"chosen": "ab", "rejected": "ac"}],
            "row 2: there is no column 'prompt'",
        ),
        ([{"prompt": "a", "chosen": "b", "rejected": [NO]}], "the other chat"),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], "is a tie"),
        ([{"prompt": "a" * 2000, "chosen": "b", "rejected": "c"}], "over --max-tokens"),
        (
            [{"chosen": "ab", "rejected": "ac"}, {"chosen": [USER, YES], "rejected": [USER, NO]}],
            "row 2: text and chat rows cannot be mixed",
        ),
    ],
)
def test_bad_pairs_are_refused_before_anything_is_written(rows, words, tiny_model, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(rows))
    with pytest.raises(ValueError, match=words):
        run_dpo(tmp_path / "run", model=tiny_model, data=str(tmp_path / "bad.json"))
    assert not (tmp_path / "run").exists()


def write_rows(path, rows):
    path.write_text(json.dumps(rows))
    return str(path)


SYSTEM, TEXT = {"role": "system", "content": "S"}, {"chosen": "y", "rejected": "n"}
CHATS = {"chosen": [USER, YES], "rejected": [USER, NO]}


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"instruction": "I", **TEXT}, "I"),
        ({"instruction": "I", "input": "X", "system": "S", **TEXT}, "S\n\nI\n\nX"),
        ({"instruction": "I", "prompt": "Q?", "system": "S", **TEXT}, "S\n\nI\n\nQ?"),
        ({"instruction": "Q?", "prompt": "Q?", "system": None, **TEXT}, "Q?"),
        ({"system": "S", "chosen": "Q? y", "rejected": "Q? n"}, "S\n\nQ?"),
        ({"system": "S", "instruction": "Q?", **CHATS}, "s:S\nu:Q?\na:"),
        ({"system": "S", "prompt": [SYSTEM, USER], **TEXT}, "s:S\nu:Q?\na:"),
        ({"prompt": [SYSTEM, USER], **CHATS}, "s:S\nu:Q?\na:"),
        ({"prompt": [SYSTEM], **CHATS}, "s:S\nu:Q?\na:"),
        ({"prompt": [USER, NO, USER], **CHATS}, "u:Q?\na:no\nu:Q?\na:"),
    ],
)
def test_system_and_instruction_text_reach_the_prompt_once(row, expected, tmp_path):
    pair = dpo.encode_pair(row, TOKENIZER)
    assert TOKENIZER.decode(pair.chosen[1 : pair.prompt_length]) == expected
    (loaded,) = dataset.load_dataset(Options(data=write_rows(tmp_path / "a.json", [row]))).train
    assert (loaded["prompt"], loaded["chosen"], loaded["rejected"]) == dpo.split_row(row)


def test_csv_cells_with_json_are_read_as_chats(tmp_path):
    cells = (json.dumps([message]).replace('"', '""') for message in (USER, YES, NO))
    (tmp_path / "a.csv").write_text('prompt,chosen,rejected\n"{}","{}","{}"\n'.format(*cells))
    (row,) = dataset.load_dataset(Options(data=f"{tmp_path}/a.csv")).train
    assert (row["prompt"], row["chosen"], row["rejected"]) == ([USER], [YES], [NO])


def test_training_rows_with_a_held_out_prompt_are_skipped_and_counted(tmp_path):
    data = write_rows(tmp_path / "a.json", [{"prompt": p, **TEXT} for p in ("a", "b", "b ", "c")])
    eval_data = write_rows(tmp_path / "b.json", [{"prompt": "b", "system": "S", **TEXT}])
    loaded = dataset.load_dataset(Options(data=data, eval_data=eval_data))
    assert [row["prompt"] for row in loaded.train] == ["a", "c"]
    assert loaded.skipped_counts == {"training rows whose prompt is held out": 2}
    with pytest.raises(ValueError, match="no row of --data is left"):
        dataset.load_dataset(Options(data=data, eval_data=data))


def test_eval_data_with_no_usable_row_is_refused():
    rows = {"train": [{"prompt": "a"}], "held_out": [{"prompt": "b"}]}

    def encode(row):
        return 1 if row["prompt"] == "a" else None

    assert dataset.Dataset(has_eval_data=False, **rows).encode_rows(encode) == [[1], []]
    with pytest.raises(ValueError, match="every held-out row is over --max-tokens"):
        dataset.Dataset(has_eval_data=True, **rows).encode_rows(encode)


def test_nan_reward_counts_as_a_wrong_prediction():
    rewards = torch.tensor([[1, 0], [0, 0], [math.nan, 0], [0, 1]])
    assert methods.measure_agreement("", rewards)["held-out accuracy"] == 1.5 / 4


@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_model_without_tokenizer_files_is_refused(method, pairs_file, tmp_path):
    model_fixtures.make_model("qwen2").save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="--model.*tokenizer"):
        run_dpo(tmp_path / "run", model=f"{tmp_path}/model", data=pairs_file, method=method)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data a.json --data b.json", "--data was given twice"),
        ("--data a.json --eval-data a.json --eval_data=b.json", "--eval-data was given twice"),
        ("--eval-data a.json", "need --data"),
        ("--epochs 0", "--epochs must be at least 1"),
        ("--resume --out missing", "no run was found"),
    ],
)
def test_bad_flags_exit_with_one_line(flags, message, monkeypatch):
    monkeypatch.setattr(processes, "restart_with_cpu_settings", lambda: None)
    monkeypatch.setattr(sys, "argv", ["dpo.py", *flags.split()])
    with pytest.raises(SystemExit, match=message):
        command.main()


def test_locked_output_directory_is_refused_before_data_is_read(tmp_path):
    descriptor = storage.lock_directory(tmp_path)
    with pytest.raises(ValueError, match="is locked by another process"):
        run_dpo(tmp_path, data="missing.json")
    os.close(descriptor)


# ---- Resuming ----


def inject_fault(monkeypatch, step, fault):
    """Call `fault` once, after `step` has been logged and has had its chance to be saved."""
    checkpoint = fine_tuning.TrainingStage.checkpoint

    def checkpoint_then_fail(stage, get_state):
        checkpoint(stage, get_state)
        if stage.step == step:
            monkeypatch.undo()
            fault()

    monkeypatch.setattr(fine_tuning.TrainingStage, "checkpoint", checkpoint_then_fail)


def raise_error(*_):
    raise RuntimeError("injected")


def exit_without_saving():
    raise KeyboardInterrupt


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def read_outputs(directory):
    records = [r | {"seconds": 0} for r in storage.read_records(directory / "metrics.jsonl")]
    weights = load_file(directory / "model" / "model.safetensors")
    return records, {name: tensor.numpy().tobytes() for name, tensor in weights.items()}


@pytest.fixture
def small_run(tmp_path):
    """Options for 6 steps of DPO. The plot fails, which saves time and must not end a run."""
    model = model_fixtures.make_model(hidden_size=16, num_hidden_layers=1, tie_word_embeddings=True)
    rows = [{"prompt": f"{i}:", "chosen": f"{i % 7}", "rejected": "abc"[i % 3]} for i in range(30)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "plot_loss", raise_error)
        yield {
            "model": model_fixtures.save_model(model, tmp_path / "model"),
            "data": write_rows(tmp_path / "train.json", rows[:24]),
            "eval_data": write_rows(tmp_path / "test.json", rows[24:]),
            "lr": 1e-2,
            "batch_size": 8,
        }


@pytest.mark.parametrize(
    "method, step, fault, error_type, saved_step",
    [
        ("dpo", 3, send_sigterm, SystemExit, 4),
        ("dpo", 2, raise_error, RuntimeError, 2),
        ("dpo", 4, exit_without_saving, KeyboardInterrupt, None),
        ("reward", 1, send_sigterm, SystemExit, 2),
        ("iterative", 7, send_sigterm, SystemExit, 8),  # inside round 2
        # While round 2 samples.
        pytest.param("iterative", 6, send_sigterm, SystemExit, 6, marks=pytest.mark.slow),
    ],
)
def test_resumed_run_equals_uninterrupted_run(
    method, step, fault, error_type, saved_step, small_run, tmp_path, monkeypatch
):
    options, directory = small_run | {"method": method}, tmp_path / "resumed"
    if method == "iterative":
        name = save_classifier("bert", 1, tmp_path / "classifier")[1]
        options |= {"reward_model": name, "rounds": 2, "max_new_tokens": 3}
    expected_table = run_dpo(tmp_path / "whole", **options)
    inject_fault(monkeypatch, step, fault)
    with pytest.raises(error_type):
        run_dpo(directory, **options)
    state = torch.load(directory / "checkpoint.pt")["states"].get("training", {})
    assert state.get("step") == saved_step
    assert (directory / "model").exists() == bool(saved_step)

    model_fixtures.save_model(model_fixtures.make_model(seed=1), options["model"])
    shutil.rmtree(tmp_path / "classifier", ignore_errors=True)
    assert run_dpo(directory, **options, resume=True) == expected_table
    assert read_outputs(directory) == read_outputs(tmp_path / "whole")


@pytest.mark.slow
def test_reward_error_in_round_2_keeps_round_1_and_its_correction_is_recorded(small_run, tmp_path):
    reward_path, directory = tmp_path / "length.py", tmp_path / "run"
    code = (
        "import os\ndef reward(completion, row):\n    assert {}\n    return len(set(completion))\n"
    )
    reward_path.write_text(code.format(f"not os.path.exists('{directory}/metrics.jsonl')"))
    flags = small_run | {"method": "iterative", "reward": f"{reward_path}:reward", "rounds": 2}
    arguments = [sys.executable, ROOT / "dpo.py", f"--out={directory}"]
    result = subprocess.run(
        [*arguments, *format_flags(flags), "--max-new-tokens=6"], capture_output=True, text=True
    )
    assert result.returncode == 1 and "the reward failed" in result.stderr
    first_round = storage.read_records(directory / "metrics.jsonl")
    assert first_round and (directory / "model").exists()

    reward_path.write_text(code.format("True"))
    subprocess.run([*arguments, "--resume"], check=True)
    records = storage.read_records(directory / "metrics.jsonl")
    assert records[: len(first_round)] == first_round and records[-1]["round"] == 2
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    (change,) = storage.read_records(directory / "changes.jsonl")
    assert (change["setting"], change["step"]) == ("reward_code", len(first_round))


def test_periodic_checkpoint_and_finished_training_survive_failures(
    small_run, tmp_path, monkeypatch
):
    expected_table, directory = run_dpo(tmp_path / "whole", **small_run), tmp_path / "resumed"
    inject_fault(monkeypatch, 2, exit_without_saving)
    with pytest.raises(KeyboardInterrupt):
        run_dpo(directory, **small_run, save_minutes=0)
    assert torch.load(directory / "checkpoint.pt")["states"]["training"]["step"] == 2
    with pytest.raises(ValueError, match="the run has --beta 0.1"):
        run_dpo(directory, **small_run, resume=True, beta=0.2)

    monkeypatch.setattr(methods.DpoMethod, "evaluate", raise_error)
    with pytest.raises(RuntimeError):
        run_dpo(directory, **small_run, resume=True)
    monkeypatch.undo()
    monkeypatch.setattr(methods.DpoMethod, "train", raise_error)
    assert run_dpo(directory, **small_run, resume=True) == expected_table
    assert read_outputs(directory) == read_outputs(tmp_path / "whole")

    shutil.rmtree(directory / "initial_model")
    with pytest.raises(ValueError, match="--resume needs .*initial_model"):
        run_dpo(directory, **small_run, resume=True)


def test_the_file_copied_out_alone_runs_the_example_in_the_docs(tiny_model, tmp_path):
    output = run_example("dpo", ["dpo.py"], tiny_model, tmp_path)
    losses = [float(loss) for loss in re.findall(r"'loss': ([\d.]+)", output)]
    assert losses[0] == pytest.approx(math.log(2)) and losses[-1] < losses[0]
