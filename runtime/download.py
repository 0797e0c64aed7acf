"""Fetch a hub model once, in the launcher, at one commit.

Every worker then loads a local directory. None downloads, and none can see a newer commit than the
others, or than the run that it resumes.
"""

import json
import os
from pathlib import Path

from runtime.config import format_flag

CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
TEMPLATE_PATTERN = "additional_chat_templates/*.jinja"
WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


def fetch_config(model: str, revision: str | None, name: str = "model") -> tuple[str, str | None]:
    """Fetch all files but the weights. Return the directory, and the commit of a hub model."""
    if os.path.isdir(model):
        return model, None
    directory = fetch_files(model, revision, CONFIG_PATTERNS, name)
    # Few models have such templates, and the hub's client warns if no file matches.
    fetch_files(model, directory.name, [TEMPLATE_PATTERN, "config.json"], name)
    return str(directory), directory.name


def fetch_weights(model: str, commit: str) -> None:
    for pattern in WEIGHT_PATTERNS:
        if any(fetch_files(model, commit, [pattern]).glob(pattern)):
            return
    raise ValueError(f"--model {model} has no safetensors or PyTorch weights at commit {commit}")


def list_weight_files(directory: Path, model: str) -> list[Path]:
    index_path = directory / "model.safetensors.index.json"
    if index_path.exists() and not (directory / "model.safetensors").exists():
        names = json.loads(index_path.read_text())["weight_map"].values()
        return sorted({directory / Path(name).name for name in names})
    for pattern in WEIGHT_PATTERNS:
        if paths := sorted(directory.glob(pattern)):
            return paths
    raise ValueError(f"{model} has no safetensors or PyTorch weights")


def fetch_files(model: str, revision: str | None, patterns: list[str], name: str = "model") -> Path:
    from huggingface_hub import snapshot_download

    ignored = None if "/" in patterns[0] else "*/*"  # a * would also match in subdirectories
    try:
        directory = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{format_flag(name)} {model} is no directory, and the download failed: {error}"
        ) from None
    return Path(str(directory))
