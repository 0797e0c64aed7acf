"""Build the job's trainer from its config, with packing, the CPU kernels and any critic."""

import dataclasses
import functools
from typing import Any

import torch

from packing import PackedForward, TokenSequence
from runtime import cpu_kernels, lora
from runtime.config import Config
from runtime.critic import Critic
from runtime.entropy import EntropyForward
from runtime.inputs import find_initial_adapter
from runtime.model_paths import ModelPaths, choose_paths
from runtime.models import build_meta_model, load_config, load_model
from runtime.user_functions import load_job_function, load_launch_function
from runtime.user_loss import UserLoss, UserLossTrainer
from trainer import LOSS_NAMES, PaddedForward, PPOConfig, Trainer, accumulate_gradients


def build_ppo_config(config: Config) -> PPOConfig:
    names = [field.name for field in dataclasses.fields(PPOConfig)]
    return PPOConfig(**{name: getattr(config, name) for name in names})


def load_user_loss(config: Config, load: Any = load_job_function) -> UserLoss | None:
    if config.loss in LOSS_NAMES:
        return None
    return UserLoss(load(config, "--loss", config.loss).function)


def check_loss(config: Config) -> None:
    """Raise ValueError if the user's --loss cannot be loaded, or fails on a small micro-batch."""
    if user_loss := load_user_loss(config, load_launch_function):
        user_loss.run_trial(build_ppo_config(config))


def load_trained_model(model_directory: str, config: Config, attention: str | None = None) -> Any:
    if not config.lora_rank:
        return load_model(model_directory, "auto", attention)
    model = load_model(model_directory, getattr(torch, config.dtype), attention)
    lora.add_adapter(model, config, config.seed)
    if directory := find_initial_adapter(config):
        lora.load_adapter(lora.get_adapter_weights(model), directory)
    if config.gpus and config.compile:  # or the first block would need a graph of its own
        model.enable_input_require_grads()
    return model


def build_trainer(model_directory: str, config: Config, paths: ModelPaths | None = None) -> Trainer:
    paths = paths or choose_paths(build_meta_model(load_config(model_directory)), samples=False)
    ppo_config = build_ppo_config(config)
    critic = None
    if config.critic:
        critic_model = load_trained_model(model_directory, config)
        critic = Critic(
            critic_model, ppo_config, config.device, config.critic_lr, config.value_clip,
            verify=bool(paths.packing_mismatch),
        )  # fmt: skip
    model = load_trained_model(model_directory, config, paths.attention)
    packed_class = EntropyForward if config.entropy_coef else PackedForward
    forward_class: Any = functools.partial(packed_class, verify=False)
    forward_class = PaddedForward if paths.packing_mismatch else forward_class
    arguments = model, ppo_config, config.device, forward_class, critic
    user_loss = load_user_loss(config)
    trainer = UserLossTrainer(*arguments, user_loss) if user_loss else Trainer(*arguments)
    trainer.publishes_frozen_weights = not config.lora_rank
    if cpu_kernels.supports_onednn(config.device, getattr(torch, config.dtype)):
        for network in list_networks(trainer):
            cpu_kernels.patch_for_training(network)
    return trainer


def list_networks(trainer: Trainer) -> list[Any]:
    return [trainer.actor, trainer.critic.network] if trainer.critic else [trainer.actor]


def run_trial_micro_batch(trainer: Trainer, token_count: int, max_length: int) -> None:
    """Allocate Adam's state and run the largest micro-batch, without changing any weight.

    Compilation and an out-of-memory error then occur at launch, not at a later step.
    """
    trainer.get_state()
    id_tensors = torch.randint(trainer.model.config.vocab_size, (token_count,)).split(max_length)
    micro_batch: Any = [TokenSequence(x.tolist(), torch.arange(len(x)), x) for x in id_tensors]
    for network in list_networks(trainer):
        has_entropy = trainer.config.entropy_coef and network is trainer.actor
        options = {"with_entropy": True} if has_entropy else {}
        # Twice, because the second pass also holds the gradients of the first.
        for sequences in accumulate_gradients(network, [micro_batch] * 2, trainer.config):
            network.forward_sequences(sequences, **options).mean().backward()
        network.zero_grad()
