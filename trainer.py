"""Turn scored samples into new weights: AReaL's decoupled PPO (arXiv 2505.24298), on FSDP2.

Samples come from older weights than the ones being trained. Plain PPO clips around the policy that
sampled them, which pulls the model back towards it. The decoupled loss clips around the policy at
the start of the step, and corrects for staleness with an importance weight.

As in the paper there is no critic and no reference model by default. The cap on the importance
weight, the separate upper clip and normalization by group come from the authors' code.
docs/trainer.md uses this file alone, and docs/algorithms.md has the other losses.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, get_args, get_origin

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

LOSS_NAMES = ("decoupled", "naive", "gspo", "rloo", "cispo")
# Every other number in PPOConfig must be from 0 to 1e9.
MIN_VALUES = {"temperature": 0.01} | dict.fromkeys(["adam_eps", "max_grad_norm"], 1e-30)
MIN_VALUES |= dict.fromkeys("weight_cap minibatches micro_batch_tokens max_new_tokens".split(), 1)
MAX_VALUES = {"weight_cap": math.inf, "max_grad_norm": math.inf}
MAX_VALUES |= dict.fromkeys(["clip", "gamma", "gae_lambda", "reference_ema"], 1)


@dataclass(frozen=True)
class PPOConfig:
    temperature: float = 1.0  # that the samples were generated at
    loss: str = "decoupled"  # naive clips around the behavior policy
    loss_reduction: Literal["token", "sequence", "constant"] = "token"
    max_new_tokens: int = 48  # the constant of that reduction
    clip: float = 0.2
    clip_high: float | None = None  # None is `clip`
    weight_cap: float = 5.0  # on the importance weight
    weight_mode: Literal["mask", "truncate"] = "mask"  # a larger weight becomes 0, or the cap
    entropy_coef: float = 0.0
    normalise: Literal["group", "batch", "both", "none"] = "group"
    group_advantage: Literal["grpo", "dr-grpo", "rloo"] = "grpo"
    minibatches: int = 1  # optimizer steps per call of Trainer.step
    lr: float = 2e-5
    warmup_steps: int = 0
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    steps: int = 40  # after which a decaying learning rate is 0
    adam_betas: tuple[float, float] = (0.9, 0.999)
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    micro_batch_tokens: int = 256  # per forward pass on each rank; it does not change the gradient
    activation_checkpointing: bool = False
    reshard_each_pass: bool = False  # gather and reduce per micro-batch, to save memory
    compile: bool = True  # on GPUs, if the forward class supports it
    dtype: Literal["float32", "bfloat16"] = "float32"  # master weights are always float32
    gamma: float = 1.0  # the discount per token
    gae_lambda: float = 1.0  # only below 1 with a critic
    kl_coef: float = 0.0
    kl_mode: Literal["reward", "loss"] = "reward"  # where the KL term is applied
    reference_ema: float = 0.0  # the policy's weight in the reference's moving average

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices = getattr(self, setting.name), get_args(setting.type)
            low, high = MIN_VALUES.get(setting.name, 0), MAX_VALUES.get(setting.name, 1e9)
            flag = "--" + setting.name.replace("_", "-")
            if get_origin(setting.type) is Literal and value not in choices:
                raise ValueError(f"{flag} must be in {choices}, not {value!r}")
            if setting.type is int and not hasattr(value, "__index__"):
                raise ValueError(f"{flag} must be an integer, not {value!r}")
            if isinstance(value, int | float) and not low <= value <= high:
                valid_range = f"from {low} to {high}" if high < 1e9 else f"at least {low}"
                raise ValueError(f"{flag} must be {valid_range}, not {value}")
        if self.loss not in LOSS_NAMES and ".py:" not in str(self.loss):
            raise ValueError(f"--loss must be in {LOSS_NAMES} or FILE.py:FUNCTION, not {self.loss}")
        if len(self.adam_betas) != 2 or not all(0 <= beta < 1 for beta in self.adam_betas):
            raise ValueError("--adam-betas must each be at least 0 and less than 1")
        if self.reference_ema and not self.kl_coef:
            raise ValueError("--reference-ema does nothing without --kl-coef")


class Sample(Protocol):
    """The lists after `prompt` have one entry per completion token."""

    prompt: list[int]
    tokens: list[int]
    logps: list[float]  # as sampled
    versions: list[int]  # of the weights that sampled each token
    mask: list[bool]  # True where the loss applies
    advantages: list[float] | None  # if set, used instead of the reward
    reward: float


SampleGroups = Sequence[Sequence[Sample]]  # one group per prompt

# ---- The losses and the advantages ----


def compute_weights(logp_prox: Tensor, logp_behav: Tensor, cap: float, mode: str) -> Tensor:
    """Return the importance weights, which correct for staleness."""
    weights = (logp_prox - logp_behav).detach().exp()
    return weights.masked_fill(weights > cap, 0 if mode == "mask" else cap)


def decoupled_ppo_loss(
    logp: Tensor, logp_prox: Tensor, logp_behav: Tensor, advantages: Tensor, clip: float,
    clip_high: float | None = None, weight_cap: float = math.inf, weight_mode: str = "mask",
) -> Tensor:  # fmt: skip
    """Return the loss of each token, AReaL's Eq. 5. With `logp_prox = logp_behav` it is plain PPO.

    logp         under the weights being trained; the only argument with a gradient
    logp_prox    under the weights at the start of this step: the center of the trust region
    logp_behav   under the weights that sampled the token
    """
    weight = compute_weights(logp_prox, logp_behav, weight_cap, weight_mode)
    ratio = (logp - logp_prox.detach()).exp()
    clipped = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return -weight * torch.minimum(ratio * advantages, clipped * advantages)


def pool_log_ratios(log_ratios: Tensor, use_sum: bool) -> Tensor:
    """Give each token of one sequence the mean log-ratio (GSPO), or the sum (RLOO).

    As in GSPO-token, each keeps its own gradient, to which its own importance weight applies.
    """
    mean = log_ratios.detach().mean() + (log_ratios - log_ratios.detach())
    return mean * len(log_ratios) if use_sum else mean


def compute_policy_loss(
    logp: Tensor, logp_prox: Tensor, logp_behav: Tensor, advantages: Tensor, *,
    config: PPOConfig, lengths: list[int], **unused_options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return each token's loss and whether it was clipped. `lengths` splits them into sequences."""
    if config.loss in ("gspo", "rloo"):
        parts = (logp - logp_prox).split(lengths)
        logp = logp_prox + torch.cat([pool_log_ratios(p, config.loss == "rloo") for p in parts])
    clip, clip_high = config.clip, config.clip if config.clip_high is None else config.clip_high
    ratio, cap = (logp - logp_prox).detach().exp(), (config.weight_cap, config.weight_mode)
    if config.loss == "cispo":  # the clipped ratio is a constant, so every token has a gradient
        clipped = ratio.clamp(1 - clip, 1 + clip_high)
        weight = compute_weights(logp_prox, logp_behav, *cap)
        return -weight * clipped * advantages * logp, clipped != ratio
    losses = decoupled_ppo_loss(logp, logp_prox, logp_behav, advantages, clip, clip_high, *cap)
    return losses, torch.where(advantages > 0, ratio > 1 + clip_high, ratio < 1 - clip)


def scale_losses(losses: Tensor, lengths: list[int], mean_length: float, config: Any) -> Tensor:
    """Scale `losses`, so that their mean over the minibatch's tokens is `config.loss_reduction`."""
    if config.loss_reduction == "sequence":
        return torch.cat([part * (mean_length / len(part)) for part in losses.split(lengths)])
    divisor = config.max_new_tokens if config.loss_reduction == "constant" else mean_length
    return losses * (mean_length / divisor)


def normalize_advantages(values: Tensor, divide_by_std: bool = True) -> Tensor:
    """Scale to mean 0 and deviation 1. Values that differ only by rounding give exact zeros."""
    # Dividing by a power of 2 is exact, and keeps the squares of huge rewards finite.
    scale = 2.0 ** (math.frexp(values.abs().max().item() if len(values) else 0)[1] - 1)
    values = values / scale
    if len(values) < 2 or values.std() <= 1e-6 * values.abs().max():
        return torch.zeros_like(values)
    return (values - values.mean()) / (values.std() if divide_by_std else 1 / scale)


def compute_group_advantages(rewards: Sequence[float] | Tensor, method: str) -> Tensor:
    """Subtract from each of one group's rewards the mean of all, or for rloo of the others."""
    if method not in (methods := ("grpo", "dr-grpo", "rloo")):
        raise ValueError(f"--group-advantage must be in {methods}, not {method!r}")
    values = torch.as_tensor(rewards, dtype=torch.float64)
    advantages = normalize_advantages(values, divide_by_std=method == "grpo")
    return advantages * (len(values) / max(1, len(values) - 1) if method == "rloo" else 1)


def compute_returns(rewards: Tensor, discount: float) -> Tensor:
    """Return the discounted sum of the rewards from each token to the last."""
    if discount == 1:
        return rewards.flip(0).cumsum(0).flip(0)
    sums = itertools.accumulate(rewards.flip(0).tolist(), lambda later, r: r + discount * later)
    return rewards.new_tensor(list(sums)).flip(0)


def scale_advantages(values: Tensor, config: PPOConfig) -> Tensor:
    values = normalize_advantages(values) if config.normalise in ("batch", "both") else values
    return values / max(1, values.abs().max().item() / 1e12)  # or the gradient's norm overflows


def compute_advantages(
    groups: SampleGroups, config: PPOConfig, kls: list[Tensor] | None = None,
    estimate_with_critic: Callable[[list[Tensor]], list[Tensor]] | None = None,
    scale: Callable[[Tensor, PPOConfig], Tensor] = scale_advantages,
) -> list[Tensor]:  # fmt: skip
    """Return a tensor per sample, with an entry per token in its loss mask, as `kls` has.

    With the defaults, every token's advantage is its sample's reward, normalized in its group.
    """
    samples = list(itertools.chain(*groups))
    rewards = [torch.tensor([s.reward for s in group], dtype=torch.float64) for group in groups]
    if config.normalise in ("group", "both"):
        rewards = [compute_group_advantages(values, config.group_advantage) for values in rewards]

    lengths = [sum(sample.mask) for sample in samples]
    token_rewards = [torch.zeros(length, dtype=torch.float64) for length in lengths]
    for per_token, reward in zip(token_rewards, torch.cat(rewards), strict=True):
        per_token[-1:] = reward
    penalties: Any = [-config.kl_coef * kl.double() for kl in kls] if kls else [0] * len(samples)
    if estimate_with_critic:
        advantages = estimate_with_critic(list(map(torch.add, token_rewards, penalties)))
    else:
        advantages = [compute_returns(per_token, config.gamma) for per_token in token_rewards]
    for i, sample in enumerate(samples):
        if sample.advantages is not None:
            advantages[i] = select_masked(sample, sample.advantages, torch.float64)

    values = scale(torch.cat(advantages).clamp(-1e308, 1e308), config)
    # A penalty that GAE did not include is added last, so that normalization cannot amplify it.
    for sample, per_token, penalty in zip(samples, values.split(lengths), penalties, strict=True):
        if kls and not (estimate_with_critic and sample.advantages is None):
            per_token += compute_returns(penalty, config.gamma * config.gae_lambda)
    return list(values.float().split(lengths))


def select_masked(sample: Sample, values: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(list(itertools.compress(values, sample.mask)), dtype=dtype)


# ---- The forward pass ----


@dataclass(eq=False)
class Example:
    """A sample as tensors, with one entry for each of the T tokens in its loss mask."""

    input_ids: list[int]  # all tokens but the last
    logit_indices: Tensor  # the input position that predicts each target
    target_ids: Tensor
    logp_behav: Tensor
    is_fresh: Tensor  # sampled by the version that this step starts from
    is_dummy: bool = False
    advantages: Tensor = field(init=False)  # the step sets these three
    logp_prox: Tensor = field(init=False)
    logp_ref: Tensor = field(init=False)

    @classmethod
    def from_sample(cls, sample: Sample, version: int) -> "Example":
        input_ids = (sample.prompt + sample.tokens)[:-1]
        return cls(
            input_ids,
            select_masked(sample, range(len(sample.prompt) - 1, len(input_ids)), torch.long),
            select_masked(sample, sample.tokens, torch.long),
            select_masked(sample, sample.logps, torch.float32),
            select_masked(sample, sample.versions, torch.long) == version,
        )


def make_dummy_example() -> Example:
    """For a rank without samples, which must still join FSDP's collectives."""
    zero = torch.zeros(1, dtype=torch.long)
    return Example([0], zero, zero, zero.float(), zero.bool(), is_dummy=True)


class PaddedForward(nn.Module):
    """Any causal LM's own forward pass on a padded batch. `packing.PackedForward` is faster."""

    def __init__(self, model: Any, temperature: float = 1.0, *unused_options: Any) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature

    def count_tokens(self, sequences: list[list[int]], max_length: int) -> int:
        """Bound what `sequences` add to a micro-batch whose longest sequence has `max_length`."""
        return len(sequences) * max_length

    def forward_sequences(self, examples: list[Example], with_entropy: bool = False) -> Tensor:
        """Return the log-probs of all targets, concatenated: (T,), or with entropies (T, 2)."""
        rows = [torch.tensor(example.input_ids) for example in examples]
        input_ids = pad_sequence(rows, batch_first=True)  # (B, L); no token attends to later ones
        offsets = range(0, input_ids.numel(), input_ids.shape[1])
        indices = torch.cat([e.logit_indices + i for i, e in zip(offsets, examples, strict=True)])
        target_ids = torch.cat([example.target_ids for example in examples])
        inputs = [tensor.to(self.model.device) for tensor in (input_ids, indices, target_ids)]
        return self(*inputs, with_entropy=with_entropy)

    def forward(self, ids: Tensor, indices: Tensor, targets: Tensor, with_entropy: bool) -> Tensor:
        logits = self.model(ids, use_cache=False).logits.flatten(0, 1)[indices]  # (T, V)
        logps = (logits.float() / self.temperature).log_softmax(1)
        logp = -nn.functional.nll_loss(logps, targets, reduction="none")  # (T,)
        return torch.stack([logp, -(logps.exp() * logps).sum(1)], 1) if with_entropy else logp


def concatenate_field(examples: list[Example], name: str, device: str) -> Tensor:
    """The copy does not wait for the GPU, so the CPU can prepare the next micro-batch."""
    tensor = torch.cat([getattr(example, name) for example in examples])
    return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def split_by_example(examples: list[Example], values: Tensor) -> dict[Example, Tensor]:
    parts = values.detach().cpu().split([len(example.target_ids) for example in examples])
    return dict(zip(examples, parts, strict=True))


# ---- Micro-batches ----

Groups = list[list[Example]]  # a list per prompt: a batch, or a minibatch of it
MicroBatches = list[list[Example]]  # a list per forward pass


def allocate_bins(sizes: list[int], capacity: int, min_bin_count: int) -> list[list[int]]:
    """AReaL's Algorithm 1: put each item, largest first, in the emptiest bin in which it fits.

    Return the item indices of each bin. An item larger than `capacity` is alone in its bin.
    """
    bins: list[list[int]] = [[] for _ in range(min_bin_count)]
    loads = [0] * min_bin_count
    for item in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        max_load = max(0, capacity - sizes[item])
        candidates = [b for b, load in enumerate(loads) if load <= max_load]
        if not candidates:
            candidates = [len(bins)]
            bins.append([])
            loads.append(0)
        best = min(candidates, key=lambda b: (len(bins[b]), loads[b]))
        bins[best].append(item)
        loads[best] += sizes[item]
    return bins


def allocate_bins_evenly(sizes: list[int], capacity: int, world_size: int) -> list[list[int]]:
    """Return a multiple of `world_size` bins, or FSDP would deadlock. Some may be empty."""
    bin_count = math.ceil(sum(min(size, capacity) for size in sizes) / capacity)
    while True:
        bins = allocate_bins(sizes, capacity, math.ceil(bin_count / world_size) * world_size)
        if len(bins) % world_size == 0:
            return bins
        bin_count = len(bins)


def split_group(
    group: list[Example], capacity: int, count_tokens: Callable[[list[list[int]]], int]
) -> list[tuple[int, list[Example]]]:
    """Split a group into parts of at most `capacity` tokens. Return each part after its size."""
    parts: list[tuple[int, list[Example]]] = []
    for example in sorted(group, key=lambda e: e.input_ids):  # shared prefixes become adjacent
        if parts:
            size, members = parts[-1]
            previous_ids = members[-1].input_ids
            size += count_tokens([previous_ids, example.input_ids]) - count_tokens([previous_ids])
            if size <= capacity:
                parts[-1] = size, [*members, example]
                continue
        parts.append((count_tokens([example.input_ids]), [example]))
    return parts


def split_micro_batches(
    network: Any, groups: Groups, capacity: int, is_sharded: bool = False
) -> MicroBatches:
    """Return this rank's micro-batches. Every rank computes the same split, so none is sent."""
    groups = [[example for example in group if len(example.target_ids)] for group in groups]
    max_length = max((len(e.input_ids) for e in itertools.chain(*groups)), default=0)
    count_tokens = functools.partial(network.count_tokens, max_length=max_length)
    parts = [part for group in groups for part in split_group(group, capacity, count_tokens)]
    rank, world_size = (0, 1) if is_sharded else get_rank_and_world_size()
    bins = allocate_bins_evenly([size for size, _ in parts], capacity, world_size)[rank::world_size]
    return [[e for i in indices for e in parts[i][1]] or [make_dummy_example()] for indices in bins]


# ---- FSDP2 and the optimizer ----


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def apply_fsdp(network: nn.Module, config: PPOConfig, device: str) -> Any:
    """Shard float32 master weights in place. In bfloat16, RL's small updates would round to 0."""
    blocks = [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]
    for block in blocks if config.activation_checkpointing else []:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    (_, world_size), dtype = get_rank_and_world_size(), getattr(torch, config.dtype)
    if world_size == 1 and config.dtype == "float32":  # FSDP would only make copies
        return network.to(device, torch.float32)

    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    options: Any = {"mesh": init_device_mesh(device, (world_size,)), "mp_policy": policy}
    frozen = {p for p in network.parameters() if not p.requires_grad and p.dtype == dtype}
    if world_size == 1 or not config.reshard_each_pass:  # FSDP would hold a second, gathered copy
        options["ignored_params"] = frozen
    # One unit at a time, so no rank holds the whole model in float32. The embedding and the output
    # head stay in the root unit, which keeps them tied.
    for unit in [*blocks, network]:
        for weight in (p for p in unit.parameters() if not isinstance(p, DTensor)):
            weight.data = weight.data.to(device, dtype if weight in frozen else torch.float32)
        should_reshard = config.reshard_each_pass and unit is not network
        fully_shard(unit, reshard_after_forward=should_reshard, **options)
    return network


def accumulate_gradients(
    network: nn.Module, micro_batches: MicroBatches, config: PPOConfig
) -> Iterator[list[Example]]:
    """Yield each micro-batch, with FSDP set to gather in the first and to reduce in the last."""
    for i, micro_batch in enumerate(micro_batches):
        if isinstance(network, FSDPModule):
            should_reduce = config.reshard_each_pass or i == len(micro_batches) - 1
            network.set_requires_gradient_sync(should_reduce)
            network.set_reshard_after_backward(should_reduce)
        yield micro_batch


@torch.no_grad()
def forward_without_grad(network: Any, micro_batches: MicroBatches) -> list[Tensor]:
    outputs = [network.forward_sequences(examples) for examples in micro_batches]
    for module in network.modules():
        if isinstance(module, FSDPModule):  # or it would reuse these weights after the next update
            module.reshard()
    return outputs


def forward_batch(network: Any, batch: Groups, config: PPOConfig, device: str) -> list[Tensor]:
    """Collective. Run this rank's part of `batch`, and return the outputs for every example."""
    micro_batches, local = split_micro_batches(network, batch, config.micro_batch_tokens), {}
    outputs = forward_without_grad(network, micro_batches)
    for micro_batch, output in zip(micro_batches, outputs, strict=True):
        local.update(split_by_example(micro_batch, output))
    examples = list(itertools.chain(*batch))
    values = torch.cat([local.get(e, torch.zeros(len(e.target_ids))) for e in examples])
    return list(split_by_example(examples, sum_over_ranks(values.to(device))).values())


def create_optimizer(network: nn.Module, config: PPOConfig) -> torch.optim.AdamW:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    options = config.lr, config.adam_betas, config.adam_eps, config.weight_decay
    return torch.optim.AdamW(parameters, *options, fused=True)


def compute_lr_scale(version: int, config: PPOConfig) -> float:
    """It depends on no state, so a run that resumes with other `steps` follows the new schedule."""
    if version < config.warmup_steps or config.lr_schedule == "constant":
        return min(1, (version + 1) / max(1, config.warmup_steps))
    if version >= config.steps:
        raise ValueError(f"--lr-schedule {config.lr_schedule} ended at --steps {config.steps}")
    progress = (version - config.warmup_steps) / (config.steps - config.warmup_steps)
    return 1 - progress if config.lr_schedule == "linear" else math.cos(progress * math.pi / 2) ** 2


def step_optimizer(optimizer: torch.optim.AdamW, lr: float, max_grad_norm: float) -> float:
    """Collective. Update the weights unless the gradient is not finite, and return its norm."""
    parameters = optimizer.param_groups[0]["params"]
    for parameter in parameters:
        if parameter.grad is None and parameter.requires_grad:  # Adam's momentum still applies
            parameter.grad = torch.zeros_like(parameter)
    norm = gather_full_tensor(nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True))
    if norm.isfinite():
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def get_training_state(network: nn.Module, optimizer: torch.optim.AdamW) -> dict[str, Any]:
    """Return each trainable weight with its Adam state, as live tensors to save or load into."""
    state = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            adam_state = optimizer.state[parameter]
            if not adam_state:  # AdamW would create these at its first step
                adam_state["step"] = torch.zeros((), device=parameter.device)
                adam_state["exp_avg"] = torch.zeros_like(parameter)
                adam_state["exp_avg_sq"] = torch.zeros_like(parameter)
            state[name] = {"weight": parameter.detach(), **adam_state}
    return state


# ---- One step of training ----

SUM_NAMES = "trained loss entropy clipped capped compared kl weight squares fresh gap".split()


class Trainer:
    """Trains, in place, the parameters of a transformers causal LM that have `requires_grad`.

    Every rank calls each public method, with the same arguments. `model` may also be a name to
    load, `critic` is a `runtime.critic.Critic`, and `loss_function` replaces `config.loss`.
    """

    def __init__(
        self, model: Any, config: PPOConfig, device: str = "cpu",
        forward_class: Callable[..., nn.Module] = PaddedForward, critic: Any = None,
        loss_function: Callable[..., tuple[Tensor, Tensor]] = compute_policy_loss,
    ) -> None:  # fmt: skip
        if config.gae_lambda < 1 and not critic:
            raise ValueError("--gae-lambda below 1 needs --critic")
        if config.loss not in LOSS_NAMES and loss_function is compute_policy_loss:
            raise ValueError(f"--loss {config.loss} must be loaded and passed as loss_function")
        has_extra_term = config.entropy_coef or (config.kl_coef and config.kl_mode == "loss")
        self.can_skip = loss_function is compute_policy_loss and not has_extra_term
        if isinstance(model, str):
            model = AutoModelForCausalLM.from_pretrained(model, trust_remote_code=False)
            if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
                model.set_attn_implementation("eager")  # the default, SDPA, ignores that cap
        self.model = model.eval()  # dropout would make log-probs differ from the engine's
        self.config, self.device = config, device
        self.critic, self.loss_function = critic, loss_function
        self.rank, self.world_size = get_rank_and_world_size()
        self.version = 0  # the number of calls to `step`
        self.sample_advantages: list[float] = []  # each sample's mean, in the last batch
        self.loss_error: str | None = None  # set by runtime.user_loss.UserLossTrainer
        self.publishes_frozen_weights = True  # unnecessary if the engines load only an adapter
        # runtime/sharded_batch.py replaces these five where a rank has only its own samples.
        self.split_batch, self.forward_batch = split_micro_batches, forward_batch
        self.scale_advantages, self.sum_over_shards = scale_advantages, lambda total: total
        self.count_samples = lambda groups: sum(map(len, groups))

        compile = config.compile and device == "cuda"
        options = config.temperature, compile, config.activation_checkpointing
        self.actor = apply_fsdp(forward_class(model, *options), config, device)
        self.optimizer = create_optimizer(self.actor, config)
        self.policy = {n: p.detach() for n, p in self.actor.named_parameters() if p.requires_grad}
        # The KL reference is the same network with these weights, so frozen ones are stored once.
        self.reference = {n: weight.clone() for n, weight in self.policy.items() if config.kl_coef}

    def step(self, groups: SampleGroups) -> dict[str, Any]:
        """Train on one batch, with an optimizer step for each minibatch. Return the metrics."""
        config, start_time = self.config, time.monotonic()
        if config.minibatches > len(groups):
            raise ValueError("--minibatches cannot exceed --prompts-per-step")
        lr_scale = compute_lr_scale(self.version, config)
        # The metrics accumulate on the device, so that no micro-batch synchronizes with it.
        self.sums = {name: torch.zeros((), device=self.device).double() for name in SUM_NAMES}
        batch = [[Example.from_sample(s, self.version) for s in group] for group in groups]
        metrics = self.assign_advantages(groups, batch)

        minibatches = [batch[i :: config.minibatches] for i in range(config.minibatches)]
        token_counts = [sum(len(e.target_ids) for g in m for e in g) for m in minibatches]
        token_counts, trained = list(map(self.sum_over_shards, token_counts)), minibatches
        if self.can_skip:  # a sample with zero advantage has no gradient, but stays in the counts
            trained = [[[e for e in group if e.advantages.any()] for group in m] for m in trained]
        splits = [self.split_batch(self.actor, m, config.micro_batch_tokens) for m in trained]

        # Minibatch 0 runs before the first optimizer step, so its logp equals logp_prox.
        if config.loss != "naive":
            self.compute_proximal_logps(list(itertools.chain(*splits[1:])))
        self.ensure_logp_comparison(batch, trained[:1] if config.loss == "naive" else trained)

        lr, norms = config.lr * lr_scale, []
        for i, micro_batches in enumerate(splits):
            self.has_kl_loss = self.should_apply_kl("loss")
            sample_count = self.count_samples(groups[i :: config.minibatches])
            for examples in accumulate_gradients(self.actor, micro_batches, config):
                self.backward_micro_batch(examples, token_counts[i], sample_count, i == 0)
            norms.append(step_optimizer(self.optimizer, lr, config.max_grad_norm))

        if self.critic:
            metrics |= self.critic.train_step(minibatches, token_counts, lr_scale)
        for name, weight in self.reference.items() if config.reference_ema else []:
            weight.lerp_(self.policy[name], config.reference_ema)  # each rank's own shards
        self.version += 1
        metrics = self.reduce_metrics(sum(token_counts), norms) | metrics
        return metrics | {"lr": lr, "train_seconds": time.monotonic() - start_time}

    def assign_advantages(self, groups: SampleGroups, batch: Groups) -> dict[str, Any]:
        examples, kls, metrics = list(itertools.chain(*batch)), None, {}
        if self.config.kl_coef:
            self.swap_reference()
            try:
                logps_ref = self.forward_batch(self.actor, batch, self.config, self.device)
            finally:  # a run that fails here is still saved
                self.swap_reference()
            for example, logp_ref in zip(examples, logps_ref, strict=True):
                example.logp_ref = logp_ref
            kls = [example.logp_behav - example.logp_ref for example in examples]
            total = self.sum_over_shards(torch.cat(kls).sum().item())
            metrics["kl"] = divide_or_none(total, self.count_samples(groups))
        estimate = self.critic and functools.partial(self.critic.estimate_advantages, batch)
        kls = kls if self.should_apply_kl("reward") else None
        advantages = compute_advantages(groups, self.config, kls, estimate, self.scale_advantages)
        for example, per_token in zip(examples, advantages, strict=True):
            example.advantages = per_token
        self.sample_advantages = [a.mean().item() if len(a) else 0.0 for a in advantages]
        return metrics

    def should_apply_kl(self, mode: str) -> bool:
        """With equal weights the KL is 0. Its estimate is rounding noise, which Adam amplifies."""
        if not self.config.kl_coef or self.config.kl_mode != mode:
            return False
        return not all(map(torch.equal, self.reference.values(), self.policy.values()))

    def compute_proximal_logps(self, micro_batches: MicroBatches) -> None:
        logps = forward_without_grad(self.actor, micro_batches)
        for examples, logp in zip(micro_batches, logps, strict=True):
            self.compare_with_behavior(examples, logp)
            for example, logp_prox in split_by_example(examples, logp).items():
                example.logp_prox = logp_prox

    def backward_micro_batch(
        self, examples: list[Example], token_count: int, sample_count: int, is_first_minibatch: bool
    ) -> None:
        config, lengths = self.config, [len(example.target_ids) for example in examples]
        if config.entropy_coef:
            logp, entropy = self.actor.forward_sequences(examples, with_entropy=True).unbind(1)
        else:
            logp = self.actor.forward_sequences(examples)
        if examples[0].is_dummy:
            return (0 * logp.sum()).backward()
        logp_behav = concatenate_field(examples, "logp_behav", self.device)
        advantages = concatenate_field(examples, "advantages", self.device)
        logp_ref = concatenate_field(examples, "logp_ref", self.device) if config.kl_coef else None
        logp_prox = logp_behav if config.loss == "naive" else logp.detach()
        if is_first_minibatch:
            self.compare_with_behavior(examples, logp)
        elif config.loss != "naive":
            logp_prox = concatenate_field(examples, "logp_prox", self.device)

        options = {"config": config, "lengths": lengths, "logp_ref": logp_ref}
        losses, is_clipped = self.loss_function(logp, logp_prox, logp_behav, advantages, **options)
        if self.has_kl_loss:  # the k3 estimator, importance-weighted to the current policy
            weight = compute_weights(logp_prox, logp_behav, config.weight_cap, config.weight_mode)
            kl = (logp_ref - logp).expm1() - (logp_ref - logp)
            losses = losses + config.kl_coef * weight * (logp - logp_prox).exp() * kl
        losses = scale_losses(losses, lengths, token_count / sample_count, config)
        if config.entropy_coef:
            losses = losses - config.entropy_coef * entropy
            self.add_to_sums(entropy=entropy)
        # token_count covers the minibatch on all ranks, or short micro-batches would weigh more.
        # FSDP averages gradients over ranks, and the factor world_size cancels that.
        (losses.sum() * self.world_size / token_count).backward()

        is_trained = (advantages != 0) | (not self.can_skip)
        is_capped = (logp_prox - logp_behav).exp() > config.weight_cap
        self.add_to_sums(trained=is_trained, loss=losses)
        self.add_to_sums(clipped=(advantages != 0) & is_clipped, capped=is_trained & is_capped)

    def swap_reference(self) -> None:
        for name, weight in self.policy.items():
            self.reference[name], other = weight.clone(), self.reference[name]
            weight.copy_(other)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the whole state dict in `config.dtype`. Every rank must iterate it to the end."""
        dtype = getattr(torch, self.config.dtype)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or self.publishes_frozen_weights:
                tensor = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype)
                yield name, gather_full_tensor(tensor)

    def get_state(self) -> dict[str, Any]:
        """Return this rank's shards of everything that training changes, to save or load into."""
        state = get_training_state(self.model, self.optimizer)
        if self.config.reference_ema:
            state["reference"] = self.reference
        return state | (self.critic.get_state() if self.critic else {})

    # ---- Metrics ----

    def compare_with_behavior(self, examples: list[Example], logp_prox: Tensor) -> None:
        """Measure how off-policy the samples are. Fresh tokens should differ only by rounding."""
        if examples[0].is_dummy:
            return
        logp_behav = concatenate_field(examples, "logp_behav", self.device)
        is_fresh = concatenate_field(examples, "is_fresh", self.device)
        log_weight = (logp_prox.detach() - logp_behav).double()
        self.add_to_sums(
            compared=torch.ones_like(is_fresh),
            kl=log_weight.expm1() - log_weight,  # an unbiased estimate that is never negative
            weight=log_weight.exp(),
            squares=(2 * log_weight).exp(),
            fresh=is_fresh,
            gap=log_weight.abs().where(is_fresh, 0),
        )

    def ensure_logp_comparison(self, batch: Groups, compared: list[Groups]) -> None:
        """Compare one sample, fresh if possible, unless `compared` already has such a sample.

        An engine with wrong weights may get only zero advantages, so that every sample is skipped.
        """
        examples = [e for e in itertools.chain(*batch) if len(e.target_ids)]
        candidates = [e for e in examples if e.is_fresh.any()] or examples
        is_needed = {e for m in compared for g in m for e in g}.isdisjoint(candidates)
        chosen = [candidates[:1]] if is_needed else []
        self.compute_proximal_logps(self.split_batch(self.actor, chosen, 1))

    def add_to_sums(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.sums[name] += value.detach().sum()

    def reduce_metrics(self, token_count: int, norms: list[float]) -> dict[str, Any]:
        totals = sum_over_ranks(torch.stack(list(self.sums.values())))
        sums = dict(zip(SUM_NAMES, totals.tolist(), strict=True))
        finite_norms = [norm for norm in norms if math.isfinite(norm)]
        entropy = {"exact_entropy": divide_or_none(sums["entropy"], token_count)}
        return {
            "trained_tokens": int(sums["trained"]),
            "loss": divide_or_none(sums["loss"], token_count),
            "grad_norm": statistics.fmean(finite_norms) if finite_norms else None,
            "skipped_updates": len(norms) - len(finite_norms),
            "clip_fraction": sums["clipped"] / token_count,
            "capped_fraction": sums["capped"] / token_count,
            "behavior_kl": divide_or_none(sums["kl"], sums["compared"]),
            "effective_sample_size": divide_or_none(
                sums["weight"] * sums["weight"], sums["compared"] * sums["squares"]
            ),
            # A NaN is kept, so that a comparison with a limit fails.
            "logp_gap": sums["gap"] / sums["fresh"] if sums["fresh"] else None,
            "fresh_tokens": int(sums["fresh"]),
            **(entropy if self.config.entropy_coef else {}),
        }


def divide_or_none(numerator: float, denominator: float) -> float | None:
    """Return None instead of NaN or infinity, which JSON cannot represent."""
    quotient = numerator / denominator if denominator else math.nan
    return quotient if math.isfinite(quotient) else None
