"""The launcher of one node, in a job on several. docs/clusters.md describes such a job.

Every node validates the job, and they compare what they found. Node 0 alone prepares the output
directory, and runs trainer rank 0. Each node then starts and supervises its own workers.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import io
import os
import time
from typing import TYPE_CHECKING, Any

from runtime import launcher, placement, preflight, reporting, storage, user_functions, workers
from runtime.checkpoint import Progress
from runtime.cluster import (
    LAUNCH_TIMEOUT_SECONDS,
    Cluster,
    pop_torchrun_variables,
    select_interface,
)
from runtime.config import Config, format_flag, parse_flags
from runtime.output_directory import make_directory_name, serialize_config
from runtime.splits import compute_fingerprint
from runtime.supervisor import Supervisor
from runtime.user_code import PROJECT_DIRECTORY
from runtime.worker_context import WorkerContext

if TYPE_CHECKING:
    from channel import Channel

CORE_FILES = ("async_ppo.py", "channel.py", "rollout.py", "trainer.py", "packing.py")
COMPARED_PACKAGES = ("torch", "transformers", "vllm")


def run_node(
    launch_time: float, rollout_loop: workers.RolloutLoop, training_loop: workers.TrainingLoop
) -> int:
    launcher.set_compile_cache_directory()  # joining the others imports torch
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each lost connection prints a stack
    with reporting.exit_on_input_error():
        cluster = Cluster(pop_torchrun_variables())
    with cluster:  # first, so that the other nodes learn of an error in this one's flags
        with reporting.exit_on_input_error(), contextlib.ExitStack() as stack:
            if cluster.node_rank:  # it would repeat node 0's description of the job
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            context, _store_server = prepare_node(parse_flags(), launch_time, cluster)
        cluster.timeout = context.config.node_timeout
        build_supervisor = functools.partial(NodeSupervisor, cluster)
        return launcher.run_workers(context, rollout_loop, training_loop, build_supervisor)


def prepare_node(config: Config, launch_time: float, cluster: Cluster) -> tuple[WorkerContext, Any]:
    """Also return this node's store, which serves for as long as it is referenced."""
    from runtime.distributed_transport import start_store

    cluster.timeout = max(LAUNCH_TIMEOUT_SECONDS, config.node_timeout)
    check_torchrun_settings(config)
    interface, host = select_interface(config.network_interface, cluster.master_address[0])
    default_out = cluster.exchange_json("out", make_directory_name())[0]
    config = config.update(out=config.out or default_out)
    require_equal(cluster, "flags", describe_flags(config) | describe_code())
    job = preflight.validate_job(config, cluster.node_count)
    require_equal(cluster, "inputs", describe_inputs(job))

    store_server, address = start_store(host)
    addresses = [(host, port) for host, port in cluster.exchange_json("address", address)]
    check_addresses(cluster, [host for host, _ in addresses])
    stored_run = share_stored_run(cluster, job)
    launch_time = synchronize_clock(cluster, launch_time)
    channel = build_channel(job, stored_run, cluster.node_rank, addresses, launch_time)
    context = launcher.build_context(job, stored_run, channel, launch_time)
    cluster.exchange_json("status", [None, ""])
    context = dataclasses.replace(
        context,
        node_rank=cluster.node_rank,
        node_count=cluster.node_count,
        network_interface=interface,
    )
    return context, store_server


def check_torchrun_settings(config: Config) -> None:
    if config.self_test:
        raise ValueError("--self-test tests one node; run it on each, without torchrun")
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not config.resume:
        raise ValueError("torchrun's --max-restarts needs --resume and --out, to continue the run")


# ---- What the nodes must agree on ----


def describe_flags(config: Config) -> dict[str, Any]:
    settings = serialize_config(config.update(network_interface=None))  # its name may differ
    return {format_flag(name): value for name, value in settings.items()}


def describe_code() -> dict[str, Any]:
    paths = [PROJECT_DIRECTORY / name for name in CORE_FILES]
    paths += (PROJECT_DIRECTORY / "runtime").rglob("*.py")
    description = {
        f"the digest of {path.relative_to(PROJECT_DIRECTORY)}": compute_digest(path.read_bytes())
        for path in paths
    }
    for name in COMPARED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            description[f"the version of {name}"] = importlib.metadata.version(name)
    return description


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def describe_inputs(job: preflight.ValidatedJob) -> dict[str, Any]:
    config, plan = job.model.config, job.memory_plan
    description = describe_flags(config) | {
        "the digest of --data": job.splits.fingerprint[:16],
        "the digest of the held-out rows": compute_fingerprint(job.splits.held_out)[:16],
        "the size of --model": dataclasses.asdict(job.model.size),
    }
    for name in ("engines_per_gpu", "activation_checkpointing", "reshard_each_pass"):
        description[f"the {format_flag(name)} that suits the GPUs"] = getattr(plan, name)
    for name, specs in user_functions.list_specs(config).items():
        for spec in specs:
            code = user_functions.select_code(config, f"--{name}", spec)
            description[f"the digest of --{name} {spec}"] = code.digest
    return description


def require_equal(cluster: Cluster, name: str, description: dict[str, Any]) -> None:
    expected, *others = cluster.exchange_json(name, description)
    for node_rank, actual in enumerate(others, 1):
        for key in expected | actual:
            if expected.get(key) != actual.get(key):
                cluster.abort_job(
                    f"{key} is {actual.get(key)} on {cluster.describe_node(node_rank)}, but "
                    f"{expected.get(key)} on {cluster.describe_node(0)}"
                )


def check_addresses(cluster: Cluster, hosts: list[str]) -> None:
    """Debian resolves a host's own name to loopback, so node 0's default interface may be that."""
    is_loopback = [host.startswith("127.") for host in hosts]
    if any(is_loopback) and not all(is_loopback):
        cluster.abort_job(
            f"{cluster.describe_node(is_loopback.index(True))} would listen on loopback, which the "
            "other nodes cannot reach; pass --network-interface"
        )


# ---- What node 0 decides ----


def share_stored_run(cluster: Cluster, job: preflight.ValidatedJob) -> launcher.StoredRun:
    """Node 0 fills the output directory, and the others check that they see the same one."""
    import torch

    config, description = job.model.config, None
    marker = config.output_directory / ".rendezvous"
    if cluster.node_rank == 0:
        run = launcher.store_run(job)
        storage.write_atomically(marker, lambda path: path.write_text(cluster.session))
        layout = {name: (id(tensor), tensor.shape) for name, tensor in run.template.items()}
        description = dataclasses.asdict(run.start), sorted(run.eval_versions), layout
    start, eval_versions, layout = cluster.exchange_json("run", description)[0]

    deadline = time.monotonic() + 2 * config.node_timeout  # NFS caches a directory's entries
    while not (marker.exists() and marker.read_text() == cluster.session):
        if time.monotonic() > deadline:
            raise ValueError(
                f"--out {config.output_directory.absolute()} is not the directory that node 0 "
                "writes to; it must be on a file system that all nodes share"
            )
        time.sleep(0.1)
    tensors = {key: torch.empty(shape, device="meta") for key, shape in layout.values()}
    template = {name: tensors[key] for name, (key, _) in layout.items()}
    return launcher.StoredRun(Progress(**start), frozenset(eval_versions), template)


def synchronize_clock(cluster: Cluster, launch_time: float) -> float:
    """Return node 0's `launch_time` on this host's time.monotonic(), which has its own zero."""
    cluster.exchange_json("barrier", None)  # which all nodes leave at the same instant
    now = time.monotonic()
    return now - cluster.exchange_json("seconds", now - launch_time)[0]


def build_channel(
    job: preflight.ValidatedJob,
    run: launcher.StoredRun,
    node_rank: int,
    addresses: list[tuple[str, int]],
    launch_time: float,
) -> "Channel":
    import torch

    from channel import StalenessManager
    from runtime.distributed_channel import MESSAGE_TYPES, DistributedChannel
    from runtime.distributed_transport import DistributedTransport

    config = job.model.config
    placements = placement.place_workers(config, job.memory_plan.engines_per_gpu, len(addresses))
    engine_nodes = [worker.node_rank for worker in placements if worker.role == "engine"]
    trainer_nodes = [worker.node_rank for worker in placements if worker.role == "trainer"]
    transport = DistributedTransport(
        addresses, node_rank, engine_nodes, run.template, getattr(torch, config.dtype),
        placement.get_queue_bytes(config), MESSAGE_TYPES, config.device,
    )  # fmt: skip
    slots = StalenessManager(
        transport, config.prompts_per_step, config.staleness, config.steps, run.start.step
    )
    local_workers = [i for i, node in enumerate(engine_nodes + trainer_nodes) if node == node_rank]
    return DistributedChannel(
        transport, slots, len(engine_nodes), len(trainer_nodes), local_workers, launch_time
    )


# ---- While the job runs ----


class NodeSupervisor(Supervisor):
    """Each node restarts its own rollout workers. Node 0 watches the progress of the whole job."""

    def __init__(self, cluster: Cluster, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.cluster = cluster

    def is_finished(self) -> bool:
        if self.cluster.node_rank == 0:
            return super().is_finished()
        return self.cluster.store.check(["result/0"])  # rank 0 still needs the last evaluation

    def check_progress(self) -> None:
        status = super().get_engine_activity(), "; ".join(super().describe_engines())[:500]
        self.cluster.put_json("status", status)
        if self.cluster.node_rank == 0:
            super().check_progress()

    def get_engine_activity(self) -> Any:
        return [activity for activity, _ in self.cluster.get_json("status")]

    def describe_engines(self) -> list[str]:
        statuses = enumerate(self.cluster.get_json("status"))
        return [f"on node {node_rank}, {text}" for node_rank, (_, text) in statuses if text][:8]

    def share_result(self, exit_status: int) -> int:
        node = self.cluster.describe_node(self.cluster.node_rank)
        results = self.cluster.exchange_json(
            "result", [self.error and f"{node}: {self.error}", exit_status]
        )
        self.error = next((error for error, _ in results if error), "")
        self.cluster.leave_job()
        return max(status for _, status in results)
