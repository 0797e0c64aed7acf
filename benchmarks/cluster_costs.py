"""The ASSUMED workload and costs of benchmarks/cluster_simulation.py, and an engine that has them.

Each constant names its source: AReaL's paper, a data sheet, a measurement on one H100, or a guess.
"""

import bisect
import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The paper's Table 3, and its batch on 8 GPUs (Table 7).
MAX_PROMPTS_PER_STEP, PROMPTS_PER_DEVICE, SAMPLES_PER_PROMPT = 512, 8, 16
MAX_NEW_TOKENS, STALENESS, MINIBATCH_COUNT = 27_648, 8, 4
# The paper's 1.5B run trains on 356,600 tokens/s for 213 s a step, so its mean length is 9,300.
# The log-normal shape, its sigma and the prompt length are guesses.
MEDIAN_TOKENS, LENGTH_SIGMA, PROMPT_TOKENS = 7_200, 0.8, 128

DEVICES_PER_NODE, DEVICE_BYTES = 8, 80e9  # the paper's H800 nodes
MEMORY_BYTES_PER_SECOND = 0.75 * 3.35e12  # the data sheet's, of which the share is a guess
LAYER_SECONDS, ALL_REDUCE_SECONDS = 50e-6, 10e-6  # guesses: kernel launches, and NVLink's latency
TO_HOST_BYTES_PER_SECOND, FROM_HOST_BYTES_PER_SECOND = 45e9, 22e9  # measured: pinned, at 1.5B
NETWORK_BYTES_PER_SECOND = 25e9  # a guess: half of one 400 Gb/s link
ENGINE_MEMORY_FRACTION, MAX_BATCH = 0.85, 1024  # for weights and KV; the GPU recipe's --max-batch
STATE_MEMORY_FRACTION = 0.6  # a guess: what activations leave for 16 bytes per parameter
TRAINING_PASS_COUNT = 4  # in forward passes: one, its recomputation, and a backward pass of two


@dataclass(frozen=True)
class Model:
    parameter_count: float
    layer_count: int
    hidden_size: int
    kv_size: int
    flops_per_second: float  # on each device; the paper's, with dynamic micro-batches
    tensor_parallel_size: int


MODELS = {  # the shapes of DeepSeek-R1-Distill-Qwen, which the paper trains
    "1.5B": Model(1.78e9, 28, 1536, 256, 427e12, 1),
    "7B": Model(7.62e9, 28, 3584, 512, 455e12, 1),
    "32B": Model(32.8e9, 64, 5120, 1024, 388e12, 4),
}


@dataclass(frozen=True)
class Costs:
    """In seconds. The synchronous and the asynchronous system share them."""

    pass_seconds: float  # an engine's decode pass, whatever its batch
    token_seconds: float  # one device's forward pass, per token
    attention_seconds: float = 0.0  # and per square of the sequence's length
    kv_read_seconds: float = 0.0  # a decode pass, per token in the KV cache
    kv_token_count: float = math.inf  # an engine's capacity
    load_seconds: float = 0.0
    publish_seconds: float = 0.0
    tensor_parallel_size: int = 1

    @classmethod
    def from_model(cls, model: Model, device_count: int) -> "Costs":
        size, weight_bytes = model.tensor_parallel_size, 2 * model.parameter_count
        kv_bytes, bandwidth = 4 * model.layer_count * model.kv_size, size * MEMORY_BYTES_PER_SECOND
        layer_seconds = LAYER_SECONDS + 2 * ALL_REDUCE_SECONDS * (size > 1)
        network_seconds = weight_bytes / NETWORK_BYTES_PER_SECOND
        return cls(
            pass_seconds=model.layer_count * layer_seconds + weight_bytes / bandwidth,
            token_seconds=2 * model.parameter_count / model.flops_per_second,
            attention_seconds=2 * model.layer_count * model.hidden_size / model.flops_per_second,
            kv_read_seconds=kv_bytes / bandwidth,
            kv_token_count=(size * ENGINE_MEMORY_FRACTION * DEVICE_BYTES - weight_bytes) / kv_bytes,
            load_seconds=weight_bytes / size / FROM_HOST_BYTES_PER_SECOND,
            publish_seconds=weight_bytes / TO_HOST_BYTES_PER_SECOND
            + network_seconds * (device_count > DEVICES_PER_NODE),
            tensor_parallel_size=size,
        )

    def get_forward_seconds(self, token_count: int) -> float:
        return token_count * (self.token_seconds + token_count * self.attention_seconds)

    def get_training_seconds(
        self, lengths: Sequence[int], world_size: int, has_proximal_pass: bool
    ) -> float:
        """Ranks share a minibatch evenly and communicate for free, but no sequence is split."""
        seconds = 0.0
        for index in range(MINIBATCH_COUNT):
            minibatch = lengths[index::MINIBATCH_COUNT]
            forward = [self.get_forward_seconds(PROMPT_TOKENS + length) for length in minibatch]
            pass_count = TRAINING_PASS_COUNT + (has_proximal_pass and index > 0)
            seconds += pass_count * max(sum(forward) / world_size, *forward)
        return seconds


def sample_lengths(group_index: int) -> list[int]:
    """Return the completion lengths of a group, which are the same for every system."""
    generator = np.random.default_rng(group_index)
    lengths = generator.lognormal(math.log(MEDIAN_TOKENS), LENGTH_SIGMA, SAMPLES_PER_PROMPT)
    return lengths.clip(1, MAX_NEW_TOKENS).astype(int).tolist()


class TimedEngine:
    """Continuous batching on a simulated clock, which skips to the pass that ends a completion.

    A running request reserves its mean context in the KV cache, and none is preempted for space.
    """

    def __init__(self, costs: Costs) -> None:
        self.costs, self.time, self.pass_count = costs, 0.0, 0
        self.waiting: deque[tuple[int, int]] = deque()  # a group index and a length
        self.running: list[tuple[int, int, int]] = []  # a heap; the last pass, then the same
        self.context_tokens, self.reserved_tokens = 0, 0.0

    def schedule_requests(self) -> None:
        while self.waiting and len(self.running) < MAX_BATCH:
            reservation = PROMPT_TOKENS + self.waiting[0][1] / 2
            if self.running and self.reserved_tokens + reservation > self.costs.kv_token_count:
                return
            group_index, length = self.waiting.popleft()
            heapq.heappush(self.running, (self.pass_count + length, group_index, length))
            self.context_tokens += PROMPT_TOKENS
            self.reserved_tokens += reservation
            self.prefill_tokens(PROMPT_TOKENS)

    def prefill_tokens(self, token_count: int) -> None:
        self.time += self.costs.get_forward_seconds(token_count) / self.costs.tensor_parallel_size

    def load_weights(self) -> None:
        self.time += self.costs.load_seconds
        for last_pass, _, length in self.running:  # an interruption discards the KV cache
            self.prefill_tokens(PROMPT_TOKENS + length - (last_pass - self.pass_count))

    def get_decode_seconds(self, pass_count: int) -> float:
        """Return the time of the next `pass_count` passes, if no request ends before the last."""
        costs, batch_size = self.costs, len(self.running)
        compute_seconds = batch_size * costs.token_seconds / costs.tensor_parallel_size
        mean_context = self.context_tokens + batch_size * (pass_count - 1) / 2
        read_seconds = mean_context * costs.kv_read_seconds
        return pass_count * (costs.pass_seconds + compute_seconds + read_seconds)

    def get_next_end_time(self) -> float:
        if not self.running:
            return math.inf
        return self.time + self.get_decode_seconds(self.running[0][0] - self.pass_count)

    def decode_until(self, time: float) -> list[int]:
        """Stop after the pass that reaches `time` or ends a completion, whichever is first.

        Return the group index of each completion that has ended.
        """
        if not self.running:
            self.time = max(self.time, time)
            return []
        pass_count = self.running[0][0] - self.pass_count
        if time < self.get_next_end_time():
            seconds = time - self.time
            pass_count = bisect.bisect_left(range(pass_count), seconds, key=self.get_decode_seconds)
        self.time += self.get_decode_seconds(pass_count)
        self.pass_count += pass_count
        self.context_tokens += pass_count * len(self.running)
        group_indices = []
        while self.running and self.running[0][0] == self.pass_count:
            _, group_index, length = heapq.heappop(self.running)
            self.context_tokens -= PROMPT_TOKENS + length
            self.reserved_tokens -= PROMPT_TOKENS + length / 2
            group_indices.append(group_index)
        return group_indices


def get_generation_seconds(costs: Costs, lengths: Sequence[int]) -> float:
    """Return the time in which one engine generates all of `lengths`, without interruption."""
    engine = TimedEngine(costs)
    engine.waiting.extend(enumerate(lengths))
    while engine.waiting or engine.running:
        engine.schedule_requests()
        engine.decode_until(math.inf)
    return engine.time


def split_devices(model: Model, device_count: int) -> tuple[int, int] | None:
    """Return the engine and rank counts that balance the two sides, or None if nothing fits."""
    costs, size = Costs.from_model(model, device_count), model.tensor_parallel_size
    lengths = [length for index in range(MAX_PROMPTS_PER_STEP) for length in sample_lengths(index)]
    generation_seconds = size * get_generation_seconds(costs, lengths)
    training_seconds = costs.get_training_seconds(lengths, 1, has_proximal_pass=True)
    generation_share = generation_seconds / (generation_seconds + training_seconds)
    min_world_size = math.ceil(16 * model.parameter_count / (STATE_MEMORY_FRACTION * DEVICE_BYTES))
    max_engine_count = (device_count - min_world_size) // size
    engine_count = min(round(generation_share * device_count / size), max_engine_count)
    return (engine_count, device_count - size * engine_count) if engine_count > 0 else None
