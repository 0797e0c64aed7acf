"""AReaL: asynchronous PPO for language models (arXiv 2505.24298).

Synchronous RL alternates between generation and training, and both wait for the longest completion.
Here the two loops below run concurrently in separate processes. Samples then come from older
weights, so channel.py limits how far generation runs ahead, and trainer.py corrects the loss.

    python async_ppo.py             a small model learns arithmetic on the CPU
    python async_ppo.py --gpus 8    AReaL's GSM8K recipe

docs/tutorial.md builds both loops up from REINFORCE, and docs/design.md defines the terms.
"""

from __future__ import annotations

import asyncio
import sys
from typing import TYPE_CHECKING

from runtime.config import Config
from runtime.launcher import run_job
from runtime.python_api import run_training as run_training  # the same job, for a script

if TYPE_CHECKING:  # so that --help and the reward processes do not import torch
    from channel import RolloutChannel, TrainerChannel
    from rollout import Rollout
    from runtime.evaluation import Evaluator
    from runtime.monitor import Monitor
    from runtime.tasks import Task
    from trainer import Trainer


async def run_rollout_loop(
    config: Config, channel: RolloutChannel, rollout: Rollout, task: Task, evaluator: Evaluator
) -> None:
    """Generate groups with the newest weights. One process per engine runs this until killed."""

    async def produce_group(group_index: int) -> None:
        row = task.get_row(group_index)
        group = await rollout.group(row, config.samples_per_prompt, config.temperature)
        await channel.put_group(group_index, task.shape_rewards(group))

    async with asyncio.TaskGroup() as task_group:
        while True:
            if channel.has_weight_update and not evaluator.is_running:
                with channel.read_weights() as update:
                    rollout.engine.load_weights(update.tensors, update.version)  # preempts requests
                await channel.put_weight_check(rollout.engine.read_weights())
                evaluator.start_evaluation_if_due(task_group, update.version)

            while (group_index := channel.acquire_slot()) is not None:  # Eq. 3
                task_group.create_task(produce_group(group_index))

            channel.set_idle(not rollout.pending_requests)
            await rollout.step()  # one more token for every running request


def run_training_loop(
    config: Config, channel: TrainerChannel, trainer: Trainer, monitor: Monitor
) -> None:
    """Train on the oldest finished groups. Every trainer rank runs this until the last step."""
    channel.publish_weights(trainer.weights(), trainer.version)
    while batch := channel.get_batch(config.prompts_per_step, on_message=monitor.handle_message):
        metrics = trainer.step([group.samples for group in batch])  # Eq. 5
        monitor.check_step(metrics)
        channel.publish_weights(trainer.weights(), trainer.version)
        monitor.log_step(batch, metrics)
        monitor.save_if_due()


def main() -> None:
    sys.exit(run_job(run_rollout_loop, run_training_loop))


if __name__ == "__main__":
    main()
