"""A rank's exit has the same outcome, whichever read of its exit code first returns it."""

import itertools
import os

import pytest
from job_runner import make_worker_context

from runtime import processes
from runtime.placement import WorkerPlacement
from runtime.supervisor import FORK_SERVER_LOST_STATUS, Supervisor


class ExitingProcess:
    """`exitcode` is None for the first `read_count` reads."""

    name, pid = "trainer rank 0", 0

    def __init__(self, exit_code, read_count, sentinel):
        self.exit_codes = itertools.chain([None] * read_count, itertools.repeat(exit_code))
        self.sentinel = sentinel

    @property
    def exitcode(self):
        return next(self.exit_codes)


@pytest.fixture(params=range(7))
def poll_until_exit(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Supervisor, "wait_for_orphans", lambda *_: None)

    def poll(exit_code):
        with open(os.devnull) as sentinel:
            process = ExitingProcess(exit_code, request.param, sentinel)
            workers = [WorkerPlacement("trainer", 0, ())]
            supervisor = Supervisor(make_worker_context(tmp_path), workers, lambda *_: process)
            supervisor.start_workers()
            assert any(supervisor.poll(0) for _ in range(10))
        return supervisor.error

    return poll


def test_error_that_rank_has_printed_is_not_reported_again(poll_until_exit):
    with pytest.raises(SystemExit) as exit_info:
        poll_until_exit(processes.REPORTED_ERROR_STATUS)
    assert exit_info.value.code == 1


def test_lost_fork_server_is_not_reported_as_failed_rank(poll_until_exit):
    assert (
        poll_until_exit(FORK_SERVER_LOST_STATUS) == "the process that forks the workers was killed"
    )


def test_crashed_rank_is_reported(poll_until_exit):
    with pytest.raises(SystemExit, match="error: trainer rank 0 was killed by SIGSEGV"):
        poll_until_exit(-11)
