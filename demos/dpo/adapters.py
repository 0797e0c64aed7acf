"""What `python dpo.py` stores with --lora-rank, and a peft adapter as its --model.

OUT/initial_model/ is the frozen base, and OUT/initial_adapter/ the adapter that the run began with.
"""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from demos import fine_tuning
from demos.dpo.options import Options
from runtime import download
from runtime.adapter_source import choose_tokenizer, describe_hub_origin, find_adapter
from runtime.config import list_given_names
from runtime.export import export_merged_model
from runtime.lora_flags import LORA_FLAG_NAMES, LORA_LR_FACTOR

INITIAL_ADAPTER_NAME = "initial_adapter"


@dataclasses.dataclass
class InitialModel:
    options: Options  # with the flags of an adapter that is continued
    name: str  # of a whole model
    adapter_directory: Path | None = None
    tokenizer_name: str | None = None
    hub_origin: dict[str, Any] | None = None  # for the adapter's config, if `name` is on the hub


@contextlib.contextmanager
def open_initial_model(options: Options) -> Iterator[InitialModel]:
    if stored_name := fine_tuning.find_stored_model(options):
        directory = Path(stored_name).with_name(INITIAL_ADAPTER_NAME)
        yield InitialModel(options, stored_name, directory if options.lora_rank else None)
        return
    directory_name, commit = download.fetch_config(options.model, None)
    adapter = find_adapter(Path(directory_name), options.model, commit)
    if not adapter:
        origin = describe_hub_origin(options.model, commit)
        yield InitialModel(options, options.model, hub_origin=origin)
        return

    given_names = list_given_names(sys.argv[1:])
    is_continued = adapter.is_continued(options, given_names.intersection(LORA_FLAG_NAMES))
    print(adapter.describe_use(is_continued))
    base, commit = download.fetch_config(adapter.base_name, adapter.base_revision)
    if commit:
        download.fetch_weights(adapter.base_name, commit)
    if is_continued:
        lr = options.lr * (1 if options.lora_rank or "lr" in given_names else LORA_LR_FACTOR)
        options = dataclasses.replace(options, **adapter.settings or {}, lr=lr)
        tokenizer_name = choose_tokenizer(adapter.directory, base)
        origin = describe_hub_origin(adapter.base_name, commit)
        yield InitialModel(options, base, adapter.directory, tokenizer_name, origin)
        return
    with tempfile.TemporaryDirectory() as merged_name:
        export_merged_model(base, adapter.directory, Path(merged_name))
        yield InitialModel(options, merged_name)
