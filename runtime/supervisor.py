"""Watch the workers from the launcher: restart rollout workers, and report and end stalls.

A job whose rollout worker has exited is indistinguishable from a slow one, unless it is watched.
"""

import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from runtime import processes
from runtime.placement import WorkerPlacement
from runtime.reporting import escape_control_characters
from runtime.worker_context import WorkerContext

FORK_SERVER_LOST_STATUS = 255  # what multiprocessing reports for the children of a dead server
MIN_STALL_REPORT_SECONDS = 60


class Supervisor:
    """`start_worker(worker, restart_count)` returns a new process. `error` is why the run ends."""

    def __init__(
        self,
        context: WorkerContext,
        workers: list[WorkerPlacement],
        start_worker: Callable[[WorkerPlacement, int], BaseProcess],
    ) -> None:
        self.context, self.config, self.start_worker = context, context.config, start_worker
        self.ranks = [worker for worker in workers if worker.role == "trainer"]
        self.engines = [worker for worker in workers if worker.role == "engine"]
        self.receivers = [worker for worker in workers if worker.role == "receiver"]
        self.processes: dict[WorkerPlacement, BaseProcess] = {}
        self.restart_counts = dict.fromkeys(self.engines, 0)
        self.error = ""
        self.clock, self.poll_time = 0.0, time.monotonic()
        self.changes: dict[Any, tuple[Any, float]] = {}  # a watched value, and when it changed
        self.longest_step_seconds, self.report_count = 0.0, 0

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in reversed(self.processes.values()):
            processes.kill_process_group(process)

    def start_workers(self) -> None:
        for worker in self.ranks + self.engines + self.receivers:
            self.processes[worker] = self.start_worker(worker, 0)

    def stop_after_saving(self, error: str) -> None:
        self.error = self.error or error
        self.context.channel.request_stop()

    def poll(self, timeout: float) -> bool:
        """Wait up to `timeout` for a process to exit. Return whether the run has ended."""
        wait([p.sentinel for p in self.processes.values() if p.exitcode is None], timeout)
        now = time.monotonic()
        self.clock += min(now - self.poll_time, 5)  # a suspended job has not stalled
        self.poll_time = now

        ranks = [self.processes[rank] for rank in self.ranks]
        receivers = [self.processes[worker] for worker in self.receivers]
        # Read once, or a process that exits between two checks would match only the later one.
        failed = [process for process in ranks + receivers if process.exitcode]
        exit_codes = [process.exitcode for process in ranks if process in failed]
        if FORK_SERVER_LOST_STATUS in exit_codes:
            self.stop_after_saving("the process that forks the workers was killed")
            self.wait_for_orphans(ranks)
            return True
        if processes.REPORTED_ERROR_STATUS in exit_codes:
            sys.exit(1)
        if failed:
            sys.exit("error: " + "; ".join(map(processes.describe_exit_status, failed)))
        if self.is_finished():
            return True
        for worker in self.engines:
            self.check_rollout_worker(worker)
        self.check_progress()
        return False

    def is_finished(self) -> bool:
        return bool(self.ranks) and all(self.processes[rank].exitcode == 0 for rank in self.ranks)

    def share_result(self, exit_status: int) -> int:
        """Return the whole job's exit status, and make `error` the whole job's."""
        return exit_status

    def wait_for_orphans(self, ranks: list[BaseProcess]) -> None:
        for process in ranks:
            try:
                descriptor = os.pidfd_open(process.pid or 0)
            except ProcessLookupError:
                continue
            wait([descriptor], self.config.stall_timeout)
            os.close(descriptor)

    def get_unchanged_seconds(self, name: Any, value: Any) -> float:
        if name not in self.changes or self.changes[name][0] != value:
            self.changes[name] = value, self.clock
        return self.clock - self.changes[name][1]

    def check_rollout_worker(self, worker: WorkerPlacement) -> None:
        process, state = self.processes[worker], self.context.worker_states[worker.index]
        heartbeat = process.pid, state.heartbeat_count.value
        if process.exitcode is not None:
            cause = processes.describe_exit_status(process)
        elif self.get_unchanged_seconds(worker, heartbeat) > self.config.stall_timeout:
            cause = f"{process.name} did not respond for --stall-timeout"
        else:
            return
        exit_code = process.exitcode
        processes.kill_process_group(process)
        if self.context.channel.stop_flag.value:
            return
        restart_count = self.restart_counts[worker] + 1
        if (exit_code or 0) > 0 and not state.heartbeat_count.value and restart_count == 1:
            self.stop_after_saving(f"{cause} while it was starting")
        elif restart_count > self.config.max_restarts:
            self.stop_after_saving(f"{cause}, after {restart_count - 1} restarts (--max-restarts)")
        elif not state.is_recoverable:
            self.stop_after_saving(f"{cause} while it was passing a group on")
        else:
            limit = self.config.max_restarts
            print(f"\n{cause}; restarting it ({restart_count} of {limit})", file=sys.stderr)
            self.restart_counts[worker], state.status.value = restart_count, b""
            self.processes[worker] = self.start_worker(worker, restart_count)

    def check_progress(self) -> None:
        channel, config = self.context.channel, self.config
        version = channel.transport.get_weight_version()
        previous_version, change_time = self.changes.get("version", (version, 0.0))
        if version != previous_version:
            self.report_count = 0
            if previous_version >= 0:  # start-up is no step
                self.longest_step_seconds = max(self.longest_step_seconds, self.clock - change_time)
        seconds = self.get_unchanged_seconds("version", version)
        interval = min(MIN_STALL_REPORT_SECONDS, config.workflow_timeout / 2)
        if seconds > max(interval, 3 * self.longest_step_seconds) * 2**self.report_count:
            self.report_count += 1
            event = "no step" if self.ranks else "evaluating"
            print(f"\n{event} for {seconds:.0f} s: {self.describe_workers()}", file=sys.stderr)

        # A running group has its own timeout. Without one, only a trainer rank can be at fault.
        activity = version, channel.slots.next_group_index.value, self.get_engine_activity()
        timeout = config.stall_timeout + 5  # an unresponsive rollout worker is restarted first
        if self.get_unchanged_seconds("activity", activity) > timeout:
            sys.exit(f"error: no progress for --stall-timeout: {self.describe_workers()}")

    def get_engine_activity(self) -> Any:
        states = [self.context.worker_states[worker.index] for worker in self.engines]
        statuses = [state.heartbeat_count.value if state.status.value else -1 for state in states]
        return statuses, sum(self.restart_counts.values())

    def describe_workers(self) -> str:
        channel, descriptions = self.context.channel, []
        if self.ranks and channel.transport.get_weight_version() < 0:
            descriptions.append("the trainer is starting")
        elif self.ranks:
            is_idle = channel.idle_tracker.is_idle(channel.engine_count)
            activity = "waiting for the rollout workers" if is_idle else "training or saving"
            descriptions.append(f"the trainer is {activity}")
        return escape_control_characters("; ".join(descriptions + self.describe_engines()))

    def describe_engines(self) -> list[str]:
        descriptions = []
        for index in (worker.index for worker in self.engines):
            state = self.context.worker_states[index]
            if status := state.status.value.decode(errors="ignore"):
                descriptions.append(f"rollout worker {index} {status}")
            elif not state.heartbeat_count.value:
                descriptions.append(f"rollout worker {index} is starting")
        return descriptions
