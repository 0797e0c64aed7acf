"""Run each page's commands in order, with tiny models, tiny data and few steps."""

import functools
import json
import os
import re
import shlex
import shutil

import fork_server
import numpy as np
import pytest
from doc_pages import PAGES, list_code_blocks, list_commands
from job_runner import ROOT
from model_fixtures import make_model, save_model
from transformers import AutoModelForSequenceClassification

from demos.lagoon import motions
from demos.seqco import bulletins
from demos.zges.prm import ProcessRewardModel
from runtime.processes import CPU_SETTINGS
from runtime.storage import write_records

# For each command, the flags that replace the page's.
OVERRIDES = {
    "async_ppo": "--model M --steps 2 --prompts-per-step 4 --samples-per-prompt 2 --eval-rows 4 "
    "--max-new-tokens 4",
    "dpo": "--model M --epochs 1 --rounds 1 --max-new-tokens 4",
    "reo_rl": "--questions 2 --max-new-tokens 8 --samples 1 --budgets 2",
    "zges": "--questions 2 --max-new-tokens 8 --step-tokens 2 --prm-questions 2 --beams 2 "
    "--diagnosis-questions 2",
    "seqco": "--model seq2seq --steps 1 --test-documents 2 --seeds 1 --summary-tokens 4 "
    "--document-tokens 16",
    "red": "--rounds 1 --batch-games 4 --synthetic-games 12 --test-games 6 --seeds 1",
    "lagoon": "--steps 300 --robots 4 --episodes 2",
    "amcn": "--methods ridge",
    "runtime.plotting": "--timeline 1 2",
}
TINY_JOB = "--job=--steps 1 --prompts-per-step 2 --samples-per-prompt 2"
# These need a GPU, vLLM, a download, a terminal or files that only a user has.
UNAVAILABLE_FLAGS = {"--gpus", "--engine", "--download", "--flows", "--game", "--robot", "--play"}

TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
REWARDS = """
def accuracy_reward(completions, answer, **kwargs):
    return [float(text == expected) for text, expected in zip(completions, answer)]

async def judge(completion, row):
    return sum(map(ord, completion)) / 500
"""


def can_run(command):
    module, *arguments = command
    if module in ("dpo", "reo_rl", "zges") and not {"--model", "--data", "--resume"} & {*arguments}:
        return False  # a demo that pretrains for a minute, which the paper's own tests shorten
    return module in OVERRIDES and UNAVAILABLE_FLAGS.isdisjoint(arguments)


def list_runnable_commands(page):
    return list(filter(can_run, list_commands(page, include_inline=False)))


def group_by_flag(arguments):
    groups = [[]]
    for argument in arguments:
        if argument.startswith("--"):
            groups.append([])
        groups[-1].append(argument)
    return groups


def apply_overrides(module, arguments):
    if module == "dpo" and "--resume" in arguments:
        return arguments
    overrides = {group[0]: group for group in group_by_flag(OVERRIDES[module].split())[1:]}
    if "--steps 0" in " ".join(arguments):
        del overrides["--steps"], overrides["--model"]
    if module == "async_ppo" and "--resume" in arguments:
        overrides["--steps"] = ["--steps", "3"]
    if module == "seqco" and "--data" not in arguments:
        del overrides["--model"]
    if "dapo" in arguments:  # it would filter out nearly every group of a random model
        overrides["--reward"] = ["--reward", "r.py:judge"]
    positionals, *groups = group_by_flag(arguments)
    groups = [[TINY_JOB] if group[0].startswith("--job") else group for group in groups]
    groups = [group for group in groups if group[0] not in overrides] + list(overrides.values())
    return positionals + [argument for group in groups for argument in group]


def make_row(n):
    question = {"prompt": f"{n} + 1", "answer": str(n + 1)}
    return question | {"article": f"Report {n}. It is short.", "highlights": f"Report {n}."}


@pytest.fixture(scope="module")
def user_files(tmp_path_factory):
    """The models, data and Python files that the pages name."""
    directory = tmp_path_factory.mktemp("user")
    for seed, name in enumerate(["M", "M2", "M3"]):
        save_model(model := make_model(seed=seed), directory / name)
        (directory / name / "chat_template.jinja").write_text(TEMPLATE)
    model.config.num_labels = 1
    classifier = AutoModelForSequenceClassification.from_config(model.config)
    save_model(classifier, directory / "NAME_OR_DIRECTORY")
    ProcessRewardModel.from_policy(str(directory / "M")).save(directory / "P")
    bulletins.make(directory / "seq2seq", seed=0)

    names = "train test countdown prompts pairs aime aime24 math".split()
    for offset, name in enumerate(names):
        rows = [make_row(n) for n in range(100 * offset, 100 * offset + 12)]
        extra = {"chosen": " yes", "rejected": " no"} if name == "pairs" else {}
        write_records(directory / f"{name}.jsonl", [row | extra for row in rows])
    np.save(directory / "results.npy", motions.procedural(1, speed=0.7))
    frontier = {"aime24": [[0, 4, 8], [0, 0.5, 1]]}
    (directory / "deepseek_r1_distill_qwen_1.5b.json").write_text(json.dumps(frontier))

    (directory / "r.py").write_text(REWARDS)
    for block in (block for page in PAGES for block in list_code_blocks(page, "python")):
        if match := re.match(r"# (my_\w+\.py)\n", block):
            (directory / match[1]).write_text(block)
    for name in "examples", "reo_rl.py":
        (directory / name).symlink_to(ROOT / name)
    return directory


def prepare_command(directory):
    fork_server.fork_workers_directly()
    os.environ.update(CPU_SETTINGS)  # or the command would execute itself again
    os.chdir(directory)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(list_runnable_commands, PAGES)), ids=lambda p: p.name)
def test_commands_succeed(page, user_files, tmp_path):
    directory, log_path = tmp_path / "work", tmp_path / "log"
    shutil.copytree(user_files, directory, symlinks=True)
    first_commands = [("async_ppo", "--out", "runs/a")] if page.name == "runs.md" else []
    for module, *arguments in first_commands + list_runnable_commands(page):
        script = ROOT / f"{module.replace('.', '/')}.py"
        arguments = apply_overrides(module, arguments)
        prepare = functools.partial(prepare_command, directory)
        exit_status = fork_server.run_script(script, arguments, log_path, prepare)
        assert exit_status == 0, f"{module} {shlex.join(arguments)}\n{log_path.read_text()[-2000:]}"
