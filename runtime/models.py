"""Load, validate and export a transformers causal LM."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

# The names of a multimodal checkpoint's language model, in the two layouts that are published.
TEXT_WEIGHT_NAMES = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}


def validate_model(config: PreTrainedConfig) -> None:
    name = f"--model {config.name_or_path}"
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{name} is of type {config.model_type}, which is not a causal LM")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized, so it cannot be trained")


def load_stored_config(name: str) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--model {name}: {error}") from None


def wraps_language_model(config: PreTrainedConfig) -> bool:
    """Whether `config` is of a multimodal model, with a causal LM that also works alone."""
    return type(getattr(config, "text_config", None)) in MODEL_FOR_CAUSAL_LM_MAPPING


def load_config(name: str) -> PreTrainedConfig:
    """For a multimodal model, return the configuration of its language model."""
    config: Any = load_stored_config(name)
    if not wraps_language_model(config):
        return config
    config.text_config.name_or_path = config.name_or_path
    if quantization := getattr(config, "quantization_config", None):
        config.text_config.quantization_config = quantization
    return config.text_config


def load_tokenizer(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without files, transformers builds one from the model's type that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{name} has no tokenizer files; save the tokenizer beside the model")
    return tokenizer


def load_model(name: str, dtype: torch.dtype | str, attention: str | None = None) -> Any:
    """For a multimodal model, load only its language model."""
    validate_model(config := load_config(name))
    logging.disable_progress_bar()  # the bars of several processes would overwrite each other
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": attention}
    if not wraps_language_model(load_stored_config(name)):
        return AutoModelForCausalLM.from_pretrained(name, **options).eval()

    options |= {"config": config, "key_mapping": TEXT_WEIGHT_NAMES, "output_loading_info": True}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it would list each weight of the vision tower as unexpected
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, **options)
    finally:
        logging.set_verbosity(verbosity)
    model, report = loaded
    if missing_names := sorted(report["missing_keys"]):
        raise ValueError(f"--model {name}: its language model lacks the weight {missing_names[0]}")
    return model.eval()


def enable_softcap(model: Any) -> Any:
    """Use eager attention if the model caps attention scores, since the default, SDPA, does not."""
    if any(getattr(module, "attn_logit_softcapping", None) for module in model.modules()):
        model.set_attn_implementation("eager")
    return model


def save_language_model(name: str, directory: Path, tokenizer_name: str | None = None) -> None:
    """Write the language model of the multimodal model `name` as a model of its own."""
    tokenizer = load_tokenizer(tokenizer_name or name)
    save_model(name, load_model(name, "auto").state_dict(), tokenizer, directory)


def list_blocks(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def list_state_tensors(model: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the state dict as the trainer publishes it: in `dtype`, with a tied matrix once."""
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        yield tensor.to(dtype) if tensor.is_floating_point() else tensor


def load_generation_config(name: str) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:  # generation_config.json is optional
        return GenerationConfig.from_model_config(load_config(name))


def load_stop_tokens(name: str, tokenizer: Any) -> frozenset[int]:
    """Return every id that ends a completion. Chat models often have several."""
    ids = load_generation_config(name).eos_token_id
    ids = ids if isinstance(ids, list) else [ids]
    ids = [*ids, tokenizer.eos_token_id, find_end_of_turn_token(tokenizer)]
    return frozenset(i for i in ids if i is not None)


def find_end_of_turn_token(tokenizer: Any) -> int | None:
    """Return the special token that the chat template writes right after the assistant's text."""
    marker = "END OF TEXT"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": marker}]
    try:
        suffix = tokenizer.apply_chat_template(messages, tokenize=False).partition(marker)[2]
    except Exception:  # there is no template, or it raises for this conversation
        return None
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.content.strip() and suffix.lstrip().startswith(token.content):
            return token_id
    return None


def build_meta_model(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def save_model(name: str, weights: dict[str, Tensor], tokenizer: Any, directory: Path) -> None:
    """Write the model `name`, with `weights` instead of its own, for `from_pretrained`."""
    model: Any = build_meta_model(load_config(name))
    model.load_state_dict(weights, assign=True)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and not torch.equal(embedding.weight, head.weight):
        model.config.tie_word_embeddings = False  # whatever the loaded config said
    else:
        model.tie_weights()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    # Written unvalidated: `save_pretrained` rejects some settings that published models have.
    load_generation_config(name).to_json_file(directory / "generation_config.json")
