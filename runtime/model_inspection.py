"""The preflight checks that need transformers: the model's probe, context and prompt lengths.

The launcher runs this in a short-lived process, so that it never holds transformers in memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from runtime.config import Config
from runtime.data_loading import Row
from runtime.inputs import ModelSource
from runtime.model_paths import ModelPaths, choose_paths
from runtime.placement import ModelSize
from runtime.prompts import encode_prompt
from runtime.tasks import Task


def fit_context(config: Config, max_length: int) -> Config:
    """Lower `max_prompt_tokens` until a prompt and a full completion fit in `max_length`."""
    if config.max_new_tokens >= max_length:
        raise ValueError(
            f"--max-new-tokens is {config.max_new_tokens}, but --model {config.model} is limited "
            f"to {max_length} tokens with the prompt"
        )
    max_prompt_tokens = min(config.max_prompt_tokens, max_length - config.max_new_tokens)
    return config.update(max_prompt_tokens=max_prompt_tokens)


@dataclass
class RowSubset:
    """The rows that `check_prompts` needs. A whole split may be too large to send to a process."""

    name: str
    row_count: int
    strided_rows: list[Row]
    first_rows: list[Row]


def select_row_subsets(config: Config, task: Task) -> list[RowSubset]:
    splits = {"training": task.train if config.steps else [], "held-out": task.held_out}
    splits |= {"validation": task.validation} if task.validation else {}
    return [
        RowSubset(name, len(rows), rows[:: max(1, len(rows) // 500)], rows[:10_000])
        for name, rows in splits.items()
    ]


def check_prompts(
    config: Config, subsets: list[RowSubset], encode_row: Callable[[Row], list[int]]
) -> str:
    """Check the prompt lengths of `subsets`, and describe the data. Rollout checks every row."""

    def is_within_limit(row: Row) -> bool:
        try:
            return len(encode_row(row)) <= config.max_prompt_tokens
        except Exception as error:  # a template can raise anything
            raise ValueError(f"--data: cannot encode {row['prompt']!r:.60}: {error}") from None

    descriptions = []
    for subset in subsets:
        rows = subset.strided_rows
        too_long_count = sum(not is_within_limit(row) for row in rows)
        if (
            rows
            and too_long_count == len(rows)
            and not any(map(is_within_limit, subset.first_rows))
        ):
            raise ValueError(
                f"no {subset.name} prompt of the first {len(subset.first_rows):,} fits in "
                f"{config.max_prompt_tokens} tokens, which is --max-prompt-tokens or the model's "
                "context length minus --max-new-tokens"
            )
        amount = (
            f"about {too_long_count / len(rows):.1%}"
            if len(rows) < subset.row_count
            else too_long_count
        )
        skip_note = (
            f" ({amount} over {config.max_prompt_tokens} tokens, to be skipped)"
            if too_long_count
            else ""
        )
        descriptions.append(f"{subset.row_count:,} {subset.name} rows{skip_note}")
    return ", ".join(descriptions)


@dataclass
class ModelInspection:
    config: Config  # with --max-prompt-tokens lowered to fit the model's context length
    template: dict[str, Any]  # the state dict, with names and shapes only
    adapter_template: dict[str, Any]  # the same for the adapter, or empty
    size: ModelSize
    data_description: str
    paths: ModelPaths
    is_multimodal: bool  # then only its language model is stored, trained and exported


def inspect_model(
    config: Config, source: ModelSource, row_subsets: list[RowSubset], instruction: str
) -> ModelInspection:
    import torch

    import packing
    from runtime import lora, models

    model_directory = source.directory
    model_config = models.load_config(model_directory)
    tokenizer = models.load_tokenizer(source.tokenizer_directory)
    model_config.name_or_path = config.model  # for error messages
    models.validate_model(model_config)
    if config.tensor_parallel_size > 1:
        from runtime.weight_shards import validate_tensor_parallel_size

        validate_tensor_parallel_size(config.tensor_parallel_size, model_config)
    config = fit_context(config, packing.get_max_length(model_config))
    if config.steps:
        from runtime.trainer_setup import check_loss

        check_loss(config)
    reward_parameter_count = 0
    if config.reward_model:
        from runtime import reward_model

        reward_parameter_count = reward_model.validate_reward_model(
            config.reward_model, config.max_new_tokens
        )
    encode_row: Any = functools.partial(encode_prompt, tokenizer=tokenizer, config=config)
    if config.tools:
        from runtime.tools import inspect_tools

        stop_tokens = models.load_stop_tokens(model_directory, tokenizer)
        encode_row = inspect_tools(config, tokenizer, stop_tokens).encode_prompt
    description = check_prompts(
        config, row_subsets, lambda row: encode_row(row, instruction=instruction)
    )
    model = models.build_meta_model(model_config)
    paths = choose_paths(model, config.max_length, config.steps > 0, not config.uses_vllm)
    if config.critic and paths.packing_mismatch:
        raise ValueError(
            f"--critic needs packing, which {paths.packing_mismatch} on --model {config.model}"
        )
    template = model.state_dict(keep_vars=True)
    parameter_count = sum(tensor.numel() for tensor in set(template.values()))
    size = ModelSize.from_config(model_config, parameter_count, reward_parameter_count)
    size = replace(size, is_packed=not paths.packing_mismatch)
    adapter_template = {}
    if config.lora_rank:
        directory = source.adapter and source.is_adapter_continued and source.adapter.directory
        weights = lora.read_initial_weights(model, config, directory or None)
        adapter_template = {name: weight.to("meta") for name, weight in weights.items()}
        size = replace(size, adapter_parameter_count=sum(map(torch.numel, weights.values())))
    is_multimodal = models.wraps_language_model(models.load_stored_config(model_directory))
    return ModelInspection(
        config, template, adapter_template, size, description, paths, is_multimodal
    )
