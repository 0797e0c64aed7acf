"""A batch of simulated robots. Each episode samples its physics, for domain randomization."""

import copy
import math
from dataclasses import dataclass

import mujoco
import numpy as np
import torch
from mujoco import rollout
from torch import Tensor

from demos.lagoon.robot import CONTROL_SECONDS, DAMPING, STIFFNESS, Array, Robot, compute_up_vector

ACTION_RADIANS = 0.5  # a joint's target is its stance + ACTION_RADIANS * action
# The actor's observation, in order: name -> (size, multiplier, noise before multiplication).
OBSERVATIONS = {
    "joint angles less the stance, rad": (12, 2.0, 0.01),
    "joint speeds, rad/s": (12, 0.1, 0.5),
    "direction of gravity in the trunk's frame": (3, 3.0, 0.02),
    "angular velocity in the trunk's frame, rad/s": (3, 0.5, 0.1),
    "the last action, 0 at the start": (12, 0.5, 0.0),
}
SIZES, *SCALES_AND_NOISES = zip(*OBSERVATIONS.values(), strict=True)
SCALE, NOISE = (np.repeat(column, SIZES) for column in SCALES_AND_NOISES)
POSE, VELOCITY = slice(1, 20), slice(20, 38)  # MuJoCo's state is the time, qpos and qvel


@dataclass(frozen=True)
class Ranges:
    """Each episode samples its physics uniformly from these."""

    friction: tuple[float, float] = (0.8, 0.8)
    payload: tuple[float, float] = (0, 0)  # on the trunk, as a fraction of the robot's mass
    gains: tuple[float, float] = (1, 1)  # multiplies each joint's stiffness and damping
    delay: tuple[float, float] = (0, 0)  # from the observation to the motors, in seconds
    center_offset: float = 0  # of the trunk's center of mass, in meters
    sensor_noise: float = 0  # multiplies the noise in OBSERVATIONS


NOMINAL = Ranges()
RANDOMIZED = Ranges((0.4, 1.2), (-0.08, 0.16), (0.8, 1.2), (0, 0.02), 0.02, 1)
UNSEEN = Ranges((0.25, 0.35), (0.2, 0.3), (0.8, 1.2), (0.025, 0.035), 0.02, 1)


class Quadrupeds:
    action_size = 12

    def __init__(
        self,
        robot: Robot,
        stance: Array,
        count: int,
        ranges: Ranges = RANDOMIZED,
        use_full_model: bool = False,
        thread_count: int = 1,
        seed: int = 0,
    ) -> None:
        self.robot, self.stance, self.ranges = robot, stance, ranges
        self.model = robot.full_model if use_full_model else robot.training_model
        self.models = [copy.copy(self.model) for _ in range(count)]
        self.thread_data = [mujoco.MjData(self.model) for _ in range(thread_count)]
        self.pool = rollout.Rollout(nthread=thread_count if thread_count > 1 else 0)
        self.random = np.random.default_rng(seed)
        self.substep_count = round(CONTROL_SECONDS / self.model.opt.timestep)
        # A hip, thigh or knee joint below these heights is a fall.
        self.min_heights = np.tile([0.3, 0.3, 0.1], 4) * robot.thigh_length
        self.state, self.last_action = np.zeros((count, 38)), np.zeros((count, 12))
        self.fallen = np.zeros(count, dtype=bool)
        # The joint targets of the last steps, newest first.
        self.targets = np.zeros((count, math.ceil(ranges.delay[1] / CONTROL_SECONDS) + 1, 12))

    def randomize_physics(self) -> None:
        N, sample, ranges, nominal = len(self.models), self.random.uniform, self.ranges, self.model
        trunk, frictions = nominal.jnt_bodyid[0], sample(*ranges.friction, N)
        payloads = sample(*ranges.payload, N) * nominal.body_subtreemass[trunk]
        masses = nominal.body_mass[trunk] + payloads
        centers = nominal.body_ipos[trunk] + sample(-1, 1, (N, 3)) * ranges.center_offset
        stiffnesses, dampings = (k * sample(*ranges.gains, (N, 12)) for k in (STIFFNESS, DAMPING))
        for i, model in enumerate(self.models):
            model.geom_friction[:, 0] = frictions[i]
            model.body_mass[trunk], model.body_ipos[trunk] = masses[i], centers[i]
            model.actuator_gainprm[:, 0] = stiffnesses[i]
            model.actuator_biasprm[:, 1] = -stiffnesses[i]
            model.dof_damping[6:] = dampings[i]  # MuJoCo integrates joint damping implicitly
            mujoco.mj_setConst(model, self.thread_data[0])
        # (N, substeps): the index in `targets` of the newest target that has arrived.
        delays = np.round(sample(*ranges.delay, (N, 1)) / nominal.opt.timestep)
        ages = np.ceil((delays - np.arange(self.substep_count)) / self.substep_count)
        self.target_indices = ages.astype(int)

    def set_state(self, indices: np.ndarray, poses: Array, velocities: Array | float) -> None:
        """Put the robots at `indices` in `poses`, with noise on the joint angles."""
        self.state[indices, POSE], self.state[indices, VELOCITY] = poses, velocities
        self.state[indices, 8:20] += self.random.uniform(-0.05, 0.05, (len(indices), 12))
        self.targets[indices] = poses[..., None, 7:]
        self.last_action[indices] = (poses[..., 7:] - self.stance[7:]) / ACTION_RADIANS
        self.fallen[indices] = False

    def start_episodes(self) -> Tensor:
        self.randomize_physics()
        self.history = [self.state[:, POSE].copy()]
        return self.get_observation()

    def reset(self) -> Tensor:
        self.set_state(np.arange(len(self.models)), self.stance, 0)
        return self.start_episodes()

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.last_action[:] = action.numpy()
        if np.isnan(self.last_action).any():  # MuJoCo would silently replace them with zeros
            raise ValueError("the policy's actions are NaN")
        self.targets[:, 1:] = self.targets[:, :-1]
        targets = self.stance[7:] + ACTION_RADIANS * self.last_action
        self.targets[:, 0] = targets.clip(*self.robot.limits)
        if len(active := np.flatnonzero(~self.fallen)):
            self.simulate_step(active, self.targets[active[:, None], self.target_indices[active]])
        self.history.append(self.state[:, POSE].copy())
        return self.get_observation(), torch.from_numpy(self.fallen.copy())

    def simulate_step(self, indices: np.ndarray, controls: Array) -> None:
        states, joints = (np.empty((len(indices), self.substep_count, size)) for size in (38, 36))
        self.pool.rollout(
            [self.models[i] for i in indices.tolist()], self.thread_data, self.state[indices],
            controls, nstep=self.substep_count, state=states, sensordata=joints, skip_checks=True,
        )  # fmt: skip
        self.state[indices] = states[:, -1]
        self.fallen[indices] = (joints[:, -1, 2::3] < self.min_heights).any(1)

    def get_observation(self) -> Tensor:
        state, gravity = self.state, -compute_up_vector(self.state[:, POSE])
        angles, speeds = state[:, 8:20] - self.stance[7:], state[:, 26:]
        values = np.concatenate([angles, speeds, gravity, state[:, 23:26], self.last_action], 1)
        values += self.random.uniform(-1, 1, values.shape) * (NOISE * self.ranges.sensor_noise)
        return torch.from_numpy((values * SCALE).astype(np.float32))

    def get_poses(self) -> Array:
        """(N, T + 1, 19), from the episode's initial pose. A fallen robot's pose is constant."""
        return np.stack(self.history, 1)
