"""Keep a terminal from looking frozen during long work. A log file gets none of this output."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from runtime.signals import ignore_output_errors

REFRESH_SECONDS = 1
ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def keep_refreshing(refresh: Callable[[], Any]) -> Iterator[None]:
    """Call `refresh` periodically. tqdm redraws only on an update, and a step can take minutes."""
    is_finished = threading.Event()

    def refresh_until_finished() -> None:
        while not is_finished.wait(REFRESH_SECONDS):
            refresh()

    thread = threading.Thread(target=refresh_until_finished, daemon=True)
    if sys.stderr.isatty():
        thread.start()
    try:
        yield
    finally:
        is_finished.set()
        if thread.is_alive():
            thread.join()


class StatusLine:
    """A description and the elapsed time, drawn only on an empty line and erased by any output."""

    def __init__(self, description: str) -> None:
        self.description, self.terminal = description, sys.stderr
        self.start_time, self.lock = time.monotonic(), threading.RLock()
        self.is_line_empty, self.is_drawn = True, False

    def draw(self) -> None:
        with self.lock:
            if self.is_line_empty:
                seconds = time.monotonic() - self.start_time
                self.terminal.write(f"{ERASE_LINE}{self.description} [{seconds:.0f} s] ")
                self.is_drawn = True

    def erase(self) -> None:
        if self.is_drawn:
            self.terminal.write(ERASE_LINE)
            self.is_drawn = False


class ErasingStream:
    """Standard output or error, which erases `status_line` before it writes."""

    def __init__(self, stream: Any, status_line: StatusLine) -> None:
        self.stream, self.status_line = stream, status_line

    def write(self, text: str) -> int:
        with self.status_line.lock:
            if text:
                self.status_line.erase()
                self.status_line.is_line_empty = text.endswith(("\n", "\r"))
            return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def show_elapsed_time(description: str = "running") -> Iterator[StatusLine]:
    """For work that has nothing to count. A progress bar that starts meanwhile replaces it."""
    with contextlib.ExitStack() as stack:
        if is_terminal := sys.stderr.isatty():
            ignore_output_errors()  # which would not replace the streams once they are wrapped
        status_line = StatusLine(description)
        if is_terminal:
            streams: Any = [ErasingStream(s, status_line) for s in (sys.stdout, sys.stderr)]
            stack.enter_context(contextlib.redirect_stdout(streams[0]))
            stack.enter_context(contextlib.redirect_stderr(streams[1]))
            stack.callback(status_line.erase)
            stack.enter_context(keep_refreshing(status_line.draw))
        yield status_line
