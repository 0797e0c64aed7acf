"""Add a peft LoRA adapter to a transformers model, in place, and save, load or merge it.

A frozen linear layer W then computes W x + (alpha / rank) B A x. B starts at zero, so the first
policy is the model itself. peft is imported late, since a run without an adapter needs none of it.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runtime.adapter_source import map_to_language_model
from runtime.cpu_kernels import LINEAR_TYPES
from runtime.lora_flags import ADAPTER_WEIGHTS_NAME, LoraFlags
from runtime.models import list_blocks

MAMBA_OUTPUT_LAYERS = ("mixer.out_proj", "mamba.out_proj")  # its fused kernel would skip an adapter


def list_target_layers(model: Any, targets: tuple[str, ...]) -> list[str]:
    """Return the linear layers in the text model's blocks whose names end in one of `targets`."""
    layers = {layer for block in list_blocks(model.get_decoder()) for layer in block.modules()}
    names = [n for n, m in model.named_modules() if m in layers and isinstance(m, LINEAR_TYPES)]
    if not names:
        raise ValueError(f"--lora-rank: a {model.config.model_type} model has no blocks to adapt")
    selected: set[str] = set()
    for target in targets:
        if not (matches := [name for name in names if f".{name}".endswith(f".{target}")]):
            choices = " ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise ValueError(f"--lora-targets: the model has no {target}; choose from {choices}")
        selected.update(matches)
    if not targets:
        return [name for name in names if not name.endswith(MAMBA_OUTPUT_LAYERS)]
    return [name for name in names if name in selected]


def add_adapter(model: Any, flags: LoraFlags, seed: int = 0) -> Any:
    """Freeze `model`, which keeps its dtype, and add a float32 adapter. Return peft's wrapper.

    A classifier's head has not been trained yet, so it is trained whole, as part of the adapter.
    """
    import peft

    names, is_classifier = list_target_layers(model, flags.lora_targets), not model.can_generate()
    heads = [name for name, child in model.named_children() if child is not model.base_model]
    config = peft.LoraConfig(
        r=flags.lora_rank,
        lora_alpha=flags.lora_alpha,  # type: ignore[arg-type]
        target_modules=names,
        fan_in_fan_out=not isinstance(model.get_submodule(names[0]), nn.Linear),
        task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM",
        modules_to_save=heads if is_classifier else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # every rank starts from the same A
        wrapper = peft.get_peft_model(model, config).eval()
    # peft has shortened these, and on loading would take `up_proj` to mean a mixture's experts too.
    config.target_modules = names
    for weight in get_adapter_weights(model).values():
        weight.data = weight.data.float()
    return wrapper


def get_adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def get_base_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that `model` had before `add_adapter`."""
    return {
        re.sub(r"\.(base_layer|original_module)\.", ".", name): weight.detach()
        for name, weight in model.state_dict(keep_vars=True).items()
        if not weight.requires_grad
    }


def get_stored_name(name: str) -> str:
    """Map a parameter's name to its key in adapter_model.safetensors."""
    return "base_model.model." + re.sub(r"(\.modules_to_save)?\.default\.", ".", name)


def write_adapter(config: Any, weights: Mapping[str, Tensor], directory: Path) -> None:
    """Write a directory that peft and vLLM load. `config` is a `peft.LoraConfig`."""
    config.save_pretrained(directory)
    tensors = {get_stored_name(name): weight.detach() for name, weight in weights.items()}
    save_file(tensors, directory / ADAPTER_WEIGHTS_NAME, metadata={"format": "pt"})


def export_adapter(
    model: Any, weights: Mapping[str, Tensor], base: dict[str, Any], directory: Path
) -> None:
    """`base` has the config's `base_model_name_or_path`, and for a hub model its `revision`."""
    config = copy.copy(model.peft_config["default"])
    vars(config).update(base, inference_mode=True)
    write_adapter(config, weights, directory)


@torch.no_grad()
def load_adapter(adapter_weights: Mapping[str, Tensor], directory: Path) -> None:
    """Fill `adapter_weights` in place. A layer that the file lacks keeps its B of zero."""
    weights = {get_stored_name(name): weight for name, weight in adapter_weights.items()}
    stored = load_file(directory / ADAPTER_WEIGHTS_NAME)
    for stored_name, name in map_to_language_model(list(stored)).items():
        tensor = stored[stored_name]
        if name not in weights or weights[name].shape != tensor.shape:
            raise ValueError(
                f"--model: the adapter's {name} does not fit its base model; if peft can merge it, "
                "pass --lora-rank 0"
            )
        if not tensor.isfinite().all():
            raise ValueError(f"--model: the adapter's {name} is not finite")
        weights[name].copy_(tensor)


def read_initial_weights(
    meta_model: Any, flags: LoraFlags, directory: Path | None
) -> dict[str, Tensor]:
    """Return the adapter in `directory`, or zeros, without loading the base model's weights."""
    add_adapter(meta_model, flags)
    weights = {n: torch.zeros(w.shape) for n, w in get_adapter_weights(meta_model).items()}
    if directory:
        load_adapter(weights, directory)
    return weights


def merge_adapter(model: Any, directory: Path) -> Any:
    """Add the adapter in `directory`, of any kind that peft can merge, to `model`'s weights."""
    import peft

    try:
        # By default peft only warns about a tensor that is missing, or that it did not load.
        options: Any = {"torch_device": "cpu", "strict_adapter_check": "error"}
        wrapper = peft.PeftModel.from_pretrained(model, directory, **options)
        return wrapper.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"cannot merge the adapter {directory} into its base: {cause}") from None
