"""Measure the paper's condition: how physically wrong each retargeted reference is.

python -m benchmarks.lagoon_condition --motions CLIPS --robot go1.xml --out runs/lagoon

The control is the first episode of LAGOON's policy in --out, from benchmarks.lagoon_table. It comes
from the simulator, so its violations are the measurement's own error.
"""

import json
from dataclasses import replace

import mujoco
import numpy as np
import tyro
from scipy.ndimage import minimum_filter1d, uniform_filter1d
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation

from benchmarks.lagoon_table import DEFAULT_CASES, get_result_path, make_experiment
from demos.lagoon.quadruped import RANDOMIZED
from demos.lagoon.robot import CONTROL_SECONDS, Array, Robot
from runtime import reporting

CONTACT_HEIGHT = 0.02  # a foot with less clearance may push on the floor
WINDOW = 5  # frames over which the required wrench is averaged and contacts are pooled
MAX_RESIDUAL = 0.1  # of the weight; a torque is divided by the hips' distance from the center
# The edges of a pyramid that contains the friction cone of the highest coefficient in training.
EDGES = np.array([[1, 1, 1], [1, -1, 1], [-1, 1, 1], [-1, -1, 1]]) * [
    *RANDOMIZED.friction[1:] * 2,
    1,
]


def compute_required_wrenches(poses: Array, robot: Robot) -> Array:
    """(T, 19) -> (T - 2, 6): the external force, and torque about the trunk, in the world frame."""
    model, velocities = robot.full_model, robot.compute_velocities(poses)
    data, forces = mujoco.MjData(model), np.zeros((len(poses) - 2, 18))
    for t, force in enumerate(forces):
        data.qpos[:], data.qvel[:] = poses[t + 1], velocities[t : t + 2].mean(0)
        mujoco.mj_fwdPosition(model, data)
        mujoco.mj_comVel(model, data)
        data.qacc[:] = (velocities[t + 1] - velocities[t]) / CONTROL_SECONDS
        mujoco.mj_rne(model, data, 1, force)
    torques = Rotation.from_quat(poses[1:-1, 3:7], scalar_first=True).apply(forces[:, 3:6])
    return np.concatenate([forces[:, :3], torques], 1)


def measure_violations(poses: Array, robot: Robot) -> dict[str, float]:
    """Return the fraction of frames that no forces at the feet can produce, and the median speed of
    the lowest foot while it is on the floor, in m/s."""
    wrenches = uniform_filter1d(compute_required_wrenches(poses, robot), WINDOW, 0)
    feet, heights = robot.locate_joints(poses)[:, :, 3], robot.get_foot_heights(poses)
    in_contact = minimum_filter1d(heights, WINDOW, 0) < CONTACT_HEIGHT
    weight = -robot.full_model.opt.gravity[2] * robot.full_model.body_mass.sum()
    units = weight * np.repeat([1, robot.hips[:, 0].max()], 3)
    residuals = []
    for t, wrench in enumerate(wrenches, 1):
        arms = feet[t, in_contact[t]] - poses[t, :3] - [0, 0, robot.foot_radius]
        columns = [np.zeros(6), *(np.r_[e, np.cross(arm, e)] for arm in arms for e in EDGES)]
        residuals.append(nnls((np.array(columns) / units).T, wrench / units)[1])
    speeds = np.linalg.norm(np.diff(feet[..., :2], axis=0), axis=-1) / CONTROL_SECONDS
    speeds = speeds[np.arange(len(speeds)), heights[1:].argmin(1)]
    speeds = speeds[heights[1:].min(1) < CONTACT_HEIGHT]
    return {
        "infeasible frames": float(np.mean(np.array(residuals) > MAX_RESIDUAL)),
        "foot sliding": float(np.median(speeds)) if len(speeds) else 0.0,
    }


def main(motions: str, robot: str, out: str = "runs/lagoon") -> None:
    table = []
    for name in DEFAULT_CASES:
        experiment = make_experiment(name, motions, robot)
        row = {"case": name, **measure_violations(experiment.clip, experiment.robot)}
        experiment.options = replace(experiment.options, episodes=20)
        replay, *_ = experiment.evaluate_policy(experiment.replay_clip, "training model")
        row |= {f"replay's {key}": replay[key] for key in ("success", "falls")}
        if (path := get_result_path(out, name, "lagoon", 0)).exists():
            poses = np.array(json.loads(path.read_text())["poses"])[: len(experiment.clip)]
            control = measure_violations(poses, experiment.robot)
            row |= {f"control's {key}": value for key, value in control.items()}
        table.append(row)
    reporting.print_table(table)


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        tyro.cli(main)
