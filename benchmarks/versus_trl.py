"""async_ppo.py beside TRL's GRPOTrainer, on the same work.

    python -m benchmarks.versus_trl demo               the default task, with its learning
    python -m benchmarks.versus_trl gsm8k              real prompts, and no pass can be skipped
    python -m benchmarks.versus_trl recipe --gpus 1    the GPU recipe's sizes, with random weights
    python -m benchmarks.versus_trl long --gpus 8      the same, with completions of up to 8k tokens

Both get the same model, precision, prompts, batch, token cap, learning rate and updates.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from benchmarks import gpu_workload, measure, synthetic
from benchmarks.measure import ROOT, Result
from runtime import reporting
from runtime.config import GPU_RECIPE, Config
from runtime.lora_flags import LORA_LR_FACTOR
from runtime.storage import append_records, read_records

HASH_REWARD = f"{synthetic.__file__}:hash_reward"
# The fastest of the settings that docs/benchmarks.md lists.
TRL_CPU_SETTINGS = {"per_device_train_batch_size": 8}
# Not tuned: try others with --trl.
TRL_GPU_SETTINGS = {
    "per_device_train_batch_size": 8,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_gpu_memory_utilization": 0.25,
    "vllm_importance_sampling_correction": False,  # it costs a forward pass
    "use_liger_kernel": True,
}
# For each synthetic workload: the token cap, the mean completion length, and prompts per step.
SYNTHETIC_SIZES = {"recipe": (1024, 300, 256), "long": (8192, 2048, 32)}
WARM_UP_STEPS = 1  # of a synthetic workload, which are not timed


@dataclass
class Options:
    workload: tyro.conf.Positional[Literal["demo", "gsm8k", "recipe", "long"]]
    steps: int | None = None
    """None is 40 for demo, 4 for gsm8k, and 8 for the others."""
    trl_steps: int | None = None
    """For recipe and long, where TRL's steps are all alike. None is 3."""
    data: str = "openai/gsm8k:main"
    """For gsm8k: a file or a hub set."""
    lora_rank: int = 0
    """Give both sides the same LoRA adapter."""
    gpus: int = 0
    shape: Literal["7b", "1.5b", "toy"] = "1.5b"
    """For recipe and long: the model's shape. toy also divides the sizes by 16."""
    components: bool = True
    """On GPUs, also time the trainer alone and generation alone."""
    ours: tuple[str, ...] = ("{}",)
    """JSON of further settings for async_ppo.py alone, such as {"staleness": 0}. A run for each."""
    trl: tuple[str, ...] = ("{}",)
    """JSON of further GRPOConfig settings, or '{"onednn": true}'. A run for each."""
    trl_python: Path = ROOT / ".venv-trl" / "bin" / "python"
    seed: int = 0
    out: str | None = None

    @property
    def is_synthetic(self) -> bool:
        return self.workload in SYNTHETIC_SIZES


def make_shared_settings(options: Options, output_directory: Path) -> dict[str, Any]:
    steps = options.steps or {"demo": 40, "gsm8k": 4}.get(options.workload, 8)
    shared: dict[str, Any] = {"steps": steps, "seed": options.seed, "eval_rows": 0}
    if options.lora_rank:
        shared |= {"lora_rank": options.lora_rank, "lr": LORA_LR_FACTOR * Config.lr}
    if options.workload == "demo":
        return shared | {"task": "arithmetic"}
    shared["reward"] = HASH_REWARD
    if options.workload == "gsm8k":
        data = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data
        return shared | {"task": "gsm8k", "data": data, "max_new_tokens": 64}

    divisor = 16 if options.shape == "toy" else 1
    cap, mean_length, prompt_count = (size // divisor for size in SYNTHETIC_SIZES[options.workload])
    prompts = gpu_workload.make_prompts(10_000)
    append_records(output_directory / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    return (GPU_RECIPE if options.gpus else {}) | shared | {
        "model": gpu_workload.save_model(options.shape, mean_length, output_directory / "model"),
        "data": str(output_directory / "rows.jsonl"),
        "gpus": options.gpus,
        "max_prompt_tokens": 256,
        "max_new_tokens": cap,
        "prompts_per_step": prompt_count,
        "lr": 1e-7,  # so that the lengths stay as they are
    }  # fmt: skip


def make_trl_command(
    options: Options, shared: dict[str, Any], overrides: dict[str, Any], output_directory: Path
) -> measure.Command:
    settings = (TRL_GPU_SETTINGS if options.gpus else TRL_CPU_SETTINGS) | overrides
    command: list[Any] = [options.trl_python]
    if options.gpus > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={options.gpus}"]
    shared = shared | {"out": str(output_directory)}
    command += ["-m", "benchmarks.trl_grpo", json.dumps(shared), json.dumps(settings)]
    return command, output_directory


def run_commands(options: Options, shared: dict[str, Any], directory: Path) -> dict[str, Result]:
    commands, stop_steps = {}, {}
    for i, overrides in enumerate(options.ours):
        name = f"async_ppo {overrides}".removesuffix(" {}")
        settings = shared | json.loads(overrides)
        stop_steps[name] = settings["steps"]
        # Stopped from outside. In its last steps a run generates nothing, which would flatter it.
        settings |= {"steps": 10**6} if options.is_synthetic else {}
        commands[name] = measure.make_our_command(directory / f"ours-{i}", settings)
    for i, overrides in enumerate(options.trl):
        name = f"trl {overrides}".removesuffix(" {}")
        stop_steps[name] = (options.trl_steps or 3) if options.is_synthetic else shared["steps"]
        settings = shared | {"steps": stop_steps[name]}
        arguments = settings, json.loads(overrides), directory / f"trl-{i}"
        commands[name] = make_trl_command(options, *arguments)
    if options.is_synthetic:  # one after the other, since a suspended run keeps its GPU memory
        return {name: measure.run(*commands[name], stop_steps[name]) for name in commands}
    return dict(zip(commands, measure.run_interleaved([*commands.values()]), strict=True))


def find_seconds_to_reach(result: Result, reward: float, window: int = 5) -> str:
    """Every problem is new when it is sampled, so training reward is accuracy on unseen ones."""
    for end in range(window, len(result.metrics) + 1):
        if statistics.fmean(r["reward"] for r in result.metrics[end - window : end]) >= reward:
            return f"{result.metrics[end - 1]['seconds']:.0f} (step {end})"
    return "never"


def measure_held_out_accuracy(run_directory: Path) -> str:
    output_directory = run_directory.with_name(run_directory.name + "-eval")
    measure.run_ours(output_directory, model=run_directory / "model", steps=0, eval_samples=2)
    return f"{read_records(output_directory / 'evals.jsonl')[0]['reward']:.3f}"


def print_comparison(
    options: Options, config: Config, results: dict[str, Result], limits: list[float]
) -> None:
    """`limits` are the FLOP/s of a large product before and after the runs."""
    parameter_count = gpu_workload.count_product_parameters(config.model)
    warm_up_steps = WARM_UP_STEPS if options.is_synthetic else 0
    timed = {name: result.skip_steps(warm_up_steps) for name, result in results.items()}
    speeds = {name: result.total("tokens") / result.seconds for name, result in timed.items()}
    trl_speed = max(speed for name, speed in speeds.items() if name.startswith("trl"))
    rows = []
    for name, result in timed.items():
        # The unavoidable products, on completions only: no prompts, padding or attention.
        trained_flops = gpu_workload.get_training_flops(config) * result.total("trained_tokens")
        flops = parameter_count * (2 * result.total("tokens") + trained_flops)
        step_count = len(result.metrics)
        row = {
            "": name,
            "first step at s": f"{results[name].metrics[0]['seconds']:.0f}",
            "s/step": f"{result.seconds / step_count:.1f}",
            "tokens/s": f"{speeds[name]:.0f}",
            "ratio": f"{speeds[name] / trl_speed:.2f}",
            "of limit": f"{flops / result.seconds / max(limits) / max(1, options.gpus):.0%}",
        }
        if not options.is_synthetic:
            row["peak GB"] = f"{result.peak_bytes / 1e9:.2f}"
            row["largest process GB"] = f"{result.largest_bytes / 1e9:.2f}"
        if options.workload == "demo" and not options.steps:
            row["s to 0.35"] = find_seconds_to_reach(result, 0.35)
            row["held-out"] = measure_held_out_accuracy(result.output_directory)
        if options.is_synthetic and name.startswith("async_ppo"):
            for column in ("publish", "reload", "check"):
                row[f"{column} s"] = f"{result.total(f'{column}_seconds') / step_count:.3f}"
        rows.append(row)
    rates = ", ".join(f"{limit / 1e9:.0f}" for limit in limits)
    print(f"before and after the runs, a large product reaches {rates} GFLOP/s")
    reporting.print_table(rows)


def time_components(options: Options, config: Config) -> None:
    _, mean_length, _ = SYNTHETIC_SIZES[options.workload]
    shared = [config.model, f"--max-new-tokens={config.max_new_tokens}"]
    trainer_flags = [
        f"--mean-length={mean_length}",
        f"--prompts-per-step={config.prompts_per_step}",
        f"--lora-rank={config.lora_rank}",
    ]
    generation_flags = [f"--request-count={16 * config.prompts_per_step}"]
    for name, flags in [("trainer_speed", trainer_flags), ("generation_speed", generation_flags)]:
        command = [sys.executable, "-m", f"benchmarks.{name}", *shared, *flags]
        subprocess.run(command, cwd=ROOT, check=True)


def main(options: Options) -> None:
    if not options.trl_python.exists():
        sys.exit(f"error: --trl-python {options.trl_python} does not exist; run `make .venv-trl`")
    if options.gpus and not options.is_synthetic:
        sys.exit("error: --gpus is for the workloads `recipe` and `long`")
    directory = reporting.create_output_directory(options.out)
    shared = make_shared_settings(options, directory)
    config = Config(**shared)
    limits = [measure.product_limit(config.device, config.dtype)]
    results = run_commands(options, shared, directory)
    limits.append(measure.product_limit(config.device, config.dtype))
    print_comparison(options, config, results, limits)
    if options.gpus and options.components:
        time_components(options, config)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
