"""`python zges.py`: load or train a PRM, then diagnose the search or compare ZGES to baselines."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tqdm import tqdm

import zges
from demos.commands import TrainingRun
from demos.reasoning import Questions, Shared, open_run, run_command
from demos.zges import report
from demos.zges.journal import Journal
from demos.zges.solver import Solver
from runtime import reporting, resumable
from runtime.config import check_ranges
from zges import Trace

if TYPE_CHECKING:
    from demos.zges.prm import ProcessRewardModel


@dataclass(frozen=True)
class Options(Shared):
    """Beam search guided by a process reward model, stopped early by a z-score."""

    prm: str | None = None
    """A hub name or a directory, in the layout of Qwen/Qwen2.5-Math-PRM-7B. None trains one from
    --model on --data, and saves it in prm-SEED/."""
    beams: int = 4
    expansion: int = 2
    """Candidates from each beam. Every method has beams * expansion traces at a time."""
    threshold: float = -0.6
    """The search stops at a z-score below this."""
    min_steps: int = 2
    """The first step at which the search may stop."""
    fixed_step: int | None = None
    """The last step of the fixed-stop baseline. None is the mean of ZGES's last steps."""
    step_tokens: int | None = None
    """A step is this many tokens, and the rest of the line. None is a 16th of --max-new-tokens."""
    prm_questions: int = 1000
    """To train a PRM: questions to answer and label."""
    prm_samples: int = 2
    """Answers to each."""
    completions: int = 8
    """Rollouts from each step, to label it."""
    labels: Literal["hard", "soft"] = "hard"
    """Whether any rollout is correct, or the fraction that are."""
    prm_lr: float = 1e-5
    prm_epochs: int = 1
    prm_query_scale: float = 1.0
    """Multiplies the new PRM's query projections, to desaturate a tiny model's attention."""
    diagnose: bool = False
    """Compare no methods: measure step quality by depth, and report whether ZGES can help."""
    diagnosis_questions: int = 100
    """Diagnose on at most this many of the --questions."""
    diagnosis_completions: int = 4
    """Rollouts from each candidate, to estimate its quality."""
    demo_task: Literal["guessing", "fixed-length", None] = None
    """The demo's equations. Step quality peaks in guessing, which is the demo's default."""

    def check(self) -> None:
        super().check()
        sizes = "beams expansion min_steps prm_questions prm_samples completions prm_epochs"
        check_ranges(self, {0: "fixed_step step_tokens", 1: sizes, 1e-30: "prm_lr prm_query_scale"})
        check_ranges(self, {1: "diagnosis_completions", 2: "diagnosis_questions"})
        if self.model and self.demo_task:
            raise ValueError("--demo-task applies only to the demo, so omit it or --model")
        if self.diagnose and self.seeds > 1:
            raise ValueError(f"--diagnose takes one seed, not --seeds {self.seeds}")
        if not self.threshold <= 0:
            raise ValueError(f"--threshold must be 0 or less, not {self.threshold}")
        if self.gpus > 1:
            raise ValueError("--gpus must be 0 or 1")


# benchmarks/zges_tuning.py selected `threshold` and `fixed_step`.
DEMO = Options(
    demo_task="guessing", threshold=0.0, fixed_step=2, questions=500, max_new_tokens=80,
    step_tokens=0, prm_questions=600, prm_samples=1, prm_lr=3e-3, prm_epochs=10,
    prm_query_scale=0.01,
)  # fmt: skip


def build_prm(load: Callable[[], "ProcessRewardModel"], device: str) -> "ProcessRewardModel":
    """Return `load()` on `device`. vLLM may patch the class that it shares with the policy."""
    from runtime.vllm_compatibility import load_beside_vllm

    network, prm = load_beside_vllm(lambda: ((loaded := load()).network, loaded))
    network.to(device)
    return prm


def label_steps(solver: Solver, indices: range, training_run: TrainingRun) -> list[tuple]:
    """Return (question, steps, labels) for each new completion of the rows at `indices`."""
    options, solver.journal = solver.options, Journal(training_run)
    traces = solver.extend([Trace(i) for i in indices for _ in range(options.prm_samples)], True)
    labels = zges.compute_rollout_labels(
        traces, solver.extend, solver.is_correct, options.completions, options.labels == "hard"
    )
    return list(zip(*solver.format_prm_inputs(traces), labels, strict=True))


def train_prm(solver: Solver, seed: int, directory: Path, training_run: TrainingRun) -> None:
    from demos.zges.prm import ProcessRewardModel

    options, row_count, examples = solver.options, len(solver.rows), []
    with tqdm(total=row_count, desc="labeling steps by rollouts", unit="question") as bar:
        for start in range(0, row_count, 250):  # so that few rollouts are held at once
            indices = range(start, min(start + 250, row_count))
            label = functools.partial(label_steps, solver, indices, training_run)
            examples += training_run.run_stage(f"seed {seed}, labels from row {start}", label)
            bar.update(len(indices))
    questions, steps, labels = map(list, zip(*examples, strict=True))
    if len({label for step_labels in labels for label in step_labels}) == 1:
        print(f"every label is {labels[0][0]:g}, so this PRM can learn nothing", flush=True)
    prm = build_prm(
        lambda: ProcessRewardModel.from_policy(str(options.model), options.prm_query_scale),
        solver.questions.config.device,
    )
    with tqdm(desc="training the PRM", unit="step") as bar:

        def log(loss: float) -> None:
            bar.set_postfix(loss=loss, refresh=False)
            bar.update()

        prm.fit(
            questions, steps, labels, options.prm_lr, options.prm_epochs,
            log=log, iterate=training_run.iterate,
        )  # fmt: skip
    prm.save(directory)


def load_prm(options: Options, device: str) -> "ProcessRewardModel":
    import torch

    from demos.zges.prm import ProcessRewardModel

    with reporting.prefix_errors(f"--prm {options.prm}"):
        dtype = torch.bfloat16 if options.gpus else torch.float32
        prm = build_prm(lambda: ProcessRewardModel.load(str(options.prm), dtype), device)
        if options.max_new_tokens >= prm.max_length:
            raise ValueError(f"it reads {prm.max_length} tokens in all; lower --max-new-tokens")
    return prm


def prepare_prm(
    solver: Solver, prm: "ProcessRewardModel | None", seed: int, training_run: TrainingRun
) -> "ProcessRewardModel":
    """Return `prm` ready for inference. If it is None, train one with `seed`."""
    import torch

    from demos.zges.prm import ProcessRewardModel
    from runtime import cpu_kernels

    options, questions = solver.options, solver.questions
    torch.manual_seed(seed)  # the engine's own generator is not seeded again
    if prm is None:
        directory = training_run.directory / f"prm-{seed}"

        def train_on_rows() -> None:
            rows = questions.get_training_rows(options.prm_questions)
            train_prm(
                Solver(options, questions, solver.generator, rows), seed, directory, training_run
            )

        training_run.run_stage(f"seed {seed}, PRM", train_on_rows)
        prm = build_prm(lambda: ProcessRewardModel.load(str(directory)), questions.config.device)
    if cpu_kernels.supports_onednn(questions.config.device, torch.float32):
        cpu_kernels.patch_linear_layers(prm.network)
    return prm


def search_questions(
    solver: Solver,
    prm: "ProcessRewardModel",
    training_run: TrainingRun,
    threshold: float = -math.inf,
    max_steps: float = math.inf,
) -> list[zges.Search]:
    options, journal = solver.options, Journal(training_run)
    solver.journal = journal

    def score_traces(traces: list[Trace]) -> list[float]:
        def call_prm() -> list[float]:
            step_rewards = prm(*solver.format_prm_inputs(traces), journal.save_if_due)
            return [rewards[-1] for rewards in step_rewards]

        progress_bar.update()
        return journal.compute_scores(len(traces), call_prm)

    settings = options.beams, options.expansion, threshold, options.min_steps, max_steps
    with tqdm(desc="searching", unit="step", delay=2, leave=False) as progress_bar:
        return zges.beam_search(len(solver.rows), solver.extend, score_traces, *settings)


def evaluate_search(solver: Solver, name: str, searches: list[zges.Search]) -> dict[str, Any]:
    """Return the accuracy and costs per question of each method that uses `searches`, and each
    question's `step_rewards` and whether it `stopped`."""

    def summarize_traces(selected: list[Trace], uses_prm: bool = True) -> dict[str, float]:
        return {
            "accuracy": statistics.fmean(solver.is_correct(selected)),
            "tokens": statistics.fmean(s.tokens for s in searches),
            "PRM calls": statistics.fmean(s.prm_calls * uses_prm for s in searches),
            "traces scored": statistics.fmean(s.scored_trace_count * uses_prm for s in searches),
        }

    def select_by_vote(weighted: bool) -> list[Trace]:
        return [zges.vote(s.finished, solver.extract_answer, weighted) for s in searches]

    results = {name: summarize_traces(select_by_vote(weighted=True))}
    if name == "weighted best-of-N":
        results["best-of-N"] = summarize_traces([zges.select_best(s.finished) for s in searches])
        results["majority"] = summarize_traces(select_by_vote(weighted=False), uses_prm=False)
        all_traces = [trace for search in searches for trace in search.finished]
        results["one answer"] = summarize_traces(all_traces, uses_prm=False)
        results["one answer"]["tokens"] /= solver.options.beams * solver.options.expansion
    return {
        "results": results,
        "step_rewards": [search.step_rewards for search in searches],
        "stopped": [search.stopped for search in searches],
    }


def run_method(
    solver: Solver, prm: "ProcessRewardModel", seed: int, training_run: TrainingRun, name: str,
    **limits: float,
) -> dict[str, Any]:  # fmt: skip
    """Run one search as a stage. `limits` are `threshold` and `max_steps`."""
    print(f"seed {seed}: {name}", flush=True)
    return training_run.run_stage(
        f"seed {seed}, search by {name}",
        lambda: evaluate_search(
            solver, name, search_questions(solver, prm, training_run, **limits)
        ),
    )


def compare_methods(
    solver: Solver, prm: "ProcessRewardModel", seed: int, training_run: TrainingRun
) -> dict[str, dict[str, Any]]:
    """Return what `evaluate_search` does for each search."""
    options, searches = solver.options, {}

    def add_method(name: str, **limits: float) -> None:
        searches[name] = run_method(solver, prm, seed, training_run, name, **limits)

    add_method("ZGES", threshold=options.threshold)
    add_method("beam search")
    fixed_step = options.fixed_step
    if fixed_step is None:
        fixed_step = round(statistics.fmean(map(len, searches["ZGES"]["step_rewards"])))
    add_method("fixed stopping step", max_steps=fixed_step)
    add_method("weighted best-of-N", max_steps=0)
    return searches


def run_diagnosis(
    solver: Solver, prm: "ProcessRewardModel", training_run: TrainingRun
) -> zges.Diagnosis:
    def measure_curves() -> tuple[list[list[float]], list[list[float]]]:
        print(f"measuring step quality on {len(solver.rows)} questions", flush=True)
        searches = search_questions(solver, prm, training_run)
        qualities = zges.measure_step_qualities(
            searches, solver.extend, solver.is_correct, solver.options.diagnosis_completions
        )
        return qualities, [search.step_rewards for search in searches]

    stage_name = f"diagnosis of {len(solver.rows)} questions"
    return zges.diagnose_search(*training_run.run_stage(stage_name, measure_curves))


def build_solver(options: Options, questions: Questions, training_run: TrainingRun) -> Solver:
    generator = questions.build_generator(str(options.model), options.seed, gpu_memory=0.4)
    training_run.generators = generator.list_random_generators()
    rows = questions.test[: options.diagnosis_questions if options.diagnose else None]
    return Solver(options, questions, generator, rows)


def write_demo_files(task: str | None, directory: Path, iterate: Any) -> None:
    from demos.zges import equations

    if task is None:
        raise ValueError("--demo-task is None and --out has no pretrained model; start a new run")
    equations.write_files(task, directory, iterate)


def run(options: Options) -> None:
    options.check()
    saved = resumable.read_options(options.out)
    if saved and "demo_task" not in saved["options"]:
        print("--out is from an earlier release: its model and PRMs are kept, its searches rerun")
        options = replace(options, demo_task=None, prm_query_scale=1.0)
    is_demo, given_prm = not options.model, None

    def load_inputs(options: Options) -> Questions:
        nonlocal given_prm
        if options.demo_task and options.diagnose:  # so that no test question selects the task
            validation_path = Path(str(options.eval_data)).with_stem("validation")
            options = replace(options, eval_data=str(validation_path))
        questions = Questions(options, trains=not options.prm)
        if options.diagnose and len(questions.test) < 2:
            raise ValueError("--diagnose needs at least 2 --questions, but has 1")
        if options.prm:
            given_prm = load_prm(options, questions.config.device)
            questions.models.append(options.prm)
        return questions

    write_files = functools.partial(write_demo_files, options.demo_task)
    changeable_names = ["diagnose", "diagnosis_questions"]
    with open_run(options, load_inputs, write_files, changeable_names) as opened:
        training_run, options, questions = opened
        solver = build_solver(options, questions, training_run)
        prepare = functools.partial(prepare_prm, solver, given_prm, training_run=training_run)
        trace_count = options.beams * options.expansion
        title = f"\n{len(solver.rows)} {'synthetic ' * is_demo}questions, N = {trace_count}"
        if options.diagnose:
            diagnosis = run_diagnosis(solver, prepare(options.seed), training_run)
            print(title)
            report.write_diagnosis(options, diagnosis, training_run.directory)
        else:
            seeds = range(options.seed, options.seed + options.seeds)
            repeats = [compare_methods(solver, prepare(seed), seed, training_run) for seed in seeds]
            print(f"{title}; costs per question")
            report.write_comparison(options, repeats, training_run.directory)


def main() -> None:
    run_command(run, DEMO)
