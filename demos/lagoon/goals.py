"""The success criterion: physical measurements of a whole episode, compared with the clip's."""

import numpy as np
from scipy.spatial.transform import Rotation

from demos.lagoon.robot import Array, Robot, compute_up_vector

# A measurement is a goal if the clip has at least this amount of it, in meters or degrees.
MIN_AMOUNTS = {
    "distance": 0.3, "turn": 60, "crouch": 0.06, "paw": 0.12, "jump": 0.06, "roll": 120,
    "upright": 45,
}  # fmt: skip
TOLERANCE = 0.25  # the robot's amount may differ from the clip's by this fraction, either way


def compute_heading(poses: Array) -> Array:
    """In degrees from the first pose, unwrapped."""
    left = Rotation.from_quat(poses[:, 3:7], scalar_first=True).apply([0, 1, 0])
    angle = np.unwrap(np.arctan2(-left[:, 0], left[:, 1]))
    return np.degrees(angle - angle[0])


def measure_episode(poses: Array, clip: Array, robot: Robot) -> dict[str, float]:
    """`poses` is (T, 19). Distance and turn are signed by the clip's directions."""
    direction = clip[-1, :2] - clip[0, :2]
    height, feet, up = poses[:, 2], robot.get_foot_heights(poses), compute_up_vector(poses)
    feet = feet.clip(min=0)  # a loaded foot penetrates the soft floor
    earlier, later = np.maximum.accumulate(height), np.maximum.accumulate(height[::-1])[::-1]
    return {
        "distance": (poses[-1, :2] - poses[0, :2]) @ direction / (np.linalg.norm(direction) + 1e-9),
        "turn": compute_heading(poses)[-1] * np.sign(compute_heading(clip)[-1]),
        "crouch": (np.minimum(earlier, later) - height).max(),  # a descent followed by a rise
        "paw": max(np.ptp(feet[:, end], axis=1).max() for end in (robot.is_front, ~robot.is_front)),
        "jump": feet.min(1).max(),
        "roll": np.degrees(np.arccos((up @ up[0]).clip(-1, 1))).max(),
        "upright": np.degrees(np.arcsin(up[:, 0].clip(-1, 1))).min(),  # the trunk's least pitch
    }


def select_goals(
    clip: Array, robot: Robot, names: tuple[str, ...] | None = None
) -> dict[str, float]:
    amounts = measure_episode(clip, clip, robot)
    defaults = [name for name, amount in amounts.items() if amount >= MIN_AMOUNTS[name]]
    return {name: float(amounts[name]) for name in (defaults if names is None else names)}


def is_success(amounts: dict[str, float], goals: dict[str, float], has_fallen: bool) -> bool:
    return not has_fallen and all(
        abs(amounts[name] - goal) <= TOLERANCE * abs(goal) for name, goal in goals.items()
    )
