"""The training settings of the command, for each kind of motion."""

from dataclasses import dataclass, replace

import lagoon
from demos.lagoon.features import SCALES


@dataclass(frozen=True)
class Recipe:
    settings: lagoon.Settings
    scales: dict[str, float]  # of the features
    # The curriculum: at first, each step removes this fraction of the error in the trunk's angular
    # and vertical velocity. It decays linearly to 0 at `assist_end`, a fraction of the training.
    angular_assist: float = 0.0
    vertical_assist: float = 0.0
    assist_end: float = 0.5
    push_speed: float = 0.0  # the limit of a random push along each horizontal axis, in m/s
    rest_fraction: float = 0.0  # how long the last pose is held, relative to the clip's length
    paw_collisions: bool = False  # upright, a hanging front foot touches a hind leg


# Steps and jumps need sustained deviations from the reference: correlated noise, and a wide trust
# region. The noise decays almost to 0, or the policy relies on it and its mean action falls short.
GROUND = Recipe(
    lagoon.Settings(
        steps=1_500_000, horizon=44, kl=0.2, clip=0.4, gae_lambda=0.85, noise=0.35,
        final_noise=0.05, noise_correlation=0.6,
    ),
    SCALES,
)  # fmt: skip
# For a clip with three or more goals, such as a kick, which must all hold in one episode.
PRECISE = replace(GROUND, settings=replace(GROUND.settings, steps=3_000_000))
# A real takeoff is faster than the scaled-down clip's, so velocities have less weight.
AERIAL = Recipe(
    replace(GROUND.settings, gamma=0.96),
    SCALES | {"foot heights": 0.08, "velocity": 2.0, "yaw rate": 8.0},
    angular_assist=0.1,
    vertical_assist=0.1,
)
# A gait must lift its feet, and keep its speed over the whole clip.
TRAVEL = Recipe(
    replace(GROUND.settings, slack=1.35, horizon=40, epochs=2, noise=0.3, final_noise=0.04),
    SCALES | {"foot slip": 0.6, "foot heights": 0.08, "odometry": 0.6, "velocity": 0.7},
    angular_assist=0.1,
    assist_end=0.2,
    push_speed=0.15,
)
AERIAL_TRAVEL = replace(
    AERIAL, settings=TRAVEL.settings, scales=TRAVEL.scales | {"foot slip": 1.0, "velocity": 1.2}
)
# Balancing needs steps that the clip does not have, so not falling must outweigh similarity.
UPRIGHT = Recipe(
    lagoon.Settings(
        steps=3_000_000, kl=0.1, clip=0.3, epochs=2, gamma=0.98, noise=0.35, final_noise=0.15
    ),
    {
        "foot slip": 3.0, "joint angles": 10.0, "foot heights": 0.2, "trunk height": 0.2,
        "up vector": 1.0, "odometry": 3.0, "velocity": 1.5, "yaw rate": 10.0,
    },
    angular_assist=0.2,
    assist_end=0.15,
    push_speed=0.25,
    rest_fraction=0.5,
    paw_collisions=True,
)  # fmt: skip
MIN_TRAVEL_METERS = 0.75
MAX_WHOLE_BATCH = 20_000  # frames times robots; above it whole episodes give too few iterations
# The result of `python -m benchmarks.lagoon_tuning`, for clips that travel. A short episode is
# matched to the frames of its own time span, so a robot that lags is not rewarded for arriving
# late. Whole episodes allow that, but give fewer iterations.
TUNED_SEEK_FRACTIONS = {
    "lagoon": 0.6, "adversarial": 1.0, "tracking": 1.0, "tracking_adversarial": 1.0,
}  # fmt: skip


def select_recipe(
    method: lagoon.Method, upright: bool, clip_goals: dict[str, float], batch_frame_count: int
) -> Recipe:
    is_aerial = bool({"jump", "roll"} & clip_goals.keys())
    if upright:
        recipe = UPRIGHT
    elif clip_goals.get("distance", 0) >= MIN_TRAVEL_METERS:
        recipe = AERIAL_TRAVEL if is_aerial else TRAVEL
        fraction = TUNED_SEEK_FRACTIONS[method] if batch_frame_count <= MAX_WHOLE_BATCH else 1.0
        recipe = replace(recipe, settings=replace(recipe.settings, seek_fraction=fraction))
    elif is_aerial:
        recipe = AERIAL
    else:
        recipe = PRECISE if len(clip_goals) >= 3 else GROUND
    return replace(recipe, settings=replace(recipe.settings, method=method))
