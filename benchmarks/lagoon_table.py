"""LAGOON against its baselines on generated and captured clips, and the time spent in physics.

python -m benchmarks.lagoon_table --motions CLIPS --robot go1.xml --out runs/lagoon
python -m benchmarks.lagoon_table --motions CLIPS --robot go1.xml --speed

Each case, method and seed trains as `python lagoon.py` does, and writes one file in --out. Finished
ones are skipped. With the generated cases it also prints each method's mean over them.
"""

import itertools
import json
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
import tyro
from scipy.spatial.transform import Rotation

import lagoon
from demos.lagoon import motions
from demos.lagoon.experiment import Experiment
from demos.lagoon.options import Options
from demos.lagoon.pipeline import find_motion
from runtime import reporting, storage

ALL_METHODS: tuple[lagoon.Method, ...] = get_args(lagoon.Method)


@dataclass(frozen=True)
class Case:
    file_name: str
    options: Options = Options()
    tests: tuple[str, ...] = ("full model", "unseen physics")


GENERATED_CASES = {
    name: Case(f"gen_{name}.npy", Options(methods=ALL_METHODS, episodes=50), ("full model",))
    for name in ("backward_point", "zombie_walk", "run_leap")
}
DEFAULT_CASES = GENERATED_CASES | {
    "kick": Case("kick.npy"),
    "upright": Case("wave.npy", Options(upright=True)),
    "jump": Case("jump_up.npy"),
    "backflip": Case("backflip.npy"),
    "cartwheel": Case("cartwheel.npy"),
}
EASY_FILES = {
    "forwards": "walk.npy", "backwards": "walk_backward.npy", "turn": "turn_in_place.npy",
    "crouch": "crouch.npy",
}  # fmt: skip
CASES = DEFAULT_CASES | {
    **{name: Case(file, Options(methods=ALL_METHODS)) for name, file in EASY_FILES.items()},
    **{f"{name}-fixed": Case(file, Options(randomise=False)) for name, file in EASY_FILES.items()},
    "impossible": Case("walk.npy", Options(methods=ALL_METHODS, goals=("distance",))),
    "backwards-longer": Case("walk_backward.npy", Options(steps=6_000_000)),
}


def insert_impossible_frames(walk: motions.Motion) -> motions.Motion:
    """Half way, the walker floats up by 1.5 m, turns a somersault and comes down, in one second."""
    middle, fraction = len(walk) // 2, np.arange(1, motions.FPS + 1) / motions.FPS
    pelvis = walk[middle, motions.PELVIS]
    turns = Rotation.from_rotvec(2 * np.pi * fraction[:, None] * [1, 0, 0]).as_matrix()
    height = 1.5 * np.minimum(1, 4 * np.minimum(fraction, 1 - fraction))[:, None, None] * [0, 1, 0]
    flight = (walk[middle] - pelvis) @ turns + pelvis + height
    return np.concatenate([walk[:middle], flight, walk[middle + 1 :]])


def make_experiment(name: str, clip_directory: str, robot: str, seed: int = 0) -> Experiment:
    path = Path(clip_directory) / CASES[name].file_name
    options = replace(CASES[name].options, motions=str(path), robot=robot, seed=seed)
    _, motion = find_motion(options)
    return Experiment(options, insert_impossible_frames(motion) if name == "impossible" else motion)


def get_result_path(out: str, name: str, method: str, seed: int) -> Path:
    return Path(out) / f"{name}-{method}-{seed}.json"


def run_case(experiment: Experiment, method: lagoon.Method, tests: tuple[str, ...]) -> Any:
    start_time = time.process_time()
    actor, history = experiment.train_policy(method)
    cpu_seconds = time.process_time() - start_time
    outcomes = {name: experiment.evaluate_policy(actor, name) for name in tests}
    return {
        "tests": {name: result for name, (result, *_) in outcomes.items()},
        "goals": experiment.goals,
        "steps": history[-1]["steps"],
        "cpu_seconds": cpu_seconds,
        "poses": outcomes["full model"][1].round(4).tolist(),  # of the first episode
    }


def summarize_seeds(name: str, method: str, records: list[Any]) -> list[dict[str, Any]]:
    rows = []
    for test_name in records[0]["tests"]:
        results = [record["tests"][test_name] for record in records]
        row = {"case": name, "": method, "tested on": test_name}
        row["by seed"] = " ".join(f"{result['success']:.2f}" for result in results)
        rows.append(row | {key: statistics.fmean(r[key] for r in results) for key in results[0]})
    return rows


def time_training(name: str, experiment: Experiment) -> None:
    """The physics-only rate is that of the same steps, timed inside MuJoCo's batched call."""
    body, settings = experiment.make_environment("lagoon")
    frames, simulate, physics_seconds = body.reference.frames, body.pool.rollout, 0.0

    def time_rollout(*args: Any, **kwargs: Any) -> None:
        nonlocal physics_seconds
        start_time = time.perf_counter()
        simulate(*args, **kwargs)
        physics_seconds += time.perf_counter() - start_time

    lagoon.train(body, frames, replace(settings, steps=1))  # torch imports modules on first use
    body.pool.rollout, start_time, history = time_rollout, time.perf_counter(), list[Any]()
    lagoon.train(body, frames, replace(settings, steps=300_000), history.append)
    seconds, steps = time.perf_counter() - start_time, history[-1]["steps"]
    matching_seconds = sum(metrics["matching_seconds"] for metrics in history)
    print(
        f"{name}, {len(frames)} frames: {steps / seconds:,.0f} steps/s against "
        f"{steps / physics_seconds:,.0f} for physics alone ({physics_seconds / seconds:.1%}); "
        f"similarity and matching take {matching_seconds / seconds:.1%}"
    )


def main(
    motions: str,
    robot: str,
    out: str = "runs/lagoon",
    cases: tuple[str, ...] = tuple(DEFAULT_CASES),
    methods: tuple[lagoon.Method, ...] | None = None,
    seeds: tuple[int, ...] = (0, 1, 2),
    speed: bool = False,
) -> None:
    if not cases or not set(cases) <= CASES.keys():
        raise ValueError(f"--cases must be among {', '.join(CASES)}, not {cases}")
    if not seeds or min(seeds) < 0:
        raise ValueError(f"--seeds must each be at least 0, not {seeds}")
    torch.set_num_threads(1)
    if speed:
        for name in "turn", "forwards", "backwards":
            time_training(name, make_experiment(name, motions, robot))
        return
    Path(out).mkdir(parents=True, exist_ok=True)
    table = []
    for name in cases:
        for method in methods or CASES[name].options.methods:
            paths = [get_result_path(out, name, method, seed) for seed in seeds]
            for seed, path in zip(seeds, paths, strict=True):
                if not path.exists():
                    experiment = make_experiment(name, motions, robot, seed)
                    record = run_case(experiment, method, CASES[name].tests)
                    storage.write_json_atomically(path, record)
            table += summarize_seeds(name, method, [json.loads(path.read_text()) for path in paths])
    reporting.print_table(table)
    rows = sorted((row for row in table if row["case"] in GENERATED_CASES), key=lambda row: row[""])
    for method, group in itertools.groupby(rows, lambda row: row[""]):
        mean = statistics.fmean(row["success"] for row in group)
        print(f"{method}: mean success {mean:.3f} on the generated clips")


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        tyro.cli(main)
