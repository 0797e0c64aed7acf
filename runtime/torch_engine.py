"""An interruptible generation engine in plain torch, for machines without vLLM.

It implements `rollout.Engine`. Each `step` is one forward pass, either

    prefill   waiting requests take free KV cache rows; common prefixes are computed once, or
    decode    every running request generates one token.

A finished request frees its cache row immediately (continuous batching). A weight update preempts
every running request and requeues it. Its next prefill then covers its prompt and its partial
completion, which is AReaL's interruptible generation.

Keys and values outlive their request in a prefix cache, so a tool loop or a search that extends an
earlier completion computes only the new tokens.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packing import (
    PackedRow,
    apply_softcap,
    build_chunked_attention,
    compute_hidden_states,
    enable_packed_attention,
    get_common_prefix_length,
    pack_sequences,
)
from rollout import Request, Sample
from runtime import cpu_kernels, model_probe
from runtime.models import list_state_tensors, load_model

MAX_PREFILL_TOKENS = 1024  # per pass, unless one request has more
BLOCK_TOKENS = 8  # per block of the prefix cache


def sample_tokens(
    logits: Tensor, temperatures: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of (B, V) logits. Returns tokens and log-probs, both (B,).

    `multinomial` generates a random number for every entry. Sampling a block of the vocabulary and
    then a token in it gives the same distribution with far fewer random numbers.
    """
    batch_indices, block_size = torch.arange(len(logits), device=logits.device), 128
    is_greedy = temperatures == 0
    logps = (logits.float() / temperatures.masked_fill(is_greedy, 1)[:, None]).log_softmax(-1)
    probs = logps.exp()
    if padding := -probs.shape[1] % block_size:
        probs = F.pad(probs, (0, padding))
    probs = probs.unflatten(1, (-1, block_size))  # (B, V / block_size, block_size)
    block_indices = torch.multinomial(probs.sum(-1), 1, generator=generator)[:, 0]
    tokens = (
        block_indices * block_size
        + torch.multinomial(probs[batch_indices, block_indices], 1, generator=generator)[:, 0]
    )
    if is_greedy.any():
        tokens = torch.where(is_greedy, logits.argmax(-1), tokens)
    return tokens, logps[batch_indices, tokens]


class PrefixCache:
    """Keys and values by token prefix, in blocks. The least recently used block is evicted first.

    A block's key is the id of the block before it together with its own tokens, so that equal
    tokens after different prefixes never match.
    """

    def __init__(self, max_block_count: int) -> None:
        self.max_block_count, self.block_ids = max_block_count, itertools.count()
        # Each tensor is (layers, keys and values, heads, BLOCK_TOKENS, head size).
        self.blocks: OrderedDict[tuple[int, ...], tuple[int, Tensor]] = OrderedDict()

    def match_keys(self, ids: list[int]) -> tuple[list[tuple[int, ...]], int]:
        """Return the keys of the cached blocks that `ids` starts with, and the last block id."""
        keys, parent_id = [], -1
        for start in range(0, len(ids), BLOCK_TOKENS):
            key = (parent_id, *ids[start : start + BLOCK_TOKENS])
            if key not in self.blocks:
                break
            keys.append(key)
            parent_id = self.blocks[key][0]
        return keys, parent_id

    def get_blocks(self, ids: list[int]) -> list[Tensor]:
        return [self.blocks[key][1] for key in self.match_keys(ids)[0]]

    def insert(self, ids: list[int], read_kv: Callable[[slice], Tensor]) -> None:
        """`read_kv(positions)` returns a copy of the keys and values at those positions."""
        keys, parent_id = self.match_keys(ids)
        for start in range(len(keys) * BLOCK_TOKENS, len(ids) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            positions = slice(start, start + BLOCK_TOKENS)
            keys.append((parent_id, *ids[positions]))
            parent_id = next(self.block_ids)
            self.blocks[keys[-1]] = parent_id, read_kv(positions)
        for key in reversed(keys):  # so that a block is evicted before the one that it follows
            self.blocks.move_to_end(key)
        while len(self.blocks) > self.max_block_count:
            self.blocks.popitem(last=False)


@dataclass
class RequestState:
    """A request in flight, and its partial completion."""

    request_id: int
    request: Request
    sample: Sample

    @property
    def length(self) -> int:
        return len(self.sample.prompt) + len(self.sample.tokens)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens


class TorchEngine:
    """`model` is a name to load, or a loaded model, which the engine then modifies.

    It refuses a model whose log-probs it would change, unless `verify` is False.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        max_batch: int = 128,
        cache_bytes: int = 2 * 2**30,
        prefix_cache_bytes: int = 2**29,
        seed: int = 0,
        verify: bool = True,
    ) -> None:
        model = load_model(model, dtype) if isinstance(model, str) else model
        if verify and (mismatch := find_sampler_mismatch(model_probe.Probe(model))):
            raise ValueError(f"TorchEngine {mismatch}; use rollout.TransformersEngine")
        self.model, self.dtype = model.to(device), dtype
        enable_packed_attention(self.model)
        if cpu_kernels.supports_onednn(device, dtype):
            cpu_kernels.patch_linear_layers(self.model)
        self.device, self.max_batch = device, max_batch
        self.generator = torch.Generator(device).manual_seed(seed)
        self.version = 0
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # running[i] owns row i of the cache

        config = self.model.config
        kv_head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        layer_count = config.num_hidden_layers
        token_bytes = layer_count * 2 * kv_head_count * head_size * dtype.itemsize
        self.max_cache_tokens = cache_bytes // token_bytes
        self.prefix_cache = PrefixCache(prefix_cache_bytes // (token_bytes * BLOCK_TOKENS))
        # For each layer: (keys and values, rows, heads, positions, head size).
        self.cache = [
            torch.zeros(2, 0, kv_head_count, 0, head_size, dtype=dtype, device=device)
        ] * layer_count

    def add_request(self, request_id: int, request: Request) -> None:
        self.waiting.append(RequestState(request_id, request, Sample(request.prompt)))

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        self.model.load_state_dict(weights)
        self.version = version
        # The KV cache is from the old weights. Sorting by id makes each group adjacent again.
        self.waiting = deque(
            sorted([*self.running, *self.waiting], key=lambda state: state.request_id)
        )
        self.running = []
        self.prefix_cache.blocks.clear()

    def read_weights(self) -> Iterator[Tensor]:
        return list_state_tensors(self.model, self.dtype)

    @torch.inference_mode()
    def step(self) -> dict[int, Sample]:
        if batch := self.schedule_requests():
            hidden_states = self.run_prefill(batch)
        elif batch := self.running:
            hidden_states = self.run_decode()
        else:
            return {}
        temperatures = self.make_tensor([float(state.request.temperature) for state in batch])
        logits = self.compute_logits(hidden_states)
        tokens, logps = sample_tokens(logits, temperatures, self.generator)
        for state, token, logp in zip(batch, tokens.tolist(), logps.tolist(), strict=True):
            state.sample.append(token, logp, self.version)
        return self.free_finished_requests()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        config, head = self.model.config, self.model.get_output_embeddings()
        logits = head(hidden_states / getattr(config, "logits_scaling", 1))
        return apply_softcap(logits.float(), getattr(config, "final_logit_softcapping", None))

    def schedule_requests(self) -> list[RequestState]:
        """Dequeue waiting requests in order, while the KV cache fits them at their `max_length`."""
        scheduled: list[RequestState] = []
        max_length = max((state.max_length for state in self.running), default=0)
        token_budget = MAX_PREFILL_TOKENS
        previous_ids: list[int] = []
        for state in self.waiting:
            max_length = max(max_length, state.max_length)
            max_batch_size = max(1, min(self.max_batch, self.max_cache_tokens // max_length))
            if len(self.running) + len(scheduled) >= max_batch_size:
                # Wait for several free rows: prefilling one at a time would share no prefixes.
                if len(scheduled) < max_batch_size // 8:
                    return []
                break
            ids = state.sample.ids
            cached_length = BLOCK_TOKENS * len(self.prefix_cache.get_blocks(ids))
            token_budget -= len(ids) - max(
                cached_length, get_common_prefix_length(previous_ids, ids)
            )
            if token_budget < 0 and scheduled and ids != previous_ids:
                break
            scheduled.append(state)
            previous_ids = ids
        for _ in scheduled:
            self.waiting.popleft()
        return scheduled

    def run_prefill(self, batch: list[RequestState]) -> Tensor:
        """Fill a new cache row for each request, and return its last hidden state."""
        first_cache_row = len(self.running)
        self.running += batch
        self.resize_cache()
        sequences = [state.sample.ids for state in batch]
        packed = pack_sequences(sequences)
        last_slots = torch.stack([sequence_slots[-1] for sequence_slots in packed.slots])
        cached_slots, cached_kv = self.read_prefix_cache(sequences, packed)
        is_new = torch.ones(len(packed.input_ids), dtype=torch.bool)
        is_new[cached_slots] = False
        is_new[last_slots] = True  # their hidden states are needed, and are not cached
        new_slots = is_new.nonzero()[:, 0].to(self.device)
        cached_slots = cached_slots.to(self.device)
        ends, positions = packed.ends.to(self.device), packed.position_ids.to(self.device)
        tree_attention = build_chunked_attention(ends, positions, query_slots=new_slots)
        # (B, max length). Entries past the end of a shorter sequence are masked in decode.
        slots = torch.nn.utils.rnn.pad_sequence(packed.slots, batch_first=True).to(self.device)

        def compute_attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, kw: dict
        ) -> Tensor:
            # (keys and values, heads, slots, head size)
            kv = key.new_empty(2, key.shape[1], len(is_new), key.shape[3])
            if cached_kv is not None:
                kv[:, :, cached_slots] = cached_kv[module.layer_idx]
            kv[:, :, new_slots] = torch.cat([key, value])
            cache_rows = self.cache[module.layer_idx][:, first_cache_row : len(self.running)]
            cache_rows[:, :, :, : slots.shape[1]] = kv[:, :, slots].transpose(1, 2)
            return tree_attention(module, query, kv[:1], kv[1:], kw)

        inputs = packed.input_ids[is_new].to(self.device), positions[new_slots]
        max_length = slots.shape[1]
        hidden_states = compute_hidden_states(self.model, *inputs, compute_attention, max_length)
        for cache_row, ids in enumerate(sequences, first_cache_row):
            self.cache_prefix(cache_row, ids)
        return hidden_states[(is_new.cumsum(0) - 1)[last_slots].to(self.device)]

    def read_prefix_cache(
        self, sequences: list[list[int]], packed: PackedRow
    ) -> tuple[Tensor, Tensor | None]:
        """Return the C cached slots of `packed`, and their (layers, 2, heads, C, size) KV."""
        matches: dict[int, tuple[Tensor, Tensor]] = {}  # by block, since sequences share blocks
        for ids, sequence_slots in zip(sequences, packed.slots, strict=True):
            blocks = self.prefix_cache.get_blocks(ids)
            for block, block_slots in zip(blocks, sequence_slots.split(BLOCK_TOKENS), strict=False):
                matches[id(block)] = block_slots, block
        if not matches:
            return torch.arange(0), None
        slots, kv_blocks = zip(*matches.values(), strict=True)
        return torch.cat(slots), torch.cat(kv_blocks, dim=3)

    def run_decode(self) -> Tensor:
        """Run each request's newest token. The B requests are B slots of one packed sequence."""
        batch_size, max_length = len(self.running), max(state.length for state in self.running)
        tokens = self.make_tensor([state.sample.tokens[-1] for state in self.running])
        positions = self.make_tensor([state.length - 1 for state in self.running])
        cache_rows = torch.arange(batch_size, device=self.device)
        distances = positions[:, None, None, None] - torch.arange(max_length, device=self.device)
        causal_mask = distances >= 0  # (B, 1, 1, length)

        def compute_attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, kw: dict
        ) -> Tensor:
            layer_cache = self.cache[module.layer_idx]
            keys, values = layer_cache[:, :batch_size, :, :max_length]  # (B, heads, length, size)
            keys[cache_rows, :, positions] = key[0].transpose(0, 1)
            values[cache_rows, :, positions] = value[0].transpose(0, 1)
            # Query heads that share a KV head become its query positions, so it is read once.
            query = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
            scale, window, softcap = kw["scaling"], kw.get("sliding_window"), kw.get("softcap")
            mask = causal_mask & (distances < window) if window else causal_mask
            # SDPA has no soft cap, and on a CPU it is slower for so few queries.
            if softcap or (query.is_cpu and query.dtype == torch.float32):
                scores = apply_softcap((query * scale @ keys.mT).float(), softcap)
                output = scores.where(mask, -torch.inf).softmax(-1).to(values.dtype) @ values
            else:
                output = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return output.flatten(1, 2).transpose(0, 1)[None]  # (1, query heads, B, size)

        return compute_hidden_states(self.model, tokens, positions, compute_attention, max_length)

    def free_finished_requests(self) -> dict[int, Sample]:
        """Return finished samples. The last cache row fills each gap, to keep rows contiguous."""
        finished = {}
        for cache_row in reversed(range(len(self.running))):
            state = self.running[cache_row]
            has_stopped = state.sample.tokens[-1] in state.request.stop_tokens
            if has_stopped or state.length == state.max_length:
                state.sample.truncated = not has_stopped
                finished[state.request_id] = state.sample
                self.cache_prefix(cache_row, state.sample.ids[:-1])  # the last token has no KV
                last_state = self.running.pop()
                if last_state is not state:
                    self.running[cache_row] = last_state
                    for layer_cache in self.cache:
                        used_cache = layer_cache[:, :, :, : last_state.length]
                        used_cache[:, cache_row] = used_cache[:, len(self.running)]
        return finished

    def cache_prefix(self, cache_row: int, ids: list[int]) -> None:
        def read_kv(positions: slice) -> Tensor:
            return torch.stack([layer[:, cache_row, :, positions] for layer in self.cache])

        self.prefix_cache.insert(ids, read_kv)

    def resize_cache(self) -> None:
        """Reallocate the KV cache if the running requests could exceed it, so decode never does."""
        _, batch_size, kv_head_count, length, head_size = self.cache[0].shape
        max_length = max(state.max_length for state in self.running)
        if len(self.running) <= batch_size and max_length <= length:
            return
        target_batch_size = min(len(self.running) + len(self.waiting), self.max_batch)
        new_batch_size = max(
            len(self.running), min(target_batch_size, self.max_cache_tokens // max_length)
        )
        overlap = (
            slice(None),
            slice(min(batch_size, new_batch_size)),
            slice(None),
            slice(min(length, max_length)),
        )
        for i, old_cache in enumerate(self.cache):
            self.cache[i] = old_cache.new_zeros(
                2, new_batch_size, kv_head_count, max_length, head_size
            )
            self.cache[i][overlap] = old_cache[overlap]

    def make_tensor(self, values: list[int] | list[float]) -> Tensor:
        return torch.tensor(values, device=self.device)


def find_sampler_mismatch(probe: model_probe.Probe) -> str:
    return probe.find_engine_mismatch(lambda model: TorchEngine(model, verify=False))
