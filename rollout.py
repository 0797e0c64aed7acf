"""Turn prompts into scored groups, on an engine whose weights can change during a completion.

A workflow is a coroutine that turns one row into samples. Many run concurrently, and their requests
share the engine's batch, so the engine waits neither for the longest completion nor for a reward.
AReaL aborts an interrupted request and submits it again. Here the engine preempts it and recomputes
its KV cache, which samples the same distribution. docs/rollout.md uses this file alone.
"""

import asyncio
import copy
import itertools
import math
import operator
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

Row = dict[str, Any]  # one row of a data set: a `prompt`, and the columns that its reward needs

NOT_SAMPLED = -1  # the version of a token that the model did not generate


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float  # 0 is greedy. No top-k or top-p: the trainer uses the whole vocabulary
    stop_tokens: frozenset[int]  # the one that ends a completion is kept as its last token


@dataclass
class Sample:
    """A prompt and its completion, as token ids: encoding the decoded text can give other ids."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # the lists below have one entry for each
    logps: list[float] = field(default_factory=list)  # as sampled: the trainer's logp_behav
    versions: list[int] = field(default_factory=list)  # of the weights that sampled each token
    mask: list[bool] = field(default_factory=list)  # True where the loss applies
    advantages: list[float] | None = None  # if set, used instead of the reward
    reward: float = math.nan  # until a workflow sets it
    truncated: bool = False  # it reached max_new_tokens before a stop token
    is_scored: bool = True  # False if its reward timed out
    reward_parts: dict[str, float] = field(default_factory=dict)  # by name, only for the logs

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens

    def append(self, token: int, logp: float, version: int) -> None:
        self.tokens.append(token)
        self.logps.append(logp)
        self.versions.append(version)
        self.mask.append(version != NOT_SAMPLED)

    def observe(self, tokens: list[int]) -> None:
        """Append tokens that are masked out of the loss, such as a tool's output."""
        for token in tokens:
            self.append(token, 0.0, NOT_SAMPLED)

    def extend(self, turn: "Sample") -> None:
        """Append a further turn, which was generated from `self.ids`."""
        if turn.prompt != self.ids:
            raise ValueError("turn.prompt must equal the `ids` of the sample that it extends")
        self.tokens += turn.tokens
        self.logps += turn.logps
        self.versions += turn.versions
        self.mask += turn.mask
        self.truncated = turn.truncated


@dataclass(eq=False)
class Group:
    """The samples for one row, or the reason why it has none."""

    row: Row
    samples: list[Sample] = field(default_factory=list)
    dropped: Literal["too_long", "filtered", "failed", "invalid"] | None = None
    error: str = ""  # the traceback, if it failed
    reward_parts: list[dict[str, float]] = field(default_factory=list)  # one per reward call
    filtered_rewards: list[float] = field(default_factory=list)  # of samples that were dropped
    timeout_count: int = 0  # of reward calls
    start_time: float = field(default_factory=time.monotonic)
    end_time: float = math.nan


# ---- Engines ----


class Engine(Protocol):
    """It generates only during `step`, so weights can be loaded between any two tokens."""

    version: int

    def add_request(self, request_id: int, request: Request) -> None:
        """Queue a request under an id that has not been used before."""

    def step(self) -> dict[int, Sample]:
        """Advance the running requests by at most one token, and return the finished ones."""

    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Copy in a whole state dict. Running requests keep their tokens and continue."""

    def read_weights(self) -> Iterable[Tensor]:
        """Return the live weights, in any order and layout, with a tied matrix once."""


class TransformersEngine:
    """Generates with a loaded model's own forward pass and KV cache, for any causal LM.

    It is slow: to avoid padding, only requests that start together with one length share a batch.
    """

    def __init__(self, model: Any, seed: int = 0) -> None:
        self.model, self.version = model.eval(), 0
        self.generator = torch.Generator(model.device).manual_seed(seed)
        self.requests: dict[int, tuple[Request, Sample]] = {}
        self.batches: dict[tuple[int, ...], Any] = {}  # request ids -> their KV cache, or None

    def add_request(self, request_id: int, request: Request) -> None:
        self.requests[request_id] = request, Sample(request.prompt)

    def step(self) -> dict[int, Sample]:
        new_ids = sorted(self.requests.keys() - set(itertools.chain(*self.batches)))
        for _, request_ids in itertools.groupby(new_ids, lambda i: len(self.requests[i][1].ids)):
            self.batches[tuple(request_ids)] = None
        self.batches = {ids: self.decode_batch(ids, cache) for ids, cache in self.batches.items()}
        finished = {}
        for request_id, (request, sample) in list(self.requests.items()):
            has_stopped = sample.tokens[-1] in request.stop_tokens
            if has_stopped or len(sample.tokens) == request.max_new_tokens:
                sample.truncated = not has_stopped
                finished[request_id] = self.requests.pop(request_id)[1]
        # A batch that has lost a request is dissolved, and the next step prefills the others again.
        self.batches = {i: kv for i, kv in self.batches.items() if finished.keys().isdisjoint(i)}
        return finished

    @torch.no_grad()
    def decode_batch(self, request_ids: tuple[int, ...], cache: Any) -> Any:
        """Append one token to each request's sample. Return the cache, if the model has one."""
        pairs = [self.requests[request_id] for request_id in request_ids]
        ids = [sample.ids if cache is None else sample.ids[-1:] for _, sample in pairs]
        input_ids = torch.tensor(ids, device=self.model.device)
        options = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
        if cache is not None and hasattr(self.model.base_model, "rotary_emb"):  # Bamba needs these
            options["position_ids"] = torch.full_like(input_ids, len(pairs[0][1].ids) - 1)
        output = self.model(input_ids, **options)
        for (request, sample), logits in zip(pairs, output.logits[:, -1].float(), strict=True):
            logps = (logits / (request.temperature or 1)).log_softmax(-1)  # (V,)
            token = torch.multinomial(logps.exp(), 1, generator=self.generator)
            token_id = int(token if request.temperature else logits.argmax())
            sample.append(token_id, logps[token_id].item(), self.version)
        return output.get("past_key_values")

    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        self.model.load_state_dict(weights)
        self.version, self.batches = version, {}  # the old weights computed those caches

    def read_weights(self) -> Iterable[Tensor]:
        return (t.to(self.model.dtype) for t in {*self.model.state_dict(keep_vars=True).values()})


class VllmEngine:
    """`context` is vLLM's max_model_len: the most tokens in a prompt and its completion together.

    Without `kv_cache_bytes`, vLLM profiles the GPU to fill the fraction `gpu_memory` of it, and no
    other process may allocate GPU memory during that.
    """

    def __init__(
        self,
        model: str,
        *,
        context: int,
        device: str = "cuda",
        dtype: torch.dtype = torch.bfloat16,
        max_batch: int = 512,
        gpu_memory: float = 0.85,
        kv_cache_bytes: int | None = None,
        compile: bool = True,
        seed: int = 0,
        **engine_options: Any,  # further fields of vLLM's EngineArgs
    ) -> None:
        # By default vLLM steps in a child process, which would continue during a weight update.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_HOST_IP"] = "127.0.0.1"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # for top-k; it would need nvcc
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")  # GiB; these two are for CPU builds
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import EngineArgs, LLMEngine

        self.device, uses_graphs = device, compile and device == "cuda"
        # vLLM's default sizes stop at 512. Those above max_batch serve decodes mixed with prefill.
        graph_sizes = {n for n in (1, 8, 16, 32, *range(64, max_batch, 64)) if n < max_batch}
        graph_sizes |= {max_batch * quarters // 4 for quarters in (4, 5, 6, 8)}
        options = EngineArgs(
            model=model,
            dtype=dtype,
            seed=seed,
            max_model_len=context,
            max_num_seqs=max_batch,
            max_num_batched_tokens=max(8192, 2 * max_batch),
            gpu_memory_utilization=gpu_memory,
            kv_cache_memory_bytes=kv_cache_bytes,
            enforce_eager=not uses_graphs,
            cudagraph_capture_sizes=sorted(graph_sizes) if uses_graphs else None,
            async_scheduling=device == "cuda",  # schedules the next pass while this one runs
            logprobs_mode="processed_logprobs",  # after the temperature, like the trainer's
            generation_config="vllm",  # ignore top-k and penalties in generation_config.json
            skip_tokenizer_init=True,
            disable_log_stats=True,
            use_tqdm_on_load=False,
            **{"distributed_executor_backend": "uni"} | engine_options,
        )
        self.llm = LLMEngine.from_engine_args(options)
        (self.model,) = self.llm.apply_model(lambda model: model)
        self.requests: dict[int, Request] = {}
        self.version = 0
        self.llm.set_weight_version("0")

    def add_request(self, request_id: int, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.temperature,
            stop_token_ids=list(request.stop_tokens),
            ignore_eos=True,  # the request's stop tokens are the only ones
            logprobs=0,  # of the sampled token only
            flat_logprobs=True,
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self.llm.add_request(str(request_id), {"prompt_token_ids": request.prompt}, params)
        self.requests[request_id] = request

    def step(self) -> dict[int, Sample]:
        finished = {}
        for output in self.llm.step():
            request_id, completion = int(output.request_id), output.outputs[0]
            request, tokens = self.requests.pop(request_id), list(completion.token_ids)
            sample = Sample(request.prompt, tokens, completion.logprobs.logprobs)
            for span in completion.weight_versions:
                sample.versions += [int(span.version)] * (span.end - span.start)
            sample.mask = [True] * len(tokens)
            sample.truncated = tokens[-1] not in request.stop_tokens
            finished[request_id] = sample
        return finished

    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        # Running requests keep their tokens, lose their KV blocks and return to the waiting queue.
        # The pass that async scheduling has in flight is discarded, and sampled again.
        if not self.llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError(
                f"reset_prefix_cache failed before loading version {version}: KV blocks of "
                f"version {self.version} are still in use"
            )
        self.copy_weights(weights)
        self.llm.set_weight_version(str(version))
        self.version = version

    def copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        if not hasattr(self.model, "lm_head"):  # Gemma 2 has only the embedding, and rejects it
            weights = {name: weights[name] for name in weights if name != "lm_head.weight"}
        if self.device == "cuda" and not self.llm.model_config.is_moe:
            self.model.load_weights(weights.items())  # into the tensors that CUDA graphs read
            torch.cuda.synchronize()  # the caller may overwrite `weights` after this returns
        else:  # the CPU build, and some kernels for experts, have to repack their weights
            for layer in self.model.modules() if self.device == "cpu" else []:
                if hasattr(layer, "w13_weight"):  # experts are repacked only for a new kernel
                    layer.quant_method.moe_kernel = None
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights.items()})

    def read_weights(self) -> Iterable[Tensor]:
        return (weight.to(self.llm.model_config.dtype) for weight in self.model.parameters())


# ---- Workflows ----


@dataclass
class Context:
    """The second argument of a workflow."""

    prompt: list[int]  # the row's prompt, after the chat template
    samples: int  # the number of samples to return
    tokenizer: Any
    temperature: float
    max_new_tokens: int
    rollout: "Rollout" = field(repr=False)
    group: Group = field(repr=False)

    async def generate(
        self,
        prompt: list[int],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        stop_tokens: Iterable[int] = (),
    ) -> Sample:
        """Continue `prompt` until an EOS token, one of `stop_tokens`, or `max_new_tokens`."""
        limit = self.max_new_tokens if max_new_tokens is None else operator.index(max_new_tokens)
        request = Request(
            prompt=[operator.index(token) for token in prompt],
            max_new_tokens=min(limit, self.rollout.max_length - len(prompt)),
            temperature=self.temperature if temperature is None else temperature,
            stop_tokens=self.rollout.stop_tokens.union(stop_tokens),
        )
        sample = await self.rollout.submit_request(request)
        if request.temperature != self.temperature:
            sample.mask = [False] * len(sample.mask)  # these were not sampled from the policy
        return sample

    async def score(self, completion: str) -> float:
        """Return the reward of `completion`: the part named `score`, or else the sum of all."""
        parts = await self.rollout.reward(completion, self.group.row)
        self.group.reward_parts.append(parts)
        return parts.get("score", sum(parts.values()))

    def decode(self, tokens: list[int]) -> str:
        return decode_completion(self.tokenizer, self.rollout.stop_tokens, tokens)


def decode_completion(tokenizer: Any, stop_tokens: frozenset[int], tokens: list[int]) -> str:
    """Return the text without stop tokens. Other special tokens, such as <think>, are kept."""
    return tokenizer.decode([token for token in tokens if token not in stop_tokens])


async def sample_and_score(row: Row, context: Context) -> list[Sample]:
    """The default workflow. Each completion is scored as soon as it ends."""

    async def generate_completion() -> Sample:
        sample = await context.generate(context.prompt)
        sample.reward = await context.score(context.decode(sample.tokens))
        return sample

    return await asyncio.gather(*(generate_completion() for _ in range(context.samples)))


@dataclass
class Rollout:
    """Runs workflows on an engine. They progress only while the caller keeps awaiting `step`."""

    engine: Engine
    tokenizer: Any
    encode: Callable[[Row], list[int]]
    reward: Callable[[str, Row], Awaitable[dict[str, float]]]
    stop_tokens: frozenset[int]
    vocab_size: int
    max_prompt_tokens: int = 512
    max_new_tokens: int = 48
    workflow: Callable[[Row, Context], Awaitable[list[Sample]]] = sample_and_score

    def __post_init__(self) -> None:
        self.max_length = self.max_prompt_tokens + self.max_new_tokens
        self.request_ids = itertools.count()
        self.pending_requests: dict[int, asyncio.Future[Sample]] = {}

    async def step(self) -> None:
        """Step the engine once, then yield to the workflows."""
        if self.pending_requests:
            for request_id, sample in self.engine.step().items():
                future = self.pending_requests.pop(request_id)
                if not future.cancelled():
                    future.set_result(sample)
        await asyncio.sleep(0 if self.pending_requests else 0.002)

    async def submit_request(self, request: Request) -> Sample:
        # Validated here, a bad request fails its own group and not the engine's whole batch.
        self.validate_token_ids(request.prompt)
        if not request.temperature >= 0:
            raise ValueError(f"temperature must be at least 0, got {request.temperature}")
        if request.max_new_tokens <= 0:
            return Sample(request.prompt, truncated=True)
        request_id = next(self.request_ids)
        self.engine.add_request(request_id, request)
        self.pending_requests[request_id] = asyncio.get_running_loop().create_future()
        return await self.pending_requests[request_id]

    async def group(self, row: Row, samples: int, temperature: float) -> Group:
        """Run the workflow on `row`. If it raises, the group is dropped and holds the traceback."""
        row = copy.deepcopy(row)  # a workflow may modify it
        group = Group(row)
        try:
            prompt = self.encode(row)
            if len(prompt) > self.max_prompt_tokens:
                group.dropped = "too_long"
                return group
            context = Context(
                prompt, samples, self.tokenizer, temperature, self.max_new_tokens, self, group
            )
            group.samples = [self.validate_sample(s) for s in await self.workflow(row, context)]
            if not group.samples:
                group.dropped = group.dropped or "filtered"
            elif not any(any(sample.mask) for sample in group.samples):
                raise ValueError("the workflow returned no token to train on: every mask is False")
        except (Exception, asyncio.CancelledError, SystemExit):
            if (task := asyncio.current_task()) and task.cancelling():  # by the caller
                raise
            group.samples, group.dropped, group.error = [], "failed", traceback.format_exc()
        group.end_time = time.monotonic()
        return group

    def validate_sample(self, sample: Sample) -> Sample:
        """Reject a workflow's invalid sample here, where the error can be tied to its row."""
        lists = {name: getattr(sample, name) for name in ("tokens", "logps", "versions", "mask")}
        if sample.advantages is not None:
            sample.advantages = lists["advantages"] = [float(value) for value in sample.advantages]
        if len({len(values) for values in lists.values()}) > 1:
            lengths = ", ".join(f"{name}={len(values)}" for name, values in lists.items())
            raise ValueError(f"per-token lists must have equal lengths, got {lengths}")
        sample.reward = float(sample.reward)
        if not all(map(math.isfinite, [sample.reward, *(sample.advantages or [])])):
            raise ValueError(f"reward={sample.reward} or an advantage is unset or not finite")
        self.validate_token_ids(sample.prompt)
        self.validate_token_ids(sample.ids)
        # A tool's output may exceed max_length. No token was sampled after that position.
        max_completion_length = max(0, self.max_length - len(sample.prompt))
        for values in lists.values():
            del values[max_completion_length:]
        return sample

    def validate_token_ids(self, ids: list[int]) -> None:
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise ValueError(f"expected one or more token ids from 0 to {self.vocab_size - 1}")
