"""dpo.py beside TRL's DPOTrainer: the same loss and gradient, and seconds per update.

    python -m benchmarks.dpo_speed dataset.json

The file is LLMBar's Dataset/LLMBar/Natural/dataset.json, from github.com/princeton-nlp/LLMBar.
"""

import json
import sys
from pathlib import Path
from typing import Any

import tyro

import dpo
from benchmarks import gpu_workload, measure
from demos.dpo.options import Options
from runtime import models, reporting

BATCH, EPOCHS = 8, 2


def count_flops(rows: list[dict[str, Any]]) -> float:
    """The unavoidable matrix products: each prompt once, and logits for completions only."""
    config, tokenizer = models.load_config(Options.model), models.load_tokenizer(Options.model)
    pairs = [dpo.encode_pair(row, tokenizer) for row in rows]
    token_count = sum(pair.token_count for pair in pairs)
    prompt_token_count = sum(pair.prompt_length for pair in pairs)
    multiplications = token_count * gpu_workload.count_product_parameters(Options.model)
    multiplications -= prompt_token_count * config.vocab_size * config.hidden_size
    return (2 + 6 * EPOCHS) * multiplications  # the reference's pass, then training


def main(
    data: tyro.conf.Positional[Path],
    pairs: int = 24,
    trl_micro_batches: tuple[int, ...] = (1,),
    trl: str = "{}",
    trl_python: Path = measure.ROOT / ".venv-trl" / "bin" / "python",
    out: str | None = None,
) -> None:
    """Args:
    pairs: how many, spread evenly over the file
    trl: JSON of further DPOConfig settings
    """
    if not trl_python.exists():
        sys.exit(f"error: --trl-python {trl_python} does not exist; run `make .venv-trl`")
    directory, rows = reporting.create_output_directory(out), json.loads(data.read_text())
    chats = [
        {
            "prompt": [{"role": "user", "content": row["input"]}],
            "chosen": [{"role": "assistant", "content": row[f"output_{row['label']}"]}],
            "rejected": [{"role": "assistant", "content": row[f"output_{3 - row['label']}"]}],
        }
        for row in rows[:: max(1, len(rows) // pairs)][:pairs]
    ]
    file, held_out = directory / "pairs.json", directory / "held-out.json"
    file.write_text(json.dumps(chats))
    other_prompt = {"prompt": [{"role": "user", "content": "A prompt that is not trained on."}]}
    held_out.write_text(json.dumps([chats[0] | other_prompt]))  # so that every pair is trained on

    def make_trl_command(mode: str, name: str, *arguments: str) -> measure.Command:
        command = [trl_python, "-m", "benchmarks.trl_dpo", mode, file, directory / name, *arguments]
        return command, directory / name

    checks = measure.run(*make_trl_command("check", "check")).metrics
    reporting.print_table(
        [{k: v if k == "pairs" else f"{v:.2g}" for k, v in c.items()} for c in checks]
    )
    if not all(c["loss differs by"] < 1e-5 and c["gradient differs by"] < 1e-5 for c in checks):
        sys.exit("error: the loss or the gradient differs from TRL's")

    command: list[Any] = [sys.executable, "dpo.py", "--data", file, "--eval-data", held_out]
    command += ["--batch-size", str(BATCH), "--epochs", str(EPOCHS), "--out", directory / "ours"]
    commands = {"dpo.py": (command, directory / "ours")}
    for size in trl_micro_batches:
        settings = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": BATCH // size,
            "num_train_epochs": EPOCHS,
            "precompute_ref_log_probs": True,
        } | json.loads(trl)
        arguments = Options.model, json.dumps(settings)
        commands[f"TRL, {size} a pass"] = make_trl_command("train", f"trl-{size}", *arguments)
    results = dict(zip(commands, measure.run_interleaved([*commands.values()]), strict=True))
    limit, flops = measure.product_limit("cpu", "float32"), count_flops(chats)
    print(f"a large float32 product reaches {limit / 1e9:.0f} GFLOP/s")
    reporting.print_table([
        {
            "": name,
            "updates": len(result.metrics),
            "s/update": f"{result.seconds / len(result.metrics):.1f}",
            "times dpo.py's": f"{result.seconds / results['dpo.py'].seconds:.2f}",
            "of limit": f"{flops / result.seconds / limit:.0%}",
            "peak GB": f"{result.peak_bytes / 1e9:.2f}",
        }
        for name, result in results.items()
    ])  # fmt: skip


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
