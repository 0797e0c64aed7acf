"""DPO, iterative DPO and PPO steer distilgpt2 to positive text, from the same preference pairs.

The prompts are synthetic openings of reviews. The SST-2 DistilBERT classifier stands in for people:
it labels the pairs, and judges the results. No method can ask it anything else: iterative DPO and
PPO use a reward model learned from those pairs. DPO and the reward model see each pair once; the
other two sample the same number of completions. All try the same learning rates, and validation
prompts select one. The pairs are the policy's own: dpo_shift.py varies that.

    python -m benchmarks.dpo_vs_ppo
"""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import tyro

import dpo
from benchmarks import measure
from demos.dpo.models import load_policy
from runtime import processes, reporting
from runtime.config import format_flags
from runtime.offline_generation import Generator
from runtime.reward_model import RewardModel

MODEL, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BETA, NEW_TOKENS, STAGES = 0.1, 12, 2
SUBJECTS = (
    "movie film book novel story plot script ending acting cast director music album song concert "
    "show series episode game hotel room restaurant food meal service staff trip flight phone "
    "camera laptop car class lecture museum play performance dialogue sequel documentary coffee "
    "pizza weather party app website design soundtrack"
).split()
OPENINGS = (
    "The {} was", "This {} is", "I thought the {}", "Overall, the {}", "Honestly, this {}",
    "My friends said the {}", "I found the {}", "In the end the {} felt",
)  # fmt: skip


def make_prompts() -> dict[str, list[str]]:
    """Split by subject, so that no held-out one is ever trained on."""
    subjects = random.Random(0).sample(SUBJECTS, len(SUBJECTS))
    parts = {"validation": subjects[:4], "test": subjects[4:12], "train": subjects[12:]}
    return {name: [o.format(s) for s in part for o in OPENINGS] for name, part in parts.items()}


class Judge:
    def __init__(self, seed: int) -> None:
        self.generate, self.classifier = Generator(MODEL, seed=seed), RewardModel(JUDGE)
        self.reference = load_policy(MODEL, "cpu")[1]

    def sample_and_score(self, prompts: list[str]) -> tuple[list[Any], list[str], list[float]]:
        """Return a sample per prompt, its text, and the probability of the label positive."""
        tokenizer = self.generate.tokenizer
        samples = self.generate([tokenizer.encode(prompt) for prompt in prompts], NEW_TOKENS)
        texts = [tokenizer.decode(s.tokens, skip_special_tokens=True) for s in samples]
        odds = self.classifier.score_sequences(
            list(map(self.classifier.encode_completion, prompts, texts))
        )
        return samples, texts, torch.tensor(odds).sigmoid().tolist()

    def evaluate_model(
        self, model: Path | str, prompts: list[str], samples_per_prompt: int
    ) -> dict[str, Any]:
        self.generate.engine.load_weights(load_policy(str(model), "cpu")[0].state_dict(), 0)
        prompts = [prompt for prompt in prompts for _ in range(samples_per_prompt)]
        samples, texts, rewards = self.sample_and_score(prompts)
        # Two completions of a prompt share it, as the two sides of a pair do.
        sample_pairs = zip(samples[::2], samples[1::2], strict=True)
        pairs = [dpo.Pair(a.ids, b.ids, len(a.prompt)) for a, b in sample_pairs]
        logps_ref = dpo.score_pairs(self.reference, pairs, dpo.Settings()).flatten().tolist()
        kls = [sum(s.logps) - ref for s, ref in zip(samples, logps_ref, strict=True)]
        return {
            "reward": statistics.fmean(rewards),
            "reward error": statistics.stdev(rewards) / len(rewards) ** 0.5,
            "KL": statistics.fmean(kls),
            "examples": [prompts[i] + texts[i] for i in range(0, len(texts), len(texts) // 8)],
        }


def write_rows(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text(json.dumps(rows))
    return path


def make_pairs(judge: Judge, prompts: list[str], count: int) -> list[dict[str, str]]:
    chosen = sorted(prompts[i % len(prompts)] for i in range(count))
    _, texts, rewards = judge.sample_and_score([prompt for prompt in chosen for _ in range(2)])
    rows = []
    for i, prompt in enumerate(chosen):
        worse, better = sorted([2 * i, 2 * i + 1], key=rewards.__getitem__)
        if texts[better].strip() and texts[worse].strip():  # dpo.py refuses an empty completion
            rows.append({"prompt": prompt, "chosen": texts[better], "rejected": texts[worse]})
    print(f"{count - len(rows)} of {count} pairs have an empty completion, and are skipped")
    return rows


def run_script(script: str, out: Path, **settings: Any) -> None:
    with out.with_name(out.name + ".log").open("a") as log:
        arguments = [sys.executable, script, *format_flags(settings | {"out": out})]
        if subprocess.run(arguments, stdout=log, stderr=log, cwd=measure.ROOT).returncode:
            sys.exit(f"error: {script} failed; see {log.name}")


def tabulate_runs(finals: list[dict[str, Any]]) -> list[dict[str, Any]]:
    table = []
    for method in dict.fromkeys(point["method"] for point in finals):
        runs = [point for point in finals if point["method"] == method]
        best = max(runs, key=lambda point: point["validation"]["reward"])
        table += [
            {
                "method": method,
                "lr": f"{p['lr']:g}" + " (chosen)" * (p is best) if p["lr"] else "",
                "validation reward": p["validation"]["reward"],
                "test reward": f"{p['test']['reward']:.3f} ± {p['test']['reward error']:.3f}",
                "test KL": f"{p['test']['KL']:.1f}",
                "seconds": round(p["seconds"]),
            }
            for p in runs
        ]
    return table


def plot_rewards(points: list[dict[str, Any]], image_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="KL from distilgpt2, nats per answer", ylabel="true reward")
    runs = list(dict.fromkeys((p["method"], p["lr"]) for p in points[1:]))
    methods, rates = (list(dict.fromkeys(column)) for column in zip(*runs, strict=True))
    for method, lr in runs:
        line = [points[0], *(p for p in points if (p["method"], p["lr"]) == (method, lr))]
        x, y, error = ([p["test"][k] for p in line] for k in ("KL", "reward", "reward error"))
        style = ["o-", "s--", "^:"][rates.index(lr) % 3]
        color = f"C{methods.index(method)}"
        axes.errorbar(x, y, error, fmt=style, color=color, lw=1, label=f"{method}, lr {lr:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image_path, dpi=100)


def main(
    labels: int = 1024,
    answers: int = 1024,
    lrs: tuple[float, ...] = (1e-5, 3e-5),
    seed: int = 0,
    out: str | None = None,
    staleness: int = 0,
) -> None:
    """Args:
    labels: pairs that the classifier labels
    answers: completions sampled by iterative DPO and by PPO; a multiple of 256
    staleness: of PPO; the paper's is 0
    """
    processes.restart_with_cpu_settings()
    directory, prompts, judge = reporting.create_output_directory(out), make_prompts(), Judge(seed)
    pairs = write_rows(directory / "pairs.json", make_pairs(judge, prompts["train"], labels))
    validation_pairs = write_rows(
        directory / "checks.json", make_pairs(judge, prompts["validation"], 128)
    )
    minimal_pairs = write_rows(directory / "few.json", json.loads(validation_pairs.read_text())[:2])
    points: list[dict[str, Any]] = []

    def record_point(method: str, lr: float, stage: int, model: Path | str, seconds: float) -> None:
        point: dict[str, Any] = {"method": method, "lr": lr, "stage": stage, "seconds": seconds}
        point["test"] = judge.evaluate_model(model, prompts["test"], samples_per_prompt=4)
        if stage == STAGES:
            point["validation"] = judge.evaluate_model(
                model, prompts["validation"], samples_per_prompt=4
            )
        points.append(point)
        print(
            method, lr, stage, {k: round(point["test"][k], 3) for k in ("reward", "KL")}, flush=True
        )

    record_point("distilgpt2", 0, STAGES, MODEL, 0)
    shared = {"seed": seed, "model": MODEL}
    run_script(
        "dpo.py", directory / "reward", **shared, method="reward", data=pairs,
        eval_data=validation_pairs, lr=5e-5, batch_size=16,
    )  # fmt: skip
    learned = json.loads((directory / "reward" / "results.json").read_text())["table"][-1]
    print(f"the reward model agrees with {learned['held-out accuracy']:.1%} of validation pairs")
    online = shared | {"reward_model": directory / "reward" / "model", "max_new_tokens": NEW_TOKENS}

    def train_stage(method: str, lr: float, stage: int) -> Path:
        """Iterative DPO and PPO run in STAGES, each of which is evaluated."""
        run = directory / f"{method}-{lr:g}-{stage}".replace(" ", "-")
        offline = {"beta": BETA, "lr": lr, "batch_size": 16, "eval_data": minimal_pairs}
        if method == "DPO":
            run_script("dpo.py", run, **shared, **offline, data=pairs, epochs=1)
        elif method == "iterative DPO":  # a round's reference is the model that it starts from
            previous_model = run.with_name(run.name[:-1] + str(stage - 1)) / "model"
            rounds = 2
            subset = random.Random(stage).sample(prompts["train"], answers // (STAGES * rounds * 4))
            data = write_rows(directory / "prompts.json", [{"prompt": prompt} for prompt in subset])
            settings = online | {"model": previous_model if stage > 1 else MODEL}
            run_script(
                "dpo.py", run, **settings, **offline, data=data, method="iterative", rounds=rounds
            )
        else:
            run = run.with_name(run.name[:-2])
            run_script(
                "async_ppo.py", run, **online, data=directory / "reward" / "prompts.jsonl", lr=lr,
                critic=True, kl_coef=BETA, minibatches=4, prompts_per_step=16, samples_per_prompt=4,
                steps=answers // 64 * stage // STAGES, eval_rows=0, resume=True,
                staleness=staleness,
            )  # fmt: skip
        return run / "model"

    for lr in lrs:
        for method in ("DPO", "iterative DPO", "PPO"):
            seconds = 0.0
            for stage in [STAGES] if method == "DPO" else range(1, STAGES + 1):
                start_time = time.monotonic()
                model = train_stage(method, lr, stage)
                seconds += time.monotonic() - start_time
                record_point(method, lr, stage, model, seconds)

    table = tabulate_runs([point for point in points if point["stage"] == STAGES])
    reporting.print_table(table)
    plot_rewards(points, directory / "dpo_vs_ppo.png")
    reporting.write_results(directory, {"reward model": learned, "table": table, "points": points})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
