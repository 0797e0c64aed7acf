"""An engine that misses any part of a weight update stops the run."""

import re

import model_fixtures
import pytest
from job_runner import FUNCTIONS_FILE, run_forked

from runtime import checkpoint

GPU_FLAGS = "--gpus 1 --no-compile --prompts-per-step 8 --max-prompt-tokens 64 --max-batch 64"
FAULTS = ["no reload", "one tensor skipped", "previous version"]
GPU_MARKS = [pytest.mark.vllm, pytest.mark.gpu, model_fixtures.needs_gpu]


@pytest.mark.parametrize(
    "fault, flags",
    [(fault, "--dtype bfloat16") for fault in FAULTS]
    + [pytest.param(FAULTS[1], "--dtype float32", marks=pytest.mark.slow)]
    + [
        pytest.param(
            FAULTS[1], "--engine vllm", marks=[pytest.mark.vllm, model_fixtures.needs_cpu_build]
        )
    ]
    + [pytest.param(fault, GPU_FLAGS, marks=GPU_MARKS) for fault in FAULTS],
)
def test_faulty_weight_update_aborts_with_one_line(fault, flags, toy_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHT_FAULT", fault)
    # At the GPU recipe's --lr, one update changes log-probs by less than bfloat16's rounding.
    flags += " --lr 1.7e-5 --staleness 2 --steps 50"
    flags += f" --workflow {FUNCTIONS_FILE}:inject_weight_fault"
    job = run_forked(tmp_path / "run", f"{toy_flags} {flags} --eval-rows 0", status=1)
    line, *other_lines = [line for line in job.output.splitlines() if "error" in line.lower()]
    match = re.match(r"error: engine 0 does not hold the trainer's weights .* version (\d+)", line)
    assert match and not other_lines and "Traceback" not in job.output, job.output
    faulty_version = int(match[1])  # the engine's second update, which may have skipped versions
    assert 2 <= faulty_version <= 6 and len(job.read()) <= faulty_version + 1
    assert all(max(sample["versions"]) < faulty_version for sample in job.read("samples"))
    assert not checkpoint.list_checkpoints(job.out)
