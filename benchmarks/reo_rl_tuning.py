"""Choose the defaults of the REO-RL demo: nine trials for each method, on validation questions.

python -m benchmarks.reo_rl_tuning --out runs/reo_rl_tuning

Each trial is one training run of 50 steps, with a seed that the test does not use. The
trial with the largest area under its curve wins, which is the lowest REG against any frontier.
"""

import functools
import itertools
from dataclasses import replace
from typing import Any

import reo_rl
from demos.reasoning import open_run, run_command
from demos.reo_rl import jobs
from demos.reo_rl import main as command
from runtime import reporting

TUNING_SEED = 100
# Each is --lr, then --group-advantage if not grpo, which applies only to rewards of whole
# completions. Its division by the deviation cancels --length-penalty in an all-correct group.
SEGMENT_JOBS, LENGTH_JOBS = [(1e-4,), (3e-4,), (6e-4,)], [(1e-4,), (3e-4,), (3e-4, "dr-grpo")]
OUTCOME_JOBS = [
    *((lr,) for lr in (2e-5, 5e-5, 1e-4, 2e-4, 3e-4, 6e-4)),
    *((lr, "dr-grpo") for lr in (1e-4, 3e-4, 6e-4)),
]
SPACINGS = [{"budgets": n, "min_budget": first} for n, first in [(5, 2), (5, 8), (10, 8)]]
GRIDS: dict[command.Method, tuple[list[Any], list[dict[str, Any]]]] = {
    "length": (LENGTH_JOBS, [{"length_penalty": strength} for strength in (0.05, 0.2, 0.8)]),
    "exponential": (SEGMENT_JOBS, SPACINGS),
    "fixed": (SEGMENT_JOBS, [{"fixed_budget": budget} for budget in (16, 32, 48)]),
    "outcome": (OUTCOME_JOBS, [{}]),
}


def run_trials(options: command.Options) -> None:
    options.check()
    grid = command.make_default_grid(options.max_new_tokens)
    with open_run(options, command.load_questions, command.write_demo_files) as opened:
        training_run, options, _ = opened
        options = replace(options, eval_data=str(training_run.directory / "world/validation.json"))
        questions = command.load_questions(options)

        def run_trial(name: str, method: command.Method, trial: command.Options) -> dict[str, Any]:
            directory = training_run.directory / name
            command.train_model(
                method, trial, grid, None, directory, training_run, jobs.run_forked_job
            )
            model = str(directory / "model")
            return command.measure_model(
                trial, questions, model, [questions.test], grid, training_run
            )[0]

        table: list[dict[str, Any]] = []
        for method, axes in GRIDS.items():
            for job, settings in itertools.product(*axes):
                name = "-".join(map(str, [method, *job, *settings.values()]))
                flags = " ".join(map("--{} {}".format, ["lr", "group-advantage"], job))
                trial = replace(options, job=f"{command.DEMO_JOB} --steps 50 {flags}", **settings)
                run = functools.partial(run_trial, name, method, trial)
                curve = training_run.run_stage(name, run)
                row = {"method": method, "job": flags, "settings": settings}
                row |= {"accuracy": curve["accuracy"][-1], "tokens": curve["tokens"]}
                table.append(row | {"area": reo_rl.compute_area(grid, curve["accuracy"])})
        best_rows = {row["method"]: row for row in sorted(table, key=lambda row: row["area"])}
        reporting.print_table(table)
        print("\nchosen:")
        reporting.print_table(list(best_rows.values()))
        reporting.write_results(training_run.directory, {"trials": table, "chosen": best_rows})


if __name__ == "__main__":
    run_command(run_trials, replace(command.DEMO, seed=TUNING_SEED))
