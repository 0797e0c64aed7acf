"""What defines a run is copied to inputs/ in its output directory, and is read only from there.

model/          the initial weights, which are also the KL reference, and the tokenizer
adapter/        the initial adapter, if --model is one that is continued; model/ is then its base
hub_model.json  the name and the commit of model/, if it is a hub model's
reward_model/   --reward-model
rows.pickle     every split, with its values' types; held_out.jsonl and validation.jsonl are views
code/           the user's functions; see user_functions.py
"""

import dataclasses
import hashlib
import itertools
import json
import pickle
import shutil
from pathlib import Path
from typing import Any

from runtime import checkpoint, download, processes, storage
from runtime.adapter_source import (
    AdapterSource,
    choose_tokenizer,
    describe_hub_origin,
    find_adapter,
)
from runtime.config import Config, get_run_directory
from runtime.lora_flags import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_WEIGHTS_NAME,
    LORA_FLAG_NAMES,
    LORA_LR_FACTOR,
)
from runtime.output_directory import PreviousRun
from runtime.splits import Splits, compute_fingerprint, find_overlap, split_like_format_1
from runtime.tasks import RowReader, load_splits, make_arithmetic_rows

DATA_FLAGS = ("data", "task", "prompt_column", "answer_column")

# ---- Rows ----


def read_splits(output_directory: Path) -> Splits:
    with (output_directory / "inputs" / "rows.pickle").open("rb") as file:
        return Splits(**pickle.load(file))


def store_splits(output_directory: Path, splits: Splits) -> None:
    def write_pickle(path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(vars(splits), file, protocol=5)

    directory = output_directory / "inputs"
    directory.mkdir(exist_ok=True)
    storage.write_atomically(directory / "rows.pickle", write_pickle)
    for name in ("held_out", "validation"):
        storage.write_records(directory / f"{name}.jsonl", getattr(splits, name))


def resolve_splits(config: Config, previous: PreviousRun | None) -> Splits:
    """A resumed run keeps its stored rows, and reads a file again only if a flag names it."""
    if not previous:
        return load_splits(config)
    is_stored = (previous.directory / "inputs" / "rows.pickle").exists()
    if not previous.checkpoint_path:
        names = (*DATA_FLAGS, "eval_data", "eval_every", "eval_rows")
        if is_stored and previous.settings["steps"] and not config.is_given(*names):
            return read_splits(previous.directory)
        return load_splits(config)

    if is_stored:
        splits = read_splits(previous.directory)
        if config.is_given(*DATA_FLAGS):
            rows = RowReader(config, splits.task_name, splits.is_custom).read_data()
            check_rows_match(compute_fingerprint(rows) == splits.fingerprint, previous)
    elif previous.settings["format_version"] == 1:
        splits = migrate_splits(config, previous)
    else:
        raise ValueError(f"--resume: {previous.directory / 'inputs' / 'rows.pickle'} is missing")
    if config.is_given("eval_data"):
        replace_test_rows(splits, config)
    return splits


def check_rows_match(is_match: bool, previous: PreviousRun) -> None:
    if not is_match:
        source = previous.settings["data"] or previous.settings["task"]
        raise ValueError(
            f"--resume: --data has other training rows than the run in {previous.directory} "
            f"({source})"
        )


def migrate_splits(config: Config, previous: PreviousRun) -> Splits:
    """Rebuild the rows of a run of format 1, which stored only a fingerprint of those it used."""
    saved = previous.settings
    names = ("eval_data", "reward", "reward_model", "workflow")
    reader = RowReader(config.update(**{name: saved.get(name) for name in names}))
    rows = reader.read_data()
    splits = reader.make_splits(rows)
    if splits.fingerprint != saved["data_fingerprint"]:
        splits.train, splits.held_out = split_like_format_1(rows)
        check_rows_match(compute_fingerprint(splits.train) == saved["data_fingerprint"], previous)
    reader.decode_data()
    if not reader.eval_data:
        splits.held_out = splits.held_out if reader.data else make_arithmetic_rows()[1]
    elif config.is_given("eval_data") and config.eval_data != reader.eval_data:
        splits.selection = "validation"  # the caller reads the new test rows
    else:
        splits.held_out, splits.held_out_files = reader.read_test_rows()
        splits.notes.append("the run began by choosing best/ on --eval-data, and still does")
        if count := sum(find_overlap(splits.held_out, rows, bool(config.workflow))):
            splits.notes.append(f"{count:,} rows of --eval-data are also trained on, as before")
    return splits


def replace_test_rows(splits: Splits, config: Config) -> None:
    """The training rows are fixed by now, so an overlap is removed from the new test rows."""
    rows, files = RowReader(config, splits.task_name).read_test_rows()
    if compute_fingerprint(rows) == compute_fingerprint(splits.held_out):
        return
    is_new = [not is_in for is_in in find_overlap(rows, splits.train, bool(config.workflow))]
    if not any(is_new):
        raise ValueError(f"all {len(rows):,} rows of --eval-data are training rows of this run")
    if not splits.held_out_files:  # these were set aside from training, and still choose best/
        splits.validation = splits.held_out
    splits.held_out = list(itertools.compress(rows, is_new))
    splits.held_out_files = list(itertools.compress(files, is_new))
    splits.selection, splits.notes = "validation", []
    if count := is_new.count(False):
        splits.notes.append(f"{count:,} rows of --eval-data are training rows, and are left out")


# ---- Models ----


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str  # as given
    directory: str  # has the model's configuration and tokenizer
    commit: str | None = None  # of a hub model, whose weights may not be downloaded yet
    checkpoint_path: str | None = None  # has the weights, if `directory` does not
    is_stored: bool = False  # it is in inputs/ already
    adapter: AdapterSource | None = None  # what was given, if the fields above describe its base
    adapter_commit: str | None = None
    is_adapter_continued: bool = False

    @property
    def revision(self) -> str | None:
        return self.adapter_commit if self.adapter else self.commit

    @property
    def tokenizer_directory(self) -> str:
        if self.adapter:
            return choose_tokenizer(self.adapter.directory, self.directory)
        return self.directory


def find_stored_model(config: Config, previous: PreviousRun | None, name: str) -> Path | None:
    """`name` is "model" or "reward_model". An evaluation stores only links to the weights."""
    if not previous or not previous.settings["steps"]:
        return None
    is_fixed = name == "model" and previous.checkpoint_path
    path = previous.directory / "inputs" / name
    is_given = config.is_given(name, *(LORA_FLAG_NAMES if name == "model" else ()))
    return path if path.exists() and (is_fixed or not is_given) else None


def resolve_model(config: Config, previous: PreviousRun | None, name: str = "model") -> ModelSource:
    source = str(getattr(config, name))
    if path := find_stored_model(config, previous, name):
        return ModelSource(source, str(path), is_stored=True)
    if checkpoint.is_checkpoint(source):
        return ModelSource(source, str(find_base_model(source)), checkpoint_path=source)
    is_missing = Path(source).is_absolute() and not Path(source).exists()
    if name == "model" and is_missing and previous and previous.checkpoint_path:
        if config.kl_coef and not config.reference_ema:
            raise ValueError(f"--resume: the run's KL reference, --model {source}, is missing")
        return ModelSource(source, str(previous.directory / "model"))  # a run of format 1
    revision = config.model_revision if name == "model" else None
    directory, commit = download.fetch_config(source, revision, name)
    if name != "model" or not (adapter := find_adapter(Path(directory), source, commit)):
        return ModelSource(source, directory, commit)
    chosen_names = [n for n in LORA_FLAG_NAMES if previous or config.is_given(n)]
    is_continued = adapter.is_continued(config, chosen_names)
    print(adapter.describe_use(is_continued))
    base = download.fetch_config(adapter.base_name, adapter.base_revision)
    options = {"adapter": adapter, "adapter_commit": commit, "is_adapter_continued": is_continued}
    return ModelSource(adapter.base_name, *base, **options)  # type: ignore[arg-type]


def apply_model_settings(config: Config, source: ModelSource, is_resumed: bool) -> Config:
    """Return `config` with the commit of a hub model, and the flags of a continued adapter."""
    config = config.update(model_revision=source.revision)
    if source.adapter and source.is_adapter_continued:
        is_lr_resolved = config.lora_rank or is_resumed or config.is_given("lr")
        lr = config.lr * (1 if is_lr_resolved else LORA_LR_FACTOR)
        config = config.update(**source.adapter.settings or {}, lr=lr)
    return config


def find_base_model(checkpoint_path: str) -> Path:
    """Return a model directory with the architecture and the tokenizer of a checkpoint."""
    run_directory = get_run_directory(checkpoint_path)
    for path in (run_directory / "inputs" / "model", run_directory / "model"):
        if path.exists():
            return path
    raise ValueError(f"{checkpoint_path} needs the inputs/model of its run, {run_directory}")


def store_model(
    source: ModelSource, config: Config, name: str = "model", is_multimodal: bool = False
) -> Path:
    target = config.output_directory / "inputs" / name
    if source.is_stored:
        return target
    if source.commit:
        print(f"weights  commit {source.commit[:12]}, downloading what is not cached", flush=True)
        download.fetch_weights(source.name, source.commit)

    def write(directory: Path) -> None:
        directory.mkdir(parents=True)
        if source.checkpoint_path:
            from runtime.export import export_checkpoint

            arguments = source.checkpoint_path, directory, "float32"
            processes.call_in_process(export_checkpoint, *arguments, method=config.start_method)
        elif source.adapter and not source.is_adapter_continued:
            from runtime.export import export_merged_model

            paths = source.directory, source.adapter.directory, directory
            processes.call_in_process(export_merged_model, *paths, method=config.start_method)
        elif is_multimodal:
            from runtime.export import export_language_model

            print("         it is multimodal: only its language model is trained and exported")
            names = source.directory, directory, source.tokenizer_directory
            processes.call_in_process(export_language_model, *names, method=config.start_method)
        else:
            copy_model_files(source, directory, needs_weights=config.steps > 0)
        shutil.rmtree(target, ignore_errors=True)  # or its other files would be kept
        if name == "model":
            # An adapter of the language model alone does not fit the hub's multimodal model.
            origin = dataclasses.replace(source, commit=None) if is_multimodal else source
            store_adapter_inputs(origin, target.parent)

    storage.write_directory(target, write)
    return target


def store_adapter_inputs(source: ModelSource, directory: Path) -> None:
    shutil.rmtree(directory / "adapter", ignore_errors=True)
    (directory / "hub_model.json").unlink(missing_ok=True)
    if source.adapter and source.is_adapter_continued:
        (directory / "adapter").mkdir()
        for name in (ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME):
            shutil.copyfile(source.adapter.directory / name, directory / "adapter" / name)
            storage.sync_to_disk(directory / "adapter" / name)
    origin = describe_hub_origin(source.name, source.commit)
    if origin and (source.is_adapter_continued or not source.adapter):
        storage.write_json_atomically(directory / "hub_model.json", origin)


def find_initial_adapter(config: Config) -> Path | None:
    path = config.output_directory / "inputs" / "adapter"
    return path if path.exists() else None


def describe_base_model(config: Config) -> dict[str, Any]:
    """Return the fields of an adapter's config that name its base."""
    directory = config.output_directory.absolute() / "inputs"
    if (directory / "hub_model.json").exists():
        return json.loads((directory / "hub_model.json").read_text())
    return {"base_model_name_or_path": str(directory / "model")}


def copy_model_files(source: ModelSource, target: Path, needs_weights: bool) -> None:
    directory, tokenizer_directory = Path(source.directory).absolute(), source.tokenizer_directory
    for pattern in [*download.CONFIG_PATTERNS, download.TEMPLATE_PATTERN]:
        for path in Path(tokenizer_directory).glob(pattern):
            (copy := target / path.relative_to(tokenizer_directory)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    if tokenizer_directory != source.directory:  # an adapter's; no file of the base's may mix in
        (target / ADAPTER_CONFIG_NAME).unlink()
        for pattern in ("config.json", "generation_config.json", "*.index.json"):
            for path in directory.glob(pattern):
                shutil.copyfile(path, target / path.name)
    for path in download.list_weight_files(directory, source.name):
        if not needs_weights:
            (target / path.name).symlink_to(path)
        elif source.commit:  # the hub's cache never modifies a file, but a user may
            storage.link_or_copy(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)


def compute_model_digest(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def untie_separate_head(directory: Path, template: dict[str, Any]) -> dict[str, Any]:
    """Correct a config.json that says two matrices are tied, where the files have two that differ.

    `template` is the model's state dict with `keep_vars=True`. Return it, with any such change.
    """
    import torch
    from safetensors import safe_open

    counts = [id(tensor) for tensor in template.values()]
    tied_names = {name for name, tensor in template.items() if counts.count(id(tensor)) > 1}
    tensors = []
    for path in download.list_weight_files(directory, str(directory)) if tied_names else []:
        if path.suffix == ".bin":
            weights = torch.load(path, map_location="cpu", mmap=True)
            tensors += [weights[name] for name in tied_names & weights.keys()]
        else:
            with safe_open(path, "pt") as file:
                tensors += [file.get_tensor(name) for name in tied_names & set(file.keys())]
    if all(torch.equal(tensor, tensors[0]) for tensor in tensors[1:]):
        return template
    print("model    its files have a separate output head, so it is not tied to the embedding")
    model_config = json.loads((directory / "config.json").read_text())
    storage.write_json_atomically(
        directory / "config.json", model_config | {"tie_word_embeddings": False}
    )
    return {name: torch.empty_like(tensor) for name, tensor in template.items()}
