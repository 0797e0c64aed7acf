"""One robot and one clip: training, evaluation and export."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import lagoon
from demos import commands
from demos.lagoon import goals, motions, quadruped, recipes, retarget
from demos.lagoon.environment import Environment, Reference
from demos.lagoon.options import Options
from demos.lagoon.robot import CONTROL_SECONDS, DAMPING, STIFFNESS, Array, Robot
from runtime import reporting

History = list[dict[str, float]]
# Where a policy is evaluated: name -> (whether on the unsimplified model, the physics).
TESTS = {
    "training model": (False, quadruped.RANDOMIZED),
    "full model": (True, quadruped.RANDOMIZED),
    "unseen physics": (True, quadruped.UNSEEN),
}


def count_threads(robot_count: int) -> int:
    return min(len(os.sched_getaffinity(0)), robot_count)


def load_actor(weights: dict[str, Tensor], settings: lagoon.Settings) -> lagoon.Actor:
    """The first releases' actor has no feedforward term."""
    clock = weights["clock"]
    weights = {"feedforward": torch.zeros(len(clock), len(weights["log_std"]))} | weights
    actor = lagoon.Actor(len(quadruped.SCALE), clock, weights["feedforward"], settings)
    actor.load_state_dict(weights)
    return actor


class Experiment:
    def __init__(self, options: Options, motion: motions.Motion) -> None:
        with reporting.prefix_errors(f"--robot {options.robot}"):
            self.robot = Robot(options.robot)
        self.options, self.stance = options, self.robot.make_stance(options.upright)
        self.human = retarget.resample_motion(motion)
        self.clip = retarget.retarget_motion(self.human, self.robot, options.upright)
        self.goals = goals.select_goals(self.clip, self.robot, options.goals)

    def make_environment(self, method: lagoon.Method) -> tuple[Environment, lagoon.Settings]:
        options = self.options
        # Not self.goals: --goals changes only the evaluation.
        clip_goals = goals.select_goals(self.clip, self.robot)
        batch_frame_count = len(self.clip) * options.robots
        recipe = recipes.select_recipe(method, options.upright, clip_goals, batch_frame_count)
        environment = Environment(
            Reference(self.clip, self.robot, recipe), self.stance, options.robots,
            quadruped.RANDOMIZED if options.randomise else quadruped.NOMINAL,
            count_threads(options.robots), seed=2 * options.seed,
        )  # fmt: skip
        steps = options.steps or recipe.settings.steps
        settings = replace(recipe.settings, steps=steps, informed_critic=options.informed_critic)
        return environment, settings

    def train_policy(
        self,
        method: lagoon.Method,
        training_run: commands.TrainingRun | None = None,
        initial_weights: dict[str, Tensor] | None = None,
        **overrides: Any,
    ) -> tuple[lagoon.Actor, History]:
        """`overrides` replace fields of the recipe's `lagoon.Settings`."""
        torch.manual_seed(self.options.seed)
        body, settings = self.make_environment(method)
        settings, history, log_time = replace(settings, **overrides), History(), time.perf_counter()

        def iterate(iterations: Iterable[int], objects: dict[str, Any]) -> Iterator[int]:
            objects = objects | {"body": body, "physics_generator": body.random, "history": history}
            return training_run.iterate(iterations, objects) if training_run else iter(iterations)

        with tqdm(total=settings.steps, desc=method, unit="step", unit_scale=True) as bar:

            def log_metrics(metrics: dict[str, float]) -> None:
                nonlocal log_time
                previous_time, log_time = log_time, time.perf_counter()
                seconds = (history[-1]["seconds"] if history else 0) + log_time - previous_time
                history.append(metrics | {"seconds": seconds})
                bar.set_postfix({name: metrics[name] for name in ("similarity", "falls")}, False)
                bar.update(min(metrics["steps"], settings.steps) - bar.n)

            actor = load_actor(initial_weights, settings) if initial_weights else None
            actor = lagoon.train(body, body.reference.frames, settings, log_metrics, iterate, actor)
        return actor, history

    def replay_clip(self, observation: Tensor, step: Tensor) -> Tensor:
        """The baseline with no learning: the clip's angles as the joints' targets."""
        angles = self.clip[step.clamp(max=len(self.clip) - 1).numpy(), 7:]
        return torch.from_numpy(angles - self.stance[7:]) / quadruped.ACTION_RADIANS

    @torch.no_grad()
    def evaluate_policy(
        self, policy: Callable[[Tensor, Tensor], Tensor], test_name: str
    ) -> tuple[dict[str, float], Array, bool]:
        """Return the rates of success and of falls with the goals' mean amounts, and the first
        episode's poses and whether it fell. Episodes start in the stance, with no assist."""
        (use_full_model, ranges), count = TESTS[test_name], self.options.episodes
        body = quadruped.Quadrupeds(
            self.robot, self.stance, count, ranges, use_full_model, count_threads(count),
            seed=2 * self.options.seed + 1,
        )  # fmt: skip
        observation, step_count = body.reset(), round(len(self.clip) * lagoon.Settings.slack)
        with lagoon.use_one_thread():
            for step in tqdm(range(step_count), test_name, leave=False, delay=2):
                observation, fallen = body.step(policy(observation, torch.full((count,), step)))
        poses = body.get_poses()[:, 1:]
        amounts = [goals.measure_episode(episode, self.clip, self.robot) for episode in poses]
        pairs = zip(amounts, fallen.tolist(), strict=True)
        result = {
            "success": statistics.fmean(goals.is_success(a, self.goals, fell) for a, fell in pairs),
            "falls": fallen.double().mean().item(),
            **{goal: statistics.fmean(a[goal] for a in amounts) for goal in self.goals},
        }
        return result, poses[0], bool(fallen[0])

    def export_policy(self, actor: lagoon.Actor, path: Path) -> None:
        example = torch.zeros(2, len(quadruped.SCALE)), torch.zeros(2, dtype=torch.long)
        batch = {0: torch.export.Dim("batch")}
        torch.export.save(torch.export.export(actor, example, dynamic_shapes=(batch, batch)), path)
        reporting.write_json(path.with_suffix(".json"), {
            "observation": [
                {"what": name, "size": size, "times": multiplier}
                for name, (size, multiplier, _) in quadruped.OBSERVATIONS.items()
            ],
            "joints": self.robot.joint_names, "stance": self.stance[7:].tolist(),
            "limits": self.robot.limits.T.tolist(), "radians_per_action": quadruped.ACTION_RADIANS,
            "stiffness": STIFFNESS, "damping": DAMPING,
            "seconds_per_step": CONTROL_SECONDS, "steps": actor.steps,
        })  # fmt: skip
