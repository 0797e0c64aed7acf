"""The package, installed outside the checkout from a wheel and from a git URL."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from job_runner import ROOT

from demos.extras import PACKAGE_BY_MODULE
from runtime.storage import read_records

CORE_MODULES = ["async_ppo", "channel", "rollout", "trainer", "packing"]
PAPER_MODULES = ["amcn", "dpo", "lagoon", "red", "reo_rl", "seqco", "zges"]
PAPERS_WITH_EXTRAS = ["amcn", "lagoon", "seqco"]

REASONING_FLAGS = "--model model --data rows.json --reward digits.py:compute_reward --questions 2"
REASONING_FLAGS += " --max-new-tokens 8 --max-batch 64"
# Each paper's flags, and a file that it writes only after training. The slowest are first.
PAPER_RUNS = {
    "reo_rl": (
        f"{REASONING_FLAGS} --train linear --budgets 2 --job='--steps 1 --prompts-per-step 2'",
        "linear-0/model/model.safetensors",
    ),
    "zges": (f"{REASONING_FLAGS} --prm-questions 4", "prm-0/config.json"),
    "seqco": ("--steps 2 --beams 1 --no-baseline", "seqco-0/model.safetensors"),
    "amcn": ("--methods ridge", "predictions-0.csv"),
    "dpo": ("--model model --data rows.json", "model/model.safetensors"),
    "lagoon": ("--steps 300 --robots 4 --episodes 2", "lagoon.pt2"),
    "red": (
        "--encoder lstm --rounds 1 --batch-games 4 --synthetic-games 12 --test-games 6",
        "red-0.pt",
    ),
}


def test_top_level_has_exactly_the_twelve_py_modules():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    expected = sorted(CORE_MODULES + PAPER_MODULES)
    assert sorted(settings["tool"]["setuptools"]["py-modules"]) == expected
    assert sorted(path.stem for path in ROOT.glob("*.py")) == expected
    assert sorted(PAPER_RUNS) == PAPER_MODULES


def run_checked(command, directory, environment=None):
    result = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"


def install_package(requirement, venv):
    """Install `requirement` in a new `venv`, which takes its dependencies from this environment."""
    run_checked([sys.executable, "-m", "venv", "--without-pip", venv], venv.parent)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    run_checked([*pip, "install", "--no-deps", requirement], venv.parent)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return venv


def install_from_wheel_and_git(directory):
    """Return a virtual environment for each. Their source is deleted, so neither can import it."""
    source = directory / "source"
    ignored = [".git", ".venv*", ".*_cache", "__pycache__", "*.egg-info", "build", "dist", "runs"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*ignored))
    git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for arguments in ("init", "add .", "commit -m snapshot"):
        run_checked(f"{git} {arguments}".split(), source)

    with ThreadPoolExecutor(1) as executor:
        git_venv = executor.submit(install_package, f"git+{source.as_uri()}", directory / "git")
        run_checked([sys.executable, "-m", "pip", "wheel", "--no-deps", source], directory)
        (wheel,) = directory.glob("*.whl")
        venvs = {"wheel": install_package(wheel, directory / "wheel"), "git": git_venv.result()}
    shutil.rmtree(source)
    return venvs


def write_inputs(directory, model):
    shutil.copytree(model, directory / "model")
    manual = (ROOT / "docs" / "custom_rewards.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.S):
        (directory / name).write_text(code)
    rows = [{"prompt": f"{i}:", "chosen": "12", "rejected": "ab"} for i in range(20)]
    (directory / "rows.json").write_text(json.dumps(rows))
    (directory / "digits.py").write_text(
        "def compute_reward(completion, row):\n"
        "    return sum(map(str.isdigit, completion)) / max(1, len(completion))\n"
    )
    # On PYTHONPATH, this makes the `demos` extra unavailable to a process and its children.
    (directory / "no_extras").mkdir()
    (directory / "no_extras" / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({list(PACKAGE_BY_MODULE)}))\n"
    )


def run_installed(venv, directory, command, has_extras=False):
    program, *arguments = shlex.split(command)
    python_path = "" if has_extras else str(directory / "no_extras")
    environment = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
    run_checked([venv / "bin" / program, *arguments], directory, environment)


def check_job_and_curves(venv, directory):
    flags = "--reward my_reward.py:reward --workflow my_workflow.py:workflow --steps 2"
    run_installed(venv, directory, f"async-ppo --model model {flags}")
    (out,) = directory.glob("runs/*")
    rewards = [record["reward/short"] for record in read_records(out / "metrics.jsonl")]
    assert rewards == pytest.approx([0.1, 0.1])
    run_installed(venv, directory, f"async-ppo-curves runs/{out.name}")
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")


def check_paper(venv, directory, paper):
    flags, trained_file = PAPER_RUNS[paper]
    command = f"python -m {paper} {flags} --out out/{paper}"
    run_installed(venv, directory, command, has_extras=paper in PAPERS_WITH_EXTRAS)
    out = directory / "out" / paper
    assert json.loads((out / "results.json").read_text())["table"], paper
    assert (out / trained_file).is_file(), paper


def check_every_command(venv, directory):
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(check_job_and_curves, venv, directory)]
        futures += [executor.submit(check_paper, venv, directory, paper) for paper in PAPER_RUNS]
    for future in futures:
        future.result()


def read_python_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*.py")}


@pytest.fixture(scope="module")
def venvs(tmp_path_factory):
    return install_from_wheel_and_git(tmp_path_factory.mktemp("install"))


@pytest.mark.slow
def test_wheel_runs_every_command_from_another_directory(venvs, tiny_model, tmp_path):
    write_inputs(tmp_path, tiny_model)
    check_every_command(venvs["wheel"], tmp_path)


@pytest.mark.slow
def test_git_url_installs_the_same_files_as_the_wheel_and_runs(venvs, tiny_model, tmp_path):
    wheel_files, git_files = (
        read_python_files(next(venvs[name].glob("lib/*/site-packages")))
        for name in ("wheel", "git")
    )
    sources = [*ROOT.glob("*.py"), *ROOT.glob("runtime/**/*.py"), *ROOT.glob("demos/**/*.py")]
    assert wheel_files.keys() == {str(path.relative_to(ROOT)) for path in sources}
    assert git_files == wheel_files
    assert sorted(os.listdir(venvs["git"] / "bin")) == sorted(os.listdir(venvs["wheel"] / "bin"))
    write_inputs(tmp_path, tiny_model)
    check_paper(venvs["git"], tmp_path, "red")
