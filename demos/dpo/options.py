"""The flags of `python dpo.py`."""

from dataclasses import dataclass
from typing import Literal

import dpo
from runtime.config import check_ranges
from runtime.lora_flags import LoraFlags


@dataclass(frozen=True)
class Options(LoraFlags, dpo.Settings):
    """DPO, reward models and iterative DPO. With no --data it shows the theory."""

    data: str | None = None
    """Rows of prompt, chosen and rejected, as text or chat: a file, or NAME[:CONFIG][@SPLIT]."""
    eval_data: str | None = None
    """Its prompts are not trained on. None holds out a tenth of those in --data, at most 256."""
    prompt_column: str | None = None
    """None is the first of prompt, question, problem and instruction, or else the common prefix of
    chosen and rejected."""
    as_chat: bool = False
    """Put text rows into the chat template, as a user's turn and a reply. As in TRL, they are
    otherwise joined as they are."""
    method: Literal["dpo", "reward", "iterative"] = "dpo"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name or a directory, of a model or of a peft adapter."""
    max_tokens: int = 4096
    """Longer sequences are skipped and counted, as are those beyond the model's context."""
    gpus: Literal[0, 1] = 0
    """On a GPU it computes in bfloat16, on float32 weights."""
    reward_model: str | None = None
    """For iterative: the sequence classifier that scores the completions."""
    reward: str | None = None
    """For iterative, instead: FILE.py:FUNCTION, for `def reward(completion, row) -> float`."""
    rounds: int = 4
    """For iterative, like the next two."""
    samples_per_prompt: int = 4
    max_new_tokens: int = 256
    seeds: int = 5
    """How many to show the theory with."""
    out: str | None = None
    """An empty or new directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, with its options."""
    save_minutes: float = 10
    """The interval between checkpoints. A stop signal or an error also saves one."""

    def __post_init__(self) -> None:
        """`validate_values` raises instead, since tyro would print the error in a box."""

    def validate_values(self) -> None:
        super().__post_init__()
        min_values = {
            1: "max_tokens rounds max_new_tokens seeds",
            2: "samples_per_prompt",
        }
        check_ranges(self, min_values)
        self.validate_lora()
        if self.method != "dpo" and not self.data:
            raise ValueError(f"--method {self.method} needs --data")
        if not self.data and (self.eval_data or self.model != Options.model):
            raise ValueError("--model and --eval-data need --data")
        if not self.data and self.lora_rank:
            raise ValueError("--lora-rank needs --data")
        if bool(self.reward) + bool(self.reward_model) != (self.method == "iterative"):
            raise ValueError("--method iterative, and no other, takes --reward or --reward-model")

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"
