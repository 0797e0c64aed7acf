"""The checks that reject a job before any worker starts."""

import shutil
from types import SimpleNamespace

import pytest
from job_runner import FUNCTIONS_FILE, assert_launch_fails

from runtime import preflight
from runtime.config import Config
from runtime.placement import ModelSize


@pytest.mark.parametrize(
    "flags, expected_message",
    [
        ("--data missing.jsonl", "--data missing.jsonl: no such file"),
        ("--reward missing.py:f", "--reward missing.py:f"),
        ("--reward FUNCTIONS:nothing", "no function 'nothing'"),
        ("--workflow FUNCTIONS:reward", "async def workflow"),
        ("--gpus 64 --engine torch", "--gpus 64, but torch sees"),
        ("--gpus 8 --rollout-workers 8", "--trainer-workers"),
        ("--max-new-tokens 2000", "limited to 1024"),
        ("--max-prompt-tokens 3", "--max-prompt-tokens"),
        ("--max-new-tokens 1020", "fits in 4 tokens"),
        ("--model ./no/such/directory", "--model ./no/such/directory"),
        ("--reward-model ./no/such/directory", "--reward-model ./no/such/directory"),
        ("--reward-model MODEL", "not a sequence classifier"),
        ("--steps 0 --eval-rows 0", "--eval-rows"),
    ],
)
def test_invalid_job_fails_in_one_line(flags, expected_message, tiny_model, tmp_path):
    flags = flags.replace("MODEL", tiny_model).replace("FUNCTIONS", str(FUNCTIONS_FILE))
    assert_launch_fails(tmp_path / "run", f"--model {tiny_model} {flags}", expected_message)


def test_missing_vllm_error_includes_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    preflight.check_installed(Config(gpus=8, engine="torch"))
    with pytest.raises(ValueError, match="pip install vllm==0.32.0.*--engine torch"):
        preflight.check_installed(Config(gpus=8))


def test_shared_memory_error_includes_required_and_free_sizes(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))
    with pytest.raises(ValueError, match="2.79 GiB .* 0.06 GiB free.*--shm-size"):
        preflight.check_shared_memory(3 * 10**9)


def test_old_driver_is_rejected():
    preflight.check_driver(13000, "13.0")
    with pytest.raises(ValueError, match="up to 12.4, .* CUDA 13.0"):
        preflight.check_driver(12040, "13.0")


def test_missing_compiler_or_header_is_reported(monkeypatch, tmp_path):
    preflight.check_compiler(Config(gpus=1))
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(ValueError, match="Python.h does not exist.*-dev"):
        preflight.check_compiler(Config(gpus=1))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ValueError, match="C compiler.*no-such-compiler"):
        preflight.check_compiler(Config(gpus=1, compile=False))  # vLLM has Triton kernels too
    preflight.check_compiler(Config(gpus=1, compile=False, engine="torch"))


def test_model_larger_than_host_memory_is_rejected():
    preflight.check_host_memory(Config(), ModelSize(10**6, *[1] * 6))
    with pytest.raises(ValueError, match="a smaller --model"):
        preflight.check_host_memory(Config(), ModelSize(10**13, *[1] * 6))
