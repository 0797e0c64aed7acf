"""The SYNTHETIC workload of the GPU benchmarks, which needs no download.

The model has Qwen2.5's shape and random weights. Prompts are as long as GSM8K's with their chat
template. Completion lengths are geometric, and so long-tailed, on any engine.
"""

import math
import random
import string
from pathlib import Path
from typing import Any

from runtime.random_model import build_random_model, save_with_tokenizer

STOP_TOKEN = 0
SHARED_PREFIX_LENGTH, MIN_QUESTION_LENGTH, MAX_QUESTION_LENGTH = 25, 50, 130
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16


def save_model(shape: str, mean_length: int, directory: Path, **overrides: Any) -> str:
    """A model that ends its completion with probability 1 / `mean_length` at every token.

    Dimension 0 of the residual stream is a large constant that no block reads or writes. After the
    final norm it acts as a bias on the logits, which is higher for the stop token.
    """
    import torch

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = build_random_model(shape, **overrides)
    constant, bias = 16.0, 4.0
    stop_bias = bias + math.log(model.config.vocab_size / (mean_length - 1))
    with torch.no_grad():
        for block in model.model.layers:
            block.input_layernorm.weight[0] = block.post_attention_layernorm.weight[0] = 0
            block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
            block.self_attn.o_proj.weight *= 0.1  # so that the constant dominates the norm
        model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[:, 0] = constant
        model.lm_head.weight[STOP_TOKEN, 0] = constant * stop_bias / bias
        model.model.norm.weight[0] = bias / constant / math.sqrt(model.config.hidden_size)
    name = save_with_tokenizer(model.bfloat16().cpu(), directory)
    del model
    torch.cuda.empty_cache()
    return name


def make_prompts(count: int) -> list[str]:
    """One character is one token."""
    rng, prefix = random.Random(0), string.ascii_letters[:SHARED_PREFIX_LENGTH]
    lengths = (rng.randint(MIN_QUESTION_LENGTH, MAX_QUESTION_LENGTH) for _ in range(count))
    return [prefix + "".join(rng.choices(string.ascii_letters, k=length)) for length in lengths]


def make_prompt_ids(count: int) -> list[list[int]]:
    return [list(prompt.encode()) for prompt in make_prompts(count)]


def count_product_parameters(model_directory: str) -> int:
    """The parameters that every token is multiplied by."""
    from runtime import models

    model: Any = models.build_meta_model(models.load_config(model_directory))
    is_untied = not model.config.tie_word_embeddings
    return model.num_parameters() - is_untied * model.get_input_embeddings().weight.numel()


def get_training_flops(config: Any) -> int:
    """For each parameter and token. A frozen weight needs no gradient."""
    return 4 if config.lora_rank else 6


def get_peak_flops() -> float:
    """From the data sheet or, for a GPU that is not listed, that of a large matrix product."""
    import torch

    from benchmarks.measure import product_limit

    listed = [flops for name, flops in PEAK_FLOPS.items() if name in torch.cuda.get_device_name()]
    return listed[0] if listed else product_limit("cuda", "bfloat16")
