"""The three values of --method. Each encodes the rows, loads its models, trains and evaluates."""

import contextlib
import functools
import hashlib
import json
import math
import statistics
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dpo
import packing
from demos import fine_tuning
from demos.dpo.adapters import INITIAL_ADAPTER_NAME, InitialModel
from demos.dpo.dataset import Dataset
from demos.dpo.models import load_classifier, load_policy
from demos.dpo.options import Options
from demos.fine_tuning import TrainingStage
from dpo import Pair
from runtime import lora, models, offline_generation, reporting, reward_model, storage
from runtime.data_loading import Row
from runtime.lora_engines import AdapterEngine
from runtime.lora_flags import ADAPTER_CONFIG_NAME
from runtime.resumable import ResumableRun
from runtime.reward_pool import RewardPool, compute_rewards, open_reward_pool
from runtime.user_functions import UserFunction

REWARD_MODEL_NAME = "reward_model"


def filter_pair(pair: Pair, max_length: int) -> Pair | None:
    fits = max(len(pair.chosen), len(pair.rejected)) <= max_length
    return pair if fits and pair.chosen != pair.rejected else None


def measure_agreement(name: str, rewards: Tensor) -> Row:
    """How well (N, 2) rewards agree with held-out pairs. A tie counts as half right, NaN as 0."""
    if not len(rewards):
        return {"": name, "held-out loss": "no rows"}
    chosen, rejected = rewards.T
    return {
        "": name,
        "held-out loss": dpo.bradley_terry_loss(chosen, rejected).item(),
        "held-out accuracy": ((chosen > rejected) + 0.5 * (chosen == rejected)).mean().item(),
    }


def record_reward_code(run: ResumableRun) -> None:
    """A reward that raised may be corrected before --resume. That goes into changes.jsonl."""
    path, code_path = (
        run.directory / "reward_code.json",
        Path(run.options.reward.rpartition(":")[0]),
    )
    digest = {"reward_code": hashlib.sha256(code_path.read_bytes()).hexdigest()[:16]}
    if path.exists():
        stored_digest = json.loads(path.read_text())
        storage.record_changes(run.directory, stored_digest, digest, run.checkpoint["step"])
    storage.write_json_atomically(path, digest)


class DpoMethod:
    def __init__(self, options: Options, dataset: Dataset, initial: InitialModel) -> None:
        self.options, self.dataset = options, dataset
        self.source, self.hub_origin = initial.name, initial.hub_origin
        if models.wraps_language_model(models.load_stored_config(self.source)):
            self.hub_origin = None  # the adapter will fit only the language model, initial_model/
        self.config = models.load_config(self.source)
        with reporting.prefix_errors("--model"):
            self.tokenizer = models.load_tokenizer(initial.tokenizer_name or self.source)
        self.exit_if_stopped: Callable[[], None] = lambda: None
        self.exit_stack = contextlib.ExitStack()  # the caller closes it
        self.model, self.scorer = self.load_inputs()
        if initial.adapter_directory:
            lora.load_adapter(lora.get_adapter_weights(self.model), initial.adapter_directory)

    def load_inputs(self) -> tuple[Any, dpo.Scorer]:
        """The rows are encoded first, so that a bad one is refused before the weights load."""
        models.validate_model(self.config)
        max_length = min(self.options.max_tokens, packing.get_max_length(self.config))

        def encode(row: Row) -> Pair | None:
            parts = row["prompt"], row["chosen"], row["rejected"]
            return filter_pair(dpo.encode_parts(parts, row, self.tokenizer), max_length)

        self.train_items, self.held_out_items = self.dataset.encode_rows(encode)
        return load_policy(self.source, self.options.device, self.options)

    def store_inputs(self, run: ResumableRun) -> None:
        directory = run.directory / fine_tuning.INITIAL_MODEL_NAME
        weights = self.model.state_dict()
        if self.options.lora_rank:  # first, since a resumed run looks for it beside `directory`
            weights, adapter_directory = (
                lora.get_base_weights(self.model),
                run.directory / INITIAL_ADAPTER_NAME,
            )
            origin = self.hub_origin or {"base_model_name_or_path": str(directory)}
            fine_tuning.store_model_once(
                functools.partial(self.save_adapter, origin), adapter_directory
            )
        save = functools.partial(self.save_model, weights)
        self.source = fine_tuning.store_model_once(save, directory)
        storage.write_records(run.directory / "held_out.jsonl", self.dataset.held_out)

    def save_model(self, weights: dict[str, Tensor], directory: Path) -> None:
        models.save_model(self.source, weights, self.tokenizer, directory)

    def save_adapter(self, origin: dict[str, Any], directory: Path) -> None:
        lora.export_adapter(self.model, lora.get_adapter_weights(self.model), origin, directory)
        self.tokenizer.save_pretrained(directory)

    def export_results(self, output_directory: Path) -> None:
        """Write model/, which with --lora-rank is adapter/ merged into the base in float32."""
        model, adapter_directory = self.model, output_directory / "adapter"
        if self.options.lora_rank:
            initial = json.loads(
                (output_directory / INITIAL_ADAPTER_NAME / ADAPTER_CONFIG_NAME).read_text()
            )
            origin = {name: initial[name] for name in ("base_model_name_or_path", "revision")}
            fine_tuning.export_model(
                functools.partial(self.save_adapter, origin), adapter_directory
            )
            base = type(model).from_pretrained(self.source, dtype=torch.float32)
            model = lora.merge_adapter(base, adapter_directory)
        save = functools.partial(self.save_model, model.state_dict())
        fine_tuning.export_model(save, output_directory / "model")

    def load_weights(self, output_directory: Path) -> None:
        if self.options.lora_rank:
            lora.load_adapter(lora.get_adapter_weights(self.model), output_directory / "adapter")
        else:
            model = type(self.model).from_pretrained(
                output_directory / "model", dtype=torch.float32
            )
            self.model.load_state_dict(model.state_dict())

    def count_steps(self) -> int | None:
        return self.options.epochs * math.ceil(len(self.train_items) / self.options.batch_size)

    def score(self, pairs: list[Pair]) -> Tensor:
        if not torch.is_grad_enabled():  # a pass over all pairs, which takes as long as many steps
            self.exit_if_stopped()
        return self.scorer(pairs)

    def train(self, stage: TrainingStage) -> None:
        hooks = stage.log, stage.state, stage.checkpoint
        dpo.train_dpo(self.model, self.score, self.train_items, self.options, *hooks)

    def evaluate(self) -> Any:
        return dpo.score_pairs(self.score, self.held_out_items, self.options)

    def tabulate(self, before: Any, after: Any) -> list[Row]:
        """`before` and `after` are results of `evaluate`."""
        rewards = {"reference": 0 * before, "DPO": self.options.beta * (after - before)}
        table = [measure_agreement(*item) for item in rewards.items()]
        for row, logps in zip(table, (before, after), strict=True):
            if len(logps):  # DPO can lower both, which moves the mass outside the data
                row["log p(chosen)"], row["log p(rejected)"] = logps.mean(0).tolist()
        return table


class RewardMethod(DpoMethod):
    def load_inputs(self) -> tuple[Any, dpo.Scorer]:
        tokenizer = self.tokenizer
        if isinstance(self.dataset.train[0]["prompt"], str):
            tokenizer.chat_template = None  # it learns from plain text, so it must be given that
        max_length = reward_model.get_max_input_length(self.config, tokenizer)

        def encode(row: Row) -> Pair | None:
            chosen, rejected = (
                reward_model.encode_conversation(tokenizer, row["prompt"], row[name])
                for name in ("chosen", "rejected")
            )
            return filter_pair(Pair(chosen, rejected, 0), min(self.options.max_tokens, max_length))

        self.train_items, self.held_out_items = self.dataset.encode_rows(encode)
        return load_classifier(self.source, tokenizer, self.options.device, self.options)

    def store_inputs(self, run: ResumableRun) -> None:
        super().store_inputs(run)
        prompts = {str(row["prompt"]): {"prompt": row["prompt"]} for row in self.dataset.train}
        storage.write_records(run.directory / "prompts.jsonl", prompts.values())  # for PPO

    def save_model(self, weights: dict[str, Tensor], directory: Path) -> None:
        self.model.save_pretrained(directory, state_dict=dict(weights))
        self.tokenizer.save_pretrained(directory)

    def train(self, stage: TrainingStage) -> None:
        hooks = stage.log, stage.state, stage.checkpoint
        dpo.train_reward_model(self.model, self.score, self.train_items, self.options, *hooks)

    def tabulate(self, before: Any, after: Any) -> list[Row]:
        rewards = {"before training": before, "reward model": after}
        return [measure_agreement(*item) for item in rewards.items()]


class IterativeMethod(DpoMethod):
    """Its items are (row, prompt ids)."""

    def load_inputs(self) -> tuple[Any, dpo.Scorer]:
        options = self.options
        if options.reward:
            self.reward = UserFunction("--reward", options.reward)
        else:
            name = fine_tuning.find_stored_model(options, REWARD_MODEL_NAME) or options.reward_model
            reward_model.validate_reward_model(str(name), options.max_new_tokens)
            dtype = torch.bfloat16 if options.gpus else torch.float32
            self.reward_model = reward_model.RewardModel(str(name), options.device, dtype)
        self.generator = offline_generation.Generator(
            self.source, device=options.device, context=options.max_tokens
        )
        self.engine: Any = self.generator.engine
        (self.random_generator,) = self.generator.list_random_generators()
        if options.lora_rank:
            self.engine = AdapterEngine(self.engine, options)

        def encode(row: Row) -> tuple[Row, list[int]] | None:
            ids = dpo.encode_content(row["prompt"], row, self.tokenizer, is_prompt=True)
            fits = len(ids) + options.max_new_tokens <= self.generator.context
            return (row, ids) if fits else None

        self.train_items, self.held_out_items = self.dataset.encode_rows(encode)
        return load_policy(self.source, options.device, options)

    def store_inputs(self, run: ResumableRun) -> None:
        def save_reward_model(directory: Path) -> None:
            self.reward_model.model.save_pretrained(directory)
            self.reward_model.tokenizer.save_pretrained(directory)

        super().store_inputs(run)
        if self.options.reward_model:
            fine_tuning.store_model_once(save_reward_model, run.directory / REWARD_MODEL_NAME)
        else:
            record_reward_code(run)

    def count_steps(self) -> int | None:
        return None  # a prompt whose rewards are all equal gives no pair

    def sample_groups(self, items: list[Any], seed_name: str) -> list[list[list[int]]]:
        """The seed depends on no earlier call, so that a resumed run samples the same tokens."""
        size = self.options.samples_per_prompt
        self.random_generator.manual_seed(zlib.crc32(f"{self.options.seed} {seed_name}".encode()))
        is_adapter = self.options.lora_rank > 0
        weights = lora.get_adapter_weights(self.model) if is_adapter else self.model.state_dict()
        self.engine.load_weights(weights, self.engine.version + 1)
        prompts = [ids for _, ids in items for _ in range(size)]
        samples = self.generator(
            prompts, self.options.max_new_tokens, on_step=lambda _: self.exit_if_stopped()
        )
        tokens = [sample.tokens for sample in samples]
        return [tokens[i : i + size] for i in range(0, len(tokens), size)]

    @functools.cached_property
    def reward_pool(self) -> RewardPool:
        return self.exit_stack.enter_context(open_reward_pool(self.reward))

    def score_groups(self, items: list[Any], groups: list[list[list[int]]]) -> list[list[float]]:
        size = self.options.samples_per_prompt
        rows = [row for row, _ in items for _ in range(size)]
        texts = [self.generator.decode_completion(tokens) for group in groups for tokens in group]
        if self.options.reward:
            rewards = compute_rewards(self.reward_pool, rows, texts)
        else:
            prompts = [row["prompt"] for row in rows]
            sequences = list(map(self.reward_model.encode_completion, prompts, texts))
            rewards = self.reward_model.score_sequences(sequences)
        return [rewards[i : i + size] for i in range(0, len(rewards), size)]

    def train(self, stage: TrainingStage) -> None:
        items = self.train_items
        dpo.iterative_dpo(
            self.model, self.score, [ids for _, ids in items],
            lambda: self.sample_groups(items, f"step {stage.step}"),
            lambda groups: self.score_groups(items, groups),
            self.options.rounds, self.options, stage.log, stage.state, stage.checkpoint,
        )  # fmt: skip

    def evaluate(self) -> Any:
        is_first_call = self.engine.version == 0
        groups = self.sample_groups(self.held_out_items, "held-out")
        if is_first_call and groups:  # so that a broken reward fails before a round is sampled
            self.score_groups(self.held_out_items[:8], groups[:8])
        return groups

    def tabulate(self, before: Any, after: Any) -> list[Row]:
        """Both are scored in one call: by the same reward, with the same value for a timeout."""
        names = "reference", "iterative DPO"
        if not before:
            return [{"": name, "held-out reward": "no rows"} for name in names]
        rewards = self.score_groups(2 * self.held_out_items, before + after)
        halves = rewards[: len(before)], rewards[len(before) :]
        return [
            {"": name, "held-out reward": statistics.fmean(map(statistics.fmean, groups))}
            for name, groups in zip(names, halves, strict=True)
        ]


METHODS = {"dpo": DpoMethod, "reward": RewardMethod, "iterative": IterativeMethod}
