"""Tune ZGES's threshold and the fixed stopping step, five trials each, on validation questions.

The grids are the paper's. The methods with no stopping parameter run once, which measures the
paper's premise that plain beam search is below majority voting.

    python zges.py --diagnose --out DIRECTORY
    python -m benchmarks.zges_tuning DIRECTORY
"""

from dataclasses import replace
from pathlib import Path

import tyro

from demos import tiny_model
from demos.commands import TrainingRun
from demos.reasoning import Questions
from demos.zges import main as command
from runtime import processes, reporting, resumable

TRIALS: dict[str, dict[str, float]] = {
    "weighted best-of-N": {"max_steps": 0},
    "beam search": {},
    **{f"--threshold {value}": {"threshold": value} for value in (0, -0.4, -0.6, -0.8, -1)},
    **{f"--fixed-step {step}": {"max_steps": step} for step in range(2, 7)},
}


def main(directory: Path, /, questions: int = 300, out: str | None = None) -> None:
    """`directory` is the output directory of a demo run, whose model and first PRM are used."""
    saved = resumable.read_options(str(directory))
    if not saved or not saved["options"].get("demo_task"):
        raise ValueError(f"{directory} is not the output directory of a `python zges.py` demo")
    options = command.Options(**saved["options"] | tiny_model.get_settings(directory / "world"))
    options = replace(
        options, eval_data=str(directory / "world" / "validation.json"), diagnose=False,
        prm=str(directory / f"prm-{options.seed}"), questions=questions, out=out, resume=False,
    )  # fmt: skip
    with TrainingRun(options) as run:
        solver = command.build_solver(options, Questions(options, trains=False), run)
        prm = command.prepare_prm(solver, command.load_prm(options, "cpu"), options.seed, run)
        table = []
        for name, limits in TRIALS.items():
            search = command.run_method(solver, prm, options.seed, run, name, **limits)
            table += [{"": row_name, **row} for row_name, row in search["results"].items()]
        reporting.print_table(table)
        reporting.write_results(run.directory, {"table": table})


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        processes.restart_with_cpu_settings()
        tyro.cli(main)
