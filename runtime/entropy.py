"""The packed forward pass with each token's exact entropy, for --entropy-coef."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packing import PackedForward, TokenSequence, apply_softcap, compile_function


def compute_logps_and_entropies(
    states: Tensor, weight: Tensor, target_ids: Tensor, temperature: float, cap: float | None = None
) -> Tensor:
    """`packing.compute_per_token_logps` in column 0, and the entropy in column 1."""
    logits = apply_softcap(F.linear(states, weight).float(), cap) / temperature  # (T, V)
    logps = logits.log_softmax(-1)
    is_target = torch.arange(len(weight), device=target_ids.device) == target_ids[:, None]
    return torch.stack([logps.where(is_target, 0).sum(-1), -(logps.exp() * logps).sum(-1)], dim=1)


class EntropyForward(PackedForward):
    """A `forward_class` that accepts `with_entropy`, as `trainer.PaddedForward` does."""

    def forward_sequences(
        self, sequences: Sequence[TokenSequence], with_entropy: bool = False
    ) -> Tensor:
        if not with_entropy:
            return super().forward_sequences(sequences)
        settings, head = (self.logp_function, self.chunk_logits), compute_logps_and_entropies
        self.logp_function = compile_function(head) if self.is_compiled else head
        self.chunk_logits = True  # the memory plan does not count the entropy's (T, V) buffers
        try:
            return super().forward_sequences(sequences)
        finally:
            self.logp_function, self.chunk_logits = settings
