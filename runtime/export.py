"""Write the policy of a checkpoint as a model directory, for `from_pretrained`.

python -m runtime.export runs/a/checkpoints/step-20 my-model
"""

import argparse
import functools
import warnings
from pathlib import Path

from runtime import checkpoint, reporting, storage
from runtime.adapter_source import choose_tokenizer
from runtime.config import Config, get_run_directory, read_settings
from runtime.inputs import find_base_model
from runtime.lora_flags import LORA_FLAG_NAMES
from runtime.progress import show_elapsed_time


def export_checkpoint(checkpoint_path: str, directory: Path, dtype: str) -> None:
    import torch

    from runtime import lora, models

    base = str(find_base_model(checkpoint_path))
    model = models.load_model(base, getattr(torch, dtype))
    settings = read_settings(get_run_directory(checkpoint_path)) or {}
    if settings.get("lora_rank"):
        flags = Config(**{name: settings[name] for name in LORA_FLAG_NAMES})
        wrapper = lora.add_adapter(model, flags)
    state = {n: {"weight": w.detach()} for n, w in model.named_parameters() if w.requires_grad}
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        checkpoint.load_checkpoint(Path(checkpoint_path), state)
    if settings.get("lora_rank"):
        model = wrapper.merge_and_unload()
    models.save_model(base, model.state_dict(), models.load_tokenizer(base), directory)


def export_merged_model(base: str, adapter_directory: Path, directory: Path) -> None:
    """In float32, since an adapter's update can be smaller than the last bit of a bfloat16 base."""
    import torch

    from runtime import lora, models

    model = lora.merge_adapter(models.load_model(base, torch.float32), adapter_directory)
    tokenizer = models.load_tokenizer(choose_tokenizer(adapter_directory, base))
    models.save_model(base, model.state_dict(), tokenizer, directory)


def export_final_model(directory: Path, base: str, disk_timeout: float) -> None:
    """Merge a run's adapter/ into its model/."""
    merge = functools.partial(export_merged_model, base, directory / "adapter")
    write = functools.partial(storage.write_directory, directory / "model", merge)
    storage.retry_write(write, directory, disk_timeout)


def export_language_model(name: str, directory: Path, tokenizer_name: str) -> None:
    from runtime import models

    models.save_language_model(name, directory, tokenizer_name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Export a checkpoint as a transformers model.")
    parser.add_argument("checkpoint", help="such as runs/a/checkpoints/step-20")
    parser.add_argument("directory", type=Path, help="a new or empty directory")
    dtype_help = "default: the run's, or float32 for an adapter, whose update bfloat16 can lose"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help=dtype_help)
    args = parser.parse_args()
    with reporting.exit_on_input_error():
        if not checkpoint.is_checkpoint(args.checkpoint):
            raise ValueError(f"{args.checkpoint} is not a checkpoints/step-N of a run")
        if args.directory.exists() and any(args.directory.iterdir()):
            raise ValueError(f"{args.directory} is not empty")
        settings = read_settings(get_run_directory(args.checkpoint)) or {}
        default_dtype = None if settings.get("lora_rank") else settings.get("dtype")
        dtype = args.dtype or default_dtype or "float32"
        export = functools.partial(export_checkpoint, args.checkpoint, args.directory, dtype)
        with show_elapsed_time("exporting"):
            storage.retry_write(export, args.directory, 0)
    print(f"wrote {args.directory}")


if __name__ == "__main__":
    main()
