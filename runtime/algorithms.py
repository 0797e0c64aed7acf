"""The flags of the learning algorithm, and the presets that --algorithm names."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from runtime.flag_validation import check_ranges, check_types
from runtime.lora_flags import LoraFlags

# For each --algorithm, the defaults that it changes. Any flag overrides them. docs/algorithms.md
# has the sources. A preset names its clip, which the GPU recipe would otherwise set.
BASE = {"clip": 0.2, "kl_mode": "loss"}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "areal": {},
    "grpo": BASE | {"loss_reduction": "sequence"},
    "dr-grpo": BASE | {"group_advantage": "dr-grpo", "loss_reduction": "constant"},
    "rloo": {"clip": 0.2, "loss": "rloo", "group_advantage": "rloo", "loss_reduction": "sequence"},
    "dapo": BASE | {"clip_high": 0.28, "dynamic_filter": True, "overlong_penalty": 1.0},
    "gspo": BASE | {"loss": "gspo", "loss_reduction": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": BASE | {"loss": "cispo", "clip": 1.0, "clip_high": 4.0, "weight_mode": "truncate"},
}

LOSS_NAMES = ("decoupled", "naive", "gspo", "rloo", "cispo")
MIN_VALUES = {
    0: "warmup_steps lr critic_lr weight_decay clip clip_high gamma gae_lambda kl_coef "
    "reference_ema entropy_coef steps",
    1: "minibatches micro_batch_tokens weight_cap max_new_tokens",
    0.01: "temperature",  # vLLM raises any lower temperature to this
    1e-30: "adam_eps max_grad_norm value_clip",
}
MAX_VALUES = {
    1: "clip gamma gae_lambda reference_ema",
    math.inf: "weight_cap max_grad_norm value_clip",
}


@dataclass(frozen=True)
class AlgorithmFlags(LoraFlags):
    """It repeats the fields and checks of trainer.PPOConfig, so that flags do not import torch."""

    algorithm: Literal["areal", "grpo", "dr-grpo", "rloo", "dapo", "gspo", "cispo"] = "areal"
    """A preset of defaults, which any flag overrides. docs/algorithms.md lists them."""
    temperature: float = 1.0
    """The sampling temperature. The trainer's log-probs use it too."""
    loss: str = "decoupled"
    """decoupled clips around the proximal policy (the weights at the start of the step), and naive
    around the behavior policy (the weights that sampled the token). gspo and rloo clip one ratio
    for each completion, and cispo keeps the gradient of clipped tokens. FILE.py:FUNCTION is your
    own, as in examples/custom_loss.py."""
    loss_reduction: Literal["token", "sequence", "constant"] = "token"
    """Average the loss over tokens; over each completion's tokens and then over completions; or
    over completions, after dividing each one's sum by --max-new-tokens."""
    clip: float = 0.2
    """PPO's clip range: the maximum distance of a token's probability ratio from 1."""
    clip_high: float | None = None
    """A separate clip range for ratios above 1. None is --clip."""
    weight_cap: float = 5.0
    """The cap on a token's importance weight. inf is no cap."""
    weight_mode: Literal["mask", "truncate"] = "mask"
    """A weight above --weight-cap becomes 0 (mask), or --weight-cap (truncate)."""
    entropy_coef: float = 0.0
    """The coefficient of the entropy bonus: the mean over tokens of the policy's entropy."""
    normalise: Literal["group", "batch", "both", "none"] = "group"
    """Normalize advantages over a prompt's completions, over the batch's tokens, or both."""
    group_advantage: Literal["grpo", "dr-grpo", "rloo"] = "grpo"
    """How rewards are normalized in a group. dr-grpo subtracts their mean, grpo also divides by
    their standard deviation, and rloo subtracts the mean of the other completions."""
    minibatches: int = 1
    """Optimizer updates per step."""
    lr: float = 2e-5
    """AdamW's learning rate at the end of the warm-up."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises to --lr."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, linear and cosine decay the learning rate to 0 at --steps."""
    adam_betas: tuple[float, float] = (0.9, 0.999)
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    micro_batch_tokens: int = 256
    """Tokens per micro-batch on each rank. It sets the trainer's memory and never changes the
    result. With --data or --task gsm8k the default is 1024, and with --gpus 10240."""
    activation_checkpointing: bool = False
    """Always recompute each block in the backward pass: a third more compute for far less memory.
    On GPUs the launcher enables this if the trainer does not fit otherwise."""
    reshard_each_pass: bool = False
    """Always gather the weights and reduce the gradients in every micro-batch, not once for each
    minibatch: more communication for less memory. On GPUs the launcher enables this if the trainer
    does not fit otherwise."""
    compile: bool = True
    """On GPUs, compile the trainer's blocks and the engine, and capture CUDA graphs. Without it a
    run starts sooner and is slower."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The compute dtype of engines and trainer. Master weights and Adam's state are float32."""

    critic: bool = False
    """Train a second copy of the model to predict returns, and compute advantages by GAE. The
    default of --normalise becomes batch."""
    critic_lr: float | None = None
    """None is half of --lr."""
    value_clip: float = 0.2
    """The value loss's clip range, in standard deviations of the returns. inf is no clip."""
    gamma: float = 1.0
    """The discount factor per token."""
    gae_lambda: float = 1.0
    """1 uses Monte Carlo returns; lower values bootstrap more from the critic's values."""
    kl_coef: float = 0.0
    """The coefficient of the per-token KL term. 0 loads no reference model. The reference starts
    as --model."""
    kl_mode: Literal["reward", "loss"] = "reward"
    """reward subtracts log-prob - reference log-prob from each token's reward, as in PPO. loss
    adds the k3 estimate of the KL divergence to each token's loss, as in GRPO."""
    reference_ema: float = 0.0
    """The policy's weight in the reference model's moving average, which is updated every step."""

    def validate_algorithm(self) -> None:
        """Raise ValueError, naming the flag, for a value or a combination that cannot train."""
        check_types(self)
        self.validate_lora()
        check_ranges(self, MIN_VALUES, MAX_VALUES)
        if self.loss not in LOSS_NAMES and ".py:" not in str(self.loss):
            raise ValueError(f"--loss must be in {LOSS_NAMES} or FILE.py:FUNCTION, not {self.loss}")
        if len(self.adam_betas) != 2 or not all(0 <= beta < 1 for beta in self.adam_betas):
            raise ValueError("--adam-betas must each be at least 0 and less than 1")
        if self.reference_ema and not self.kl_coef:
            raise ValueError("--reference-ema does nothing without --kl-coef")
        if self.gae_lambda < 1 and not self.critic:
            raise ValueError("--gae-lambda below 1 needs --critic")
        check_batch_shape(self)


def check_batch_shape(config: Any) -> None:
    """Refuse a `Config` whose batches cannot be split, or have no reward in their advantages."""
    if config.minibatches > config.prompts_per_step:
        raise ValueError("--minibatches cannot exceed --prompts-per-step")
    # A workflow may return any number of samples, and may set their advantages.
    if config.samples_per_prompt > 1 or not config.steps or config.workflow:
        return
    if config.prompts_per_step == 1 and config.normalise != "none":
        raise ValueError(
            "--prompts-per-step 1 with --samples-per-prompt 1 leaves nothing to compare in a "
            "batch; raise either, or use --normalise none"
        )
    if config.normalise in ("group", "both") or config.dynamic_filter:
        raise ValueError(
            "--samples-per-prompt 1 leaves nothing to compare within a group; "
            "use --normalise batch, without --dynamic-filter"
        )
