"""`python dpo.py`: read the pairs, train by one of three methods, and save the model."""

import contextlib
import functools
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from demos import commands, fine_tuning
from demos.dpo.dataset import load_dataset
from demos.dpo.options import Options
from runtime import preflight, processes, reporting
from runtime.lora_flags import LORA_LR_FACTOR
from runtime.progress import show_elapsed_time
from runtime.resumable import ResumableRun
from runtime.storage import read_records

# What --resume may change. The data may move, and its fingerprint must stay the same.
CHANGEABLE_NAMES = ("data", "eval_data", "reward", "lr", "max_grad_norm", "micro_batch_tokens")


def run_stages(run: ResumableRun, method: Any) -> list[dict[str, Any]]:
    """Evaluate, train and evaluate again. Return the table of held-out results."""
    has_trained = False

    def train() -> None:
        nonlocal has_trained
        export = functools.partial(method.export_results, run.directory)
        log_path = run.directory / "metrics.jsonl"
        with fine_tuning.TrainingStage(run, log_path, method.count_steps(), export) as stage:
            method.exit_if_stopped = stage.exit_if_stopped
            method.train(stage)
        method.exit_if_stopped, has_trained = run.exit_if_stopped, True

    def evaluate_trained_model() -> Any:
        if not has_trained:  # an earlier launch finished the training
            method.load_weights(run.directory)
        return method.evaluate()

    method.exit_if_stopped = run.exit_if_stopped
    method.store_inputs(run)
    before = run.run_stage("reference", method.evaluate)
    run.run_stage("training", train)
    return method.tabulate(before, run.run_stage("evaluation", evaluate_trained_model))


def plot_loss(records: list[dict[str, Any]], image_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="tight")
    axes = figure.add_subplot(xlabel="update", ylabel="training loss")
    axes.plot([r["step"] for r in records], [r["loss"] for r in records], ".-")
    figure.savefig(image_path, dpi=100)


def run_command(options: Options) -> None:
    fine_tuning.check_launch(options)
    options.validate_values()
    torch.manual_seed(options.seed)
    if not options.data:
        from demos.dpo.preference_grid import show_theory

        with ResumableRun(options) as run:
            return show_theory(range(options.seed, options.seed + options.seeds), run)

    with processes.disable_gc():
        dataset = load_dataset(options)
        preflight.check_gpu_count(options.gpus)
        # transformers takes seconds to import, so it loads once the flags and the data have passed.
        from demos.dpo.adapters import open_initial_model
        from demos.dpo.methods import METHODS

    fingerprint = commands.compute_fingerprint([*dataset.train, None, *dataset.held_out])
    with contextlib.ExitStack() as stack:
        initial_model = stack.enter_context(open_initial_model(options))
        options = initial_model.options
        options.check_lora_enabled()
        method = METHODS[options.method](options, dataset, initial_model)
        stack.enter_context(method.exit_stack)
        run = stack.enter_context(ResumableRun(options, CHANGEABLE_NAMES, fingerprint))
        table = run_stages(run, method)
        with reporting.report_plot_errors(image_path := run.directory / "loss.png"):
            plot_loss(read_records(run.directory / "metrics.jsonl"), image_path)
        reporting.print_table(table)
        results = {"options": asdict(options), "table": table, "skipped": dataset.skipped_counts}
        reporting.write_results(run.directory, results)


def get_defaults(options: Options) -> Options:
    defaults = Options(lr=1e-5, epochs=1) if options.method == "reward" else Options()
    return replace(defaults, lr=LORA_LR_FACTOR * defaults.lr) if options.lora_rank else defaults


def main() -> None:
    with reporting.exit_on_input_error():
        options = fine_tuning.parse_options(Options, get_defaults)
        if options.data and not options.gpus:
            processes.restart_with_cpu_settings()
        with show_elapsed_time():
            run_command(options)
