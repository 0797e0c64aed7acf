"""Build the job's rollout from its config, with its prompts, rewards and workflow."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from runtime import processes
from runtime.config import Config
from runtime.data_loading import Row
from runtime.prompts import build_messages, encode_prompt
from runtime.reward_functions import NO_REWARD_PARTS
from runtime.reward_pool import RewardPool
from runtime.tasks import Task
from runtime.tool_functions import load_tools
from runtime.tool_pool import ToolPool
from runtime.user_functions import load_reward

if TYPE_CHECKING:
    from rollout import Engine, Rollout


@contextlib.contextmanager
def open_rollout(
    config: Config,
    task: Task,
    model_directory: str,
    reward_worker_count: int,
    build_engine: Callable[[], "Engine"],
) -> Iterator["Rollout"]:
    with contextlib.ExitStack() as stack:
        pool, reward = None, load_task_reward(config, task)
        if reward:  # started first, so that its processes start while this one imports torch
            pool = RewardPool(reward, reward_worker_count, config.reward_timeout)
            stack.enter_context(pool)
        if config.tools:
            tool_pool = ToolPool(load_tools(config)[0], config)
            stack.enter_context(tool_pool)
        with processes.disable_gc():
            from rollout import Rollout
            from runtime import models
            from runtime.workflows import JobWorkflow

        tokenizer = models.load_tokenizer(model_directory)
        workflow = JobWorkflow(task, reward_worker_count, reward)
        rollout = Rollout(
            engine=build_engine(),
            tokenizer=tokenizer,
            encode=lambda row: encode_prompt(row, tokenizer, config, task.instruction),
            reward=build_reward(config, task, pool),
            stop_tokens=models.load_stop_tokens(model_directory, tokenizer),
            vocab_size=models.load_config(model_directory).vocab_size,
            max_prompt_tokens=config.max_prompt_tokens,
            max_new_tokens=config.max_new_tokens,
            workflow=workflow,
        )
        if config.tools:
            from runtime.tools import ToolWorkflow, build_tool_format

            tool_format = build_tool_format(tool_pool.tools, config, tokenizer, rollout.stop_tokens)
            rollout.encode = lambda row: tool_format.encode_prompt(row, task.instruction)
            workflow.workflow = ToolWorkflow(task, tool_format, tool_pool)
        yield rollout


def load_task_reward(config: Config, task: Task) -> Callable[[str, Row], Any] | None:
    """--reward is loaded again, since `task` may be older than the run's stored copy."""
    if not config.reward:
        return task.reward
    reward = load_reward(config)
    if reward.has_form("trl"):
        reward.columns.update(*task.train, *task.held_out, *task.validation)
        reward.train_row_count = len(task.train)
    return reward


def build_reward(
    config: Config, task: Task, pool: RewardPool | None
) -> Callable[[str, Row], Awaitable[dict[str, float]]]:
    if pool and not config.reward_model:
        return pool
    import torch

    from runtime.reward_model import RewardModel

    model = RewardModel(str(config.reward_model), config.device, getattr(torch, config.dtype))

    async def compute_reward(completion: str, row: Row) -> dict[str, float]:
        score = await model(build_messages(row, config, task.instruction), str(completion))
        parts = await pool(completion, row) if pool else {}
        parts = {} if parts == NO_REWARD_PARTS else parts
        names = ["model", "score"] if "score" in parts else ["model"]
        return parts | {name: parts.get(name, 0) + score for name in names}

    return compute_reward
