"""CPU seconds for a step of plain fine-tuning and of SeqCo. It takes the flags of seqco.py.

    OMP_NUM_THREADS=1 python -m benchmarks.seqco_speed --model google-t5/t5-small \\
        --data train.jsonl --steps 2
"""

import time

import torch
import tyro

import seqco
from demos.seqco.dataset import Example, load_dataset, plan_batches
from demos.seqco.main import load_summarizer, patch_linear_layers
from demos.seqco.options import PLAIN, Options
from runtime import processes, reporting


def measure_step_seconds(
    options: Options, settings: seqco.Settings, batches: list[list[Example]]
) -> float:
    summarizer = load_summarizer(options, options.model)
    torch.manual_seed(options.seed)
    learner = seqco.SeqCo(summarizer.model, settings)
    patch_linear_layers(learner, options)

    def run_steps(step_count: int) -> float:
        start_time = time.process_time()
        seqco.fine_tune(
            learner,
            lambda step: summarizer.make_micro_batches(batches[step]),
            step_count,
            options.lr,
        )
        return (time.process_time() - start_time) / step_count

    run_steps(1)  # a warm-up, which allocates the memory
    return run_steps(len(batches))


def main(options: Options) -> None:
    options.validate_values()
    train = load_dataset(options).train
    batches = plan_batches(train, options.batch_size, options.steps, options.seed)
    plain, contrastive = (
        measure_step_seconds(options, options.build_settings(**changes), batches)
        for changes in (PLAIN, {})
    )
    reporting.print_table([{"plain": plain, "seqco": contrastive, "ratio": contrastive / plain}])


if __name__ == "__main__":
    processes.restart_with_cpu_settings()
    with reporting.exit_on_input_error():
        main(tyro.cli(Options))
