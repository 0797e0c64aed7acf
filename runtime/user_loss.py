"""Run the function that --loss FILE.py:FUNCTION names, so that its errors cannot hang a rank."""

import inspect
import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.json_collectives import broadcast_json, gather_json
from trainer import PPOConfig, SampleGroups, Trainer, compute_policy_loss


def describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)} on {value.device}"
    return type(value).__name__


class UserLoss:
    """Adapts `function` to the trainer's `loss_function`. docs/algorithms.md has its signature.

    A rank that raised would leave the others waiting in FSDP's collectives. So after an exception
    the loss is NaN instead, which makes every rank skip the optimizer step.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        self.error: str | None = None  # the traceback of the first exception

    def __call__(self, logp: Tensor, *tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.error:
            try:
                return self.compute_losses(logp, *tensors, **options)
            except (Exception, SystemExit):
                self.error = traceback.format_exc()
        return logp * math.nan, torch.zeros_like(logp, dtype=torch.bool)

    def compute_losses(self, *tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Call the function and its backward pass, and raise if the trainer could not use it."""
        logp = tensors[0].clone()
        copies = [tensor.clone() for tensor in (logp, *tensors[1:])]  # it may work in place
        output = self.function(*copies, **self.select_keywords(**options))
        if not isinstance(output, tuple):
            output = output, compute_policy_loss(*tensors, **options)[1]
        losses, is_clipped = output
        for found in map(describe_value, output):
            if found != describe_value(logp):
                raise ValueError(f"expected a value per token, {describe_value(logp)}, not {found}")
        torch.autograd.grad(losses.sum(), logp, retain_graph=True)  # it stops before the model
        return losses, is_clipped.bool()

    def select_keywords(
        self, config: PPOConfig, lengths: list[int], logp_ref: Tensor | None
    ) -> dict[str, Any]:
        """Return the keywords that the function names, or all if it has a ** parameter."""
        keywords = {
            "clip": config.clip,
            "clip_high": config.clip if config.clip_high is None else config.clip_high,
            "weight_cap": config.weight_cap,
            "weight_mode": config.weight_mode,
            "config": config,
            "lengths": list(lengths),
            "logp_ref": None if logp_ref is None else logp_ref.clone(),
        }
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            return keywords
        return {name: value for name, value in keywords.items() if name in self.parameters}

    def run_trial(self, config: PPOConfig) -> None:
        """Raise a one-line ValueError if the function fails on three stale sequences."""
        logp_prox, lengths = -torch.linspace(0.2, 3.0, 6), [3, 2, 1]
        logp = (logp_prox + torch.linspace(-0.1, 0.1, 6)).requires_grad_()
        advantages = torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0, 0.0])
        tensors = logp, logp_prox, logp_prox - 0.1, advantages
        logp_ref = logp_prox - 0.2 if config.kl_coef else None
        try:
            losses, _ = self.compute_losses(
                *tensors, config=config, lengths=lengths, logp_ref=logp_ref
            )
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise ValueError(f"--loss {config.loss} failed on a trial batch: {cause}") from error
        (gradient,) = torch.autograd.grad(losses.sum(), logp)
        if not (losses.isfinite().all() and gradient.isfinite().all()):
            raise ValueError(f"--loss {config.loss} is not finite on a trial batch")


class UserLossTrainer(Trainer):
    """After `step`, `loss_error` is the same on every rank: the lowest rank's error, or None."""

    loss_function: UserLoss

    def step(self, groups: SampleGroups) -> dict[str, Any]:
        self.loss_function.error = None
        metrics = super().step(groups)
        self.loss_error = self.loss_function.error
        if self.world_size > 1:
            errors = gather_json(self.loss_error, dist.group.WORLD)
            self.loss_error = broadcast_json(next(filter(None, errors), None), dist.group.WORLD)
        return metrics
