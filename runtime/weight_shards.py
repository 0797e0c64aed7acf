"""How vLLM's tensor parallelism splits a model: the sizes that it accepts, and the checksum.

A tensor's replica count is the number of consecutive ranks that hold the same values: 1 for a
shard, the number of ranks for a norm, and a number in between for a KV head that several share.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from channel import compute_checksum

VOCAB_PADDING = 64  # vLLM pads the embedding to a multiple of this many rows, whatever the ranks
SHARDED_EXPERT_TENSORS = ("w13_weight", "w13_bias", "w2_weight")

RankChecksums = dict[int, np.ndarray]  # by replica count; each is a scalar that wraps around


def validate_tensor_parallel_size(size: int, model_config: Any) -> None:
    """vLLM would fail an assertion on every rank, after the job has started."""
    name_or_path, model_config = model_config.name_or_path, model_config.get_text_config()
    head_count = getattr(model_config, "num_attention_heads", None) or size
    kv_head_count = getattr(model_config, "num_key_value_heads", None) or head_count
    padded_vocab_size = math.ceil(model_config.vocab_size / VOCAB_PADDING) * VOCAB_PADDING
    dimensions = {
        "attention head count": head_count,
        # With more ranks than KV heads, vLLM replicates each head equally often.
        "KV head count": kv_head_count if size % kv_head_count else size,
        "intermediate size": getattr(model_config, "intermediate_size", None) or size,
        "padded vocabulary size": padded_vocab_size,
    }
    for name, value in dimensions.items():
        if isinstance(value, int) and value % size:  # some families have a list, by layer
            raise ValueError(
                f"--tensor-parallel-size {size} does not divide {value}, the {name} of --model "
                f"{name_or_path}"
            )


def list_shards(
    model: torch.nn.Module, size: int, dtype: torch.dtype
) -> Iterator[tuple[Tensor, int]]:
    """Yield one rank's live weights with their replica counts, and a tied matrix once.

    A layer of unknown type counts as replicated. If it is not, the weight check fails.
    """
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    for path, parameter in model.named_parameters():
        layer_path, _, name = path.rpartition(".")
        layer: Any = model.get_submodule(layer_path)
        tensor = parameter.to(dtype)  # vLLM keeps a few in float32
        if hasattr(layer, "cpu_linear") and not tensor.numel():  # repacked by the CPU build
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            tensor = layer.cpu_linear(torch.eye(width, dtype=tensor.dtype), tensor, None).T
        if isinstance(layer, linear.QKVParallelLinear) and layer.tp_size > 1:
            query_row_count = layer.num_heads * layer.head_size
            yield tensor[:query_row_count], 1
            yield tensor[query_row_count:], layer.num_kv_head_replicas
        elif isinstance(layer, linear.ColumnParallelLinear | VocabParallelEmbedding) or (
            isinstance(layer, linear.RowParallelLinear) and name == "weight"
        ):
            yield tensor, size // layer.tp_size
        else:
            yield tensor, 1 if name in SHARDED_EXPERT_TENSORS else size


def compute_rank_checksums(shards: Iterable[tuple[Tensor, int]]) -> RankChecksums:
    checksums = collections.defaultdict(list)
    for tensor, replica_count in shards:
        checksums[replica_count].append(compute_checksum([tensor]))
    return {count: compute_checksum(sums).cpu().numpy() for count, sums in checksums.items()}


def combine_checksums(ranks: list[RankChecksums]) -> Tensor:
    """Return the checksum of the whole model, or a wrong one if any two replicas differ."""
    dtype = next(iter(ranks[0].values())).dtype
    totals = set()
    for rank in range(len(ranks)):  # one copy of the model that includes all of this rank's tensors
        parts = [other[count] for count in ranks[0] for other in ranks[rank % count :: count]]
        totals.add(np.sum(parts, dtype=dtype))
    if len(totals) > 1:  # one of them may be the trainer's, so return a value that is none of them
        return torch.tensor(dtype.type(next(n for n in itertools.count() if n not in totals)))
    return torch.tensor(totals.pop())
