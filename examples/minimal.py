"""Asynchronous RL in one page: two processes, a queue and a staleness counter.

A tiny, untrained transformer learns to count. Given the number 17, it should write 18 19 0 1 2 and
so on. Only the core files are used: channel.py, rollout.py and trainer.py.

    python -m examples.minimal
    python -m examples.minimal --staleness 0    synchronous RL

docs/tutorial.md explains it step by step.
"""

import asyncio
import itertools
import random
import statistics
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
import tyro
from transformers import LlamaConfig, LlamaForCausalLM

from channel import Channel, RolloutChannel, SharedMemoryTransport, StalenessManager, TrainerChannel
from rollout import Context, Group, Rollout, Row, Sample, TransformersEngine
from trainer import PPOConfig, Trainer

VOCAB_SIZE = 20  # a token is a number, and 0 follows 19
BATCH_SIZE, GROUP_SIZE = 8, 8  # prompts per step, and completions per prompt


@dataclass(frozen=True)
class Options:
    staleness: int = 1
    """How many batches generation may run ahead of training."""
    interrupt: bool = True
    """Load new weights in the middle of completions, instead of waiting for all of them to end."""
    steps: int = 80
    seed: int = 0


@dataclass
class Step:
    """One training step, for the tutorial's pictures."""

    batch: list[Group]
    start_time: float
    end_time: float


# ---- The task ----


def compute_reward(ids: list[int]) -> float:
    """Return the fraction of tokens that are one more than the token before."""
    return statistics.fmean(b == (a + 1) % VOCAB_SIZE for a, b in itertools.pairwise(ids))


async def count_and_score(row: Row, context: Context) -> list[Sample]:
    requests = [context.generate(context.prompt, row["length"]) for _ in range(context.samples)]
    samples = await asyncio.gather(*requests)
    for sample in samples:
        sample.reward = compute_reward(sample.ids)
    return samples


def make_row(group_index: int) -> Row:
    """As in real tasks, most completions are short and a few are long."""
    rng = random.Random(group_index)
    return {"start": rng.randrange(VOCAB_SIZE), "length": rng.choice([4, 4, 4, 4, 8, 8, 8, 24])}


def build_model(seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"vocab_size": VOCAB_SIZE}))


# ---- The rollout process ----


async def run_rollout_loop(channel: RolloutChannel, rollout: Rollout, interrupt: bool) -> None:
    async def produce_group(group_index: int) -> None:
        group = await rollout.group(make_row(group_index), GROUP_SIZE, temperature=1.0)
        await channel.put_group(group_index, group)

    async with asyncio.TaskGroup() as task_group:
        while True:
            if channel.has_weight_update and (interrupt or not channel.running_group_count):
                with channel.read_weights() as update:
                    rollout.engine.load_weights(update.tensors, update.version)
            while (group_index := channel.acquire_slot()) is not None:  # Eq. 3
                task_group.create_task(produce_group(group_index))
            await rollout.step()  # one more token for every running completion


def run_rollout_process(shared: Channel, options: Options) -> None:
    torch.set_num_threads(1)
    rollout = Rollout(
        TransformersEngine(build_model(options.seed), options.seed),
        tokenizer=None,  # the task is on token ids, and its workflow computes the reward
        reward=None,  # type: ignore[arg-type]
        encode=lambda row: [row["start"]],
        workflow=count_and_score,
        stop_tokens=frozenset(),
        vocab_size=VOCAB_SIZE,
    )
    asyncio.run(run_rollout_loop(RolloutChannel(shared, 0), rollout, options.interrupt))


# ---- The trainer process ----


def raise_if_failed(message: Any) -> None:
    """A group whose workflow raised is dropped, so its error would otherwise go unseen."""
    if message.group.error:
        raise RuntimeError(message.group.error)


def run_training_loop(channel: TrainerChannel, trainer: Trainer) -> list[Step]:
    history = []
    channel.publish_weights(trainer.weights(), trainer.version)
    while batch := channel.get_batch(BATCH_SIZE, on_message=raise_if_failed):
        start_time, samples = time.monotonic(), [s for group in batch for s in group.samples]
        max_age = trainer.version - min(sample.versions[0] for sample in samples)
        trainer.step([group.samples for group in batch])  # Eq. 5
        channel.publish_weights(trainer.weights(), trainer.version)
        history.append(Step(batch, start_time, time.monotonic()))
        if trainer.version % 10 == 0:
            reward = statistics.fmean(sample.reward for sample in samples)
            print(f"step {trainer.version}  reward {reward:.2f}  max age {max_age}", flush=True)
    return history


def run_training(options: Options) -> list[Step]:
    if options.staleness < 0 or options.steps < 1:
        raise ValueError(f"expected staleness >= 0 and steps >= 1, got {options}")
    torch.set_num_threads(1)
    model = build_model(options.seed)
    trainer = Trainer(model, PPOConfig(lr=1.5e-3, minibatches=4, micro_batch_tokens=2048))
    transport = SharedMemoryTransport(model.state_dict(keep_vars=True), torch.float32, 1)
    slots = StalenessManager(transport, BATCH_SIZE, options.staleness, options.steps)
    shared = Channel(transport, slots, engine_count=1)
    context = torch.multiprocessing.get_context("spawn")
    process = context.Process(target=run_rollout_process, args=(shared, options), daemon=True)
    process.start()

    def stop_after_exit() -> None:  # or the trainer would wait for a batch indefinitely
        process.join()
        shared.request_stop()

    watcher = threading.Thread(target=stop_after_exit)
    watcher.start()
    try:
        history = run_training_loop(TrainerChannel(shared), trainer)
    finally:
        process.kill()
        watcher.join()
    if len(history) < options.steps:
        raise RuntimeError(f"the rollout process exited after step {len(history)}")
    return history


if __name__ == "__main__":
    run_training(tyro.cli(Options))
