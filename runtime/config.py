"""Every setting, with its default and help text. It does not import torch, so --help is fast."""

import dataclasses
import itertools
import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from runtime.algorithms import ALGORITHMS, AlgorithmFlags
from runtime.flag_validation import check_ranges, format_flag
from runtime.lora_flags import LORA_LR_FACTOR

# Each may be given several times, or with several values.
LIST_FLAGS = ("data", "eval_data", "reward", "reward_weights", "stop", "tools", "lora_targets")


@dataclass(frozen=True)
class GivenNames:
    """Records which settings were given, since those override presets and a resumed run's."""

    given_names: dataclasses.InitVar[frozenset[str]] = frozenset()

    def __new__(cls, **settings: Any) -> Self:
        # `dataclasses.replace` passes its changes, and then every other field, of which this is
        # the first.
        names = itertools.takewhile(lambda name: name != "given_names", settings)
        instance = super().__new__(cls)
        vars(instance)["given_names"] = frozenset([*names, *settings.get("given_names", ())])
        return instance


@dataclass(frozen=True)
class Config(AlgorithmFlags, GivenNames):
    """Asynchronous PPO for language models (AReaL).

    With no flags it trains a small model on arithmetic, on the CPU. With --gpus N the defaults are
    AReaL's GSM8K recipe, which `--gpus N --help` shows.
    """

    gpus: int = 0
    """GPUs on each node. Half generate and half train; a single one does both; 0 is the CPU."""
    rollout_workers: int | None = None
    """The number of GPUs that generate, or of engines on the CPU, over all nodes."""
    engines_per_gpu: int | None = None
    """Engine processes on each GPU that generates. One vLLM process cannot keep a large GPU busy
    with a small model. None chooses by the model's size and by whether the trainer shares it."""
    tensor_parallel_size: int = 1
    """The number of GPUs, or of processes on the CPU, over which each vLLM engine is split."""
    trainer_workers: int | None = None
    """FSDP ranks over all nodes, each on its own GPU."""
    network_interface: str | None = None
    """The only interface on which a job on several nodes listens, such as eth0. None is the one
    that leads to torchrun's first node. One node listens only on loopback."""
    node_timeout: float = 20.0
    """Seconds after which an unresponsive node ends a job on several nodes."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name, a directory, or a checkpoint such as runs/a/checkpoints/step-20."""
    model_revision: str | None = None
    """The hub branch, tag or commit of --model. None is main. The run records the commit."""
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """auto is vLLM on GPUs and the built-in torch engine on the CPU."""

    task: Literal["auto", "arithmetic", "gsm8k", "math", "code"] = "auto"
    """The reward, and the line added to prompts to ask for its format. For --data, auto is code if
    the rows hold tests and math if not; with --reward or --reward-model too, it adds nothing."""
    data: tuple[str, ...] = ()
    """JSONL, JSON, CSV, TSV or Parquet files, or hub data sets as NAME[:CONFIG][@SPLIT]. It may be
    repeated."""
    eval_data: tuple[str, ...] = ()
    """Test rows, which are only reported. It may be repeated. The default holds out a tenth of
    --data, at most 256 rows."""
    prompt_column: str | None = None
    """None is the first of prompt, question, problem and messages. Dots name a nested column."""
    answer_column: str | None = None
    """The column that the reward sees as `answer`."""
    system_prompt: str | None = None
    """The system message for rows that have none."""
    chat_template: bool = True
    """Wrap text prompts in the model's chat template, if it has one."""
    template_options: str = "{}"
    """JSON for the chat template, such as '{"enable_thinking": false}'."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion, such as </answer>. The completion includes the string."""
    reward: tuple[str, ...] = ()
    """FILE.py:FUNCTION, for `def reward(completion, row) -> float`, or a function in TRL's or
    verl's form, sync or async. It may be repeated."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each --reward. The default is 1 for each."""
    reward_model: str | None = None
    """A transformers sequence classifier, by hub name or directory. Its score replaces the task's
    reward, and is added to --reward."""
    reward_clip: float | None = None
    """Clip training rewards to between this value and its negative."""
    workflow: str | None = None
    """FILE.py:FUNCTION, for `async def workflow(row, context) -> list[Sample]`."""
    workflow_timeout: float = 3600.0
    """Seconds for all of one row's generation and rewards, after which its group fails."""
    reward_timeout: float = 15.0
    """Seconds for one call of the reward, after which it is killed and gets the lowest reward."""
    reward_workers: int | None = None
    """Reward processes for each rollout worker. None is half its share of the cores, at most 8."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call: FILE.py for its typed, documented ones, FILE.py:FUNCTION
    for one, or `python` for a sandboxed interpreter. It may be repeated."""
    max_turns: int = 8
    """The model's turns in one sample with --tools. Calls in the last turn are not run."""
    tool_timeout: float = 15.0
    """Seconds for one tool call, after which it is stopped and the model gets an error message."""
    max_tool_chars: int = 2000
    """A longer tool output loses its middle, which is marked."""
    tool_workers: int = 64
    """The maximum number of concurrent calls of sync tools, for each rollout worker."""

    steps: int = 40
    """The total number of batches to train on. 0 only evaluates."""
    prompts_per_step: int = 8
    samples_per_prompt: int = 8
    staleness: int = 1
    """How many batches generation may run ahead of training; 0 is synchronous RL. It is no age
    limit: a slow group can be overtaken and be trained on later. See age_max in the metrics."""
    max_prompt_tokens: int = 4096
    """Longer prompts are skipped and counted, as are those that leave fewer than --max-new-tokens
    of the model's context."""
    max_new_tokens: int = 48
    """A completion is truncated at this length, and the math reward then gives it 0. With --data,
    --tools or --task gsm8k the default is 512, and with --gpus 1024."""
    overlong_penalty: float = 0.0
    """Subtracted from the reward of a completion that reaches --max-new-tokens."""
    overlong_tokens: int | None = None
    """The penalty rises linearly over this many tokens before --max-new-tokens. None is 20%."""
    dynamic_filter: bool = False
    """Drop groups whose rewards are all equal, and generate replacements."""
    max_filtered: int = 1000
    """Stop after this many consecutive filtered groups, or rows with unusable tests."""
    max_failures: int = 20
    """Stop after this many consecutive groups whose reward or workflow failed."""
    max_restarts: int = 3
    """How many times one launch restarts each rollout worker. Then the run saves and stops."""
    stall_timeout: float = 3600.0
    """Seconds after which an unresponsive rollout worker is restarted, or trainer ends the run."""
    disk_timeout: float = 120.0
    """Seconds for which a failed write, as on a full disk, is retried before the run stops."""
    max_batch: int = 64
    """The maximum number of completions that one engine generates concurrently."""
    engine_memory: float | None = None
    """The fraction of a GPU's memory that its engines may use in total. None is 0.9, or on a GPU
    shared with the trainer, the memory that the trainer does not need."""

    eval_every: int = 0
    """Steps between evaluations; the best model is kept. 0 evaluates only at the start and end."""
    eval_rows: int | None = None
    """Evaluate on at most this many held-out rows. 0 disables evaluation."""
    eval_samples: int = 1
    """Completions per held-out row: the k of avg@k, and the largest k of pass@k."""
    eval_temperature: float | None = None
    """None is --temperature; 0 is greedy."""

    out: str | None = None
    """The output directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out. Flags that are not given keep that run's values. If there is no
    run yet, one starts, provided that the flags say what to train."""
    resume_from: str | None = None
    """A checkpoint of another run, to continue as a new run in --out, with its optimizer state."""
    save_every: int = 0
    """Steps between checkpoints. 0 uses only --save-minutes."""
    save_minutes: float = 15.0
    """Minutes between checkpoints."""
    keep_checkpoints: int = 1
    log_groups: int = 8
    """Groups per step whose completions are written to samples.jsonl."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the output directory."""
    seed: int = 0
    self_test: bool = False
    """Instead of training, test this node: run, save and resume the job on a tiny random model with
    the given --gpus, workers, --engine and --dtype. It downloads nothing."""

    def __post_init__(self, *unused: Any) -> None:
        for name in (*LIST_FLAGS, "adam_betas"):  # in Python, a single value or a list will do
            value = getattr(self, name)
            values = value if isinstance(value, list | tuple) else [] if value is None else [value]
            vars(self)[name] = tuple(str(v) if isinstance(v, Path) else v for v in values)

    def is_given(self, *names: str) -> bool:
        return not vars(self)["given_names"].isdisjoint(names)

    def update(self, **settings: Any) -> "Config":
        """Unlike `dataclasses.replace`, this does not mark `settings` as given by the user."""
        config = dataclasses.replace(self, **settings)
        vars(config)["given_names"] = vars(self)["given_names"]
        return config

    def validate_values(self) -> None:
        """Raise ValueError, naming the flag, for a value or a combination that cannot work."""
        check_ranges(self, MIN_VALUES, {1: "engine_memory"})
        self.validate_algorithm()
        if (self.overlong_tokens or 0) > self.max_new_tokens:
            raise ValueError("--overlong-tokens cannot exceed --max-new-tokens")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"--reward-weights has {len(self.reward_weights)} values, but there are "
                f"{len(self.reward)} of --reward"
            )
        if not all(map(math.isfinite, self.reward_weights)) or not any(self.reward_weights or [1]):
            raise ValueError("--reward-weights must be finite, and not all 0")
        if self.tools and self.workflow:
            raise ValueError("--tools is itself a workflow, so it cannot be used with --workflow")
        if not all(self.stop):
            raise ValueError("--stop cannot be an empty string")
        if self.task in ("math", "code") and not (self.data or self.is_eval_data_only):
            raise ValueError(f"--task {self.task} needs --data")
        if (self.engines_per_gpu or 1) > 1 and not self.gpus:
            raise ValueError("--engines-per-gpu needs --gpus; on the CPU use --rollout-workers")
        if self.resume and not self.out:
            raise ValueError("--resume needs --out, the output directory of the run")
        try:
            json.loads(self.template_options).keys()
        except (ValueError, AttributeError):
            raise ValueError("--template-options must be a JSON object") from None

    @property
    def output_directory(self) -> Path:
        return Path(str(self.out))

    @property
    def is_eval_data_only(self) -> bool:
        return bool(self.eval_data) and not self.data and not self.steps

    @property
    def has_custom_reward(self) -> bool:
        """Whether the user has replaced the task's reward."""
        return bool(self.reward or self.reward_model)

    @property
    def max_length(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def start_method(self) -> str:
        """A forked process cannot use CUDA, and some libraries initialize it on import."""
        return "spawn" if self.gpus else "forkserver"

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or (self.engine == "auto" and self.gpus > 0)


MIN_VALUES = {
    0: "gpus steps staleness overlong_penalty seed eval_every eval_rows eval_temperature "
    "save_every save_minutes log_groups max_restarts disk_timeout",
    1: "rollout_workers trainer_workers reward_workers prompts_per_step samples_per_prompt "
    "max_prompt_tokens max_new_tokens overlong_tokens max_filtered max_failures max_batch "
    "eval_samples keep_checkpoints engines_per_gpu max_turns max_tool_chars tool_workers "
    "tensor_parallel_size node_timeout",
    0.01: "reward_timeout workflow_timeout stall_timeout engine_memory tool_timeout",
    1e-30: "reward_clip",
}


def format_flags(settings: dict[str, Any]) -> list[str]:
    """Return the flags for `settings`, as --name=value so that a value may start with a dash."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, bool):
            flags.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple) and name in LIST_FLAGS:
            flags += [f"{format_flag(name)}={item}" for item in value]
        elif isinstance(value, list | tuple):
            flags += [format_flag(name), *map(str, value)]
        elif value is not None:
            flags.append(f"{format_flag(name)}={value}")
    return flags


def list_given_names(argv: list[str]) -> set[str]:
    """Return the setting that each flag names, whether as --a-b, --a_b, --a-b=1 or --no-a-b."""
    flags = (word[2:].partition("=")[0] for word in argv if word.startswith("--"))
    return {flag.replace("-", "_").removeprefix("no_") for flag in flags}


# AReaL's published GSM8K example. docs/gpus.md lists the differences.
GPU_RECIPE: dict[str, Any] = {
    "model": "Qwen/Qwen2.5-1.5B-Instruct",
    "steps": 300,
    "prompts_per_step": 256,
    "samples_per_prompt": 4,
    "staleness": 2,
    "max_new_tokens": 1024,
    "clip": 0.4,
    "lr": 1.7e-5,
    "weight_decay": 0.017,
    "micro_batch_tokens": 10_240,
    "dtype": "bfloat16",
    "max_batch": 1024,
    "eval_every": 30,
}


def split_list_flags(argv: list[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the values of LIST_FLAGS, of which tyro would keep the last, and the other words."""
    lists: dict[str, list[Any]] = {}
    other_argv, name = [], None
    for word in argv:
        values = [word]
        if word.startswith("--") or word == "-h":
            flag, *values = word[2:].split("=", 1)
            name = flag.replace("-", "_")
        if name in LIST_FLAGS:
            lists.setdefault(name, []).extend(values)
        else:
            other_argv.append(word)
    for name, values in lists.items():
        if not values:
            raise ValueError(f"{format_flag(name)} needs a value")
    try:
        if "reward_weights" in lists:
            lists["reward_weights"] = list(map(float, lists["reward_weights"]))
    except ValueError as error:
        raise ValueError(f"--reward-weights: {error}") from None
    return lists, other_argv


def parse_flags(argv: list[str] | None = None) -> Config:
    import tyro

    @dataclass(frozen=True)
    class Flags(Config):
        __doc__ = Config.__doc__
        given_names: tyro.conf.Suppress[Any] = ()

    lists, other_argv = split_list_flags(sys.argv[1:] if argv is None else argv)
    for name in ("workflow", "reward_model"):  # a user may expect both to apply, as with --reward
        if sum(list_given_names([word]) == {name} for word in other_argv) > 1:
            raise ValueError(f"{format_flag(name)} may be given only once")
    help_flags = [word for word in other_argv if word in ("-h", "--help")]
    other_argv = [word for word in other_argv if word not in help_flags]
    values = vars(tyro.cli(Flags, args=other_argv))
    given = {name: values[name] for name in list_given_names(other_argv) if name in values}
    if help_flags:
        tyro.cli(Flags, default=Flags(**get_defaults(given | lists)), args=help_flags)
    return resolve_config(given | lists)


def get_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on the hardware, the data and the algorithm."""
    defaults = dict(GPU_RECIPE) if given.get("gpus") else {}
    is_eval_data_only = given.get("eval_data") and given.get("steps") == 0
    if given.get("data") or given.get("task") == "gsm8k" or is_eval_data_only or given.get("tools"):
        defaults.setdefault("max_new_tokens", 512)  # 48 suits only the arithmetic task
        defaults.setdefault("micro_batch_tokens", 1024)  # so that a group fits in one micro-batch
    defaults |= ALGORITHMS.get(given.get("algorithm", "areal"), {})
    if given.get("lora_rank"):
        defaults["lr"] = LORA_LR_FACTOR * defaults.get("lr", Config.lr)
    if given.get("critic"):  # the critic is the baseline
        defaults["normalise"] = "batch"
    return defaults


def resolve_config(given: dict[str, Any]) -> Config:
    """`given` overrides a resumed run's settings, which override the defaults."""
    config = Config(**given)
    saved = read_resumed_settings(config)
    defaults = get_defaults(given)
    if saved:
        defaults = {f.name: saved[f.name] for f in dataclasses.fields(Config) if f.name in saved}
        defaults |= {"resume": config.resume, "resume_from": None, "out": None}
        defaults["network_interface"] = None  # the run may continue on other nodes
        if config.is_given("reward") and len(config.reward) != len(Config(**defaults).reward):
            defaults["reward_weights"] = ()
        if config.is_given("algorithm") and config.algorithm != saved.get("algorithm", "areal"):
            preset = get_defaults({"gpus": saved["gpus"], "critic": saved.get("critic")} | given)
            for name in {name for changes in ALGORITHMS.values() for name in changes}:
                defaults[name] = preset.get(name, getattr(Config, name))
    config = config.update(**(defaults | given))
    config.validate_values()

    resolved: dict[str, Any] = {}
    if saved and saved["format_version"] == 1:
        resolved["reward"] = tuple(map(migrate_reward_spec, config.reward))
    if config.task == "auto" and not config.data and not config.is_eval_data_only:
        resolved["task"] = "gsm8k" if config.gpus else "arithmetic"
    config = config.update(**resolved)
    # Absolute paths, so that a run can be resumed from another working directory.
    for name in ("model", "reward_model", "workflow", "loss"):
        resolved[name] = make_absolute(getattr(config, name), name in ("workflow", "loss"))
    for name in ("data", "eval_data", "reward"):
        resolved[name] = tuple(make_absolute(v, name == "reward") for v in getattr(config, name))
    resolved["tools"] = tuple(make_absolute(v, not v.endswith(".py")) for v in config.tools)
    return config.update(**resolved)


def make_absolute(value: Any, is_function: bool) -> Any:
    """Leave a hub name, a built-in function's name and None as they are."""
    path = value and (value.rpartition(":")[0] if is_function else value)
    return os.path.abspath(value) if path and os.path.exists(path) else value


def read_resumed_settings(config: Config) -> dict[str, Any] | None:
    saved = read_settings(Path(config.out)) if config.resume and config.out else None
    if config.resume_from and not saved:
        is_checkpoint = (Path(config.resume_from) / "progress.json").is_file()
        if not (is_checkpoint and (saved := read_settings(get_run_directory(config.resume_from)))):
            raise ValueError(
                f"--resume-from {config.resume_from} is not a checkpoints/step-N inside the output "
                "directory of its run"
            )
    defines_run = config.is_given("model", "data", "task", "gpus", "reward", "reward_model")
    defines_run = defines_run or config.is_given("workflow", "tools")
    if config.resume and config.out and not (saved or defines_run):
        raise ValueError(
            f"--resume: no run was found in --out {config.out}. To start one there, also give "
            "--model, --data, --task or --gpus"
        )
    return saved


def get_run_directory(checkpoint_path: str) -> Path:
    """Links are not resolved, since checkpoints/ may be one."""
    return Path(os.path.abspath(checkpoint_path)).parents[1]


def migrate_reward_spec(spec: str) -> str:
    """Map a stored tasks.py:NAME of a built-in reward to its function in runtime/rewards.py.

    Earlier releases defined these in tasks.py. A tasks.py that exists is the user's, and is kept.
    """
    file, _, name = spec.rpartition(":")
    is_builtin_name = name in ("arithmetic_reward", "math_reward", "code_reward")
    if is_builtin_name and Path(file).name == "tasks.py" and not Path(file).exists():
        return f"{Path(__file__).with_name('rewards.py')}:compute_{name}"
    return spec


FORMAT_VERSION = 2  # of every file in an output directory, checkpoints included


def read_settings(output_directory: Path) -> dict[str, Any] | None:
    """Return the contents of config.json in `output_directory`, or None if there is none."""
    path = output_directory / "config.json"
    if not path.is_file():
        return None
    try:
        settings = json.loads(path.read_text())
        version = settings["format_version"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"--out {output_directory} has a config.json that async_ppo.py did not write"
        ) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"--out {output_directory} has format_version {version}, which needs a newer release"
        )
    return settings
