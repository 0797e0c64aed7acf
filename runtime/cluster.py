"""The launchers of a job under torchrun: they exchange JSON, and end together if one node fails.

All of this goes through the store of torchrun's agent on node 0, which outlives a restart.
"""

import contextlib
import datetime
import fcntl
import itertools
import json
import os
import secrets
import socket
import struct
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from runtime.processes import is_connection_error
from runtime.reporting import escape_control_characters

HEARTBEAT_SECONDS = 0.25
JOIN_SECONDS = 300  # torchrun has already met the others, so this covers only their imports
LAUNCH_TIMEOUT_SECONDS = 45  # a library may hold the GIL while it starts CUDA or reads data
LINGER_SECONDS = 3
SIOCGIFADDR = 0x8915
# vLLM would take these for its own, and connect to the agent's store.
TORCHRUN_VARIABLES = (
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT "
    "TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE"
).split()


def count_nodes() -> int:
    """Return torchrun's --nnodes, or 1 without torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 1
    if (process_count := os.environ["LOCAL_WORLD_SIZE"]) != "1":
        raise ValueError(
            f"torchrun needs --nproc-per-node 1, not {process_count}; --gpus is the count per node"
        )
    return int(os.environ["WORLD_SIZE"])


def pop_torchrun_variables() -> dict[str, str]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    return {name: os.environ.pop(name, "") for name in TORCHRUN_VARIABLES}


def list_interfaces() -> dict[str, str]:
    """Return the IPv4 address of each network interface that has one."""
    addresses = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))
                addresses[name] = socket.inet_ntoa(reply[20:24])
    return addresses


def select_interface(name: str | None, master_host: str) -> tuple[str, str]:
    """Return a name and an address: by default, of the interface that leads to `master_host`."""
    interfaces = list_interfaces()
    if not name:
        with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
            probe.connect((master_host, 9))  # this only consults the routing table
            name = next((n for n in interfaces if interfaces[n] == probe.getsockname()[0]), None)
    if name not in interfaces:
        raise ValueError(
            f"--network-interface must be one of {', '.join(interfaces)}, which have an IPv4 "
            f"address, not {name}"
        )
    return name, interfaces[name]


class Cluster:
    """While entered, an exception on any node, or a node's silence, ends every node's process."""

    def __init__(self, environment: dict[str, str]) -> None:
        if environment["TORCHELASTIC_USE_AGENT_STORE"] != "True":
            raise ValueError(
                "the nodes need torchrun's store: unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
            )
        self.node_rank, self.node_count = int(environment["RANK"]), int(environment["WORLD_SIZE"])
        self.master_address = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        self.timeout: float = LAUNCH_TIMEOUT_SECONDS
        self.heartbeats = [0] * self.node_count  # as last read
        self.exit_lock = threading.Lock()  # never released, so that one thread reports the end
        self.has_left = False
        self.session = self.join_session()
        self.store = self.connect_store(self.session)
        self.host_names = self.exchange_json("host", socket.gethostname())

    def connect_store(self, prefix: str) -> Any:
        import torch.distributed as dist

        store = dist.TCPStore(*self.master_address)
        store.set_timeout(datetime.timedelta(days=20))  # node 0 may be downloading the model
        return dist.PrefixStore(f"async-ppo/{prefix}", store)

    def join_session(self) -> str:
        """Return a key prefix that node 0 chose in this launch, once every node has it.

        Earlier launches left their keys, and the nodes' restart counts may differ. So each node
        asks under a random token, and node 0 replies to that with its own.
        """
        store, token = self.connect_store("join"), secrets.token_hex(8)
        store.set(f"request/{self.node_rank}", token)
        deadline, node_ranks, session = time.monotonic() + JOIN_SECONDS, range(self.node_count), ""
        while time.monotonic() < deadline:
            for node_rank in node_ranks if self.node_rank == 0 else []:
                if store.check([f"request/{node_rank}"]):
                    store.set(f"reply/{store.get(f'request/{node_rank}').decode()}", token)
            if store.check([f"reply/{token}"]):
                session = store.get(f"reply/{token}").decode()
                store.set(f"{session}/{self.node_rank}", "joined")
                if store.check([f"{session}/{node_rank}" for node_rank in node_ranks]):
                    return session
            time.sleep(0.05)
        missing = next((n for n in node_ranks if not store.check([f"{session}/{n}"])), 0)
        raise ValueError(f"node {missing} did not join the job within {JOIN_SECONDS} s")

    def describe_node(self, node_rank: int) -> str:
        return f"node {node_rank} ({self.host_names[node_rank]})"

    def put_json(self, name: str, value: Any) -> None:
        self.store.set(f"{name}/{self.node_rank}", json.dumps(value))

    def get_json(self, name: str) -> list[Any]:
        """Wait until every node has put a value under `name`, and return the latest ones."""
        keys = [f"{name}/{node_rank}" for node_rank in range(self.node_count)]
        return list(map(json.loads, self.store.multi_get(keys)))

    def exchange_json(self, name: str, value: Any) -> list[Any]:
        self.put_json(name, value)
        return self.get_json(name)

    # ---- Failures ----

    def __enter__(self) -> "Cluster":
        for target in (self.exchange_heartbeats, self.watch_store):
            threading.Thread(target=target, daemon=True).start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self.has_left:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):  # as for --help
            return self.leave_job()
        if is_connection_error():
            time.sleep(self.timeout + 5)  # in which another thread names the node
        # A worker may have failed because a node is dead, which is then the error to report.
        heartbeats = self.heartbeats
        while any(new < old + 2 for old, new in zip(heartbeats, self.heartbeats, strict=True)):
            time.sleep(0.05)
        cause = "it failed; its own output has the error"
        if isinstance(error, SystemExit) and isinstance(error.code, str):
            cause = error.code.removeprefix("error: ")
        elif not isinstance(error, SystemExit):
            traceback.print_exc()
        self.abort_job(f"{self.describe_node(self.node_rank)}: {cause}", self.store)

    def exchange_heartbeats(self) -> None:
        """Silence is counted in heartbeats, so a node that was suspended blames no other."""
        keys = [f"heartbeat/{node_rank}" for node_rank in range(self.node_count)]
        change_counts = [0] * self.node_count  # this node's count, when each last changed
        with contextlib.suppress(RuntimeError):  # `watch_store` reports a lost connection
            store = self.connect_store(self.session)
            for key in keys:
                store.add(key, 0)
            for count in itertools.count(1):
                store.add(keys[self.node_rank], 1)
                if store.check(["failure"]):
                    self.abort_job("", store)
                heartbeats = list(map(int, store.multi_get(keys)))
                for node_rank, heartbeat in enumerate(heartbeats):
                    if heartbeat != self.heartbeats[node_rank]:
                        change_counts[node_rank] = count
                    elif (count - change_counts[node_rank]) * HEARTBEAT_SECONDS > self.timeout:
                        self.abort_job(self.describe_silence(node_rank), store)
                self.heartbeats = heartbeats
                time.sleep(HEARTBEAT_SECONDS)

    def watch_store(self) -> None:
        """A request to a frozen or disconnected node 0 never returns, so this thread makes none."""
        previous, silent_count = None, 0
        while silent_count * HEARTBEAT_SECONDS <= self.timeout:
            time.sleep(HEARTBEAT_SECONDS)
            silent_count = silent_count + 1 if self.heartbeats is previous else 0
            previous = self.heartbeats
        self.exit_lock.acquire()
        self.print_error(self.describe_silence(0))
        os._exit(1)

    def describe_silence(self, node_rank: int) -> str:
        node = self.describe_node(node_rank)
        return f"{node} has not responded for {self.timeout:g} s (--node-timeout)"

    def abort_job(self, error: str, store: Any = None) -> NoReturn:
        """Every node prints the first error that any reported. Its workers die with it."""
        store = store or self.store
        first_error = store.compare_set("failure", "", error).decode()
        self.exit_lock.acquire()
        self.print_error(first_error)
        self.leave_session(store)
        os._exit(1)

    def print_error(self, error: str) -> None:
        with contextlib.suppress(OSError):
            print(escape_control_characters(f"\nerror: {error}"), file=sys.stderr, flush=True)

    def leave_job(self) -> None:
        """Call this after the last exchange. From then on, another node's exit is no failure."""
        self.exit_lock.acquire()
        self.has_left = True
        self.leave_session(self.store)

    def leave_session(self, store: Any) -> None:
        """Node 0 leaves last, since its torchrun may then exit and take the store with it."""

        def wait_for_others() -> None:
            with contextlib.suppress(RuntimeError):
                store.add("exit_count", 1)
                while self.node_rank == 0 and store.add("exit_count", 0) < self.node_count:
                    time.sleep(0.05)

        thread = threading.Thread(target=wait_for_others, daemon=True)
        thread.start()
        thread.join(LINGER_SECONDS)
