"""The quadrupeds and one reference clip, as the `SeekableBody` that lagoon.py trains on."""

import numpy as np
import torch
from torch import Tensor

from demos.lagoon import features
from demos.lagoon.quadruped import ACTION_RADIANS, POSE, VELOCITY, Quadrupeds, Ranges
from demos.lagoon.recipes import Recipe
from demos.lagoon.robot import Array, Robot, compute_up_vector

REST_STEPS = 20  # the reference ends with its last pose at rest, so that the robot learns to stop
STANCE_START_PROBABILITY = 0.7  # the other restarts are from a uniformly sampled frame
MIN_TILT_COSINE = 0.5  # an episode terminates when its tilt is 60 degrees from every frame's
FALL_MARGIN = 0.01  # in meters; without it a policy holds its knees at the threshold of a fall
PUSH_PROBABILITY = 0.03  # for each robot and step
ASSIST_RATE = 10.0  # in 1/s; the assist's target velocity corrects a pose error at this rate


class Reference:
    """A retargeted clip, followed by at least REST_STEPS copies of its last pose."""

    def __init__(self, clip: Array, robot: Robot, recipe: Recipe) -> None:
        self.robot, self.recipe, self.clip_length = robot, recipe, len(clip)
        rest_steps = max(REST_STEPS, round(recipe.rest_fraction * len(clip)))
        poses = np.concatenate([clip[:1], clip, clip[[-1] * rest_steps]])
        self.poses, self.velocities = poses[1:], robot.compute_velocities(poses)
        self.up_vectors = compute_up_vector(self.poses)
        self.odometry = features.integrate_odometry(features.compute_rates(poses))
        self.odometry_scale = features.compute_odometry_scale(self.odometry)
        self.frames, _ = self.compute_features(poses, np.zeros(3))
        self.frames[:, features.SLIP_COLUMNS] = 0  # the clip's sliding is an error, not a target
        # As initial states, frames with a foot below the floor are raised.
        self.initial_poses = self.poses.copy()
        self.initial_poses[:, 2] -= robot.get_foot_heights(self.poses).min(1).clip(max=0)

    def compute_features(self, poses: Array, initial_odometry: Array) -> tuple[Tensor, Array]:
        """(..., T + 1, 19), (..., 3) -> the last T poses' features, and the final odometry."""
        rates = features.compute_rates(poses)
        odometry = initial_odometry[..., None, :] + features.integrate_odometry(rates)
        values = features.compute_features(
            poses, rates, odometry / self.odometry_scale, self.robot, self.recipe.scales
        )
        return torch.from_numpy(values).float(), odometry[..., -1, :]


class Environment(Quadrupeds):
    def __init__(
        self,
        reference: Reference,
        stance: Array,
        count: int,
        ranges: Ranges,
        thread_count: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(reference.robot, stance, count, ranges, False, thread_count, seed)
        self.reference = reference
        self.min_heights += FALL_MARGIN
        for model in self.models if reference.recipe.paw_collisions else []:
            self.robot.enable_paw_collisions(model)
        actions = (reference.poses[:, 7:] - stance[7:]) / ACTION_RADIANS
        self.reference_actions = torch.from_numpy(actions).float()
        self.frame_indices, self.odometry = np.zeros(count, dtype=int), np.zeros((count, 3))
        self.assist_strength = 0.0

    def reset(self) -> Tensor:
        self.frame_indices[:], self.odometry[:], self.assist_strength = 0, 0, 0.0
        return super().reset()

    def seek(self, progress: float) -> tuple[Tensor, Tensor]:
        """Restart the robots that fell or finished the clip. The others keep their state, so that
        training also covers the errors that accumulate over a whole clip."""
        reference, frame_count = self.reference, len(self.reference.poses)
        is_done = self.fallen | (self.frame_indices >= frame_count) | (progress == 0)
        from_stance = self.random.random(len(is_done)) < STANCE_START_PROBABILITY

        indices = np.flatnonzero(is_done & from_stance)
        self.set_state(indices, self.stance, 0)
        self.frame_indices[indices], self.odometry[indices] = 0, 0

        indices = np.flatnonzero(is_done & ~from_stance)
        frames = self.random.integers(reference.clip_length, size=len(indices))
        self.set_state(indices, reference.initial_poses[frames], reference.velocities[frames])
        self.frame_indices[indices], self.odometry[indices] = frames + 1, reference.odometry[frames]

        self.assist_strength = max(0, 1 - progress / reference.recipe.assist_end)
        return self.start_episodes(), torch.from_numpy(self.frame_indices.copy())

    def simulate_step(self, indices: np.ndarray, controls: Array) -> None:
        self.assist_trunk()
        self.push_trunk()
        super().simulate_step(indices, controls)
        cosines = compute_up_vector(self.state[:, POSE]) @ self.reference.up_vectors.T
        self.fallen |= cosines.max(1) < MIN_TILT_COSINE
        self.frame_indices += 1

    def push_trunk(self) -> None:
        """Add a random horizontal velocity, so that the policy learns to recover its balance."""
        count, speed = len(self.state), self.reference.recipe.push_speed
        is_pushed = self.random.random((count, 1)) < PUSH_PROBABILITY
        self.state[:, VELOCITY][:, :2] += is_pushed * self.random.uniform(-speed, speed, (count, 2))

    def assist_trunk(self) -> None:
        """Apply an impulse toward the current frame's tilt, height and their rates."""
        reference, recipe = self.reference, self.reference.recipe
        if not (self.assist_strength and (recipe.angular_assist or recipe.vertical_assist)):
            return
        frames = self.frame_indices.clip(max=len(reference.poses) - 1)
        pose, velocity = self.state[:, POSE], self.state[:, VELOCITY]
        height_error = reference.poses[frames, 2:3] - pose[:, 2:3]
        tilt_error = np.cross(reference.up_vectors[frames], compute_up_vector(pose))
        pose_error = np.concatenate([height_error, tilt_error], 1)
        target = reference.velocities[frames, 2:6] + ASSIST_RATE * pose_error
        gains = np.array([recipe.vertical_assist, *[recipe.angular_assist] * 3])
        velocity[:, 2:6] += self.assist_strength * gains * (target - velocity[:, 2:6])

    def features(self) -> Tensor:
        """Call it once per episode: it advances the odometry that the next one starts from."""
        values, self.odometry = self.reference.compute_features(self.get_poses(), self.odometry)
        return values

    def state_dict(self) -> dict[str, Tensor]:
        """The arrays that carry over from one episode to the next."""
        names = "state last_action fallen targets frame_indices odometry".split()
        return {name: torch.from_numpy(getattr(self, name).copy()) for name in names}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            getattr(self, name)[:] = value.numpy()
