"""Run async_ppo.py on several nodes: processes on loopback, each with its own /dev/shm and clock.

They are forked with torchrun's environment variables, and node 0 also serves its agent's store.
"""

import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import fork_server
import psutil
import pytest
from job_runner import ROOT, JobOutput

CLONE_NEWTIME, CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER = 0x80, 0x20000, 0x8000000, 0x10000000
agent_stores = []


def isolate_node(clock_offset):
    libc, user_id, group_id = ctypes.CDLL(None), os.getuid(), os.getgid()
    assert libc.unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWTIME) == 0
    for name, text in [
        ("setgroups", "deny"), ("uid_map", f"0 {user_id} 1"), ("gid_map", f"0 {group_id} 1"),
        ("timens_offsets", f"monotonic {clock_offset} 0"),
    ]:  # fmt: skip
        Path("/proc/self", name).write_text(text)
    assert libc.setns(os.open("/proc/self/ns/time_for_children", os.O_RDONLY), 0) == 0
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, None) == 0


def reject_pickle(*arguments, **options):
    raise AssertionError("a collective pickled an object")


def prepare_node(node_rank, listener, hook):
    import torch.distributed as dist

    isolate_node(clock_offset=100_000 * node_rank)
    fork_server.fork_workers_directly()
    dist.distributed_c10d._object_to_tensor = reject_pickle
    if listener:
        address, options = listener.getsockname(), {"master_listen_fd": listener.detach()}
        agent_stores.append(dist.TCPStore(*address, None, True, wait_for_workers=False, **options))
    if hook:
        hook(node_rank)


class NodeJob(JobOutput):
    """`flags` has an entry for each node. Each node first calls `hook(node_rank)`."""

    def __init__(self, out, flags, hook=None, **variables):
        if subprocess.run(["unshare", "-UrmiT", "true"], capture_output=True).returncode:
            pytest.skip("needs user and time namespaces")
        super().__init__(out)
        self.log_paths = [out.with_suffix(f".{i}.log") for i in range(len(flags))]
        self.nodes = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            environment = os.environ | variables | {
                "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True",
                "WORLD_SIZE": str(len(flags)), "LOCAL_WORLD_SIZE": "1",
                "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]),
            }  # fmt: skip
            for i, log_path in enumerate(self.log_paths):
                prepare = functools.partial(prepare_node, i, None if i else listener, hook)
                arguments = ["--out", str(out), *flags[i].split()]
                inputs = ROOT / "async_ppo.py", arguments, log_path, prepare
                node = fork_server.get_context().Process(
                    target=fork_server.run_child, args=(*inputs, environment | {"RANK": str(i)})
                )
                log_path.touch()
                node.start()
                self.nodes.append(node)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node_rank in range(len(self.nodes)):
            self.signal_node(node_rank, 9)

    @property
    def output(self):
        return "\n".join(path.read_text() for path in self.log_paths)

    def list_errors(self, node_rank):
        lines = self.log_paths[node_rank].read_text().splitlines()
        return [line for line in lines if line.startswith(("error: ", "Traceback"))]

    def list_processes(self, node_rank):
        if self.nodes[node_rank].exitcode is not None:
            return []
        launcher = psutil.Process(self.nodes[node_rank].pid)
        return [launcher, *launcher.children(recursive=True)]

    def signal_node(self, node_rank, signal_number):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.list_processes(node_rank):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)

    def wait_until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            is_running = all(node.is_alive() for node in self.nodes)
            assert is_running and time.monotonic() < deadline, self.output
            time.sleep(0.03)

    def finish(self, status=0, node_ranks=None, timeout=300):
        deadline = time.monotonic() + timeout
        for node_rank in range(len(self.nodes)) if node_ranks is None else node_ranks:
            self.nodes[node_rank].join(deadline - time.monotonic())
            assert self.nodes[node_rank].exitcode == status, self.output
        return self


@contextlib.contextmanager
def start_torchrun(out, flags, node_count, max_restarts=0):
    """Yield a `JobOutput` whose `agents` are real torchrun processes, and whose log they share."""
    job = JobOutput(out)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes {node_count} --max-restarts {max_restarts}"
    torchrun += f" --master-addr 127.0.0.1 --master-port {port}"
    with job.log_path.open("a") as log:
        job.agents = [
            psutil.Popen(
                [sys.executable, *torchrun.split(), f"--node-rank={i}", ROOT / "async_ppo.py"]
                + ["--out", out, *flags.split()],
                stdout=log, stderr=log,
                env=os.environ | {"NCCL_HOSTID": f"node-{i}"},  # so that nodes may share a GPU
            )
            for i in range(node_count)
        ]  # fmt: skip
    try:
        yield job
    finally:
        for agent in job.agents:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*agent.children(), agent]:
                    process.kill()


def run_nodes(out, flags, status=0, **options):
    with NodeJob(out, flags, **options) as job:
        return job.finish(status)
