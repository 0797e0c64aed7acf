"""Draw docs/lagoon.png: references above the first episode of seed 0, from lagoon_table's --out.

python -m benchmarks.lagoon_figure --motions CLIPS --robot go1.xml --out runs/lagoon
"""

import json

import numpy as np
import tyro

from benchmarks.lagoon_table import get_result_path, make_experiment
from demos.lagoon import animation
from runtime import reporting

STEPS_BY_CASE = {
    "kick": (0, 20, 30, 38, 46, 70),
    "jump": (0, 32, 48, 57, 84, 130),
    "upright": (0, 25, 50, 75, 100, 130),
}


def main(motions: str, robot: str, out: str = "runs/lagoon", file: str = "docs/lagoon.png") -> None:
    rows = []
    for name, steps in STEPS_BY_CASE.items():
        experiment = make_experiment(name, motions, robot)
        poses = np.array(json.loads(get_result_path(out, name, "lagoon", 0).read_text())["poses"])
        for title, trajectory in (f"{name}: reference", experiment.clip), (f"{name}: robot", poses):
            figure = animation.make_robot_figure(title, trajectory, experiment.robot)
            rows.append([animation.draw_panel(figure, step) for step in steps])
    animation.tile_panels(rows).quantize(64).save(file)


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        tyro.cli(main)
