"""REO-RL: how far is a model from reasoning efficiently, and RL that closes the gap.

From "How Far Are We from Optimal Reasoning Efficiency?" (arXiv 2506.07104). A model's accuracy
at the budget L is measured by truncating each completion after L tokens and forcing a final answer.
The best accuracy that any of several models has at each L is the frontier, and REG is the area
between that and one model's curve. To reduce it, RL maximizes the area under the model's own curve,
estimated by trapezoids over a few budgets.

Only the paper's abstract and its frontier files could be checked; the method follows summaries of
it. The probe's wording, the advantage, the linear spacing and the oracle's criterion are this
project's reading. This file needs numpy alone, and can be copied out; see docs/reo_rl.md.

    python reo_rl.py                                       a demo on a synthetic task
    python reo_rl.py --model M --data test.jsonl           measure a model
    python async_ppo.py --workflow reo_rl.py:workflow      train one
"""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

PROBE = "\n\nI have to stop thinking here.\n\n**Final Answer**\n\n\\boxed{"
FORCED_TOKENS = 32  # for the answer after the probe

# ---- Curves ----


def compute_budget_weights(budgets: ArrayLike) -> Array:
    """The trapezoid weight of each budget, both ends included, in tokens."""
    gaps = np.diff(np.asarray(budgets, dtype=float))
    if not len(gaps) or not (gaps > 0).all():
        raise ValueError(f"expected two or more rising budgets, not {budgets!r}")
    return (np.append(gaps, 0) + np.append(0, gaps)) / 2


def compute_area(budgets: ArrayLike, accuracy: ArrayLike) -> float:
    return float(compute_budget_weights(budgets) @ np.asarray(accuracy, dtype=float))


def compute_frontier(curves: ArrayLike) -> Array:
    """(models, budgets) accuracies -> the best at each budget."""
    return np.asarray(curves, dtype=float).max(0)


def efficiency_gap(budgets: ArrayLike, frontier: ArrayLike, accuracy: ArrayLike) -> float:
    """REG, in accuracy x tokens. A model that the frontier was not made from can go below 0."""
    return compute_area(budgets, frontier) - compute_area(budgets, accuracy)


def read_frontiers(path: str | Path) -> dict[str, tuple[Array, Array]]:
    """The authors' format: one JSON object of {benchmark: [budgets, accuracies]}."""
    content = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    try:
        curves = {name: np.array(curve, dtype=float) for name, curve in content.items()}
        frontiers = {name: (budgets, accuracy) for name, (budgets, accuracy) in curves.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError("expected {benchmark: [[budgets], [accuracies]]}") from None
    for name, (budgets, accuracy) in frontiers.items():
        compute_budget_weights(budgets)  # raises ValueError unless they increase
        if budgets[0] != 0 or not ((0 <= accuracy) & (accuracy <= 1)).all():
            raise ValueError(f"{name} needs budgets that start at 0, and accuracies from 0 to 1")
    return frontiers


# ---- Choosing a few budgets. Each list runs from 0 to the maximum, with `count` in between ----


def make_exponential_budgets(min_budget: int, max_budget: int, count: int = 5) -> list[int]:
    if not 1 <= min_budget <= max_budget or count < 1:
        raise ValueError(
            "expected 1 <= min_budget <= max_budget and count >= 1, "
            f"got {min_budget=}, {max_budget=}, {count=}"
        )
    budgets = np.geomspace(min_budget, max_budget, count + 1)
    return sorted({0, *budgets.round().astype(int).tolist()})


def make_linear_budgets(max_budget: int, count: int = 5) -> list[int]:
    if min(max_budget, count) < 1:
        raise ValueError(f"max_budget and count must be at least 1, got {max_budget=}, {count=}")
    return sorted(set(np.linspace(0, max_budget, count + 2).round().astype(int).tolist()))


def compute_area_error(chosen: Sequence[int], budgets: ArrayLike, frontier: ArrayLike) -> float:
    """How far trapezoids over `chosen` are from the frontier's whole area, in accuracy x tokens."""
    heights = np.interp(chosen, np.asarray(budgets), np.asarray(frontier))
    return abs(compute_area(chosen, heights) - compute_area(budgets, frontier))


def select_oracle_budgets(budgets: ArrayLike, frontier: ArrayLike, count: int = 5) -> list[int]:
    """Add, one at a time, the budget that leaves the least error.

    Once the area is matched, that is a budget where the frontier is straight, so it adds little.
    """
    first, *candidates, last = np.asarray(budgets).astype(int).tolist()
    chosen = [first, last]
    for _ in range(min(count, len(candidates))):
        errors = [compute_area_error(sorted([*chosen, b]), budgets, frontier) for b in candidates]
        chosen.append(candidates.pop(int(np.argmin(errors))))
    return sorted(chosen)


# ---- Forcing an answer ----


def build_forcing_prompts(
    prompt: list[int], completion: list[int], budgets: Sequence[int], probe: list[int]
) -> list[list[int]]:
    """Return a prompt for each budget that `completion`, without its end token, exceeds.

    A completion that fills the last budget was truncated there, so it is forced there too.
    """
    is_truncated = len(completion) >= budgets[-1]
    return [prompt + completion[:b] + probe for b in budgets if b < len(completion) or is_truncated]


def extract_forced_answer(probe: str, continuation: str) -> str:
    """Return `probe` and `continuation`, up to the brace that closes the probe's."""
    depth = probe.count("{") - probe.count("}")
    for i, character in enumerate(continuation if depth else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return probe + continuation[: i + 1]
    return "" if depth else probe + continuation  # a box that is never closed holds no answer


def measure(
    generate: Callable[[list[list[int]], int, bool], Iterable[list[int]]],
    score: Callable[[list[int], list[str]], list[float]],
    tokenizer: Any,
    prompts: list[list[int]],
    budgets: Sequence[int],
    probe: str = PROBE,
) -> tuple[Array, list[int]]:
    """Return the (prompts, budgets) rewards of one completion per prompt, and their lengths.

    generate(prompts, max_new_tokens, greedy)   the new tokens of each, without an end token
    score(prompt indices, texts)                the reward of each text
    """
    if list(budgets) != sorted(set(budgets)) or budgets[0] < 0:
        raise ValueError(f"expected rising budgets of at least 0, not {budgets!r}")
    completions = list(generate(prompts, budgets[-1], False))
    probe_ids = tokenizer.encode(probe, add_special_tokens=False)
    forcing_prompts = [
        build_forcing_prompts(prompt, completion, budgets, probe_ids)
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    forced = iter(generate(list(itertools.chain(*forcing_prompts)), FORCED_TOKENS, True))

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens)  # special tokens too, such as </think>

    texts = []
    for completion, forced_count in zip(completions, map(len, forcing_prompts), strict=True):
        answers = [extract_forced_answer(probe, decode(next(forced))) for _ in range(forced_count)]
        texts.append(answers + [decode(completion)] * (len(budgets) - forced_count))
    unique_pairs = list({(i, text): None for i, row in enumerate(texts) for text in row})
    scores = score([i for i, _ in unique_pairs], [text for _, text in unique_pairs])
    score_by_pair = dict(zip(unique_pairs, scores, strict=True))
    rewards = [[score_by_pair[i, text] for text in row] for i, row in enumerate(texts)]
    return np.array(rewards), [len(completion) for completion in completions]


# ---- Training ----


def token_advantages(
    budgets: Sequence[int], rewards: ArrayLike, lengths: Sequence[int]
) -> list[list[float]]:
    """Return per-token advantages of G completions, from their rewards at `budgets[1:]`.

    The tokens between two budgets form a segment. They can change no reward at an earlier budget,
    so the segment's return counts the later ones alone. No token changes the reward at 0.
    """
    if budgets[0] != 0 or max(lengths) > budgets[-1]:
        raise ValueError(f"budgets must run from 0 to at least {max(lengths)}, not {budgets!r}")
    weighted = np.asarray(rewards) * compute_budget_weights(budgets)[1:] / budgets[-1]
    returns = weighted[:, ::-1].cumsum(1)[:, ::-1]  # (G, segments)
    # Finished completions stay in the mean. Rounding errors would give equal returns a gradient.
    advantages = (returns - returns.mean(0)).round(12)
    by_token = advantages.repeat(np.diff(budgets), axis=1)  # (G, max_budget)
    return [row[:length].tolist() for row, length in zip(by_token, lengths, strict=True)]


async def workflow(
    row: dict, context: Any, *, budgets: Sequence[int] | None = None, probe: str = PROBE
) -> list[Any]:
    """REO-RL, for `async_ppo.py --workflow`. With `budgets=[0, L]` it is RL under a fixed budget.

    The forced answers are never returned, so they get no gradient.
    """
    max_budget = context.max_new_tokens
    budgets = budgets or make_exponential_budgets(max(1, max_budget // 64), max_budget)
    probe_ids = context.tokenizer.encode(probe, add_special_tokens=False)
    scores: dict[str, asyncio.Task[float]] = {}

    async def score_text(text: str) -> float:
        if text not in scores:  # most forced answers in a group are the same few
            scores[text] = asyncio.create_task(context.score(text))
        return await scores[text]

    async def score_forced_answer(prompt: list[int]) -> float:
        forced = await context.generate(prompt, FORCED_TOKENS, temperature=0)
        if forced.truncated and len(forced.tokens) < FORCED_TOKENS:
            raise ValueError("no room for a forced answer; lower --max-new-tokens")
        return await score_text(extract_forced_answer(probe, context.decode(forced.tokens)))

    async def generate_and_score() -> tuple[Any, list[float]]:
        sample = await context.generate(context.prompt, budgets[-1])
        completion = sample.tokens if sample.truncated else sample.tokens[:-1]
        # Sent together, the prompts of one completion share their prefix in the engine.
        prompts = build_forcing_prompts(context.prompt, completion, budgets[1:], probe_ids)
        rewards = list(await asyncio.gather(*map(score_forced_answer, prompts)))
        if unforced_count := len(budgets) - 1 - len(prompts):
            rewards += [await score_text(context.decode(completion))] * unforced_count
        return sample, rewards

    results = await asyncio.gather(*(generate_and_score() for _ in range(context.samples)))
    samples, rewards = zip(*results, strict=True)
    advantages = token_advantages(budgets, rewards, [len(sample.tokens) for sample in samples])
    for sample, by_budget, by_token in zip(samples, rewards, advantages, strict=True):
        sample.reward, sample.advantages = by_budget[-1], by_token  # the reward is only logged
    return list(samples)


def apply_length_penalty(rewards: ArrayLike, lengths: ArrayLike, strength: float) -> Array:
    """A baseline: a correct completion loses up to `strength`, by its length among those."""
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be from 0 to 1, not {strength}")
    scores, token_counts = np.asarray(rewards, dtype=float), np.asarray(lengths)
    is_correct = scores > 0.5  # not a wrong answer with a small bonus
    if not is_correct.any():
        return scores
    z = (token_counts - token_counts[is_correct].mean()) / (token_counts[is_correct].std() + 1e-7)
    return scores * (1 - is_correct * strength * (1 + np.tanh(z / 2)) / 2)  # the sigmoid of z


async def length_penalty_workflow(row: dict, context: Any, *, strength: float = 0.2) -> list[Any]:
    samples = await asyncio.gather(
        *(context.generate(context.prompt) for _ in range(context.samples))
    )
    rewards = await asyncio.gather(*(context.score(context.decode(s.tokens)) for s in samples))
    lengths = [len(sample.tokens) for sample in samples]
    for sample, reward in zip(
        samples, apply_length_penalty(rewards, lengths, strength), strict=True
    ):
        sample.reward = reward
    return samples


if __name__ == "__main__":
    from demos.reo_rl.main import main  # tach-ignore

    main()
