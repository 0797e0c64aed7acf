"""The entry point of `python lagoon.py`."""

from demos import commands
from demos.extras import require_modules
from demos.lagoon.options import Options
from runtime import reporting
from runtime.progress import show_elapsed_time


def main() -> None:
    with reporting.exit_on_input_error():
        options = commands.parse_options(Options())
        require_modules("lagoon", "mujoco", "scipy")
        with show_elapsed_time():
            from demos.lagoon.pipeline import run  # after --help, since it imports those two

            run(options)
