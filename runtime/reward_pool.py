"""Compute rewards in worker processes, concurrently with generation, under a timeout.

Canceling a future does not stop its work, and a completion such as 9^9^9^9 can block a verifier
in C code indefinitely. So a worker runs one call at a time, and is killed and restarted if that
call times out. The timeout starts with the call: it excludes queue time and the worker's imports.
Async functions share the event loop of one more process. Threads enforce every timeout here, since
`engine.step` blocks the caller's event loop.

This is AReaL's reward service, on one machine.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import queue
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from runtime import processes, reward_server
from runtime.reward_functions import (
    NO_REWARD_PARTS,
    Parts,
    Reward,
    RewardCall,
    RewardError,
    Row,
    sum_parts,
)
from runtime.reward_server import CallResult

MIN_START_TIMEOUT = 60.0  # seconds for a process to import the reward
START_TIMEOUT_FACTOR = 20  # or this multiple of the timeout of a call, if that is longer


class Completion(str):
    """A completion's text, with the further inputs of TRL's and verl's forms."""

    token_ids: list[int] | None = None
    plain_text: str | None = None  # without special tokens
    step = 0
    group: "CompletionGroup | None" = None
    index_in_group = 0


class CompletionGroup:
    """The completions of one row that a function in TRL's form receives in one call."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.completions = completions
        self.requests: dict[int, Request] = {}  # by the function's index
        for index, completion in enumerate(completions):
            completion.group, completion.index_in_group = self, index


def build_completion(text: str, tokenizer: Any, token_ids: list[int] | None = None) -> Completion:
    """Without the sampled `token_ids`, `text` is encoded."""
    completion = Completion(text)
    if token_ids is None:
        token_ids = tokenizer.encode(str(text), add_special_tokens=False, verbose=False)
        for token in tokenizer.added_tokens_decoder.values():  # decoding may not restore `text`
            text = text.replace(token.content, "") if token.special else text
    else:
        text = tokenizer.decode(token_ids, skip_special_tokens=True)
    completion.token_ids, completion.plain_text = token_ids, str(text)
    return completion


@dataclass(slots=True)
class Request:
    call: RewardCall
    futures: list[Future[Parts | Exception]]  # one per completion
    can_retry: bool = True  # once, if its process is killed from outside

    @property
    def is_cancelled(self) -> bool:
        return all(future.cancelled() for future in self.futures)

    def set_result(self, result: CallResult) -> None:
        for index, future in enumerate(self.futures):
            with contextlib.suppress(InvalidStateError):  # its await was canceled
                future.set_result(result if isinstance(result, Exception) else result[index])


class RewardWorker:
    """A thread that passes requests to one process, which it starts again whenever necessary."""

    serve = staticmethod(reward_server.serve_serial_calls)

    def __init__(self, pool: "RewardPool", inbox: queue.SimpleQueue[Request | None]) -> None:
        self.pool, self.inbox, self.is_ready = pool, inbox, False
        self.process: Any = None
        self.thread = threading.Thread(target=self.handle_requests, daemon=True)
        self.thread.start()

    def handle_requests(self) -> None:
        while (request := self.inbox.get()) and not self.pool.is_closed:
            try:
                if not request.is_cancelled:
                    self.handle_request(request)
            except Exception as error:  # the import failed, or the row cannot be pickled
                request.set_result(error)

    def handle_request(self, request: Request) -> None:
        try:
            request.set_result(self.call_reward(request.call))
        except (EOFError, OSError):
            if not self.process:  # it could not be started
                raise
            self.kill_process()
            if request.can_retry and (self.process.exitcode or 0) < 0:  # killed by a signal
                request.can_retry = False
                self.inbox.put(request)
            else:
                request.set_result(RewardError(processes.describe_exit_status(self.process)))

    def start_process(self) -> None:
        with self.pool.start_lock:
            if self.pool.start_error:
                raise RewardError(self.pool.start_error)
            self.pipe, child_pipe = Pipe()
            self.process = processes.start_process(
                "the reward process", reward_server.run_reward_process, self.serve, child_pipe
            )
        child_pipe.close()

        def send_reward(pipe: Connection) -> None:  # blocks if it is larger than the pipe's buffer
            with contextlib.suppress(OSError):
                pipe.send_bytes(self.pool.pickled_reward)

        threading.Thread(target=send_reward, args=[self.pipe], daemon=True).start()

    def poll_pipe(self, timeout: float) -> bool:
        """`Connection.poll` builds a selector on each call, which slows a fast reward."""
        poller = select.poll()
        poller.register(self.pipe, select.POLLIN)
        return bool(poller.poll(min(1000 * timeout, 2**31 - 1)))

    def kill_process(self) -> None:
        self.is_ready = False
        if self.process:
            processes.kill_process_group(self.process)

    def wait_until_ready(self) -> None:
        """Raise RewardError if the import fails, and EOFError or OSError if the process exits."""
        timeout = max(MIN_START_TIMEOUT, START_TIMEOUT_FACTOR * self.pool.timeout)
        for _ in range(2):
            if not (self.process and self.process.is_alive()):
                self.kill_process()  # and its child processes
                self.start_process()
            if self.is_ready:
                return
            if self.poll_pipe(timeout):
                if error := self.pipe.recv():
                    self.kill_process()
                    raise error
                self.is_ready = True
                return
            self.kill_process()
        # Later calls fail at once. Otherwise each of them would wait as long.
        self.pool.start_error = (
            f"the reward process did not finish importing the reward within {timeout:g} s, twice; "
            "a higher --reward-timeout raises that limit"
        )
        raise RewardError(self.pool.start_error)

    def call_reward(self, call: RewardCall) -> CallResult:
        """Raise EOFError or OSError if the process exits."""
        self.wait_until_ready()
        self.pipe.send_bytes(pickle.dumps(vars(call)))  # a dict is pickled faster than a class
        if self.poll_pipe(call.timeout):
            return self.pipe.recv()
        if not self.process.is_alive():  # a child that it forked keeps the pipe open
            raise EOFError
        self.kill_process()
        return TimeoutError()


class EventLoopWorker(RewardWorker):
    """Runs async calls concurrently."""

    serve = staticmethod(reward_server.serve_concurrent_calls)

    def __init__(self, pool: "RewardPool") -> None:
        super().__init__(pool, queue.SimpleQueue())
        self.lock, self.call_ids = threading.Lock(), itertools.count()
        self.requests: dict[int, Request] = {}  # in progress, by id

    def handle_request(self, request: Request) -> None:
        try:
            data = pickle.dumps((call_id := next(self.call_ids), request.call))
            with self.lock:
                if not self.is_ready:
                    self.wait_until_ready()
                    threading.Thread(target=self.receive_results, daemon=True).start()
                self.requests[call_id] = request
        except (EOFError, OSError):
            self.pool.serial_requests.put(request)
        else:
            with contextlib.suppress(OSError):  # `receive_results` notices that too
                self.pipe.send_bytes(data)

    def receive_results(self) -> None:
        is_blocked = False
        with contextlib.suppress(EOFError, OSError):
            self.receive_until_blocked()
            is_blocked = True
        with self.lock:
            self.kill_process()
            requests, self.requests = self.requests, {}
            error = RewardError(processes.describe_exit_status(self.process))
        for request in requests.values():
            if request.can_retry and not is_blocked:
                request.can_retry = False
                self.inbox.put(request)
            elif len(requests) == 1:
                request.set_result(TimeoutError() if is_blocked else error)
            else:  # any of them may be the cause, so each runs alone
                self.pool.serial_requests.put(request)

    def receive_until_blocked(self) -> None:
        """Return if a call blocks the process's event loop, and a signal does not interrupt it."""
        silent_since, is_interrupted = time.monotonic(), False
        while True:
            if self.poll_pipe(min(0.5, self.pool.timeout / 4)):
                call_id, result = self.pipe.recv()
                if result is not None:
                    self.requests.pop(call_id).set_result(result)
                silent_since, is_interrupted = time.monotonic(), False
            elif not (timeouts := [r.call.timeout for r in list(self.requests.values())]):
                silent_since = time.monotonic()
            elif time.monotonic() - silent_since > max(timeouts):
                if is_interrupted:
                    return
                os.kill(self.process.pid, reward_server.INTERRUPT_SIGNAL)
                silent_since, is_interrupted = time.monotonic(), True


class RewardPool:
    """`await pool(completion, row)` returns named parts, or raises TimeoutError or RewardError."""

    def __init__(
        self, reward: Callable[..., Any], worker_count: int = 1, timeout: float = 15
    ) -> None:
        self.reward = reward if isinstance(reward, Reward) else Reward([reward])
        self.timeout, self.pickled_reward = timeout, pickle.dumps(self.reward)
        self.start_lock, self.start_error = threading.Lock(), ""  # once set, no process is started
        self.is_closed = False
        self.serial_requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self.workers = [RewardWorker(self, self.serial_requests) for _ in range(worker_count)]
        self.event_loop_worker = EventLoopWorker(self)
        async_flags = [adapter.is_async for adapter in self.reward.adapters]
        for worker in self.workers:
            if not all(async_flags):
                worker.start_process()
        if any(async_flags):
            self.event_loop_worker.start_process()

    async def __call__(self, completion: str, row: Row) -> Parts:
        futures = self.submit_completion(completion, row)
        try:
            return self.combine_results([await asyncio.wrap_future(future) for future in futures])
        except asyncio.CancelledError:
            for future in futures:
                future.cancel()
            raise

    def combine_results(self, results: list[Any]) -> Parts:
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise min(errors, key=lambda error: isinstance(error, TimeoutError))
        return self.reward.combine_results(results)

    def submit_completion(self, text: str, row: Row) -> list[Future[Parts | Exception]]:
        """Return a future for each function. A group's first completion submits its call."""
        completion, futures = text if isinstance(text, Completion) else Completion(text), []
        for index, adapter in enumerate(self.reward.adapters):
            if adapter.form == "trl" and (group := completion.group):
                if index not in group.requests:
                    group.requests[index] = self.submit_call(index, group.completions, row)
                futures.append(group.requests[index].futures[completion.index_in_group])
            else:
                futures += self.submit_call(index, [completion], row).futures
        return futures

    def submit_call(self, index: int, completions: Sequence[Completion], row: Row) -> Request:
        adapter = self.reward.adapters[index]
        is_native = adapter.form == "native"
        texts = [str(c) if is_native or c.plain_text is None else c.plain_text for c in completions]
        token_ids = [c.token_ids if adapter.form == "trl" else None for c in completions]
        timeout = self.timeout * len(completions)
        call = RewardCall(index, row, texts, token_ids, completions[0].step, timeout)
        request = Request(call, [Future() for _ in completions])
        (self.event_loop_worker.inbox if adapter.is_async else self.serial_requests).put(request)
        return request

    def __enter__(self) -> "RewardPool":
        return self

    def __exit__(self, *exception: object) -> None:
        with self.start_lock:
            self.is_closed, self.start_error = True, "the reward pool was closed"
        workers = [*self.workers, self.event_loop_worker]
        for worker in workers:
            worker.inbox.put(None)
            if worker.process:  # ends any call in progress
                processes.kill_process_group(worker.process)
        for worker in workers:
            worker.thread.join()


# ---- Outside the asynchronous job ----


def open_reward_pool(reward: Callable[..., Any]) -> contextlib.AbstractContextManager[RewardPool]:
    """Starting a pool imports `__main__` in each process, so a caller may pass its open one."""
    if isinstance(reward, RewardPool):
        return contextlib.nullcontext(reward)
    return RewardPool(reward, worker_count=min(8, len(os.sched_getaffinity(0))))


def compute_reward_parts(
    reward: Callable[..., Any], rows: list[Row], completions: list[str], tokenizer: Any = None
) -> list[Parts | None]:
    """A call that timed out gives None. Completions of equal rows are one group.

    TRL's and verl's forms use `tokenizer`, by default that of the model in the reward's config.
    """
    with open_reward_pool(reward) as pool:
        texts = build_completions(pool.reward, rows, completions, tokenizer)
        results: list[Parts | None] = []
        for futures in [pool.submit_completion(*pair) for pair in zip(texts, rows, strict=True)]:
            try:
                results.append(pool.combine_results([future.result() for future in futures]))
            except TimeoutError:
                results.append(None)
            except RewardError as error:
                last_line = str(error).strip().splitlines()[-1]
                raise ValueError(f"the reward failed: {last_line}") from None
    if results and not any(results):
        raise ValueError(f"all {len(results)} calls of the reward exceeded {pool.timeout} seconds")
    if timeout_count := results.count(None):
        print(f"{timeout_count} of {len(results)} calls of the reward timed out", file=sys.stderr)
    return results


def build_completions(
    reward: Reward, rows: list[Row], texts: list[str], tokenizer: Any
) -> Sequence[str]:
    if not reward.has_form("trl", "verl"):
        return texts
    if tokenizer is None and reward.config:
        from runtime.models import load_tokenizer

        tokenizer = load_tokenizer(reward.config.model)
    completions = [build_completion(t, tokenizer) if tokenizer else Completion(t) for t in texts]
    groups: dict[str, list[Completion]] = {}
    for row, completion in zip(rows, completions, strict=True):
        groups.setdefault(repr(row), []).append(completion)
    for group in groups.values():
        CompletionGroup(group)
    return completions


def compute_rewards(
    reward: Callable[..., Any], rows: list[Row], completions: list[str], tokenizer: Any = None
) -> list[float]:
    """A completion without a score gets the lowest reward, or 0 if that is lower."""
    results = compute_reward_parts(reward, rows, completions, tokenizer)
    totals = [sum_parts(parts) if parts and parts != NO_REWARD_PARTS else None for parts in results]
    lowest = min((total or 0.0 for total in totals), default=0.0)
    return [lowest if total is None else total for total in totals]
