"""`python reo_rl.py`: train with each method through async_ppo.py, and measure every model."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import shlex
import signal
import statistics
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

import reo_rl
from demos.commands import TrainingRun
from demos.reasoning import Questions, Shared, open_run, run_command
from demos.reo_rl import jobs, report
from runtime import reporting, storage
from runtime.config import check_ranges, format_flag, format_flags, list_given_names, parse_flags
from runtime.data_loading import Row

Method = Literal["outcome", "fixed", "length", "exponential", "linear", "oracle"]
NAMES: dict[Method, str] = {
    "outcome": report.OUTCOME_NAME,
    "fixed": "RL, fixed budget",
    "length": "RL, length penalty",
    "exponential": "REO-RL, exponential",
    "linear": "REO-RL, linear",
    "oracle": "REO-RL, oracle",
}
# In --job these would train on the test rows, give every seed the same run, or change the method.
RESERVED_JOB_FLAGS = set(
    "out resume resume_from model data eval_data task prompt_column workflow seed".split()
)


@dataclass(frozen=True)
class Options(Shared):
    """Accuracy against token budget, the frontier and REG, and training to improve them."""

    compare: tuple[str, ...] = ()
    """Further models to measure."""
    train: tuple[Method, ...] = ()
    """Train --model by each of these, and measure the results. The demo's default is all six."""
    job: str = ""
    """Further flags for async_ppo.py, such as --job="--steps 200 --lr 1e-6"."""
    samples: int = 4
    """Completions to measure for each question."""
    frontier: Path | None = None
    """A file in the authors' format. None is the best of the models measured."""
    benchmark: str | None = None
    """Which of its curves. None is their mean."""
    probe: str = reo_rl.PROBE
    """The text that forces an answer."""
    budgets: int = 5
    """How many REO-RL uses between 0 and --max-new-tokens."""
    min_budget: int | None = None
    """The first exponential budget. None is a 64th of --max-new-tokens."""
    fixed_budget: int | None = None
    """For that baseline. None is a quarter of --max-new-tokens."""
    length_penalty: float = 0.2
    """For that baseline: the largest fraction of its reward that a correct completion can lose."""

    def check(self) -> None:
        super().check()
        min_values = {0: "length_penalty", 1: "samples budgets min_budget fixed_budget"}
        check_ranges(
            self, min_values, {1: "length_penalty", self.max_new_tokens: "min_budget fixed_budget"}
        )
        if names := list_given_names(shlex.split(self.job)) & RESERVED_JOB_FLAGS:
            raise ValueError(f"--job cannot have {format_flag(min(names))}: reo_rl.py sets it")
        config = parse_flags([*format_flags(self.get_job_settings()), *shlex.split(self.job)])
        if self.train and not config.steps:
            raise ValueError("--job has --steps 0, so --train would train nothing")
        if config.samples_per_prompt == 1 and set(self.train) - {"outcome"}:
            raise ValueError("--job has --samples-per-prompt 1, but these methods compare samples")
        if config.eval_rows == 0 and self.model and not self.eval_data:
            raise ValueError("--job has --eval-rows 0, which trains on the test rows of --data")


# `python -m benchmarks.reo_rl_tuning` chose the budgets, the length penalty and TUNED_JOBS.
DEMO = Options(
    max_new_tokens=128, temperature=0.6, train=tuple(NAMES), probe=" So \\boxed{",
    budgets=5, min_budget=8, fixed_budget=48, length_penalty=0.05,
)  # fmt: skip
DEMO_JOB = "--steps 150 --micro-batch-tokens 1024"
TUNED_JOBS: dict[Method, str] = {
    "outcome": "--lr 3e-4",
    "fixed": "--lr 3e-4",
    "length": "--lr 3e-4 --group-advantage dr-grpo",
    # The other two spacings are ablations of the exponential one, and share its settings.
    **dict.fromkeys(("exponential", "linear", "oracle"), "--lr 3e-4"),
}
# For resuming a demo whose task had 5 to 10 terms.
SHORT_SUMS_JOB = "--steps 50 --lr 3e-4 --prompts-per-step 16 --micro-batch-tokens 2048"


# ---- Measuring ----


def load_published_frontier(options: Options) -> tuple[list[int], Any]:
    """Return the budgets of --frontier up to --max-new-tokens, and its accuracy at each."""
    assert options.frontier
    with reporting.prefix_errors(f"--frontier {options.frontier}"):
        curves = reo_rl.read_frontiers(options.frontier)
        if options.benchmark:
            if options.benchmark not in curves:
                raise ValueError(f"it has no --benchmark {options.benchmark}, only {list(curves)}")
            curves = {options.benchmark: curves[options.benchmark]}
        max_budget = options.max_new_tokens
        if not curves or any(budgets[-1] < max_budget for budgets, _ in curves.values()):
            raise ValueError(f"it ends before --max-new-tokens {max_budget}")
    grid = sorted(
        {max_budget, *(int(b) for bs, _ in curves.values() for b in bs if b < max_budget)}
    )
    return grid, np.mean([np.interp(grid, *curve) for curve in curves.values()], axis=0)


def make_default_grid(max_budget: int) -> list[int]:
    """Return budgets in sixteenths, and finer at the start, where accuracy rises fastest."""
    return sorted({round(max_budget * share / 64) for share in [1, 2, 6, *range(0, 65, 4)]})


def compute_curves(
    options: Options,
    questions: Questions,
    model: str,
    row_sets: list[list[Row]],
    grid: list[int],
    on_step: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    generator = questions.build_generator(model, options.seed)

    def generate(prompts: list[list[int]], limit: int, greedy: bool) -> list[list[int]]:
        temperature = 0 if greedy else options.temperature
        samples = generator(prompts, limit, temperature, on_step=lambda _: on_step())
        return [sample.tokens if sample.truncated else sample.tokens[:-1] for sample in samples]

    def compute_curve(rows: list[Row]) -> dict[str, Any]:
        prompts = [questions.encode(row, generator.tokenizer) for row in rows]
        rewards, lengths = reo_rl.measure(
            generate,
            lambda indices, texts: questions.check_answers(
                [rows[i // options.samples] for i in indices], texts
            ),
            generator.tokenizer,
            [prompt for prompt in prompts for _ in range(options.samples)],
            grid,
            options.probe,
        )
        return {"accuracy": rewards.mean(0).tolist(), "tokens": statistics.fmean(lengths)}

    return [compute_curve(rows) for rows in row_sets]


def measure_model(
    options: Options,
    questions: Questions,
    model: str,
    row_sets: list[list[Row]],
    grid: list[int],
    training_run: TrainingRun,
) -> list[dict[str, Any]]:
    """Return a curve for each set of rows. vLLM and CUDA free memory only when a process ends."""
    print(f"measuring {model}", flush=True)
    arguments = options, questions, model, row_sets, grid
    if not (questions.config.uses_vllm or options.gpus):
        return compute_curves(*arguments, training_run.exit_if_stopped)
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            process_id = executor.submit(os.getpid).result()
            future = executor.submit(compute_curves, *arguments)
            while not futures.wait([future], jobs.POLL_SECONDS).done:
                if training_run.stop_request.exit_status:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process_id, signal.SIGKILL)
            return future.result()
        except futures.BrokenExecutor:
            raise ValueError(f"the process that measures {model} died; add --resume") from None
        finally:
            training_run.exit_if_stopped()


# ---- Training ----


def select_budgets(method: Method, options: Options, grid: list[int], frontier: Any) -> list[int]:
    max_budget = options.max_new_tokens
    if method == "fixed":
        return [0, options.fixed_budget or max(1, max_budget // 4)]
    if method == "linear":
        return reo_rl.make_linear_budgets(max_budget, options.budgets)
    if method == "oracle":
        return reo_rl.select_oracle_budgets(grid, frontier, options.budgets)
    min_budget = options.min_budget or max(1, max_budget // 64)
    return reo_rl.make_exponential_budgets(min_budget, max_budget, options.budgets)


def train_model(
    method: Method,
    options: Options,
    grid: list[int],
    frontier: Any,
    directory: Path,
    training_run: TrainingRun,
    run_job: jobs.RunJob = jobs.run_job,
) -> None:
    """Start or resume an ordinary async_ppo.py run in `directory`."""
    settings = options.get_job_settings() | {"out": directory, "resume": True}
    # The job need not evaluate, but with no rows to do so it would not set the test rows aside.
    settings["eval_rows"] = 0 if options.eval_data else 1
    if method != "outcome":
        call = f"reo_rl.length_penalty_workflow, strength={options.length_penalty}"
        if method != "length":
            budgets = select_budgets(method, options, grid, frontier)
            call = f"reo_rl.workflow, budgets={budgets}, probe={options.probe!a}"
        workflow_path = directory.with_name(directory.name + ".py")
        workflow_path.write_text(
            f"from functools import partial\n\nimport reo_rl\n\nflow = partial({call})\n"
        )
        settings["workflow"] = f"{workflow_path}:flow"
    log_path = directory.with_name(directory.name + ".log")
    print(f"training {NAMES[method]}, seed {options.seed}; its output is in {log_path}", flush=True)
    flags = [*format_flags(settings), *shlex.split(options.job)]
    if exit_status := run_job(flags, log_path, training_run.stop_request):
        training_run.exit_if_stopped()
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"training failed with status {exit_status}: {last_line}")
    metrics = storage.read_records(directory / "metrics.jsonl")
    if empty_step_count := sum(not record["trained_tokens"] for record in metrics):
        print(f"{empty_step_count} of its {len(metrics)} steps had no gradient; see {log_path}")


# ---- The command ----


def compare_methods(
    options: Options,
    questions: Questions,
    grid: list[int],
    training_run: TrainingRun,
    demo_jobs: dict[Method, str],
) -> dict[str, dict[str, Any]]:
    """Return the test curve of each model that is given or trained, for `options.seed`."""
    # --job may name a user's file, or another engine.
    can_fork = demo_jobs and not (options.job or options.gpus or questions.config.uses_vllm)
    run_job = jobs.run_forked_job if can_fork else jobs.run_job
    # The oracle's budgets are fitted on training rows. A --frontier is of test rows.
    row_sets = [questions.test] + (
        [questions.get_training_rows(64)] if "oracle" in options.train else []
    )

    def run_measurement(name: str, model: str, row_sets: list[list[Row]]) -> list[dict[str, Any]]:
        return training_run.run_stage(
            f"seed {options.seed}, measure {name}",
            lambda: measure_model(options, questions, model, row_sets, grid, training_run),
        )

    curves = {
        model: run_measurement(f"model {index}", model, row_sets)
        for index, model in enumerate(dict.fromkeys(questions.models))
    }
    for method in (method for method in NAMES if method in options.train):
        frontier, directory = None, training_run.directory / f"{method}-{options.seed}"
        if method == "oracle":  # it is the last, so its own curve on training rows is not needed
            frontier = reo_rl.compute_frontier(
                [training["accuracy"] for _, training in curves.values()]
            )
            row_sets = row_sets[:1]
        job_options = dataclasses.replace(options, job=f"{demo_jobs.get(method, '')} {options.job}")
        arguments = method, job_options, grid, frontier, directory, training_run, run_job
        training_run.run_stage(
            f"seed {options.seed}, train {method}", functools.partial(train_model, *arguments)
        )
        curves[NAMES[method]] = run_measurement(method, str(directory / "model"), row_sets)
    return {name: test_curve for name, (test_curve, *_) in curves.items()}


def load_questions(options: Options) -> Questions:
    # The probe has at most a token for each byte.
    spare_tokens = len(options.probe.encode()) + reo_rl.FORCED_TOKENS
    questions = Questions(options, bool(options.train), spare_tokens)
    for model in options.compare:
        questions.test = questions.select_fitting_rows(model, questions.test, "test")
        questions.models.append(model)
    return questions


def write_demo_files(directory: Path, iterate: Any) -> None:
    from demos.reo_rl import long_sums  # it imports torch, which --help does not need

    long_sums.write_files(directory, iterate=iterate)


def get_demo_jobs(out: str | None) -> dict[Method, str]:
    """Return each method's job flags. A run of the earlier task continues with that task's."""
    names = {path.name for path in Path(out).glob("world/*")} if out else set()
    if "test.json" not in names or "validation.json" in names:
        return {method: f"{DEMO_JOB} {flags}" for method, flags in TUNED_JOBS.items()}
    if not Path(str(out), "world/model/tokenizer.json").exists():
        raise ValueError(
            f"--resume: {out} stopped while pretraining on an earlier release's task, and holds "
            "no result; choose a new --out"
        )
    return dict.fromkeys(NAMES, SHORT_SUMS_JOB)


def run(options: Options) -> None:
    options.check()
    is_demo, grid, published = not options.model, make_default_grid(options.max_new_tokens), None
    if options.frontier:
        grid, published = load_published_frontier(options)
    demo_jobs = get_demo_jobs(options.out) if is_demo else {}
    with open_run(options, load_questions, write_demo_files) as (training_run, options, questions):
        curves: report.Curves = {}
        for seed in range(options.seed, options.seed + options.seeds):
            seed_options = dataclasses.replace(options, seed=seed)
            seed_curves = compare_methods(seed_options, questions, grid, training_run, demo_jobs)
            for name, curve in seed_curves.items():
                name = "before RL" if is_demo and name == options.model else name
                curves.setdefault(name, []).append(curve)
        print(f"\n{len(questions.test)} {'synthetic ' * is_demo}questions", end="; ")
        report.write_report(options, demo_jobs, curves, grid, published, training_run.directory)


def main() -> None:
    run_command(run, DEMO)
