"""The flags of `python lagoon.py`. Parsing them imports neither MuJoCo nor SciPy."""

from dataclasses import dataclass
from typing import Literal

import lagoon
from demos import commands
from runtime.config import check_ranges

Goal = Literal["distance", "turn", "crouch", "paw", "jump", "roll", "upright"]


@dataclass(frozen=True)
class Options:
    """Train a simulated quadruped to do what a sentence says."""

    command: str | None = None
    """What to do. None is "walk forwards", or the one motion in --motions."""
    motions: str | None = None
    """A directory of captioned clips, one .npy clip, or MDM's results.npy. None is five procedural
    motions: walk forwards, walk backwards, turn around, crouch down, raise the right hand."""
    repetition: int = 0
    """Which of the clips with the same caption, from 0."""
    generator: str | None = None
    """FILE.py:FUNCTION, from the command to (frames, 22, 3) joints, in place of --motions."""
    robot: str | None = None
    """An MJCF file. None is a built-in robot of the Go1's size."""
    upright: bool = False
    """On the hind legs, with the front legs for arms."""
    methods: tuple[lagoon.Method, ...] = ("lagoon",)
    """The baselines are the discriminator's reward alone, tracking the clip at fixed times, and
    their sum, which differs from lagoon only in the matching."""
    randomise: bool = True
    """Train with random friction, mass, gains, delay and sensor noise."""
    informed_critic: bool = True
    """Give the critic the next matched frame as an input."""
    goals: tuple[Goal, ...] | None = None
    """The measurements that define success. None is all that are significant in the clip."""
    steps: int | None = None
    """Simulation steps of 20 ms, for each method. None is 1.5 million, or 3 for a hard motion."""
    robots: int = 48
    """The number of robots simulated in parallel."""
    episodes: int = 100
    """The number of episodes in each evaluation."""
    seed: int = 0
    out: str | None = None
    """The output directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out. Flags that are not given keep that run's values."""
    save_minutes: float = 15.0
    """Minutes between checkpoints. A stop signal and the end of a stage also write one."""

    def validate_values(self) -> None:
        check_ranges(
            self, {0: "seed repetition", 1: "steps robots episodes"}, {4096: "robots episodes"}
        )
        if self.command is not None and not any(map(str.isalpha, self.command)):
            raise ValueError("--command has no words")
        if not self.methods:
            raise ValueError("--methods needs at least one")
        if self.generator and (self.motions or not self.command):
            raise ValueError("--generator needs --command, and replaces --motions")
        commands.check_common_options(self)
