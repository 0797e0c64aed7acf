"""Compare a forward class or an engine with a model's own forward pass under eager attention.

The comparison runs on a miniature of the model: its own code and settings, with small sizes and
random float32 weights. In bfloat16 the real weights would hide an error such as a missing soft cap
under rounding, and they may be too large for this process, or not downloaded yet.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from packing import PackedForward, TokenSequence, get_max_length
from rollout import Engine, Request, Sample
from runtime import cpu_kernels
from runtime.models import build_meta_model, list_blocks
from runtime.vllm_compatibility import load_beside_vllm

TOLERANCE = 1e-4  # on each log-prob
MAX_SIZE = 16  # of every integer setting, so that any window, however it is named, is this short
MAX_PARAMETER_COUNT = 10**8  # sizes in a list or a nested config are not reduced
SEQUENCE_LENGTH = 40
WEIGHT_GAIN = 1.5  # scores and logits are then large enough for a soft cap of 50 to change them
# At temperature 1 a random model may repeat one token, whose log-prob of 0 would hide any error.
SAMPLING_TEMPERATURE = 10.0
# RoPE's settings depend on the head size, and the layer count is chosen separately.
FIXED_SETTINGS = re.compile(r"layers?$|position|head_dim|head_size|rotary|rope")
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")


# ---- The miniature ----


def describe_layers(model: nn.Module, config: Any) -> list[str]:
    """Describe each block by all but its sizes: its classes, flags and per-layer settings."""

    def describe_module(module: nn.Module) -> tuple[str, dict[str, Any]]:
        flags = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, bool | str | None) and name != "training" and name[0] != "_"
        }
        return type(module).__name__, flags

    blocks = list_blocks(model)
    lists = list_per_layer_settings(config, len(blocks)).values()
    return [
        str([*map(describe_module, block.modules()), *(values[i] for values in lists)])
        for i, block in enumerate(blocks)
    ]


def list_per_layer_settings(config: Any, layer_count: int) -> dict[str, Any]:
    return {
        name: values
        for name, values in vars(config).items()
        if "layer" in name and isinstance(values, list | tuple) and len(values) == layer_count
    }


def shrink_config(config: Any, context: int, layer_count: int | None) -> Any:
    config = copy.deepcopy(config)
    head_count = getattr(config, "num_attention_heads", None)
    head_size = config.hidden_size // head_count if head_count else None
    has_own_head_size = getattr(config, "head_dim", None) not in (None, head_size)
    has_gqa = getattr(config, "num_key_value_heads", head_count) != head_count
    if layer_count:
        for name, values in list_per_layer_settings(config, config.num_hidden_layers).items():
            setattr(config, name, values[:layer_count])
        config.num_hidden_layers = layer_count
    for name, value in vars(config).items():
        if type(value) is not int or FIXED_SETTINGS.search(name):
            continue
        if name.endswith("token_id"):
            vars(config)[name] = 0
        elif name not in WINDOW_SETTINGS or value < context:  # else no sequence would exceed it
            vars(config)[name] = min(value, MAX_SIZE)
    if head_size:
        config.num_attention_heads = 4 if has_gqa else 2
        config.hidden_size = 64 if has_own_head_size else config.num_attention_heads * head_size
        if getattr(config, "num_key_value_heads", None):
            config.num_key_value_heads = 2
    return config


@torch.no_grad()
def build_miniature(model: Any, context: int) -> Any:
    """It has the model's first layers, up to the last that is of a new kind."""

    def build_model(layer_count: int | None) -> Any:
        config = shrink_config(model.config, context, layer_count)
        if build_meta_model(config).num_parameters() > MAX_PARAMETER_COUNT:
            raise MemoryError(f"the miniature has more than {MAX_PARAMETER_COUNT} parameters")
        options = {"dtype": torch.float32, "attn_implementation": None}
        return load_beside_vllm(lambda: AutoModelForCausalLM.from_config(config, **options)).eval()

    layers, miniature = describe_layers(model, model.config), None
    if layers:
        with contextlib.suppress(Exception):  # a setting may index a later layer
            miniature = build_model(max(2, *(layers.index(layer) + 1 for layer in layers)))
    if not miniature or not set(layers) <= set(describe_layers(miniature, miniature.config)):
        miniature = build_model(None)
    for module in miniature.modules():  # a saturated softmax would hide errors, and amplify noise
        if hasattr(module, "scaling") and getattr(module, "head_dim", None):
            module.scaling = min(module.scaling, module.head_dim**-0.5)
    for weight in miniature.parameters():
        if weight.ndim > 1:
            weight.normal_(std=WEIGHT_GAIN * weight.shape[-1] ** -0.5)
        else:  # biases start at 0 and norms at 1, which would hide an omitted one
            weight.add_(0.1 * torch.randn_like(weight))
    return miniature


@contextlib.contextmanager
def isolate_probe() -> Iterator[None]:
    """The probe is deterministic, prints nothing, and leaves the caller's random state alone."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(verbosity)


# ---- The comparisons ----


class Probe:
    """Only the structure of `model` is read, so it may be on the meta device.

    `context` is the length of the longest sequence. Each `find_` method returns "" if the log-probs
    agree, and otherwise a predicate such as "is off by 0.3".
    """

    def __init__(self, model: Any, context: int = 2**31) -> None:
        self.model, self.context, self.tolerance = model, context, TOLERANCE

    @functools.cached_property
    def miniature(self) -> Any:
        """With transformers' default attention."""
        with isolate_probe():
            return build_miniature(self.model, self.context)

    @functools.cached_property
    def reference(self) -> Any:
        reference = copy.deepcopy(self.miniature)
        reference.set_attn_implementation("eager")
        return reference

    @functools.cached_property
    def id_lists(self) -> list[list[int]]:
        """Two sequences with a common prefix, and two shorter ones."""
        config, generator = self.miniature.config, torch.Generator().manual_seed(0)
        length = min(SEQUENCE_LENGTH, get_max_length(config) - 3)
        ids = torch.randint(1, config.vocab_size, (3, length), generator=generator).tolist()
        branch = ids[0][: length // 3] + ids[1][length // 3 :]
        return [ids[0], branch, ids[2][: length // 2], ids[1][:2]]

    def compute_reference_logps(self, ids: list[int], temperature: float = 1.0) -> Tensor:
        logits = self.reference(torch.tensor([ids[:-1]]), use_cache=False).logits[0]
        return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    def find_forward_mismatch(self, build_network: Callable[[Any], Any]) -> str:
        def compute_errors() -> Tensor:
            sequences = [
                TokenSequence(ids[:-1], torch.arange(len(ids) - 1), torch.tensor(ids[1:]))
                for ids in self.id_lists
            ]
            logps = build_network(copy.deepcopy(self.miniature)).forward_sequences(sequences)
            return logps - torch.cat([self.compute_reference_logps(ids) for ids in self.id_lists])

        return describe_mismatch(compute_errors, self.tolerance)

    def find_packing_mismatch(self) -> str:
        def build_network(model: Any) -> PackedForward:
            network = PackedForward(model, verify=False)
            if cpu_kernels.supports_onednn("cpu", torch.float32):
                cpu_kernels.patch_for_training(network)
            return network

        return self.find_forward_mismatch(build_network)

    def find_engine_mismatch(self, build_engine: Callable[[Any], Engine]) -> str:
        def compute_errors() -> Tensor:
            engine, samples = build_engine(copy.deepcopy(self.miniature)), dict[int, Sample]()
            for request_id, ids in enumerate(self.id_lists):
                engine.add_request(request_id, Request(ids, 3, SAMPLING_TEMPERATURE, frozenset()))
            while len(samples) < len(self.id_lists):
                samples |= engine.step()
            errors = []
            for sample in samples.values():
                expected = self.compute_reference_logps(sample.ids, SAMPLING_TEMPERATURE)[-3:]
                errors.append(torch.tensor(sample.logps) - expected)
            return torch.cat(errors) * SAMPLING_TEMPERATURE

        return describe_mismatch(compute_errors, self.tolerance)


def describe_mismatch(compute_errors: Callable[[], Tensor], tolerance: float) -> str:
    try:
        with isolate_probe():
            error = compute_errors().abs().max().item()
    except Exception as exception:  # a model's code can raise anything
        return f"raises {type(exception).__name__}"
    return "" if error <= tolerance else f"is off by {error:.2g}"
