"""From a human's motion to a quadruped's, by kinematics alone.

Feet slide and the trunk floats wherever the human's would not suit the robot. Those errors are not
corrected: they are LAGOON's problem setting. The mapping is this project's, not the paper's.
"""

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation

from demos.lagoon.motions import ANKLES, ELBOWS, FPS, HIPS, KNEES, NECK, PELVIS, SHOULDERS, WRISTS
from demos.lagoon.robot import CONTROL_SECONDS, Array, Robot

# Arrays are (frames, ..., 3), with x ahead, y to the left and z up.


def normalize_vectors(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)


def make_frame(left: Array, up: Array) -> Array:
    """(H, 3, 3) with ahead, left and up as its columns."""
    ahead = normalize_vectors(np.cross(left, up))
    return np.stack([ahead, np.cross(normalize_vectors(up), ahead), normalize_vectors(up)], -1)


def to_local_frame(frame: Array, vectors: Array) -> Array:
    return np.einsum("hji,hkj->hki", frame, vectors)


def resample_motion(motion: Array) -> Array:
    """In MuJoCo's axes, starting over the origin and facing along x."""
    times = np.arange(len(motion)) / FPS
    steps = np.arange(0, times[-1], CONTROL_SECONDS)
    human = make_interp_spline(times, motion[..., [2, 0, 1]])(steps)
    human[..., :2] -= human[0, PELVIS, :2]
    x, y, _ = human[0, HIPS[0]] - human[0, HIPS[1]]
    return human @ Rotation.from_rotvec([0, 0, np.arctan2(-x, y)]).as_matrix()


def measure_limb(human: Array, *joints: list[int]) -> float:
    return float(np.linalg.norm(np.diff(human[:, joints], axis=1), axis=-1).sum(1).mean())


def retarget_motion(human: Array, robot: Robot, upright: bool) -> Array:
    """(H, 22, 3) from `resample_motion` -> the robot's poses, (H, 19)."""
    pelvis = human[:, PELVIS]
    side = np.where(robot.is_left, 0, 1)  # the human's joint pairs are left, right
    left, spine = human[:, HIPS[0]] - human[:, HIPS[1]], human[:, NECK] - pelvis
    arms = (human[:, WRISTS] - human[:, SHOULDERS]) / measure_limb(human, SHOULDERS, ELBOWS, WRISTS)
    leg = measure_limb(human, HIPS, KNEES, ANKLES)
    # Measured to the soles, and scaled so that a straight human leg is the robot's bent one.
    hips = human[:, HIPS].mean(1) - [0, 0, human[:, ANKLES, 2].min()]
    scale = (robot.make_stance(upright=False)[2] - robot.foot_radius) / leg
    legs = (human[:, ANKLES] - human[:, HIPS]) * scale
    reach, front = 0.85 * (robot.thigh_length + robot.calf_length), robot.is_front[:, None]
    position = hips * scale + [0, 0, robot.foot_radius]

    if upright:  # the nose points along the spine and the belly ahead; arms are front legs
        trunk = make_frame(left, spine)[..., [2, 1, 0]] * [1, 1, -1]
        feet = to_local_frame(trunk, np.where(front, arms[:, side] * reach, legs[:, side]))
        position -= trunk[..., 0] * robot.hips[:, 0].min()
    else:  # the trunk stays level, unless the human turns upside down
        tumbles = (normalize_vectors(spine)[:, 2] < -0.5).any()
        trunk = make_frame(left, spine if tumbles else np.broadcast_to([0, 0, 1], spine.shape))
        # Front legs follow the opposite human leg, which makes a walk a trot.
        feet = to_local_frame(trunk, legs[:, np.where(robot.is_front, 1 - side, side)])
        # The arm that is raised most takes over its front leg, which reaches out ahead.
        arms = to_local_frame(trunk, arms[:, side])
        raised = np.clip((arms[..., 2:] + 0.4) / 0.3, 0, 1) * front
        raised *= (np.arange(4) == raised.sum(0).argmax())[:, None]  # three must stay down
        feet += raised * (normalize_vectors(arms * [0.3, 0.3, 0] + [1, 0, -0.2]) * reach - feet)

    quaternions = Rotation.from_matrix(trunk).as_quat(scalar_first=True)
    return np.concatenate([position, quaternions, robot.solve_angles(robot.thighs + feet)], -1)
