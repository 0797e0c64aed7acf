import asyncio
import math
import multiprocessing
import pickle
import time

import job_functions
import numpy as np
import psutil
import pytest
import reward_fixtures

from runtime import processes, reward_pool, reward_server
from runtime.config import Config
from runtime.reward_functions import Reward, RewardError, validate_reward_parts
from runtime.reward_pool import RewardPool
from runtime.rewards import compute_math_reward
from runtime.user_functions import UserFunction, load_reward


def gather_rewards(pool, calls):
    async def gather_calls():
        return await asyncio.gather(*(pool(*call) for call in calls), return_exceptions=True)

    return asyncio.run(gather_calls())


def test_timeout_kills_worker_blocked_in_c_and_pool_recovers(tmp_path):
    row, start_time = {"pids": str(tmp_path / "pids")}, time.monotonic()
    with RewardPool(job_functions.obey, worker_count=2, timeout=1) as pool:
        results = gather_rewards(pool, [("spin", row)] * 3 + [("", row)])
        assert time.monotonic() - start_time < 10
        assert [type(result) for result in results[:3]] == [TimeoutError] * 3
        assert results[3] == {"": 1}
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))


def test_timeout_excludes_queue_time():
    with RewardPool(job_functions.obey, worker_count=1, timeout=1) as pool:
        assert gather_rewards(pool, [("", {"sleep": 0.1})] * 20) == [{"": 1}] * 20


def test_error_reaches_caller_and_does_not_affect_other_calls():
    calls = [("raise", {}), ("die", {}), ("", {"result": None}), ("", {"result": {"a": 2, "b": 1}})]
    with RewardPool(job_functions.obey) as pool:
        *errors, parts = gather_rewards(pool, calls)
        pool.workers[0].process.kill()  # between calls
        pool.workers[0].process.join()
        assert gather_rewards(pool, [("", {})]) == [{"": 1}]
    assert parts == {"a": 2, "b": 1}
    for error, message in zip(errors, ["KeyError", "status 3", "returned None"], strict=True):
        assert isinstance(error, RewardError) and message in str(error)


def test_math_verify_runs_in_reward_worker():
    with RewardPool(compute_math_reward) as pool:
        assert gather_rewards(pool, [(r"\boxed{\frac{1}{2}}", {"answer": "0.5"})]) == [{"": 1}]


@pytest.mark.parametrize("result", [None, math.nan, math.inf, "1", [1], {}, {"a": None}])
def test_non_finite_or_non_numeric_result_is_rejected(result):
    with pytest.raises(ValueError, match="the reward returned"):
        validate_reward_parts(result)


@pytest.mark.parametrize("result", [True, 1, np.float32(1), np.bool_(True)])
def test_bool_int_and_numpy_results_are_accepted(result):
    assert validate_reward_parts(result) == {"": 1.0}


def test_keys_beside_a_score_need_not_be_numbers():
    result = {"score": 1, "acc": np.bool_(True), "pred": "42", "gap": math.nan}
    assert validate_reward_parts(result) == {"score": 1.0, "acc": 1.0}
    with pytest.raises(ValueError, match="the reward returned"):
        validate_reward_parts({"score": None, "acc": 1})


def test_offline_timeout_gets_the_lowest_reward(capsys):
    rows = [{"sleep": 60}, {"result": -1}, {"result": {"score": 2, "acc": 1}}]
    with RewardPool(job_functions.obey, worker_count=2, timeout=0.5) as pool:  # for both calls
        assert reward_pool.compute_rewards(pool, rows, [""] * 3) == [-1, -1, 2]
        assert "1 of 3 calls of the reward timed out" in capsys.readouterr().err
        with pytest.raises(ValueError, match="all 1 calls of the reward exceeded"):
            reward_pool.compute_rewards(pool, rows[:1], [""])


def test_array_of_one_element_is_a_number_in_any_shape():
    assert validate_reward_parts(np.full((1, 1), 0.5)) == {"": 0.5}


@pytest.mark.parametrize("result", [1e308, -1e308, 10**400, {"a": 1e308, "b": 1e308}])
def test_reward_whose_sums_would_overflow_is_rejected(result):
    with pytest.raises(ValueError, match="not a number from -1e.15 to 1e.15"):
        validate_reward_parts(result)
    assert validate_reward_parts({"score": 1, "logged": 1e308}) == {"score": 1}


# ---- Processes that fail ----

SYNC_AND_ASYNC = [reward_fixtures.fail_on_request, reward_fixtures.fail_async_on_request]


@pytest.mark.parametrize("reward", SYNC_AND_ASYNC)
def test_exit_cancellation_and_huge_reward_fail_only_their_call(reward):
    calls = [("exit", {}), ("cancel", {}), ("", {"result": 1e308}), ("", {})]
    with RewardPool(reward) as pool:
        *errors, parts = gather_rewards(pool, calls)
    assert parts == {"": 1} and "\n" not in str(errors[2])
    for error, message in zip(errors, ["SystemExit: 2", "CancelledError", "1e+308"], strict=True):
        assert isinstance(error, RewardError) and message in str(error)


@pytest.mark.parametrize("reward", SYNC_AND_ASYNC)
def test_call_whose_process_is_killed_is_retried_once(reward, tmp_path):
    with RewardPool(reward) as pool:
        row = {"log": tmp_path / "once", "kill_count": 1}
        assert gather_rewards(pool, [("kill", row)]) == [{"": 1}]
        (error,) = gather_rewards(pool, [("kill", {"log": tmp_path / "always", "kill_count": 9})])
    assert "SIGKILL" in str(error) and (tmp_path / "always").read_text() == "xx"


def test_process_that_never_finishes_starting_fails_every_call(tmp_path, monkeypatch):
    monkeypatch.setattr(reward_pool, "MIN_START_TIMEOUT", 0.1)
    (tmp_path / "slow.py").write_text(
        f"import os, time\ntime.sleep(0 if os.getpid() == {psutil.Process().pid} else 30)\n"
        "def reward(completion, row): return 1"
    )
    with RewardPool(UserFunction("--reward", f"{tmp_path}/slow.py:reward"), timeout=0.01) as pool:
        errors = gather_rewards(pool, [("", {})] * 100)
    assert all("did not finish importing" in str(error) for error in errors)


def test_process_whose_pool_is_gone_when_it_has_started_prints_nothing(capfd):
    pipe, child_pipe = multiprocessing.Pipe()
    pipe.send_bytes(pickle.dumps(Reward([job_functions.obey])))
    pipe.close()
    arguments = reward_server.run_reward_process, reward_server.serve_serial_calls, child_pipe
    process = processes.start_process("reward", *arguments)
    process.join()
    processes.kill_process_group(process)
    assert (process.exitcode, *capfd.readouterr()) == (0, "", "")


@pytest.mark.parametrize("reward", [job_functions.obey, reward_fixtures.fail_async_on_request])
def test_canceled_await_does_not_shift_results(reward):
    async def cancel_then_call(pool):
        await pool("", {})
        tasks = [asyncio.create_task(pool("", {"sleep": 0.1, "result": -1})) for _ in range(3)]
        await asyncio.sleep(0.03)
        for task in tasks:
            task.cancel()
        calls = (pool("", {"sleep": 0.1, "result": i}) for i in range(2))
        return await asyncio.wait_for(asyncio.gather(*calls), 10)

    with RewardPool(reward) as pool:
        assert asyncio.run(cancel_then_call(pool)) == [{"": 0}, {"": 1}]


# ---- Async rewards ----


def test_256_calls_of_an_async_judge_run_concurrently():
    async def score_completions(pool):
        barrier = asyncio.Barrier(256)  # the server replies only once every request is open

        async def reply(reader, writer):
            line = await reader.readline()
            await barrier.wait()
            writer.write(line)
            writer.close()

        async with await asyncio.start_server(reply, "127.0.0.1", 0, backlog=256) as server:
            row = {"port": server.sockets[0].getsockname()[1]}
            return await asyncio.gather(*(pool(str(i), row) for i in range(256)))

    with RewardPool(reward_fixtures.ask_judge) as pool:
        assert asyncio.run(score_completions(pool)) == [{"": i} for i in range(256)]


@pytest.mark.parametrize(
    "fault, is_restarted",
    [
        ("hang", False),
        ("block", False),
        pytest.param("block signals", True, marks=pytest.mark.slow),
    ],
)
def test_hung_async_call_does_not_fail_the_others(fault, is_restarted):
    with RewardPool(reward_fixtures.fail_async_on_request, timeout=0.6) as pool:
        process = pool.event_loop_worker.process
        error, *others = gather_rewards(
            pool, [(fault, {"sleep": 0.02})] + [("", {"sleep": 0.1})] * 4
        )
        assert isinstance(error, TimeoutError) and others == [{"": 1}] * 4
        assert gather_rewards(pool, [("", {})]) == [{"": 1}]
        assert (pool.event_loop_worker.process is not process) == is_restarted


# ---- The three forms, outside a job ----

THREE_FORMS = """
import multiprocessing

def native(completion, row):
    child = multiprocessing.Process(target=compute_score, args=(0, "", ""))  # as verl's graders do
    child.start()
    child.join()
    return len(completion) + child.exitcode

async def trl(completions, completion_ids, **columns):
    return [10 * len(completions) + len(ids) for ids in completion_ids]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 0.5, "acc": solution_str == ground_truth}
"""


def test_offline_rewards_combine_all_three_forms(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    (tmp_path / "forms.py").write_text(THREE_FORMS)
    specs = [f"{tmp_path}/forms.py:{name}" for name in ("native", "trl", "compute_score")]
    reward = load_reward(Config(model=tiny_model, reward=specs, reward_weights=(1, 0.5, -2)))
    (tmp_path / "forms.py").unlink()
    rows = [{"prompt": prompt, "answer": "7"} for prompt in "aba"]
    results = reward_pool.compute_reward_parts(reward, rows, ["<s>7", "8", "777"])
    assert results[0] == {
        "score": 4 + 11 - 1, "native": 4, "trl": 22, "compute_score": 0.5, "compute_score/acc": 1,
        "correct": 1,
    }  # fmt: skip
    assert [parts["trl"] for parts in results] == [22, 11, 23]
