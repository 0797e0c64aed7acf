"""benchmarks/measure.py, on commands that only sleep and log their steps."""

import sys

import psutil
import pytest

from benchmarks import measure

PROGRAM = """
import json, os, pathlib, sys, time
out, step_count, exit_status = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
out.mkdir()
(out / "pid").write_text(str(os.getpid()))
launch_time = time.monotonic()
for step in range(1, step_count + 1):
    for _ in range(30):  # a single sleep would also elapse while the process is suspended
        time.sleep(0.01)
    with open(out / "metrics.jsonl", "a") as log:
        now = time.monotonic()
        print(json.dumps({"step": step, "seconds": now - launch_time, "time": now}), file=log)
sys.exit(exit_status)
"""


def make_command(out, step_count, exit_status=0):
    return [sys.executable, "-c", PROGRAM, out, str(step_count), str(exit_status)], out


def test_interleaved_runs_alternate_and_exclude_their_suspended_time(tmp_path):
    results = measure.run_interleaved([make_command(tmp_path / name, 4) for name in "ab"])
    first, second = (result.metrics for result in results)
    assert second[0]["time"] < first[-1]["time"] and first[0]["time"] < second[-1]["time"]
    assert all(len(result.metrics) == 4 and result.peak_bytes for result in results)
    # No second is counted for both. The margin allows for a delay in suspending the last one.
    elapsed_seconds = max(first[-1]["time"], second[-1]["time"]) - first[0]["time"]
    timed_seconds = sum(result.skip_steps(1).seconds for result in results)
    assert 1 < timed_seconds < elapsed_seconds + 0.3


def test_failure_of_one_run_kills_the_suspended_ones(tmp_path):
    commands = [make_command(tmp_path / "a", 1000), make_command(tmp_path / "b", 1, exit_status=3)]
    with pytest.raises(SystemExit, match="the run in .*b failed"):
        measure.run_interleaved(commands)
    assert not psutil.pid_exists(int((tmp_path / "a" / "pid").read_text()))


def test_run_is_killed_after_stop_step(tmp_path):
    result = measure.run(*make_command(tmp_path / "a", 1000), stop_step=2)
    assert [record["step"] for record in result.metrics] == [1, 2]
    assert not psutil.pid_exists(int((tmp_path / "a" / "pid").read_text()))
