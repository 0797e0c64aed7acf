"""--tensor-parallel-size, from the command line."""

import model_fixtures
import pytest
from job_runner import Job, run
from test_job import assert_task_learned


@pytest.mark.vllm
@model_fixtures.needs_cpu_build
def test_indivisible_head_count_is_refused(toy_flags, tmp_path):
    job = run(tmp_path / "run", f"{toy_flags} --engine vllm --tensor-parallel-size 4", status=1)
    assert "error: --tensor-parallel-size 4 does not divide 2, the attention head" in job.output
    assert "Traceback" not in job.output and not job.out.exists()


@pytest.mark.vllm
@model_fixtures.needs_cpu_build
def test_job_learns_on_two_ranks(toy_flags, tmp_path):
    flags = "--engine vllm --tensor-parallel-size 2 --steps 30 --lr 4e-4 --temperature 0.7"
    with Job(tmp_path / "run", f"{toy_flags} {flags} --max-batch 24") as job:
        job.wait_for_step(1)
        engine = job.list_workers()[-1]
        assert any("spawn_main" in " ".join(child.cmdline()) for child in engine.children())
        job.finish()
    assert max(assert_task_learned(job, 30)) < 1e-4
    assert job.read()[-1]["checked_version"] >= 27 and "leaked" not in job.output
    job.assert_gone_within(10)
