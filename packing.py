"""Log-probs of many sequences in one packed row, with no padding and no prefix computed twice.

Sequences with common prefixes form a tree. In depth-first order a token's descendants directly
follow it, so one number per token describes the whole attention mask:

    sequences   a b c      slot       0 1 2 3 4 5
                a b d      token      a b c d e f
                e f        position   0 1 2 2 0 1
                           end        4 4 3 4 6 6      slot q attends to slot k if k <= q < end[k]

The AReaL paper packs sequences side by side. Sharing prefixes is an addition that gives the same
log-probs, and computes a group's prompt once. docs/packing.md uses this file alone.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

FLEX_BLOCK = 128  # FlexAttention skips or computes the mask in square blocks of this size
HEAD_CHUNK_TOKENS = 1024  # rows of logits at a time, when not all of them are kept

# (attention module, query, key, value, its keyword arguments) -> output, each (1, heads, N, size).
Attend = Callable[..., Tensor]


@dataclass
class PackedRow:
    input_ids: Tensor  # (N,) for N slots
    position_ids: Tensor  # (N,) each token's position in its own sequence
    ends: Tensor  # (N,) the slot after each token's last descendant
    slots: list[Tensor]  # for each sequence, the slots of its tokens


def get_common_prefix_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def pack_sequences(sequences: list[list[int]], length_multiple: int = 1) -> PackedRow:
    order = sorted(range(len(sequences)), key=sequences.__getitem__)  # lexical order is depth first
    input_ids, position_ids, previous = list[int](), list[int](), list[int]()
    path = torch.arange(0)
    slots = [path] * len(sequences)
    for i in order:
        prefix_length = get_common_prefix_length(previous, sequences[i])
        suffix = sequences[i][prefix_length:]
        path = torch.cat([path[:prefix_length], len(input_ids) + torch.arange(len(suffix))])
        input_ids += suffix
        position_ids += range(prefix_length, len(sequences[i]))
        slots[i], previous = path, sequences[i]

    padding = [0] * (-len(input_ids) % length_multiple)
    ends = torch.arange(len(input_ids) + len(padding)) + 1  # padding attends only to itself
    for i in order:
        ends[slots[i]] = slots[i][-1] + 1
    ids, positions = torch.tensor(input_ids + padding), torch.tensor(position_ids + padding)
    return PackedRow(ids, positions, ends, slots)


# ---- Attention over a packed row ----


def compute_attention_mask(ends: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A token attends to itself and to its ancestors."""
    return (key <= query) & (query < ends[key])


def apply_softcap(values: Tensor, cap: float | None) -> Tensor:
    return cap * (values / cap).tanh() if cap else values


def build_chunked_attention(
    ends: Tensor, positions: Tensor, chunk_size: int = 0, query_slots: Tensor | None = None
) -> Attend:
    """SDPA on `chunk_size` of the `query_slots` at a time, against only the keys they attend to."""
    chunk_size = chunk_size or (1024 if ends.is_cuda else 96)
    slots, chunks = torch.arange(len(ends), device=ends.device), []
    for queries in (slots if query_slots is None else query_slots).split(chunk_size):
        keys = slots[(slots <= queries.max()) & (queries.min() < ends)]  # (K,)
        mask = compute_attention_mask(ends, queries[:, None], keys[None, :])  # (chunk_size, K)
        chunks.append((queries, keys, mask))

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, kw: dict) -> Tensor:
        if query.is_cuda or kw.get("softcap"):  # CUDA's kernel does not support GQA with a mask
            key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))
        outputs, scale = [], kw["scaling"]
        for queries, (rows, columns, mask) in zip(query.split(chunk_size, 2), chunks, strict=True):
            keys, values = key.index_select(2, columns), value.index_select(2, columns)
            if window := kw.get("sliding_window"):
                mask = mask & (positions[rows, None] - positions[columns] < window)
            if softcap := kw.get("softcap"):  # SDPA has no such argument, but adds a float mask
                scores = queries @ keys.mT * scale
                mask = (apply_softcap(scores, softcap) - scores).where(mask, -math.inf)
            inputs = queries, keys, values, mask
            outputs.append(F.scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=True))
        return torch.cat(outputs, dim=2)

    return attend


def build_flex_attention(ends: Tensor, positions: Tensor) -> Attend:
    """Skips the empty blocks of the mask. It needs a compiled caller, and CUDA for a gradient."""
    mask = build_block_mask(ends)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, kw: dict) -> Any:
        def score_mod(score: Tensor, batch: Any, head: Any, row: Tensor, column: Tensor) -> Tensor:
            score, window = apply_softcap(score, kw.get("softcap")), kw.get("sliding_window")
            if window:
                score = score.where(positions[row] - positions[column] < window, -math.inf)
            return score

        query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves these in float32
        # The backward kernel has one thread block per key block and key head. Every query attends
        # to a shared prefix, so with GQA a few thread blocks would do most of the work.
        key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))
        options: Any = {"IS_DIVISIBLE": True}  # the row is padded to a multiple of FLEX_BLOCK
        inputs = query, key, value, score_mod, mask, kw["scaling"]
        return flex.flex_attention(*inputs, kernel_options=options)

    return attend


def build_block_mask(ends: Tensor) -> flex.BlockMask:
    """Classify each block as empty, partial or full. `create_block_mask` would evaluate all N x N
    entries, and on torch 2.11 its compiled form is reported to take minutes to compile."""
    key_ends = ends.view(-1, FLEX_BLOCK)  # (blocks, FLEX_BLOCK)
    starts = torch.arange(0, len(ends), FLEX_BLOCK, device=ends.device)
    query_start, key_start = starts[:, None], starts[None, :]
    is_visible = (key_start <= query_start) & (query_start < key_ends.amax(1))  # (blocks, blocks)
    is_full = (key_start < query_start) & (query_start + FLEX_BLOCK <= key_ends.amin(1))

    def list_key_blocks(is_selected: Tensor) -> tuple[Tensor, Tensor]:
        selected = is_selected.int()[None, None]
        return selected.sum(-1).int(), selected.argsort(dim=-1, descending=True, stable=True).int()

    return flex.BlockMask.from_kv_blocks(
        *list_key_blocks(is_visible & ~is_full),
        *list_key_blocks(is_full),
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: compute_attention_mask(ends, query, key),
    )


# ---- Running a transformers model with that attention ----


def enable_packed_attention(model: Any) -> None:
    """Make attention layers call the `attend` argument of the model. Without one they use SDPA."""
    AttentionInterface.register("packed", dispatch_attention)
    AttentionMaskInterface.register("packed", sdpa_mask)
    model.set_attn_implementation("packed")
    if model.config._attn_implementation != "packed" or not model._supports_sdpa:
        raise ValueError(f"packing cannot replace the attention of type {model.config.model_type}")


def dispatch_attention(module: Any, *inputs: Any, attend: Attend | None = None, **kw: Any) -> Any:
    if attend is None:
        return sdpa_attention_forward(module, *inputs, **kw)
    if kw["exceeds_window"] and "sliding_window" not in kw:
        raise ValueError("a sequence exceeds a window that the model does not pass to attention")
    if kw["exceeds_window"] is False:  # the kernel is faster without the window
        kw["sliding_window"] = None
    # Reading `module.layer_idx` here would make torch.compile build one graph for each block.
    return attend(module, *inputs[:3], kw).transpose(1, 2), None


def compute_hidden_states(
    model: Any, ids: Tensor, positions: Tensor, attend: Attend, length: int
) -> Tensor:
    """(N,) ids and positions, of sequences of up to `length` tokens -> (N, hidden size)."""
    settings = vars(model.config.get_text_config())
    window = settings.get("sliding_window") or settings.get("attention_chunk_size")
    unused_mask = ids.new_empty(1, 1, 0, 0)  # given a 4D mask, transformers builds no N x N one
    output = model.base_model(
        ids[None], attention_mask=unused_mask, position_ids=positions[None], use_cache=False,
        attend=attend, exceeds_window=length > window if window else None,
    )  # fmt: skip
    return output.last_hidden_state[0]


def get_max_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # above this, RoPE depends on the longest sequence
        return rope["original_max_position_embeddings"]
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


@functools.cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile one graph for all row lengths, with floats such as a norm's epsilon as constants.
    As graph inputs, floats would be CPU tensors, whose kernels need a C++ compiler."""
    settings = {"specialize_float": True, "recompile_limit": 64}  # past it, a block runs eagerly
    return torch._dynamo.config.patch(settings)(torch.compile(function, dynamic=True))


# ---- The output head, and the whole forward pass ----


def compute_per_token_logps(
    states: Tensor, weight: Tensor, target_ids: Tensor, temperature: float, cap: float | None = None
) -> Tensor:
    """Return log p(target_ids[t] | states[t]), with a float32 softmax that compilation fuses."""
    logits = apply_softcap(F.linear(states, weight).float(), cap) / temperature  # (T, V)
    # A mask and a sum fuse with the softmax. The gradient of `gather` would be another (T, V).
    is_target = torch.arange(len(weight), device=target_ids.device) == target_ids[:, None]
    return logits.where(is_target, 0).sum(-1) - logits.logsumexp(-1)


def apply_in_chunks(
    head: Callable[..., Tensor], states: Tensor, weight: Tensor, targets: Tensor, *options: Any
) -> Tensor:
    """16,000 x 152,000 float32 logits would be 9 GiB. Autograd would keep every chunk of a plain
    loop, so all but the first are recomputed in the backward pass."""
    chunk_count = math.ceil(len(targets) / HEAD_CHUNK_TOKENS)
    chunks = zip(states.chunk(chunk_count), targets.chunk(chunk_count), strict=True)
    first, *others = [(rows, weight, row_targets, *options) for rows, row_targets in chunks]
    return torch.cat([head(*first), *(checkpoint(head, *x, use_reentrant=False) for x in others)])


@dataclass
class TokenSequence:
    input_ids: list[int]  # all tokens but the last
    logit_indices: Tensor  # (T,) the input position that predicts each target
    target_ids: Tensor  # (T,)


class PackedForward(nn.Module):
    """A `forward_class` for the trainer. `compile` needs a GPU. `save_memory` chunks the logits."""

    def __init__(
        self, model: Any, temperature: float = 1.0, compile: bool = False,
        save_memory: bool = False, verify: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.model, self.temperature, self.is_compiled = model, temperature, compile
        self.chunk_logits = save_memory or not compile
        self.logp_function: Callable[..., Tensor] = compute_per_token_logps
        if verify:
            verify_packing(model)
        enable_packed_attention(model)
        if compile:
            self.logp_function = compile_function(compute_per_token_logps)
            for block in model.modules():  # weights are graph inputs, so like blocks share a graph
                if isinstance(block, GradientCheckpointingLayer):
                    block.forward = functools.partial(compile_function(type(block).forward), block)

    def count_tokens(self, sequences: list[list[int]], max_length: int) -> int:
        pairs = itertools.pairwise([[], *sorted(sequences)])
        return sum(len(ids) - get_common_prefix_length(previous, ids) for previous, ids in pairs)

    def forward_sequences(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the log-probs of all targets, concatenated."""
        id_lists, limit = [s.input_ids for s in sequences], get_max_length(self.model.config)
        if (length := max(map(len, id_lists))) > limit:
            raise ValueError(f"a sequence has {length} tokens, but packing is exact up to {limit}")
        # Two blocks, because torch.compile builds a separate graph for a dimension of size 1.
        row = pack_sequences(id_lists, 2 * FLEX_BLOCK if self.is_compiled else 1)
        slots = torch.cat([p[s.logit_indices] for s, p in zip(sequences, row.slots, strict=True)])
        target_ids = torch.cat([sequence.target_ids for sequence in sequences])
        # Each distinct (slot, target) pair is computed once, so N bounds the rows of the logits.
        pairs, inverse = (slots << 32 | target_ids).unique(return_inverse=True)
        inputs = row.input_ids, row.position_ids, row.ends.int(), pairs >> 32, pairs % 2**32
        return self(*map(self.copy_to_device, inputs), length=length)[self.copy_to_device(inverse)]

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        is_cuda = self.model.device.type == "cuda"  # without blocking, to pack the next row early
        return tensor.pin_memory().cuda(non_blocking=True) if is_cuda else tensor

    def forward(self, *inputs: Tensor, length: int) -> Tensor:
        """The output head runs inside this call, where FSDP has gathered its weight."""
        input_ids, positions, ends, slots, targets = inputs
        build_attention = build_flex_attention if self.is_compiled else build_chunked_attention
        attend = build_attention(ends, positions)
        states = compute_hidden_states(self.model, input_ids, positions, attend, length)[slots]
        return self.apply_head(states, targets)  # (T, hidden size) -> (T,)

    def apply_head(self, states: Tensor, target_ids: Tensor) -> Tensor:
        config, weight = self.model.config, self.model.get_output_embeddings().weight
        states = states / getattr(config, "logits_scaling", 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        inputs = states, weight, target_ids, self.temperature, softcap
        head = self.logp_function
        return apply_in_chunks(head, *inputs) if self.chunk_logits else head(*inputs)


@torch.no_grad()
def verify_packing(model: Any) -> None:
    """Raise unless packing equals the model's own forward pass, on a float32 copy of the model."""
    model = copy.deepcopy(model, {id(w): nn.Parameter(w.float()) for w in model.parameters()})
    model.float().eval().set_attn_implementation("eager")
    id_lists, steps = [[5, 6, 7, 8, 9, 3], [5, 6, 7, 4, 3, 9], [9, 4, 8, 3, 6, 5]], torch.arange(6)
    logps = model(torch.tensor(id_lists).to(model.device), use_cache=False).logits.log_softmax(-1)
    sequences = [TokenSequence(ids, steps, steps) for ids in id_lists]  # target i at position i
    packed_logps = PackedForward(model, verify=False).forward_sequences(sequences)
    if not (error := (packed_logps - logps[:, steps, steps].flatten()).abs().mean()) < 2e-4:
        raise ValueError(f"packing changes this model's log-probs by {error:.2g}")
