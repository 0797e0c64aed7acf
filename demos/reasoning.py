"""What the commands of reo_rl.py and zges.py share: a model, its questions, and their reward."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from demos import commands
from runtime import code_verifier, preflight, processes, reporting
from runtime.config import Config, check_ranges
from runtime.data_loading import Row
from runtime.model_inspection import fit_context
from runtime.progress import show_elapsed_time
from runtime.prompts import encode_prompt
from runtime.reward_functions import is_correct
from runtime.reward_pool import compute_reward_parts
from runtime.tasks import load_splits, load_task

if TYPE_CHECKING:
    from runtime.offline_generation import Generator


@dataclass(frozen=True)
class Shared:
    model: str | None = None
    """A hub name or a directory. None is the demo: a tiny model, trained here on a synthetic task.
    The demo has defaults of its own, which results.json records."""
    data: str | None = None
    """Questions and answers, in any form that async_ppo.py takes. If nothing is trained on them,
    they are the test set."""
    eval_data: str | None = None
    """The test set. If anything is trained, None sets aside a tenth of --data, at most 256."""
    task: Literal["auto", "arithmetic", "gsm8k", "math"] = "auto"
    """This and the next six are as in async_ppo.py."""
    reward: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    system_prompt: str | None = None
    chat_template: bool = True
    template_options: str = "{}"
    questions: int = 200
    """Test on at most this many."""
    max_new_tokens: int = 1024
    temperature: float = 1.0
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """auto is vLLM on a GPU and the built-in sampler on the CPU."""
    gpus: int = 0
    max_batch: int = 512
    """Completions that the engine generates concurrently."""
    seed: int = 0
    seeds: int = 1
    """How many times to repeat it, from --seed upwards."""
    out: str | None = None
    """The output directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out. Flags that are not given keep that run's values."""
    save_minutes: float = 15.0
    """Minutes between checkpoints. A stop signal and the end of a stage also write one."""

    def check(self) -> None:
        check_ranges(self, {1: "questions seeds"})
        Config(**self.get_job_settings()).validate_values()
        if bool(self.model) != bool(self.data or self.task != "auto") or (
            not self.model and (self.eval_data or self.reward)
        ):
            raise ValueError("give both --model and --data (or --task), or neither for the demo")
        commands.check_common_options(self)

    def get_job_settings(self) -> dict[str, Any]:
        """Those that async_ppo.py has too."""
        shared_names = {f.name for f in dataclasses.fields(Shared)} & set(
            Config.__dataclass_fields__
        )
        return {name: getattr(self, name) for name in sorted(shared_names - {"out", "resume"})}


Options = TypeVar("Options", bound=Shared)


def run_command(run: Callable[[Options], None], demo_defaults: Options) -> None:
    with reporting.exit_on_input_error():
        options = commands.parse_options(type(demo_defaults)())
        if not options.model:
            options = commands.parse_options(demo_defaults)
        if not options.gpus:
            processes.restart_with_cpu_settings()
        with show_elapsed_time():
            run(options)


@contextlib.contextmanager
def open_run(
    options: Options,
    load_questions: Callable[[Options], "Questions"],
    write_demo_files: Callable[..., None],
    changeable_names: Iterable[str] = (),
) -> Iterator[tuple[commands.TrainingRun, Options, "Questions"]]:
    """Lock --out, after a user's model and data have been checked or before the demo's are made.

    The options that are yielded name the demo's files, which come from
    `write_demo_files(directory, iterate=...)`.
    """
    questions = load_questions(options) if options.model else None
    fingerprint = questions.compute_fingerprint() if questions else ""
    changeable_names = ["seeds", "max_batch", *changeable_names]  # on --resume
    with commands.TrainingRun(options, changeable_names, fingerprint) as training_run:
        if not questions:
            print("the demo: a tiny model, on a synthetic task", flush=True)
            from demos import tiny_model

            directory = training_run.directory / "world"
            training_run.run_stage(
                "pretraining", lambda: write_demo_files(directory, iterate=training_run.iterate)
            )
            options = dataclasses.replace(options, **tiny_model.get_settings(directory))
            questions = load_questions(options)
        yield training_run, options, questions


def sample_weight_bytes(model: str) -> Iterator[bytes]:
    """Yield 64 blocks of each weight file of a local model. Reading all would take minutes."""
    for path in sorted(Path(model).glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for index in range(64):
                yield os.pread(file.fileno(), 4096, size * index // 64)


class Questions:
    """Reads the data, and checks it and the model before anything slow starts."""

    def __init__(self, options: Shared, trains: bool, spare_tokens: int = 0) -> None:
        settings = options.get_job_settings()
        config = Config(**settings, steps=int(trains), eval_rows=options.questions)
        preflight.check_installed(config)
        preflight.check_functions(config)
        print(f"reading {options.data or options.task}", flush=True)
        splits = load_splits(config)
        self.task, self.data_fingerprint = load_task(config, splits), splits.fingerprint
        if not self.task.held_out:
            raise ValueError("--data has too few rows to set any aside; give --eval-data")
        if overlap_count := self.task.overlap_count:
            print(f"{overlap_count} training rows are also test rows, and are left out")
        if (row_count := len(splits.held_out)) > options.questions:
            print(f"--questions selects {options.questions} of {row_count} test rows")
        self.config, self.spare_tokens = config, spare_tokens
        self.models = [config.model]  # all whose weights the results depend on
        preflight.check_gpu_count(config.gpus)
        preflight.check_task(config, self.task)
        self.test = self.select_usable_rows(self.task.held_out, "test")

    def compute_fingerprint(self) -> str:
        weights = (block for model in self.models for block in sample_weight_bytes(model))
        return commands.compute_fingerprint([self.data_fingerprint, *self.test, *weights])

    def encode(self, row: Row, tokenizer: Any) -> list[int]:
        return encode_prompt(row, tokenizer, self.config, self.task.instruction)

    def select_usable_rows(self, rows: list[Row], split_name: str) -> list[Row]:
        """Leave out, and count, the rows that the job would skip."""
        rows = self.select_fitting_rows(self.config.model, rows, split_name)
        if not self.task.checks_rows:
            return rows
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as executor:
            errors = [check.error for check in executor.map(code_verifier.check_row, rows)]
        if all(errors):
            raise ValueError(f"no {split_name} row has usable tests; in the first, {errors[0]}")
        if error_count := sum(map(bool, errors)):
            print(f"{error_count} of {len(rows)} {split_name} rows have unusable tests: left out")
        return list(itertools.compress(rows, (not error for error in errors)))

    def select_fitting_rows(self, model: str, rows: list[Row], split_name: str) -> list[Row]:
        import packing
        from runtime import models

        config, tokenizer = models.load_config(model), models.load_tokenizer(model)
        models.validate_model(config)
        max_length = packing.get_max_length(config) - self.spare_tokens
        limit = fit_context(self.config, max_length).max_prompt_tokens
        fitting_rows = [row for row in rows if len(self.encode(row, tokenizer)) <= limit]
        if not fitting_rows:
            raise ValueError(f"no question fits in the {limit} tokens that --max-new-tokens leaves")
        if long_count := len(rows) - len(fitting_rows):
            print(f"{long_count} of {len(rows)} {split_name} rows exceed {limit} tokens: left out")
        return fitting_rows

    def get_training_rows(self, row_count: int) -> list[Row]:
        rows = [self.task.get_row(i) for i in range(min(row_count, len(self.task.train)))]
        return self.select_usable_rows(rows, "training")

    def build_generator(self, model: str, seed: int, gpu_memory: float = 0.85) -> "Generator":
        from runtime.offline_generation import Generator

        config = self.config
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        return Generator(
            model, engine="vllm" if config.uses_vllm else "torch", device=config.device,
            context=config.max_length + self.spare_tokens, max_batch=config.max_batch,
            gpu_memory=gpu_memory, seed=seed,
        )  # fmt: skip

    def check_answers(self, rows: list[Row], texts: list[str]) -> list[float]:
        """Return 1 for each correct text, and 0 for each other, including one that timed out."""
        assert self.task.reward
        results = compute_reward_parts(self.task.reward, rows, texts)
        if timeout_count := results.count(None):
            print(f"{timeout_count} of {len(results)} reward calls timed out, and count as wrong")
        return [float(parts is not None and is_correct(parts)) for parts in results]
