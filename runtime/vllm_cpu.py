"""`VllmEngine` on vLLM's CPU build, which the tests use where there is no GPU."""

from collections.abc import Iterable

from torch import Tensor

from rollout import VllmEngine
from runtime.weight_shards import list_shards


class VllmCpuEngine(VllmEngine):
    def read_weights(self) -> Iterable[Tensor]:
        """That build keeps only a repacked copy of each linear layer, which has to be recovered."""
        return (tensor for tensor, _ in list_shards(self.model, 1, self.llm.model_config.dtype))
