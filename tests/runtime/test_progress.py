import io
import sys
import time

import pytest

from runtime import progress


class Terminal:
    """Like standard output and error, two of these write to one screen."""

    def __init__(self, screen):
        self.write, self.flush, self.isatty = screen.write, screen.flush, lambda: True


@pytest.fixture
def open_screen(monkeypatch):
    def open_screen():  # called in the test, since pytest replaces the streams after the fixtures
        monkeypatch.setattr(sys, "stdout", Terminal(screen := io.StringIO()))
        monkeypatch.setattr(sys, "stderr", Terminal(screen))
        return screen

    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)
    return open_screen


def test_the_status_is_redrawn_until_it_is_erased_and_never_joins_a_printed_line(open_screen):
    screen, stdout = open_screen(), sys.stdout
    with progress.show_elapsed_time("working") as status_line:
        deadline = time.monotonic() + 30
        while screen.getvalue().count("working") < 5:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        print("result")
        status_line.draw()
        print("a bar", end="", file=sys.stderr)
        status_line.draw()
        print(file=sys.stderr)
        status_line.draw()
    lines = [line.split(progress.ERASE_LINE)[-1] for line in screen.getvalue().split("\n")]
    assert lines == ["result", "a bar", ""] and sys.stdout is stdout


def test_a_log_file_gets_only_what_is_printed(capsys, monkeypatch):
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)
    with progress.show_elapsed_time("working"):
        time.sleep(0.02)
        print("result")
    assert capsys.readouterr() == ("result\n", "")
