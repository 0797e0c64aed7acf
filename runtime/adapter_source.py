"""A peft adapter as --model: find its base model, and decide whether to continue or merge it."""

import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime import download
from runtime.lora_flags import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, MAX_LORA_RANK, LoraFlags

TENSOR_PATTERN = re.compile(r".*\.\d+\.(.*\.)?(?P<layer>\w+)\.lora_[AB]\.weight")  # in a block
EXPORT_PATTERN = re.compile(r"(initial_)?adapter|best(-step-.*)?")  # in an output directory
# Each changes what the adapter computes, without adding a tensor to its file.
VARIANT_OPTIONS = (
    "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication",
    "target_parameters", "use_qalora",
)  # fmt: skip
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")  # others change the base


@dataclass(frozen=True)
class AdapterSource:
    directory: Path
    base_name: str  # a hub name or a directory
    base_revision: str | None
    settings: dict[str, Any] | None  # the flags that train it further; None unless plain LoRA

    def is_continued(self, flags: LoraFlags, chosen_names: Collection[str]) -> bool:
        """Whether no flag in `chosen_names` differs from the adapter's. If one does, it merges."""
        values, settings = flags.get_lora_settings(), self.settings
        return settings is not None and all(values[n] == settings[n] for n in chosen_names)

    def describe_use(self, is_continued: bool) -> str:
        use = "kept separate from" if is_continued else "merged into"
        return f"adapter  --model is an adapter, which is {use} its base {self.base_name}"


def choose_tokenizer(adapter_directory: Path, base: str) -> str:
    """An adapter's own tokenizer, if it has one, replaces that of `base`."""
    has_tokenizer = (adapter_directory / "tokenizer_config.json").exists()
    return str(adapter_directory) if has_tokenizer else base


def describe_hub_origin(name: str, commit: str | None) -> dict[str, Any] | None:
    """Return the fields of an adapter's config that name a hub model as its base."""
    return {"base_model_name_or_path": name, "revision": commit} if commit else None


def find_adapter(directory: Path, name: str, commit: str | None) -> AdapterSource | None:
    """`directory` and `commit` are what `download.fetch_config` returned for the model `name`."""
    if not (directory / ADAPTER_CONFIG_NAME).exists():
        return None
    if commit:
        download.fetch_files(name, commit, ["adapter_model.*"])
    if not any(directory.glob("adapter_model.*")):
        raise ValueError(f"--model {name} has {ADAPTER_CONFIG_NAME}, but no {ADAPTER_WEIGHTS_NAME}")
    try:
        config = json.loads((directory / ADAPTER_CONFIG_NAME).read_bytes())
        settings = read_plain_settings(config, directory / ADAPTER_WEIGHTS_NAME)
    except Exception as error:  # safetensors has its own type
        raise ValueError(f"--model {name}: cannot read the adapter: {error}") from None
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise ValueError(f"--model {name} is an adapter for {config['task_type']}, not CAUSAL_LM")
    base_name = config.get("base_model_name_or_path") or ""
    for copy_name in ("inputs/model", "initial_model"):  # of the job, and of dpo.py
        path = directory.resolve().parent / copy_name
        is_in_run = EXPORT_PATTERN.fullmatch(directory.resolve().name) and path.is_dir()
        if is_in_run and base_name.endswith(f"/{copy_name}"):
            base_name = str(path)  # the output directory may have been moved
    if not base_name or (os.path.isabs(base_name) and not os.path.isdir(base_name)):
        raise ValueError(
            f"--model {name}: its base model {base_name!r} does not exist; set "
            f"base_model_name_or_path in {ADAPTER_CONFIG_NAME}"
        )
    return AdapterSource(directory, base_name, config.get("revision"), settings)


def map_to_language_model(names: list[str]) -> dict[str, str]:
    """Of a multimodal model's adapter, keep the language model's tensors, and rename them."""
    pattern = re.compile(r"^base_model\.model\.(model\.language_model|language_model\.model)\.")
    if not any(map(pattern.match, names)):
        return {name: name for name in names}
    text_names = [name for name in names if pattern.match(name) or ".lm_head." in name]
    return {name: pattern.sub("base_model.model.model.", name) for name in text_names}


def read_plain_settings(config: dict[str, Any], weights_path: Path) -> dict[str, Any] | None:
    from safetensors import safe_open

    is_plain = config["peft_type"] == "LORA" and not any(map(config.get, VARIANT_OPTIONS))
    is_plain = is_plain and config.get("init_lora_weights", True) in PLAIN_INITIALIZATIONS
    if not (is_plain and weights_path.exists() and config["r"] <= MAX_LORA_RANK):
        return None
    with safe_open(weights_path, "numpy") as file:
        names = map_to_language_model(file.keys()).values()
    matches = [TENSOR_PATTERN.fullmatch(name) for name in names]
    if not matches or not all(matches):
        return None
    alpha_factor = math.sqrt(config["r"]) if config.get("use_rslora") else 1.0
    return {
        "lora_rank": config["r"],
        "lora_alpha": config["lora_alpha"] * alpha_factor,
        "lora_targets": tuple(sorted({match["layer"] for match in matches if match})),
    }
