"""Give plain fine-tuning and SeqCo the same learning rates, and compare them on validation data.

    python -m benchmarks.seqco_tuning --model t5-pruned --data train.jsonl --eval-data dev.jsonl \\
        --out tuning

The other settings are those of the SciTLDR test in docs/seqco.md, with fewer steps.
"""

import json
from pathlib import Path

import tyro

from demos.seqco.main import run_command
from demos.seqco.options import Options
from runtime import processes, reporting


def main(
    model: str,
    data: str,
    eval_data: str,
    out: str,
    rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3),
    steps: int = 100,
) -> None:
    """Each rate is a run in `out`, which a second launch resumes."""
    table = []
    for lr in rates:
        output_directory = Path(out) / f"lr-{lr}"
        options = Options(
            data, eval_data, model=model, lr=lr, steps=steps, batch_size=2, micro_batch=32,
            document_tokens=64, summary_tokens=40, beams=1, test_documents=256,
            sampling_interval=16, out=str(output_directory), resume=True,
        )  # fmt: skip
        run_command(options)
        results = json.loads((output_directory / "results.json").read_text())
        row = {"lr": str(lr)}
        row |= {
            f"{r['']} ROUGE-1": r["ROUGE-1"] for r in results["table"] if r[""] in results["runs"]
        }
        for similarity in results["runs"]["seqco"][0]["similarity"]:
            row[f"margin by {similarity['by']}"] = similarity["matched"] - similarity["mismatched"]
        table.append(row)
    reporting.print_table(table)


if __name__ == "__main__":
    processes.restart_with_cpu_settings()
    with reporting.exit_on_input_error():
        tyro.cli(main)
