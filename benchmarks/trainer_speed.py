"""The trainer alone on one GPU: its MFU and memory, and the time to publish its weights.

`versus_trl recipe` calls this, and so can you, on a model directory:

    python -m benchmarks.trainer_speed MODEL_DIRECTORY --profile
"""

import dataclasses
import os
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import tyro

from benchmarks import gpu_workload
from rollout import Sample
from runtime import launcher, placement, reporting
from runtime.config import GPU_RECIPE, Config


@dataclass
class Options:
    model: tyro.conf.Positional[str]
    max_new_tokens: int = 1024
    mean_length: int = 290
    prompts_per_step: int = 256
    micro_batch_tokens: int = GPU_RECIPE["micro_batch_tokens"]
    activation_checkpointing: bool = False
    lora_rank: int = 0
    compile: bool = True
    steps: int = 2
    profile: bool = False
    """Also list the kernels that take the most time."""


def make_batch(options: Options, vocab_size: int, seed: int) -> list[list[Sample]]:
    rng = random.Random(seed)

    def make_sample(prompt: list[int]) -> Sample:
        length = min(options.max_new_tokens, 1 + int(rng.expovariate(1 / options.mean_length)))
        tokens = rng.choices(range(vocab_size), k=length)
        per_token = [-11.9] * length, [0] * length, [True] * length
        return Sample(prompt, tokens, *per_token, reward=rng.random())

    prompts = gpu_workload.make_prompt_ids(options.prompts_per_step)
    return [[make_sample(prompt) for _ in range(4)] for prompt in prompts]


def main(options: Options) -> None:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    launcher.set_compile_cache_directory()
    from channel import Channel, SharedMemoryTransport, StalenessManager, TrainerChannel
    from runtime.trainer_setup import build_trainer, run_trial_micro_batch

    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    shared = {k: v for k, v in dataclasses.asdict(options).items() if hasattr(Config, k)}
    config = Config(**GPU_RECIPE | shared)
    config = dataclasses.replace(config, gpus=1, lr=1e-7, max_prompt_tokens=256)
    trainer = build_trainer(config.model, config)
    run_trial_micro_batch(trainer, placement.get_max_pass_tokens(config), config.max_length)
    adapter_size = trainer.model.num_parameters(only_trainable=True) if config.lora_rank else 0
    base_size = trainer.model.num_parameters() - adapter_size
    size = placement.ModelSize.from_config(trainer.model.config, base_size)
    size = dataclasses.replace(size, adapter_parameter_count=adapter_size)
    parameter_count = gpu_workload.count_product_parameters(config.model)
    template = trainer.model.state_dict(keep_vars=True)
    template = {name: weight for name, weight in template.items() if weight.requires_grad}
    transport = SharedMemoryTransport(template, torch.bfloat16, engine_count=1, pin_memory=True)
    slots = StalenessManager(transport, options.prompts_per_step, 0, options.steps)
    channel = TrainerChannel(Channel(transport, slots, engine_count=1))
    channel.publish_weights(trainer.weights(), trainer.version)

    rows = []
    for seed in range(options.steps):
        groups = make_batch(options, size.vocab_size, seed)
        seconds = trainer.step(groups)["train_seconds"]
        channel.publish_weights(trainer.weights(), trainer.version)
        token_count = sum(len(sample.tokens) for group in groups for sample in group)
        prompt_token_count = sum(len(group[0].prompt) for group in groups)
        # Attention, padding and recomputation are left out, and a group's prompt counts once.
        flops = gpu_workload.get_training_flops(config) * parameter_count
        flops *= token_count + prompt_token_count
        rows.append({
            "step s": f"{seconds:.2f}",
            "tokens/s": f"{token_count / seconds:.0f}",
            "MFU": f"{flops / seconds / gpu_workload.get_peak_flops():.1%}",
            "publish s": f"{channel.publish_seconds:.3f}",
            "peak GiB": f"{torch.cuda.max_memory_allocated() / 2**30:.1f}",
            "estimated GiB": f"{placement.estimate_trainer_bytes(config, size, 1) / 2**30:.1f}",
        })  # fmt: skip
    reporting.print_table(rows)

    if options.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            trainer.step(groups)
        print(profile.key_averages().table("self_device_time_total", row_limit=30))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
