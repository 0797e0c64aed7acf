"""The flags of LoRA, which async_ppo.py and dpo.py share. docs/lora.md explains their defaults."""

from dataclasses import dataclass
from typing import Any

from runtime.flag_validation import check_ranges

ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
LORA_FLAG_NAMES = ("lora_rank", "lora_alpha", "lora_targets")
LORA_LR_FACTOR = 10  # times the default --lr of full training
VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # it pads an adapter to one of these
MAX_LORA_RANK = VLLM_LORA_RANKS[-1]


@dataclass(frozen=True)
class LoraFlags:
    lora_rank: int = 0
    """Freeze the model and train a LoRA adapter of this rank, with 10 times the default --lr. 0
    trains every weight. If --model is an adapter, the default continues that adapter."""
    lora_alpha: float = 32.0
    """The adapter's output is multiplied by this, divided by --lora-rank."""
    lora_targets: tuple[str, ...] = ()
    """The linear layers that get an adapter, such as q_proj v_proj. The default is all those in the
    model's blocks."""

    def get_lora_settings(self) -> dict[str, Any]:
        """Return the flags in a form that can be compared."""
        settings = {name: getattr(self, name) for name in LORA_FLAG_NAMES}
        return settings | {"lora_targets": tuple(sorted(set(self.lora_targets)))}

    def validate_lora(self) -> None:
        check_ranges(self, {0: "lora_rank", 1e-6: "lora_alpha"}, {MAX_LORA_RANK: "lora_rank"})

    def check_lora_enabled(self) -> None:
        """Call this once an adapter given as --model has had its chance to set the rank."""
        if not self.lora_rank and (self.lora_targets or self.lora_alpha != LoraFlags.lora_alpha):
            raise ValueError("--lora-alpha and --lora-targets need --lora-rank")
