"""Random inputs and tiny untrained models for command_times.py.

Each `write_*` function writes an input of some `size` into a directory, and returns its flags.
"""

import json
import random
import string
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import synthetic
from benchmarks.measure import ROOT
from demos.lagoon import motions
from demos.red import rts
from demos.seqco import bulletins
from runtime.random_model import build_random_model, save_with_tokenizer
from runtime.storage import append_records

rng = random.Random(0)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(5000)]
HASH_REWARD = f"--reward {synthetic.__file__}:hash_reward"
SHORT_JOB = "--steps 5 --max-new-tokens 32 --eval-rows 16"


def make_text(word_count: int) -> str:
    return " ".join(rng.choices(WORDS, k=word_count)) + "."


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    append_records(path, list(rows))
    return path


def write_model(directory: Path, **overrides: Any) -> str:
    model = build_random_model("toy", **overrides)
    return f"--model {save_with_tokenizer(model, directory / 'model')}"


def write_questions(directory: Path, size: int, **model_overrides: Any) -> str:
    rows = ({"prompt": make_text(10), "answer": rng.randrange(100)} for _ in range(size))
    data_path = write_rows(directory / "rows.jsonl", rows)
    return f"{write_model(directory, **model_overrides)} --data {data_path}"


# ---- async_ppo.py ----


def write_training_rows(directory: Path, size: int) -> str:
    return f"{write_questions(directory, size)} {HASH_REWARD} {SHORT_JOB}"


def write_batch(directory: Path, size: int) -> str:
    return f"{write_training_rows(directory, 1000)} --prompts-per-step {size}"


def write_reward_model(directory: Path, size: int) -> str:
    from transformers import AutoModelForSequenceClassification

    config = build_random_model("toy", num_labels=1, pad_token_id=0).config
    classifier = AutoModelForSequenceClassification.from_config(config)
    reward_model = save_with_tokenizer(classifier, directory / "reward_model")
    return f"{write_batch(directory, size)} --reward-model {reward_model}"


def write_tool_task(directory: Path, size: int) -> str:
    """The model is fine-tuned until it calls the calculator, since a random one never would."""
    import torch

    from runtime import models

    flags = write_questions(directory, 1000)
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    (directory / "model/chat_template.jinja").write_text(template)
    model = models.load_model(str(directory / "model"), torch.float32)
    tokenizer = models.load_tokenizer(str(directory / "model"))
    call = json.dumps({"name": "calculate", "arguments": {"a": 2, "operator": "+", "b": 3}})
    call_ids = tokenizer.encode(f"<tool_call>{call}</tool_call>{tokenizer.eos_token}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(150):  # random text that ends as a prompt does, followed by the call
        prompt_ids = tokenizer.encode(make_text(rng.randrange(10, 120)) + tokenizer.eos_token)
        ids = torch.tensor([prompt_ids + call_ids])
        model(ids, labels=torch.tensor([[-100] * len(prompt_ids) + call_ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory / "model")
    flags += f" {HASH_REWARD} --tools {ROOT / 'examples/calculator_tool.py'} --max-turns 2"
    return f"{flags} --steps 2 --max-new-tokens 128 --eval-rows 0 --prompts-per-step {size}"


def write_test_rows(directory: Path, size: int) -> str:
    """For the built-in math reward."""
    return f"{write_questions(directory, size)} --steps 0 --eval-samples 4 --max-new-tokens 32"


def write_code_problems(directory: Path, size: int) -> str:
    rows = (
        {"prompt": make_text(10), "code": f"def f():\n  return {i}", "test": f"assert f() == {i}"}
        for i in range(size)
    )
    data_path = write_rows(directory / "problems.jsonl", rows)
    return f"{write_model(directory)} --data {data_path} --steps 0 --max-new-tokens 32"


def write_model_to_save(directory: Path, size: int) -> str:
    """`size` is in millions of parameters. The steps are minimal, and each is saved."""
    flags = write_questions(directory, 100, hidden_size=512, intermediate_size=size * 310)
    flags += f" {HASH_REWARD} --prompts-per-step 1 --samples-per-prompt 2 --max-new-tokens 2"
    return f"{flags} --steps 3 --save-every 1 --eval-rows 0"


def run_job(flags: str, output_directory: Path) -> None:
    command = [sys.executable, "async_ppo.py", *flags.split(), "--out", str(output_directory)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)


def write_run_to_resume(directory: Path, size: int) -> str:
    run_job(write_training_rows(directory, size), directory / "out")
    return "--resume --steps 6"


def write_checkpoint(directory: Path, size: int) -> str:
    run_job(write_model_to_save(directory, size), directory / "run")
    return f"{directory / 'run/checkpoints/step-3'} {directory / 'out'}"


def write_metrics(directory: Path, size: int) -> str:
    names = "reward length entropy age_mean age_max trainer_idle rollout_idle".split()
    names += [f"other {i}" for i in range(22)]  # as many columns as a real run has
    records = ({"step": i} | {name: rng.random() for name in names} for i in range(size))
    return str(write_rows(directory / "metrics.jsonl", records).parent)


# ---- The other papers ----


def write_pairs(directory: Path, size: int) -> str:
    rows = (
        {"prompt": make_text(10), "chosen": make_text(5), "rejected": make_text(5)}
        for _ in range(size)
    )
    data_path = write_rows(directory / "pairs.jsonl", rows)
    return f"{write_model(directory)} --data {data_path} --epochs 1"


def write_dpo_prompts(directory: Path, size: int) -> str:
    return f"{write_questions(directory, size)} {HASH_REWARD} --rounds 1 --max-new-tokens 32"


def write_budget_questions(directory: Path, size: int) -> str:
    return f"{write_questions(directory, size)} --questions {size} --max-new-tokens 64 --samples 1"


def write_search_questions(directory: Path, size: int) -> str:
    flags = f"{write_questions(directory, 10 * size)} --questions {size} --max-new-tokens 32"
    return f"{flags} --step-tokens 8 --prm-questions {size} --prm-samples 1 --completions 2"


def write_motion(directory: Path, size: int) -> str:
    np.save(directory / "walk.npy", motions.procedural(size, speed=0.7))
    return f"--motions {directory / 'walk.npy'} --steps 50000"


def write_demonstrations(directory: Path, size: int) -> str:
    feature_count = rts.Games(1).reset()[0].shape[1]
    commands = [make_text(3) for _ in range(200)]
    rows = (
        {
            "observation": [round(rng.random(), 3) for _ in range(feature_count)],
            "command": rng.choice(commands),
            "action": rng.randrange(len(rts.ACTIONS)),
        }
        for _ in range(size)
    )
    path = write_rows(directory / "demonstrations.jsonl", rows)
    return f"--demonstrations {path} --rounds 1 --test-games 120"


def write_articles(directory: Path, size: int) -> str:
    bulletins.make(directory / "model", seed=0)
    sentences = [make_text(20) for _ in range(5000)]
    rows = (
        {"article": " ".join(rng.choices(sentences, k=35)), "highlights": make_text(40)}
        for _ in range(size)
    )
    data = f"--data {write_rows(directory / 'news.jsonl', rows)} --model {directory / 'model'}"
    return f"{data} --steps 20 --document-tokens 128 --summary-tokens 16 --test-documents 100"


def write_migration_files(directory: Path, size: int) -> str:
    """Three years in the IRS's layout, with 30 flows into each of `size` counties, as it has."""
    codes = [1000 * (1 + i % 50) + 1 + i // 50 for i in range(size)]
    for year in "1112", "1213", "1314":
        moves = [(a, b) for b in codes for a in {b, *rng.sample(codes, 30)}]
        for direction, own, other in ("in", "y2", "y1"), ("out", "y1", "y2"):
            lines = [f"{own}_statefips,{own}_countyfips,{other}_statefips,{other}_countyfips"]
            lines[0] += f",{other}_state,{other}_countyname,n1,n2,agi"
            for move in moves:
                a, b = move[::-1] if direction == "in" else move
                counts = f"{10 + (a + b) % 90},{110 + a % 90},{5000 + b}"
                lines.append(f"{a // 1000},{a % 1000},{b // 1000},{b % 1000},XX,Name,{counts}")
            (directory / f"county{direction}flow{year}.csv").write_text("\n".join(lines))
    incomes = "".join(f"{code:05},3,{rng.randrange(20_000, 80_000)}\n" for code in codes)
    (directory / "incomes.csv").write_text("GeoFIPS,LineCode,2015\n" + incomes)
    return f"--flows {directory} --target {directory / 'incomes.csv'}"
