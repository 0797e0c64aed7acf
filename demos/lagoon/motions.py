"""From text to a human motion: (frames, 22 joints, 3), at 20 frames a second, in meters.

That is the layout of MDM and HumanML3D: y is up, and a person facing +z has +x on their left.
No pretrained generator is run here. This file reads what one wrote, or retrieves the clip whose
caption is nearest to the text. The built-in clips are procedural, not captured.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demos.lagoon import plain_pickle
from demos.sentence_encoder import encode_sentences
from runtime import data_loading

Motion = NDArray[np.float64]

FPS, MAX_SECONDS = 20, 20
PELVIS, NECK, HEAD = 0, 12, 15
HIPS, KNEES, ANKLES, TOES = [1, 2], [4, 5], [7, 8], [10, 11]  # left, right
COLLARS, SHOULDERS, ELBOWS, WRISTS = [13, 14], [16, 17], [18, 19], [20, 21]
PARENTS = [0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19]
MIN_SIMILARITY = 0.6


@dataclass(frozen=True)
class Clip:
    caption: str
    source: str
    load: Callable[[], Motion]  # a directory may hold thousands, of which one is loaded


def validate_motion(motion: object) -> Motion:
    motion = np.asarray(motion)
    if motion.ndim != 3 or motion.shape[1:] != (22, 3) or motion.dtype.kind not in "fiu":
        hint = "; HumanML3D's are in new_joints/" if motion.shape[-1:] == (263,) else ""
        raise ValueError(f"expected numbers of shape (frames, 22, 3), not {motion.shape}{hint}")
    if not FPS // 2 <= len(motion) <= FPS * MAX_SECONDS:
        raise ValueError(f"it has {len(motion)} frames, not {FPS // 2} to {FPS * MAX_SECONDS}")
    if not np.isfinite(motion).all():
        raise ValueError("it has NaN or infinite positions")
    thigh = np.linalg.norm(motion[:, HIPS] - motion[:, KNEES], axis=-1).mean()
    if not 0.15 < thigh < 0.8:
        raise ValueError(f"its thighs are {thigh:.3g} long; positions must be in meters")
    heights = motion[..., 1]  # at some moment the body is near the floor, and never far under it
    # With z up, a person seems to lie along z from start to end.
    is_along_z = (motion[:, NECK, 2] - motion[:, ANKLES, 2].mean(1) > 2.5 * thigh).all()
    if not -0.3 < heights.min() < 0.5 or is_along_z:
        raise ValueError("y must be up, with the floor at 0")
    return motion.astype(float)


def read_file(path: Path) -> list[Clip]:
    """One array, or each sample of MDM's results.npy."""
    content = plain_pickle.load_npy(path)
    if not isinstance(content, dict):
        return [Clip(path.stem.replace("_", " "), str(path), lambda: content)]
    try:  # its motions are (samples, 22, 3, frames), padded
        samples = zip(content["text"], content["motion"], content["lengths"], strict=True)
        return [
            Clip(str(text), f"{path}, sample {i}", motion.transpose(2, 0, 1)[: int(length)].copy)
            for i, (text, motion, length) in enumerate(samples)
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ValueError("expected MDM's text, lengths and motion for each sample") from None


def read_directory(directory: Path) -> list[Clip]:
    """Captions are in index.tsv or index.csv, or in a NAME.txt for each NAME.npy."""
    captions = []
    if index := next(directory.glob("index.[ct]sv"), None):
        for number, row in enumerate(data_loading.read_rows(str(index), ""), 1):
            file, text = (
                row.get(data_loading.find_column(row, (name,)), "") for name in ("file", "text")
            )
            if not text.strip() or not (directory / file.strip()).is_file():
                raise ValueError(
                    f"row {number} of {index.name} needs a text, and a file that exists"
                )
            captions.append((directory / file.strip(), text.strip()))
    else:
        for path in sorted(directory.glob("*.npy")):
            texts = path.with_suffix(".txt"), directory.parent / "texts" / f"{path.stem}.txt"
            text = next((file.read_text("utf-8-sig") for file in texts if file.is_file()), "")
            # HumanML3D's lines are caption#tags#start#end, with 0 for both if it is of the whole.
            lines = (line.strip().split("#") for line in text.splitlines() if line.strip())
            captions += [(path, line[0]) for line in lines if set("".join(line[2:])) <= set("0.")]
    if not captions:
        raise ValueError("it has no captions: neither index.tsv, nor a NAME.txt for a NAME.npy")
    if uncaptioned := set(directory.glob("*.npy")) - {path for path, _ in captions}:
        print(f"{len(uncaptioned)} clips have no caption of the whole clip, and are left out")
    return [
        Clip(text, str(path), lambda path=path: plain_pickle.load_npy(path))  # type: ignore[misc]
        for path, text in captions
    ]


def mirror_motion(motion: Motion) -> Motion:
    order = np.arange(22)
    for pair in HIPS, KNEES, ANKLES, TOES, COLLARS, SHOULDERS, ELBOWS, WRISTS:
        order[pair] = pair[::-1]
    return motion[:, order] * [-1, 1, 1]


def strip_subject(text: str) -> str:
    """A shared subject would raise the similarity of all captions."""
    text = " ".join(text.lower().split()).strip(".!")
    return re.sub(r"^(someone|(a|the) (person|man|woman|figure|robot|dog)) ", "", text)


def has_opposite_words(text: str, caption: str, *opposites: str) -> bool:
    """Whether one names only the first of two opposites, and the other only the second."""
    named = {
        tuple(bool(re.search(rf"\b{word}\b", words, re.IGNORECASE)) for word in opposites)
        for words in (text, caption)
    }
    return named == {(True, False), (False, True)}


def find_nearest_caption(text: str, captions: list[str]) -> str:
    query, actions = strip_subject(text), [strip_subject(caption) for caption in captions]
    if query in actions:  # no encoder is needed
        return captions[actions.index(query)]
    vectors = encode_sentences([query, *actions])
    scores = vectors[1:] @ vectors[0]
    order, words = np.argsort(-scores), query.split()
    for i in order:
        # The encoder puts "run backwards" near "runs forward", and "crouch" far from a long
        # caption that starts with "crouches".
        is_opposite = has_opposite_words(query, actions[i], "forwards?", "backwards?")
        has_all_words = all(
            re.search(rf"\b{re.escape(word)}(e?s)?\b", actions[i]) for word in words
        )
        if not is_opposite and (scores[i] >= MIN_SIMILARITY or has_all_words):
            return captions[i]
    nearest = ", ".join(f"{captions[i]!r} ({scores[i]:.2f})" for i in order[:3])
    raise ValueError(f"no caption is like {text!r}; the nearest are {nearest}")


def retrieve_clip(text: str, clips: list[Clip], repetition: int = 0) -> Clip:
    """The clip with the nearest caption, mirrored if the two name opposite sides."""
    caption = find_nearest_caption(text, list(dict.fromkeys(clip.caption for clip in clips)))
    clips = [clip for clip in clips if clip.caption == caption]
    if repetition >= len(clips):
        raise ValueError(f"{caption!r} has only repetitions 0 to {len(clips) - 1}")
    clip = clips[repetition]
    if has_opposite_words(text, caption, "left", "right"):
        return Clip(
            caption, f"{clip.source}, mirrored", lambda: mirror_motion(validate_motion(clip.load()))
        )
    return clip


def procedural(
    seconds: float, speed: float = 0, turn: float = 0, crouch: float = 0, arm: float = 0
) -> Motion:
    """A stick figure that walks at `speed`, turns by `turn` radians in all, dips by `crouch`
    meters and raises its right arm by `arm` radians."""
    t = np.arange(round(seconds * FPS)) / FPS
    bump = np.sin(np.pi * t / t[-1]) ** 2
    joints = np.zeros((len(t), 22, 3))
    joints[:, PELVIS, 1] = 0.92 - crouch * bump
    for joint, height in [(3, 0.12), (6, 0.25), (9, 0.36), (NECK, 0.52), (HEAD, 0.66)]:
        joints[:, joint] = joints[:, PELVIS] + [0, height, 0]
    for i, side in enumerate([1, -1]):
        phase, zero = 2 * np.pi * 1.2 * t + np.pi * i, 0 * t
        lift = 0.16 * bool(speed or turn) * np.sin(phase).clip(0)
        hip = joints[:, PELVIS] + [0.09 * side, -0.04, 0]
        ankle = np.stack([zero + 0.09 * side, 0.05 + lift, -speed / 4.8 * np.cos(phase)], -1)
        bend = np.sqrt((0.42**2 - np.square(hip - ankle).sum(-1, keepdims=True) / 4).clip(0))
        joints[:, HIPS[i]], joints[:, ANKLES[i]] = hip, ankle
        joints[:, KNEES[i]] = (hip + ankle) / 2 + bend * [0, 0, 1]
        joints[:, TOES[i]] = ankle + [0, -0.05, 0.14]
        swing = 0.25 * speed * np.cos(phase) + (side < 0) * arm * np.minimum(1, 1.5 * bump)
        along = np.stack([zero, -np.cos(swing), np.sin(swing)], -1)
        joints[:, COLLARS[i]] = joints[:, NECK] + [0.08 * side, -0.06, 0]
        for joint, length in [(SHOULDERS[i], 0), (ELBOWS[i], 0.28), (WRISTS[i], 0.54)]:
            joints[:, joint] = joints[:, NECK] + [0.18 * side, -0.06, 0] + length * along
    cos, sin = (f(turn * t / t[-1])[:, None] for f in (np.cos, np.sin))
    x, y, z = np.moveaxis(joints, -1, 0)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin + speed * t[:, None]], -1)


BUILT_IN = [
    Clip("walk forwards", "procedural", lambda: procedural(3, speed=1.2)),
    Clip("walk", "procedural", lambda: procedural(3, speed=1.2)),
    Clip("walk backwards", "procedural", lambda: procedural(3, speed=-1.0)),
    Clip("turn around to the left", "procedural", lambda: procedural(2.5, turn=np.pi)),
    Clip("crouch down", "procedural", lambda: procedural(2, crouch=0.4)),
    Clip("raise the right hand", "procedural", lambda: procedural(2, arm=2.5)),
    Clip("raise a paw", "procedural", lambda: procedural(2, arm=2.5)),
]
