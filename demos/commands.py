"""Flag parsing and resumable stages for the amcn, lagoon, red, reo_rl and zges commands."""

import atexit
import copy
import dataclasses
import gc
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from runtime import resumable
from runtime.config import check_ranges, format_flag

Options = TypeVar("Options")
Result = TypeVar("Result")


def parse_flags(defaults: Options) -> Options:
    import tyro

    atexit.register(gc.freeze)  # or the exit spends a third of a second collecting torch's objects
    argv = merge_repeated_flags(type(defaults), sys.argv[1:])
    return tyro.cli(type(defaults), default=defaults, args=argv)


def parse_options(defaults: Options) -> Options:
    """Flags override the options of a resumed run, which override `defaults`."""
    return resumable.restore_options(parse_flags(defaults), sys.argv[1:])


def list_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if type(None) in get_args(annotation) else (annotation,)


def merge_repeated_flags(options_class: Any, argv: list[str]) -> list[str]:
    """tyro keeps only a flag's last use. Join those of a list, and refuse a second file or text."""
    types = {f.name: list_union_members(f.type)[0] for f in dataclasses.fields(options_class)}
    chunks: list[list[str]] = [[]]  # each is a flag and its values
    for word in argv:
        if word.startswith("--"):
            chunks.append([])
        chunks[-1].append(word)
    first_chunks: dict[str, list[str]] = {}
    for chunk in chunks[1:]:
        flag, *value = chunk[0].split("=", 1)
        name = flag[2:].replace("-", "_")
        first_chunk = first_chunks.setdefault(name, chunk)
        if get_origin(types.get(name)) is tuple:
            chunk[:1] = [flag, *value]
            if chunk is not first_chunk:
                first_chunk += chunk[1:]
                chunk.clear()
        elif types.get(name) in (str, Path) and chunk is not first_chunk:
            raise ValueError(f"{format_flag(name)} was given twice, but takes one value")
    return list(itertools.chain(*chunks))


def check_common_options(options: Any) -> None:
    """Check --save-minutes and --out, and the choices that tyro checks only on the command line."""
    for field in dataclasses.fields(options):
        value, annotation = getattr(options, field.name), list_union_members(field.type)[0]
        values = [value]
        if get_origin(annotation) is tuple:
            if isinstance(value, str):
                raise ValueError(f"{format_flag(field.name)} must be a tuple, not {value!r}")
            values, annotation = value or [], get_args(annotation)[0]
        for item in values if get_origin(annotation) is Literal else []:
            if item not in (choices := get_args(annotation)):
                raise ValueError(f"{format_flag(field.name)} must be in {choices}, not {item!r}")
    check_ranges(options, {0: "save_minutes"})
    if options.resume and not options.out:
        raise ValueError("--resume needs --out, the output directory of the run")
    resumable.check_output_directory(options.out, options.resume)


def compute_fingerprint(values: Iterable[Any]) -> str:
    """Digest tensors and arrays by their bytes, and other values by their repr."""
    digest = hashlib.sha256()
    for value in values:
        array = value.numpy() if hasattr(value, "numpy") else value
        digest.update(array.tobytes() if hasattr(array, "tobytes") else repr(value).encode())
    return digest.hexdigest()


class TrainingRun(resumable.ResumableRun):
    """Also restores torch's random state, so that a resumed run equals an uninterrupted one.

    If a stage raises, as a user's function may, the result of `get_error_state` is saved.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.generators: list[Any] = []  # each torch.Generator in use, besides the default ones
        self.get_error_state: Callable[[], Any] | None = None

    def __enter__(self) -> "TrainingRun":
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        names = {path.name for path in self.directory.iterdir()}
        if isinstance(exception[1], Exception) and names == {".lock", resumable.SETTINGS_NAME}:
            # There is nothing to resume, so a launch with other flags may use the directory.
            (self.directory / resumable.SETTINGS_NAME).unlink()
        super().__exit__(*exception)

    def list_generators(self) -> list[Any]:
        import torch

        cuda_generators = torch.cuda.default_generators[:1]  # empty until CUDA is initialized
        return [torch.default_generator, *self.generators, *cuda_generators]

    def get_random_states(self) -> list[Any]:
        return [generator.get_state() for generator in self.list_generators()]

    def set_random_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.list_generators(), states, strict=False):
            generator.set_state(state)

    def run_stage(self, name: str, function: Callable[[], Result]) -> Result:
        def call_function() -> tuple[Result, list[Any]]:
            try:
                return function(), self.get_random_states()
            except Exception:
                if self.get_error_state and (state := self.get_error_state()):
                    self.save_state(state)
                raise
            finally:
                self.get_error_state = None

        result, random_states = super().run_stage(name, call_function)
        self.set_random_states(random_states)
        return result

    def iterate(
        self, items: Iterable[Result], objects: dict[str, Any], saves_on_error: bool = False
    ) -> Iterator[Result]:
        """The `iterate` hook of a paper's training loop: yield the unfinished `items`, and save and
        restore `objects` between them. `saves_on_error` copies `objects` after every item."""
        finished_count = 0
        if state := self.get_stage_state():
            finished_count = state["finished_count"]
            for name, target in objects.items():
                set_object_state(target, state["objects"][name])
            self.set_random_states(state["random_states"])

        def get_state() -> dict[str, Any]:
            return {
                "finished_count": finished_count,
                "objects": {name: get_object_state(source) for name, source in objects.items()},
                "random_states": self.get_random_states(),
            }

        for item in itertools.islice(items, finished_count, None):
            if saves_on_error:
                self.get_error_state = copy.deepcopy(get_state()).copy
            yield item
            finished_count += 1
            self.save_if_due(get_state)


def get_object_state(source: Any) -> Any:
    """`source` is a module, an optimizer, a random generator, a dict, a list or a deque."""
    if hasattr(source, "state_dict"):
        return source.state_dict()
    if isinstance(source, random.Random):
        return source.getstate()
    if hasattr(source, "bit_generator"):
        return source.bit_generator.state
    return dict(source) if isinstance(source, dict) else list(source)


def set_object_state(target: Any, state: Any) -> None:
    if hasattr(target, "load_state_dict"):
        target.load_state_dict(state)
    elif isinstance(target, random.Random):
        target.setstate(state)
    elif hasattr(target, "bit_generator"):
        target.bit_generator.state = state
    elif isinstance(target, dict):
        target.update(state)
    else:
        target.clear()
        target.extend(state)
