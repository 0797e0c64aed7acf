"""Engines that load their base model once, and then only each new version of its adapter.

bfloat16 has 8 bits of precision, and one update changes W + B A by far less than W / 256. Merging
would round most of it away, so in bfloat16 the adapter stays a separate product.
"""

import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from channel import compute_checksum
from rollout import VllmEngine
from runtime import lora
from runtime.lora_flags import VLLM_LORA_RANKS, LoraFlags


class AdapterEngine:
    """Wraps an engine that generates with a transformers model, its attribute `model`."""

    def __init__(self, engine: Any, flags: LoraFlags) -> None:
        self.engine, self.model, self.version = engine, engine.model, engine.version
        self.add_request, self.step = engine.add_request, engine.step
        dtype = self.model.dtype
        lora.add_adapter(self.model, flags)
        for weight in self.read_weights():
            weight.data = weight.data.to(dtype)
        # In float32 merging loses nothing that sampling could resolve, and decoding is faster.
        layers = [layer for layer in self.model.modules() if hasattr(layer, "lora_A")]
        self.merged_layers = layers if dtype == torch.float32 else []

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        for layer in self.merged_layers:
            if layer.merged:
                layer.unmerge()
        self.engine.load_weights(self.model.state_dict() | dict(weights), version)
        for layer in self.merged_layers:
            layer.merge()
        self.version = version

    def read_weights(self) -> Iterable[Tensor]:
        return lora.get_adapter_weights(self.model).values()


class VllmAdapterEngine(VllmEngine):
    """Generates with vLLM's LoRA kernels. Load an adapter before the first request."""

    has_replicated_weights = True  # for runtime.tensor_parallel

    def __init__(self, model: str, flags: LoraFlags, **options: Any) -> None:
        max_rank = min(rank for rank in VLLM_LORA_RANKS if rank >= flags.lora_rank)
        # Every request has the adapter, so vLLM needs no second set of CUDA graphs without it.
        options |= {"compilation_config": {"cudagraph_specialize_lora": False}}
        super().__init__(model, enable_lora=True, max_lora_rank=max_rank, **options)
        from vllm.lora.request import LoRARequest  # after its environment variables are set

        self.flags = flags
        request = LoRARequest("policy", 1, "unused")  # its path is read only if id 1 is not loaded
        self.llm.add_request = functools.partial(self.llm.add_request, lora_request=request)

    def copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        import peft
        from vllm.lora.request import LoRARequest

        # vLLM would multiply B by the scale as it loads. Doing so here makes the result known.
        rank, scale = self.flags.lora_rank, self.flags.lora_alpha / self.flags.lora_rank
        scaled = {name: w * scale if ".lora_B." in name else w for name, w in weights.items()}
        self.checksum_offset = compute_checksum(weights.values())
        self.checksum_offset -= compute_checksum(scaled.values())
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        with tempfile.TemporaryDirectory() as directory:  # vLLM loads an adapter only from a path
            lora.write_adapter(config, scaled, Path(directory))
            self.llm.add_lora(LoRARequest("policy", 1, directory, load_inplace=True))

    def read_weights(self) -> Iterator[Tensor]:
        """Yield the zero-padded tensors that the kernels read, with the unscaled checksum."""
        yield self.checksum_offset.to(self.device)
        for layer in self.model.modules():
            if isinstance(getattr(layer, "lora_a_stacked", None), tuple):
                yield from gather_distinct_tensors(layer.lora_a_stacked)
                for part in layer.lora_b_stacked:
                    yield from gather_distinct_tensors([part])


def gather_distinct_tensors(parts: Iterable[Tensor]) -> list[Tensor]:
    """Collective. vLLM repeats a matrix on each tensor-parallel rank that needs all of it, and
    repeats A for each part of a layer that is fused in transformers too. Return one copy."""
    distinct: list[Tensor] = []
    for part in parts:
        copies = [part]
        if dist.get_world_size() > 1:
            copies = [torch.empty_like(part) for _ in range(dist.get_world_size())]
            dist.all_gather(copies, part)
        for tensor in copies:
            if not any(map(tensor.equal, distinct)):
                distinct.append(tensor)
    return distinct
