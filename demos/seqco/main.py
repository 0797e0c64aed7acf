"""`python seqco.py`: fine-tune with and without SeqCo, on the same batches, and compare ROUGE."""

import contextlib
import functools
import random
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

import seqco
from demos import commands, fine_tuning
from demos.extras import require_modules
from demos.seqco.dataset import Dataset, Example, load_dataset, plan_batches
from demos.seqco.options import DEMO, PLAIN, UNRECORDED_OPTIONS, Options
from demos.seqco.scoring import compute_rouge, tabulate_scores
from runtime import preflight, processes, reporting, resumable, storage
from runtime.config import format_flag
from runtime.progress import show_elapsed_time
from runtime.resumable import ResumableRun
from runtime.storage import read_records
from seqco import SeqCo, Settings, View

if TYPE_CHECKING:
    from demos.seqco.summarizer import Summarizer

# What --resume may change. The data may move, and its fingerprint must stay the same. Any other
# change would make the comparison unfair to the methods that have finished.
CHANGEABLE_NAMES = ("data", "eval_data", "micro_batch")
# Centering 2 documents makes them opposites, which would double the measured margin, so the batch
# size of this measurement does not follow --micro-batch.
SIMILARITY_DOCUMENT_COUNT, SIMILARITY_BATCH_SIZE = 128, 16


def load_summarizer(options: Options, name: Path | str) -> "Summarizer":
    # transformers takes seconds to import, so it loads once the flags and the data have passed.
    from demos.seqco.summarizer import Summarizer

    return Summarizer(options, str(name))


def patch_linear_layers(network: torch.nn.Module, options: Options) -> None:
    from runtime import cpu_kernels

    if cpu_kernels.supports_onednn("cuda" if options.gpus else "cpu", torch.float32):
        cpu_kernels.patch_linear_layers(network)


def measure_collapse(learner: SeqCo, batches: list[tuple[View, View]]) -> list[dict[str, Any]]:
    """Compare matched and mismatched views: those of the terms, then document and gold summary."""

    def measure_batch(batch: tuple[View, View]) -> torch.Tensor:
        gold_scores = learner.measure_agreement(*batch, [("document", "gold")])
        return torch.cat([learner.measure_agreement(*batch), gold_scores[:1]])  # (3, 2, B)

    scores = torch.cat([*map(measure_batch, tqdm(batches, "similarity", unit="batch"))], -1)
    names = "the aligner", "mean vectors", "document and gold summary"
    return [
        {
            "by": name,
            "matched": matched.mean().item(),
            "mismatched": mismatched.mean().item(),
            "share with matched higher": (matched > mismatched).double().mean().item(),
        }
        for name, (matched, mismatched) in zip(names, scores, strict=True)
    ]


def train_model(
    run: ResumableRun, settings: Settings, dataset: Dataset, seed: int, name: str
) -> dict[str, Any]:
    """Fine-tune the initial model into OUT/`name`."""
    options, test = run.options, dataset.test
    summarizer = load_summarizer(options, run.directory / fine_tuning.INITIAL_MODEL_NAME)
    torch.manual_seed(seed)
    learner = SeqCo(summarizer.model, settings)
    patch_linear_layers(learner, options)
    batches = plan_batches(dataset.train, options.batch_size, options.steps, seed)
    log_path = run.directory / "metrics" / f"{name}.jsonl"
    export = functools.partial(
        fine_tuning.export_model, summarizer.save_model, run.directory / name
    )

    def get_batch(step: int) -> list[tuple[View, View]]:
        if options.paired_dropout:
            torch.manual_seed(random.Random(f"{seed} {step}").getrandbits(32))
        return summarizer.make_micro_batches(batches[step])

    with fine_tuning.TrainingStage(run, log_path, options.steps, export) as stage:
        seqco.fine_tune(
            learner,
            get_batch,
            options.steps,
            options.lr,
            lambda nll, contrastive: stage.log({"nll": nll, "contrastive": contrastive}),
            stage.state,
            stage.checkpoint,
        )
        result: dict[str, Any] = {"seconds_per_step": stage.seconds / options.steps}
        examples = test[:: len(test) // SIMILARITY_DOCUMENT_COUNT or 1]
        pairs = summarizer.make_micro_batches(examples, SIMILARITY_BATCH_SIZE)
        if learner.terms and (pairs := [pair for pair in pairs if len(pair[0].mask) > 1]):
            result["similarity"] = [{"seed": seed} | r for r in measure_collapse(learner, pairs)]
    return result | {"losses": [(r["nll"], r["contrastive"]) for r in read_records(log_path)]}


def evaluate_model(run: ResumableRun, test: list[Example], name: str) -> list[list[float]]:
    """Return the ROUGE scores of the model in OUT/`name`, and write its summaries there."""
    summarizer = load_summarizer(run.options, run.directory / name)
    patch_linear_layers(summarizer.model, run.options)
    texts = summarizer.generate_summaries(test, run.exit_if_stopped)
    rows = ({"document": e.document, "summary": text} for e, text in zip(test, texts, strict=True))
    storage.write_records(run.directory / name / "summaries.jsonl", rows)
    return compute_rouge(texts, test).tolist()


def count_lossy_texts(summarizer: "Summarizer", dataset: Dataset, seeds: range) -> None:
    """Only the rows that the run uses are encoded, since a large data set would take minutes."""
    size, steps = summarizer.options.batch_size, summarizer.options.steps
    batches = (batch for seed in seeds for batch in plan_batches(dataset.train, size, steps, seed))
    train = list({id(example): example for batch in batches for example in batch}.values())
    for split, documents, summaries in [
        ("training", [e.document for e in train], [e.summaries[0] for e in train]),
        ("test", [e.document for e in dataset.test], []),  # ROUGE reads the whole reference
    ]:
        for description, count in summarizer.count_lossy_texts(documents, summaries).items():
            dataset.record_count(f"{split} {description}", count)


def plot_losses(results: dict[str, list[dict[str, Any]]], image_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels, titles = figure.subplots(1, 2), ["NLL", "Weighted similarity loss"]
    for column, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        for name, runs in results.items():
            axes.plot(np.mean([run["losses"] for run in runs], 0)[:, column], label=name, lw=1)
        axes.set(title=title, xlabel="step")
    panels[0].legend()
    figure.savefig(image_path, dpi=100)


def compare_methods(run: ResumableRun, dataset: Dataset, seeds: range) -> None:
    options, test = run.options, dataset.test
    methods = {"plain": options.build_settings(**PLAIN)} if options.baseline else {}
    methods["seqco"] = options.build_settings()
    results: dict[str, list[dict[str, Any]]] = {method: [] for method in methods}
    scores: dict[str, list[Any]] = {
        f"lead-{options.lead}": [compute_rouge([example.lead for example in test], test)]
    }
    for seed in seeds:
        for method, settings in methods.items():
            name = f"{method}-{seed}"
            train = functools.partial(train_model, run, settings, dataset, seed, name)
            results[method].append(run.run_stage(name, train))
            evaluate = functools.partial(evaluate_model, run, test, name)
            scores.setdefault(method, []).append(run.run_stage(f"{name} evaluation", evaluate))

    table = tabulate_scores({name: np.array(values) for name, values in scores.items()}, results)
    print(f"\n{len(test)} {'' if options.data else 'synthetic '}test documents, by seed")
    reporting.print_table(table)
    if similarities := [row for r in results["seqco"] for row in r.get("similarity", [])]:
        print("\nSimilarity of views on test documents")
        reporting.print_table(similarities)
    with reporting.report_plot_errors(image_path := run.directory / "losses.png"):
        plot_losses(results, image_path)
    summary = {"options": asdict(options), "table": table, "runs": results}
    reporting.write_results(run.directory, summary | {"counts": dataset.counts})


def get_unrecorded_options(options: Options) -> dict[str, Any]:
    """Return the values that a resumed run used for the options that it did not record."""
    saved = resumable.read_options(options.out) if options.resume else None
    return {k: v for k, v in UNRECORDED_OPTIONS.items() if saved and k not in saved["options"]}


def get_defaults(flags: Options) -> Options:
    return replace(Options() if flags.data else DEMO, **get_unrecorded_options(flags))


def run_command(options: Options) -> None:
    for name, value in get_unrecorded_options(options).items():
        if getattr(options, name) != value:
            raise ValueError(f"--resume: the run has {format_flag(name)} {value}")
    options.validate_values()
    fine_tuning.check_launch(options)
    require_modules("seqco", "rouge_score")
    preflight.check_gpu_count(options.gpus)
    if not any(getattr(options, name) for name in PLAIN):
        print("warning: all four weights are 0, so SeqCo is plain fine-tuning", file=sys.stderr)
    if not options.data:
        print(f"the demo: a tiny model, on synthetic {options.task}", flush=True)
    with processes.disable_gc():
        dataset, seeds = load_dataset(options), range(options.seed, options.seed + options.seeds)

    with contextlib.ExitStack() as stack:
        if not (source := fine_tuning.find_stored_model(options)) and not options.data:
            from demos.seqco import bulletins

            source = stack.enter_context(tempfile.TemporaryDirectory())
            bulletins.make(Path(source), options.seed)
        # Loaded and checked first, so that a bad model leaves no output directory behind.
        summarizer = load_summarizer(options, source or options.model)
        seqco.validate_model(summarizer.model, options.build_settings())
        count_lossy_texts(summarizer, dataset, seeds)
        fingerprint = commands.compute_fingerprint([*dataset.train, None, *dataset.test])
        run = stack.enter_context(ResumableRun(options, CHANGEABLE_NAMES, fingerprint))
        model_directory = run.directory / fine_tuning.INITIAL_MODEL_NAME
        fine_tuning.store_model_once(summarizer.save_model, model_directory)
        del summarizer
        rows = ({"document": e.document, "summary": e.summaries} for e in dataset.test)
        storage.write_records(run.directory / "held_out.jsonl", rows)
        compare_methods(run, dataset, seeds)


def main() -> None:
    with reporting.exit_on_input_error():
        options = fine_tuning.parse_options(Options, get_defaults)
        if not options.gpus:
            processes.restart_with_cpu_settings()
        with show_elapsed_time():
            run_command(options)
