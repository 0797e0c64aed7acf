"""--tensor-parallel-size: one engine whose model is split over several processes, one per GPU.

Under vLLM's `external_launcher` backend each rank runs its own scheduler and sampler. They agree
only if they make the same calls in the same order, from the same random state. So the rollout
worker is rank 0, the leader, and forwards each of its calls to the followers that it starts.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.util
import os
import random
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing  # makes a Connection send a tensor's storage as a file descriptor
from torch import Tensor

from rollout import Request, Sample
from runtime import processes, weight_shards
from runtime.workers import GC_THRESHOLD

WATCHDOG_SECONDS = 0.5
MAX_EXIT_SECONDS = 15.0  # from closing its connections to its exit, for a follower
MAX_CALL_SECONDS = 300.0  # enough for a step that compiles a kernel


class TensorParallelEngine:
    """An `Engine` on `size` ranks. A follower that exits or hangs makes this process exit.

    `build_engine` is picklable, and each rank calls it with further fields of vLLM's EngineArgs:
    for example `functools.partial(VllmEngine, model, context=...)`. An engine whose `read_weights`
    returns the same whole tensors on every rank sets `has_replicated_weights = True`. With `device`
    "cuda", rank i uses the i-th visible GPU. `timeout` limits one call, in seconds.
    """

    def __init__(
        self,
        build_engine: Callable[..., Any],
        size: int,
        device: str = "cuda",
        seed: int = 0,
        timeout: float = MAX_CALL_SECONDS,
    ) -> None:
        self.version, self.timeout, self.step_seeds = 0, timeout, random.Random(seed)
        self.new_requests: dict[int, Request] = {}
        self.call_count, self.running_method = 0, ""
        self.is_closed = False
        # A file without a name needs no port, and is not left behind by a killed process.
        store_path = f"/proc/{os.getpid()}/fd/{os.memfd_create('rendezvous')}"
        arguments = build_engine, size, device, store_path
        self.connections, self.followers = [], []
        for rank in range(1, size):
            connection, follower_connection = multiprocessing.Pipe()
            name = f"{multiprocessing.current_process().name}'s tensor-parallel rank {rank}"
            self.connections.append(connection)
            self.followers.append(
                processes.start_process(name, run_follower, follower_connection, rank, *arguments)
            )
            follower_connection.close()
        # Or multiprocessing would wait for the followers as this process exits.
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        self.watchdog = threading.Thread(target=self.watch_followers, daemon=True)
        self.watchdog.start()
        with self.report_follower_exit():
            self.leader = Rank(0, *arguments)
            for connection in self.connections:
                connection.recv()

    def add_request(self, request_id: int, request: Request) -> None:
        self.new_requests[request_id] = request  # sent with the next step, in one message

    def step(self) -> dict[int, Sample]:
        requests, self.new_requests = self.new_requests, {}
        results = self.call_ranks("step", requests, self.step_seeds.getrandbits(32))
        tokens = [{i: sample.tokens for i, sample in finished.items()} for finished in results]
        for rank, rank_tokens in enumerate(tokens):
            if rank_tokens != tokens[0]:
                raise RuntimeError(
                    f"tensor-parallel ranks 0 and {rank} sampled different tokens; a workflow's "
                    "thread must not use the global generator of numpy or torch"
                )
        return results[0]

    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Followers map the storage of `weights`, which is moved to shared memory if necessary."""
        is_pinned = self.leader.device == "cuda" and next(iter(weights.values())).is_pinned()
        self.call_ranks("load_weights", dict(weights), version, is_pinned)
        self.version = version

    def read_weights(self) -> list[Tensor]:
        """Return one element with the checksum of the live weights, which stay on their GPUs."""
        return [weight_shards.combine_checksums(self.call_ranks("compute_checksums"))]

    def call_ranks(self, method: str, *args: Any) -> list[Any]:
        """Call a method of `Rank` on all ranks concurrently. Return their results, in order."""
        self.call_count, self.running_method = self.call_count + 1, method
        with self.report_follower_exit():
            try:
                for connection in self.connections:
                    connection.send((method, args))
                result = getattr(self.leader, method)(*args)
                return [result, *(connection.recv() for connection in self.connections)]
            finally:
                self.running_method = ""

    @contextlib.contextmanager
    def report_follower_exit(self) -> Iterator[None]:
        """Let the watchdog report a follower's exit, in place of the error that it causes here."""
        try:
            yield
        except Exception as error:
            is_disconnected = isinstance(error, EOFError | ConnectionError)
            is_disconnected |= processes.is_connection_error()
            self.watchdog.join(MAX_EXIT_SECONDS if is_disconnected else 2 * WATCHDOG_SECONDS)
            raise

    def watch_followers(self) -> None:
        """The main thread cannot do this, since a collective waits for a missing rank for long."""
        followers = {follower.sentinel: follower for follower in self.followers}
        call_count, call_seconds = 0, 0.0
        while True:
            exited: list[Any] = wait(followers, WATCHDOG_SECONDS)
            if self.is_closed:
                return
            if exited:
                followers[exited[0]].join()
                exit_with_message(processes.describe_exit_status(followers[exited[0]]))
            # Polls are counted instead of the clock's seconds, since a suspended job has not hung.
            method = self.running_method
            is_same_call = method and call_count == self.call_count
            call_seconds = call_seconds + WATCHDOG_SECONDS if is_same_call else 0.0
            call_count = self.call_count
            if call_seconds > self.timeout:
                exit_with_message(
                    f"{multiprocessing.current_process().name}'s tensor-parallel ranks did not "
                    f"finish {method} in {self.timeout:g} s"
                )

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for follower in self.followers:
                processes.kill_process_group(follower)


def exit_with_message(message: str) -> NoReturn:
    print(f"\n{message}", file=sys.stderr, flush=True)
    os._exit(1)  # an orderly exit would wait for the collective


def run_follower(connection: Connection, *rank_arguments: Any) -> None:
    try:
        rank = Rank(*rank_arguments)
        gc.set_threshold(GC_THRESHOLD)  # as in the leader: every rank waits for one that collects
        connection.send(None)  # it is ready
        while True:
            method, args = connection.recv()
            connection.send(getattr(rank, method)(*args))
    except (EOFError, ConnectionError):  # the leader has exited
        os._exit(0)
    except BaseException:
        if processes.is_connection_error():
            time.sleep(MAX_EXIT_SECONDS)  # or the watchdog could blame this rank for another's exit
        exit_with_message(traceback.format_exc())


class Rank:
    """The calls that the leader and each follower make on their own part of the engine."""

    def __init__(
        self, rank: int, build_engine: Callable[..., Any], size: int, device: str, store_path: str
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.pinned_storages: dict[int, torch.UntypedStorage] = {}  # by address
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")  # it would need nvcc
        if device == "cuda":
            torch.cuda.set_device(rank)
        disable_named_shared_memory()
        # vLLM adopts this group. Its own would start a TCPStore, which listens on every interface.
        backend, store = "nccl" if device == "cuda" else "gloo", dist.FileStore(store_path, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        self.engine = build_engine(
            tensor_parallel_size=size, distributed_executor_backend="external_launcher"
        )

    def step(self, requests: dict[int, Request], seed: int) -> dict[int, Sample]:
        for request_id, request in requests.items():
            self.engine.add_request(request_id, request)
        # vLLM samples from the global generators, which a workflow may use on the leader alone.
        # A seed per request fails on the CPU build as soon as a prefill is split into chunks.
        numpy_state = np.random.get_state()
        with torch.random.fork_rng([self.rank] if self.device == "cuda" else []):
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if self.device == "cuda":
                torch.cuda.manual_seed(seed)
            finished = self.engine.step()
        np.random.set_state(numpy_state)
        return finished

    def load_weights(self, weights: dict[str, Tensor], version: int, is_pinned: bool) -> None:
        if is_pinned and self.rank:  # each process has to pin the buffer for itself
            for tensor in weights.values():
                self.pin_storage(tensor.untyped_storage())
        self.engine.load_weights(weights, version)

    def pin_storage(self, storage: torch.UntypedStorage) -> None:
        """While a storage is referenced, torch reuses its mapping when it is received again."""
        if (address := storage.data_ptr()) not in self.pinned_storages:
            status = torch.cuda.cudart().cudaHostRegister(address, storage.nbytes(), 0)
            torch.cuda.check_error(status)
            self.pinned_storages[address] = storage

    def compute_checksums(self) -> weight_shards.RankChecksums:
        if getattr(self.engine, "has_replicated_weights", False):
            tensors = self.engine.read_weights()
            return weight_shards.compute_rank_checksums((tensor, self.size) for tensor in tensors)
        model = self.engine.model
        shards = weight_shards.list_shards(model, self.size, self.engine.llm.model_config.dtype)
        return weight_shards.compute_rank_checksums(shards)


def disable_named_shared_memory() -> None:
    """Make vLLM fall back to gloo for what it would pass through named segments in /dev/shm.

    They outlive a killed rank, and the CPU build would give those of all engines the same name.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # read as vLLM is imported
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    MessageQueue.create_from_process_group = lambda *args, **kwargs: None  # unused in a step
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)
