"""Generate from a list of prompts on either engine, outside the asynchronous job.

The dpo, reo_rl and zges demos sample through this.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import packing
from rollout import Engine, Request, Sample, VllmEngine, decode_completion
from runtime import models
from runtime.model_paths import build_builtin_engine, choose_paths


class Generator:
    def __init__(
        self,
        model: str,
        *,
        engine: str = "torch",
        device: str = "cpu",
        context: int = 4096,
        max_batch: int = 128,
        gpu_memory: float = 0.5,
        seed: int = 0,
    ) -> None:
        config = models.load_config(model)
        models.validate_model(config)
        self.context = min(context, packing.get_max_length(config))
        self.tokenizer = models.load_tokenizer(model)
        self.end_tokens = models.load_stop_tokens(model, self.tokenizer)
        self.request_ids = itertools.count()
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        options: dict[str, Any] = dict(device=device, dtype=dtype, max_batch=max_batch, seed=seed)
        self.engine: Engine
        if engine == "torch":
            paths = choose_paths(models.build_meta_model(config), self.context, trains=False)
            if paths.sampler_mismatch:
                print(f"{model} {paths.describe(trains=False, samples=True)}")
            self.engine = build_builtin_engine(model, paths, **options)
        else:
            if models.wraps_language_model(models.load_stored_config(model)):
                self.text_directory = tempfile.TemporaryDirectory()
                models.save_language_model(model, Path(self.text_directory.name))
                model = self.text_directory.name
            self.engine = VllmEngine(model, context=self.context, gpu_memory=gpu_memory, **options)

    def list_random_generators(self) -> list[torch.Generator]:
        """vLLM has none of its own: it samples with torch's default generator."""
        return [self.engine.generator] if hasattr(self.engine, "generator") else []

    def decode_completion(self, tokens: list[int]) -> str:
        return decode_completion(self.tokenizer, self.end_tokens, tokens)

    def __call__(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int | Sequence[int],
        temperature: float = 1.0,
        stop_tokens: Iterable[int] = (),
        on_step: Callable[[list[Sample]], None] = lambda samples: None,
    ) -> list[Sample]:
        """Return a sample per prompt. Adjacent prompts with a common prefix share its prefill.

        After each engine step, `on_step` gets the samples that extend the finished prefix of that
        list, which may be none.
        """
        if isinstance(max_new_tokens, int):
            max_new_tokens = [max_new_tokens] * len(prompts)
        all_stop_tokens = self.end_tokens.union(stop_tokens)
        requests = {}
        for prompt, token_limit in zip(prompts, max_new_tokens, strict=True):
            if len(prompt) + token_limit > self.context:
                raise ValueError(
                    f"a prompt of {len(prompt)} tokens and {token_limit} new ones exceed the "
                    f"context of {self.context}; lower --max-new-tokens"
                )
            requests[next(self.request_ids)] = Request(
                prompt, token_limit, temperature, all_stop_tokens
            )
        for request_id, request in requests.items():
            self.engine.add_request(request_id, request)
        request_ids, finished, samples = list(requests), dict[int, Sample](), list[Sample]()
        with tqdm(total=len(requests), unit="completion", delay=5, leave=False) as progress_bar:
            while (start := len(samples)) < len(requests):
                finished |= self.engine.step()
                while len(samples) < len(requests) and request_ids[len(samples)] in finished:
                    samples.append(finished[request_ids[len(samples)]])
                progress_bar.update(len(finished) - progress_bar.n)
                on_step(samples[start:])
        return samples
