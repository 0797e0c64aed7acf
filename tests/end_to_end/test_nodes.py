"""One job on several nodes, which are processes on loopback."""

import functools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import model_fixtures
import psutil
import pytest
from chat_fixtures import make_chat_tokenizer
from job_runner import (
    FUNCTIONS_FILE,
    ROOT,
    assert_no_row_is_lost_or_repeated,
    replace_reward,
    run_forked,
)
from node_runner import NodeJob, run_nodes, start_torchrun

from runtime import checkpoint
from runtime.storage import append_records

pytestmark = pytest.mark.slow


def list_shared_mappings(processes):
    lines = [
        line for p in processes for line in Path(f"/proc/{p.pid}/maps").read_text().splitlines()
    ]
    fields = [line.split() for line in lines]
    return {(device, inode) for _, mode, _, device, inode, *_ in fields if mode == "rw-s"}


def test_three_nodes_learn_toy_task_within_staleness_limit(toy_flags, tmp_path):
    # Node 0 has ranks 0 and 1, node 1 has rank 2 and engine 0, and node 2 has engine 1.
    flags = f"{toy_flags} --rollout-workers 2 --trainer-workers 3 --steps 30 --lr 4e-4"
    flags += " --temperature 0.7 --eval-every 10 --max-batch 8 --network-interface lo"
    with NodeJob(tmp_path / "run", [flags] * 3) as job:
        job.wait_until(job.read)
        nodes = [job.list_processes(node_rank) for node_rank in range(3)]
        sockets = [c for process in sum(nodes, []) for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        mappings = list(map(list_shared_mappings, nodes))
        assert all(mappings) and len(set.union(*mappings)) == sum(map(len, mappings))
        job.finish()

    metrics, evals, samples = job.read(), job.read("evals"), job.read("samples")
    assert [record["step"] for record in evals] == [0, 10, 20, 30]
    assert evals[0]["reward"] < 0.3 and evals[-1]["reward"] > 0.7
    assert max(record["logp_gap"] or 0 for record in metrics) < 1e-4 and metrics[0]["fresh_tokens"]
    assert_no_row_is_lost_or_repeated(job, 30)
    # Eq. 3, for each version: at most (version + 1 + 1) * 8 groups started at it or earlier.
    for version in range(30):
        rows = {s["position"] for s in samples if s["versions"][0] <= version}
        assert len(rows) <= (version + 2) * 8
    assert len(samples) == 30 * 64 and all(s["prompt"] and "advantage" in s for s in samples)
    assert all(0 < s["span"][0] < s["span"][1] < metrics[s["step"] - 1]["seconds"] for s in samples)
    assert all(-0.1 < record["rollout_idle"] < 1.1 for record in metrics)
    assert sorted(worker["node"] for worker in job.read("workers")) == [0, 0, 1, 1, 2]
    assert (job.out / "best" / "eval.json").exists() and not any(map(job.list_errors, range(3)))


def get_saved_step(out):
    return max([0, *(int(path.name[5:]) for path in checkpoint.list_checkpoints(out))])


def test_dead_or_frozen_node_is_named_and_run_resumes_on_any_node_count(toy_flags, tmp_path):
    out, step = tmp_path / "run", 0
    flags = f"{toy_flags} --resume --steps 1000 --save-every 2 --eval-rows 0 --node-timeout 4"
    for node_count, world_size, victim, signal_number in [
        (2, 1, 1, signal.SIGKILL),
        (3, 2, 1, signal.SIGSTOP),
        (2, 1, 0, signal.SIGKILL),
        (2, 2, 0, signal.SIGSTOP),
    ]:
        with NodeJob(out, [f"{flags} --trainer-workers {world_size}"] * node_count) as job:
            job.wait_until(lambda step=step: get_saved_step(out) > step)
            assert f"from step {step}\n" in job.output or not step
            step = get_saved_step(out)
            job.signal_node(victim, signal_number)
            survivors = set(range(node_count)) - {victim}
            job.finish(status=1, node_ranks=survivors, timeout=30)
            for node_rank in survivors:
                (line,) = job.list_errors(node_rank)
                assert line.startswith(f"error: node {victim} (") and "not responded" in line
        assert get_saved_step(out) >= step
        step = get_saved_step(out)
    job = run_forked(out, f"--resume --steps {step + 2} --trainer-workers 1")
    assert [record["step"] for record in job.read()] == list(range(1, step + 3))
    rows = {(sample["step"], sample["position"]) for sample in job.read("samples")}
    progress = checkpoint.read_progress(checkpoint.list_checkpoints(out)[-1])
    assert sorted([*progress.unfinished, *(row for _, row in rows)]) == list(
        range(progress.reached)
    )


def test_remote_worker_is_restarted_and_signal_to_one_node_saves_job(toy_flags, tmp_path):
    flags = f"{toy_flags} --steps 1000 --eval-rows 0 --workflow {FUNCTIONS_FILE}:kill_worker_once"
    with NodeJob(tmp_path / "run", [flags] * 2, JOB=str(tmp_path / "run")) as job:
        job.wait_until(lambda: len(job.read()) > 8)
        assert "rollout worker 0 was killed" in job.log_paths[1].read_text()
        os.kill(job.nodes[1].pid, signal.SIGUSR1)
        job.finish(status=128 + signal.SIGUSR1)
    assert [path.name for path in checkpoint.list_checkpoints(job.out)] == [
        f"step-{len(job.read())}"
    ]


@pytest.mark.parametrize(
    "child_index, expected, is_saved",
    [(-3, "trainer rank 2 was killed", False), (-2, "rollout worker 0 was killed", True)],
)
def test_failed_worker_on_live_node_is_named_by_all(
    child_index, expected, is_saved, toy_flags, tmp_path
):
    flags = f"{toy_flags} --steps 1000 --eval-rows 0 --trainer-workers 3 --max-restarts 0"
    with NodeJob(tmp_path / "run", [flags] * 2) as job:
        job.wait_until(job.read)
        children = psutil.Process(job.nodes[1].pid).children()  # a rank, an engine and a receiver
        sorted(children, key=lambda process: process.pid)[child_index].kill()
        job.finish(status=1)
    (line,) = job.list_errors(0)
    assert line.startswith("error: node 1 (") and expected in line and job.list_errors(1) == [line]
    assert bool(checkpoint.list_checkpoints(job.out)) == is_saved


def test_torchrun_restarts_job_after_node_is_killed(toy_flags, tmp_path):
    flags = f"{toy_flags} --resume --steps 20 --save-every 3 --eval-rows 0 --node-timeout 4"
    with start_torchrun(tmp_path / "run", flags, node_count=2, max_restarts=1) as job:
        while not checkpoint.list_checkpoints(job.out):
            assert job.agents[0].poll() is None, job.output
            time.sleep(0.01)
        (launcher,) = job.agents[1].children()
        launcher.kill()
        assert [agent.wait(300) for agent in job.agents] == [0, 0], job.output
    assert "error: node 1 (" in job.output and ", from step " in job.output
    assert_no_row_is_lost_or_repeated(job, 20)


@pytest.mark.gpu
@model_fixtures.needs_gpu
def test_weights_reach_second_node_over_nccl(toy_flags, tmp_path):
    """Both nodes use the first GPU."""
    sizes = "--prompts-per-step 8 --samples-per-prompt 8 --max-prompt-tokens 64 --max-batch 8"
    flags = f"{toy_flags} --gpus 1 --engine torch --no-compile --steps 60 {sizes}"
    with start_torchrun(tmp_path / "run", flags, node_count=2) as job:
        assert [agent.wait(400) for agent in job.agents] == [0, 0], job.output
    assert job.read()[-1]["checked_version"] >= 56 and job.read("evals")[-1]["reward"] > 0.7


def test_tools_user_loss_and_adapter_work_on_two_nodes(tmp_path):
    model_fixtures.make_model().save_pretrained(tmp_path / "model")
    make_chat_tokenizer("smollm2").save_pretrained(tmp_path / "model")
    (tmp_path / "tools.py").write_text('def get_key() -> str:\n    "Get it."\n    return "secret"')
    call = {"role": "assistant", "content": '<tool_call>{"name": "get_key"}</tool_call>'}
    rows = [{"prompt": [{"role": "user", "content": f"Row {i}"}, call]} for i in range(20)]
    append_records(tmp_path / "rows.jsonl", [row | {"kind": "isupper"} for row in rows])
    flags = f"--model {tmp_path}/model --data {tmp_path}/rows.jsonl --tools {tmp_path}/tools.py"
    flags += (
        f" --reward {FUNCTIONS_FILE}:reward --loss {ROOT}/examples/custom_loss.py:compute_sapo_loss"
    )
    flags += " --stop 0 1 2 3 4 5 6 7 8 9 --max-new-tokens 40 --prompts-per-step 2 --steps 2"
    job = run_nodes(tmp_path / "run", [f"{flags} --lora-rank 4 --trainer-workers 2"] * 2)
    assert all(record["tools/calls"] > 0.5 and record["grad_norm"] for record in job.read())
    assert job.read()[0]["logp_gap"] < 1e-4 and "tools/turns" in job.read("evals")[-1]
    assert len(job.read("samples")) == 32 and (job.out / "adapter").is_dir()
    for sample in job.read("samples"):
        assert sample["completion"].count("<tool_response>secret<") == sample["tools"]["calls"]


def test_evaluation_alone_uses_every_node(toy_flags, tmp_path):
    job = run_nodes(tmp_path / "run", [f"{toy_flags} --steps 0"] * 2)
    assert [record["rows"] for record in job.read("evals")] == [32]
    assert sorted(worker["node"] for worker in job.read("workers")) == [0, 1]


def replace_file_on_node_one(path, replacement, node_rank):
    """Each node has its own mount namespace."""
    if node_rank == 1:
        subprocess.run(["mount", "--bind", replacement, path], check=True)


@pytest.mark.parametrize(
    "changed, expected",
    [
        ("channel.py", "the digest of channel.py is"),
        ("reward.py", "the digest of --reward"),
        ("train.jsonl", "the digest of --data is"),
        ("test.jsonl", "the digest of the held-out rows is"),
        ("outputs", "is not the directory that node 0 writes to"),
    ],
)
def test_node_with_other_code_data_or_output_directory_is_refused(
    changed, expected, toy_flags, tmp_path
):
    shutil.copy(FUNCTIONS_FILE, tmp_path / "reward.py")
    flags = replace_reward(toy_flags, f"{tmp_path}/reward.py:reward")
    flags += f" --out {tmp_path}/outputs/run --node-timeout 1"
    (tmp_path / "outputs").mkdir()
    path, replacement = (
        (ROOT if changed == "channel.py" else tmp_path) / changed,
        tmp_path / "other",
    )
    if path.is_dir():
        replacement.mkdir()
    else:
        replacement.write_text(path.read_text().replace(" AAAA", " AAA", 1) + "\n")
    hook = functools.partial(replace_file_on_node_one, path, replacement)
    job = run_nodes(tmp_path / "run", [flags] * 2, status=1, hook=hook)
    (line,) = job.list_errors(0)
    assert expected in line and "node 1" in line and job.list_errors(1) == [line]
    assert (tmp_path / "outputs" / "run").exists() == (changed == "outputs")


@pytest.mark.parametrize(
    "second_flags, variables, expected",
    [
        ("--seed 3", {}, "--seed is 3 on node 1"),
        ("--steps -1", {}, "--steps must be"),
        ("--network-interface absent0", {}, "--network-interface must be one of lo"),
        ("--self-test", {}, "--self-test tests one node"),
        ("", {"TORCHELASTIC_MAX_RESTARTS": "3"}, "--max-restarts needs --resume"),
    ],
)
def test_bad_flags_on_one_node_end_both(second_flags, variables, expected, toy_flags, tmp_path):
    job = run_nodes(tmp_path / "run", [toy_flags, f"{toy_flags} {second_flags}"], 1, **variables)
    (line,) = job.list_errors(0)
    assert expected in line and job.list_errors(1) == [line] and not job.out.exists()
