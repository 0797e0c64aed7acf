"""TRL's GRPOTrainer on the work that async_ppo.py would do with the same flags.

It runs in TRL's own environment, and takes the prompts, their order and the reward from this
project. It writes `metrics.jsonl` and `model/` into --out. versus_trl.py calls it.

    .venv-trl/bin/python -m benchmarks.trl_grpo CONFIG_JSON TRL_OPTIONS_JSON
"""

import json
import os
import sys
import time
from typing import Any

from runtime.config import Config
from runtime.prompts import build_messages
from runtime.storage import append_records
from runtime.tasks import load_task


def main() -> None:
    launched = time.monotonic()
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "MASTER_ADDR": "127.0.0.1"}
    from accelerate.utils import gather_object
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    config, options = Config(**json.loads(sys.argv[1])), json.loads(sys.argv[2])
    task: Any = load_task(config)
    out = config.output_directory
    rows = [task.get_row(i) for i in range(config.steps * config.prompts_per_step)]
    prompts = [build_messages(row, config, task.instruction) for row in rows]
    batch = config.prompts_per_step * config.samples_per_prompt
    record: dict[str, Any] = {}

    def reward(completions: list, completion_ids: list, index: list[int], **_: Any) -> list[float]:
        pairs = zip(completions, index, strict=True)
        rewards = [task.reward(messages[0]["content"], rows[i]) for messages, i in pairs]
        everyone = gather_object(list(zip(rewards, map(len, completion_ids), strict=True)))
        size = config.samples_per_prompt
        groups = [everyone[i : i + size] for i in range(0, batch, size)]
        useful = [group for group in groups if len({reward for reward, _ in group}) > 1]
        record["reward"] = sum(reward for reward, _ in everyone) / batch
        record["generated_at"] = time.monotonic() - launched
        record["tokens"] = sum(length for _, length in everyone)
        record["trained_tokens"] = sum(length for group in useful for _, length in group)
        return rewards

    class Log(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            step = {"step": state.global_step, "seconds": time.monotonic() - launched}
            if state.is_world_process_zero:
                append_records(out / "metrics.jsonl", [step | record])

    share = batch // int(os.environ.get("WORLD_SIZE", 1))
    micro_batch = min(share, options.pop("per_device_train_batch_size"))
    onednn = options.pop("onednn", False)
    settings = {
        "output_dir": str(out),
        "max_steps": config.steps,
        "num_generations": config.samples_per_prompt,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": share // micro_batch,
        "max_completion_length": config.max_new_tokens,
        "temperature": config.temperature,
        "learning_rate": config.lr,
        "lr_scheduler_type": "constant",
        "epsilon": config.clip,
        "weight_decay": config.weight_decay,
        "seed": config.seed,
        "shuffle_dataset": False,
        "use_cpu": not config.gpus,
        "bf16": config.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": config.dtype if config.lora_rank else "float32"},
        "gradient_checkpointing": config.activation_checkpointing,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "vllm_max_model_length": config.max_length,
    }
    adapter: Any = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
    adapter |= {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    trainer = GRPOTrainer(
        model=config.model,
        reward_funcs=reward,
        args=GRPOConfig(**settings | options),
        train_dataset=Dataset.from_dict({"prompt": prompts, "index": list(range(len(rows)))}),
        callbacks=[Log()],
        peft_config=LoraConfig(**adapter) if config.lora_rank else None,
    )
    if onednn:  # no setting of TRL's; it shows how much of the ratio is the matrix library
        from runtime import cpu_kernels

        cpu_kernels.patch_linear_layers(trainer.model)
    trainer.train()
    trainer.save_model(str(out / "model"))


if __name__ == "__main__":
    main()
