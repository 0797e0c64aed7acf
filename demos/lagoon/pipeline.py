"""LAGOON's phases: a sentence, a human motion, a reference for the robot, and a policy."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

import lagoon
from demos import commands
from demos.lagoon import animation, goals, motions
from demos.lagoon.experiment import TESTS, Experiment, History, load_actor
from demos.lagoon.options import Options
from runtime import reporting
from runtime.user_functions import UserFunction


def find_motion(options: Options) -> tuple[motions.Clip, motions.Motion]:
    if options.generator:
        generate, text = UserFunction("--generator", options.generator), str(options.command)
        clips = [motions.Clip(text, options.generator, lambda: generate(text))]
    elif options.motions:
        path = Path(options.motions)
        with reporting.prefix_errors(f"--motions {path}"):
            clips = motions.read_directory(path) if path.is_dir() else motions.read_file(path)
    else:
        clips = motions.BUILT_IN if options.command else motions.BUILT_IN[:1]
    if options.command is None and len({clip.caption for clip in clips}) > 1:
        raise ValueError(f"give --command, such as {clips[0].caption!r}")
    clip = motions.retrieve_clip(options.command or clips[0].caption, clips, options.repetition)
    with reporting.prefix_errors(clip.source):
        return clip, motions.validate_motion(clip.load())


def find_earlier_stage(method: lagoon.Method, stages: dict[str, Any]) -> str | None:
    """Earlier releases trained with other rewards, and have their own stage names."""
    return next((name for name in (f"{method} policy", method) if name in stages), None)


def load_or_train_policy(
    experiment: Experiment, method: lagoon.Method, training_run: commands.TrainingRun
) -> tuple[lagoon.Actor, History]:
    results, states = training_run.checkpoint["results"], training_run.checkpoint["states"]
    if earlier_stage := find_earlier_stage(method, results):
        print(f"{method}: evaluating the policy that an earlier release trained")
        (weights, *_, history), _ = results[earlier_stage]
        return load_actor(weights, lagoon.Settings()), history

    def train_stage() -> tuple[dict[str, Tensor], History]:
        state = training_run.get_stage_state()
        if not state and (earlier_stage := find_earlier_stage(method, states)):
            print(f"{method}: training an earlier release's unfinished policy, with a new schedule")
            state = states[earlier_stage]
        actor, history = experiment.train_policy(
            method, training_run, state and state["objects"]["actor"]
        )
        return actor.state_dict(), history

    weights, history = training_run.run_stage(f"{method} actor", train_stage)
    return load_actor(weights, lagoon.Settings()), history


def run(options: Options) -> dict[str, Any]:
    options.validate_values()
    clip, motion = find_motion(options)
    experiment = Experiment(options, motion)
    robot_xml = Path(options.robot).read_bytes() if options.robot else b""
    fingerprint = commands.compute_fingerprint([motion, robot_xml])
    with commands.TrainingRun(
        options, ["methods", "episodes", "goals"], fingerprint
    ) as training_run:
        print(f"imitating {clip.caption!r} ({clip.source}), {len(motion) / motions.FPS:.1f} s")
        return compare_methods(experiment, clip, training_run)


def compare_methods(
    experiment: Experiment, clip: motions.Clip, training_run: commands.TrainingRun
) -> dict[str, Any]:
    options, output_directory = experiment.options, training_run.directory
    amounts = " and ".join(f"{name} {amount:.2f}" for name, amount in experiment.goals.items())
    criterion = f", and within {goals.TOLERANCE:.0%} of the clip's {amounts}" if amounts else ""
    print(f"success is no fall{criterion}")

    tests, histories, poses_by_title = {}, {}, {"reference": experiment.clip}
    for method in dict.fromkeys(options.methods):
        actor, histories[method] = load_or_train_policy(experiment, method, training_run)
        experiment.export_policy(actor, output_directory / f"{method}.pt2")
        training_run.exit_if_stopped()
        outcomes = {name: experiment.evaluate_policy(actor, name) for name in TESTS}
        tests[str(method)] = {name: result for name, (result, *_) in outcomes.items()}
        _, poses, has_fallen = outcomes["full model"]
        poses_by_title[method + " (falls)" * has_fallen] = poses
    tests["replay"] = {
        "full model": experiment.evaluate_policy(experiment.replay_clip, "full model")[0]
    }

    table: list[dict[str, Any]] = [
        {"": method, "tested on": name, **result}
        for method, results in tests.items()
        for name, result in results.items()
    ]
    reporting.print_table(table)
    with reporting.report_plot_errors(output_directory / "motion.gif"):
        figures = [
            animation.make_robot_figure(*item, experiment.robot) for item in poses_by_title.items()
        ]
        animation.write_animation(
            [animation.make_human_figure(experiment.human), *figures], output_directory
        )
    results = {
        "options": asdict(options),
        "caption": clip.caption,
        "source": clip.source,
        "goals": experiment.goals,
        "table": table,
        "training": histories,
        "trained_by_earlier_release": [
            method
            for method in histories
            if find_earlier_stage(method, training_run.checkpoint["results"])
        ],
    }
    reporting.write_results(output_directory, results)
    return results
