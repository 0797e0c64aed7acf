"""The features that imitation compares. None depends on where an episode starts, or its heading."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from demos.lagoon.robot import CONTROL_SECONDS, Array, Robot, compute_up_vector

# Each feature is divided by the error that alone gives a similarity of 0.5, in SI units.
SCALES = {
    "foot slip": math.inf,  # see `compute_foot_slip`
    "joint angles": 3.0,
    "foot heights": 0.1,
    "trunk height": 0.1,
    "up vector": 0.8,  # in the trunk's frame
    "odometry": 1.0,  # already divided by `compute_odometry_scale`
    "velocity": 1.2,  # in the trunk's frame
    "yaw rate": 5.0,
}
SLIP_COLUMNS = slice(0, 4)  # of the features
CONTACT_HEIGHT = 0.01  # in meters; a foot's contact weight falls from 1 at the floor to 0 here
ODOMETRY_COLUMNS = [0, 1, 3]  # of the rates: forward, left and yaw


def compute_rates(poses: Array) -> Array:
    """(..., T + 1, 19) -> (..., T, 4): the velocity in the trunk's frame, and the yaw rate."""
    rotations = Rotation.from_quat(poses[..., 3:7], scalar_first=True).as_matrix()
    current, previous = rotations[..., 1:, :, :], rotations[..., :-1, :, :]
    displacement = np.einsum("...ji,...j->...i", current, np.diff(poses[..., :3], axis=-2))
    # The rotation about the vertical, from the skew-symmetric part of current @ previous^T.
    yaw = (current[..., 1, :] * previous[..., 0, :] - current[..., 0, :] * previous[..., 1, :]) / 2
    return np.concatenate([displacement, yaw.sum(-1, keepdims=True)], -1) / CONTROL_SECONDS


def integrate_odometry(rates: Array) -> Array:
    """(..., T, 4) -> (..., T, 3). Rates alone would leave a small bias in speed almost free."""
    return rates[..., ODOMETRY_COLUMNS].cumsum(-2) * CONTROL_SECONDS


def compute_odometry_scale(odometry: Array) -> Array:
    """(H, 3) of the reference -> (3,), in meters and radians.

    Drift grows with the distance, so the scale does too. If the clip does not travel or turn, the
    scale is large: the actor cannot observe drift, which would only saturate the similarity.
    """
    distance, turn = np.linalg.norm(odometry[:, :2], axis=1).max(), np.abs(odometry[:, 2]).max()
    meters = max(0.12, 0.2 * distance) if distance > 0.15 else 0.5
    radians = max(0.5, 0.2 * turn) if turn > 1 else 1.2
    return np.array([meters, meters, radians])


def compute_foot_slip(poses: Array, robot: Robot) -> Array:
    """(..., T + 1, 19) -> (..., T, 4): each foot's horizontal speed, times its contact weight.

    Without it a policy drags its feet, and its speed then depends on friction and the time step.
    """
    rotations = Rotation.from_quat(poses[..., 3:7], scalar_first=True).as_matrix()
    feet = poses[..., None, :3] + robot.locate_feet(poses[..., 7:]) @ rotations.swapaxes(-1, -2)
    speeds = np.linalg.norm(np.diff(feet[..., :2], axis=-3), axis=-1) / CONTROL_SECONDS
    clearances = feet[..., 1:, :, 2] - robot.foot_radius
    return speeds * (1 - clearances / CONTACT_HEIGHT).clip(0, 1)


def compute_features(
    poses: Array, rates: Array, scaled_odometry: Array, robot: Robot, scales: dict[str, float]
) -> Array:
    """(..., T + 1, 19), (..., T, 4), (..., T, 3) -> (..., T, 31)"""
    slip, poses = compute_foot_slip(poses, robot), poses[..., 1:, :]
    parts = {
        "foot slip": slip,
        "joint angles": poses[..., 7:] - robot.standing_pose[7:],
        "foot heights": robot.get_foot_heights(poses),
        "trunk height": poses[..., 2:3] - robot.standing_pose[2],
        "up vector": compute_up_vector(poses),
        "odometry": scaled_odometry,
        "velocity": rates[..., :3],
        "yaw rate": rates[..., 3:],
    }
    return np.concatenate([part / scales[name] for name, part in parts.items()], -1)
