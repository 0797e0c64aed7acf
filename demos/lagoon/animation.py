"""Stick figures side by side, drawn line by line: no display and no OpenGL."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from demos.lagoon import motions
from demos.lagoon.robot import CONTROL_SECONDS, Array, Robot

SIZE = 240  # pixels, of one panel
LEFT, RIGHT, MIDDLE = "#1f77b4", "#d62728", "#333333"
# From a little above, and ahead of a figure's right side: (x, y, z) -> (across, down).
CAMERA = np.array([[0.906, 0.423, 0], [0.109, -0.235, -0.966]]).T


@dataclass
class Figure:
    title: str
    bones: Array  # (T, bones, 2 ends, 3)
    colors: list[str]
    view_width: float  # meters across the panel


def make_human_figure(joints: Array) -> Figure:
    pairs = [motions.HIPS, motions.KNEES, motions.ANKLES, motions.TOES]
    pairs += [motions.COLLARS, motions.SHOULDERS, motions.ELBOWS, motions.WRISTS]
    colors = {
        joint: color for pair in pairs for joint, color in zip(pair, [LEFT, RIGHT], strict=True)
    }
    bones = np.stack([joints, joints[:, motions.PARENTS]], 2)
    return Figure("human", bones, [colors.get(joint, MIDDLE) for joint in range(22)], 3.2)


def make_robot_figure(title: str, poses: Array, robot: Robot) -> Figure:
    legs = robot.locate_joints(poses)  # (T, 4 legs, 4 points, 3)
    hips = legs[:, np.argsort(np.arctan2(robot.hips[:, 1], robot.hips[:, 0])), 0]  # in a ring
    chest = legs[:, robot.is_front, 0].mean(1)
    nose = np.stack([chest, 1.6 * chest - 0.6 * poses[:, :3]], 1)[:, None]
    trunk = np.stack([hips, np.roll(hips, 1, 1)], 2)
    limbs = np.stack([legs[:, :, :-1], legs[:, :, 1:]], 3).reshape(len(poses), 12, 2, 3)
    colors = [MIDDLE] * 5 + [LEFT if left else RIGHT for left in robot.is_left for _ in range(3)]
    return Figure(title, np.concatenate([nose, trunk, limbs], 1), colors, 6 * robot.thigh_length)


def draw_panel(figure: Figure, step: int) -> Image.Image:
    """The camera follows the figure over a fixed grid. The last frame is held."""
    bones = figure.bones[min(step, len(figure.bones) - 1)]
    center, cell = bones.mean((0, 1)) * [1, 1, 0], figure.view_width / 6
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), "white")  # twice the size, for smooth lines
    draw = ImageDraw.Draw(image)

    def draw_line(ends: Array, color: str, width: int) -> None:
        pixels = ((ends - center) @ CAMERA / figure.view_width + [0.5, 0.8]) * 2 * SIZE
        draw.line(pixels.ravel().tolist(), color, width)

    corner = np.round(center / cell)
    for i in range(-3, 4):
        draw_line((corner + [[i, -3, 0], [i, 3, 0]]) * cell, "#dddddd", 2)
        draw_line((corner + [[-3, i, 0], [3, i, 0]]) * cell, "#dddddd", 2)
    for bone in bones:
        draw_line(bone * [1, 1, 0], "#bbbbbb", 4)  # its shadow
    for bone, color in zip(bones, figure.colors, strict=True):
        draw_line(bone, color, 7)
    draw.text((12, 8), f"{figure.title}, {step * CONTROL_SECONDS:.1f} s", "black", font_size=26)
    return image.reduce(2)


def tile_panels(panels: list[list[Image.Image]]) -> Image.Image:
    return Image.fromarray(np.vstack([np.hstack([np.asarray(p) for p in row]) for row in panels]))


def write_animation(figures: list[Figure], directory: Path) -> None:
    """Write motion.gif, and six of its frames as frames.png."""
    T = max(len(figure.bones) for figure in figures)
    frames = (
        tile_panels([[draw_panel(figure, step) for figure in figures]]) for step in range(0, T, 2)
    )
    first = next(frames).quantize(64)  # choosing a palette is slow, and all frames can share one
    rest = (frame.quantize(palette=first, dither=Image.Dither.NONE) for frame in frames)
    milliseconds = 2000 * CONTROL_SECONDS
    first.save(
        directory / "motion.gif", save_all=True, append_images=rest, duration=milliseconds, loop=0,
        optimize=False,
    )  # fmt: skip
    steps = np.linspace(T / 9, T * 2 / 3, 6).astype(int)
    sheet = tile_panels([[draw_panel(figure, step) for step in steps] for figure in figures])
    sheet.save(directory / "frames.png")
