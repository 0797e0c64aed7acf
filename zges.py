"""ZGES: stop a reward-guided beam search when its rewards decline, and let the policy finish.

From "Reasoning Is Not a Race: When Stopping Early Beats Going Deeper" (NeurIPS 2025). A step's
quality is the probability that the policy finishes correctly from it. Under a process reward model
(PRM), quality can peak and then decline with depth. ZGES monitors the mean reward of each step's
candidates. When its z-score is below a threshold, the candidates of the previous step are decoded
to their ends with no PRM, and a weighted vote selects the answer. `diagnose_search` tests whether
quality does decline.

The paper leaves these open: the deviation is the population's, each candidate is decoded once, and
a trace's weight is its last step's reward.

This file needs the standard library alone, and can be copied out; see docs/zges.md.
demos/zges/prm.py has the reward model.
"""

import itertools
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Trace:
    question: int  # its index
    steps: tuple[Any, ...] = ()  # each a list of tokens, or anything else with a length
    finished: bool = False
    reward: float = math.nan  # the PRM's, for the newest step

    @property
    def length(self) -> int:
        return sum(map(len, self.steps))


# Each trace with one more step or, if the flag is set, with all its remaining steps. A trace must
# be marked as finished at some length, if it has not ended by then.
Extend = Callable[[list[Trace], bool], Iterable[Trace]]
# One value per trace: the reward of its newest step or, as `is_correct`, 1 or 0 for its answer.
Score = Callable[[list[Trace]], list[float]]

# ---- The stopping rule ----


def compute_z_score(step_rewards: Sequence[float]) -> float:
    """Standardize the newest step among all steps so far, itself included: over time, not beams."""
    rewards = [float(reward) for reward in step_rewards]
    if len(rewards) < 2 or (deviation := statistics.pstdev(rewards)) < 1e-8:
        return math.nan  # which is below no threshold
    # At step 2 it is exactly 1 or -1, and rounding must not decide a threshold of -1.
    return round((rewards[-1] - statistics.fmean(rewards)) / deviation, 7)


def should_stop(step_rewards: Sequence[float], threshold: float, min_steps: int = 2) -> bool:
    """At step 2 any decrease has a z-score of -1. A `min_steps` above 2 ignores it."""
    return len(step_rewards) >= min_steps and compute_z_score(step_rewards) < threshold


# ---- The search ----


@dataclass
class Search:
    """The state of one question, and in the end its result."""

    beams: list[Trace]
    finished: list[Trace] = field(default_factory=list)
    candidates: list[list[Trace]] = field(default_factory=list)  # of each step, before pruning
    stopped: bool = False  # by the z-score, at the last of those steps
    tokens: int = 0
    prm_calls: int = 0  # as in the paper, one call scores all the candidates of a step
    scored_trace_count: int = 0

    @property
    def step_rewards(self) -> list[float]:
        return [statistics.fmean(trace.reward for trace in step) for step in self.candidates]


def extend_and_score(
    searches: list[Search], parents: list[list[Trace]], extend: Extend, score: Score, to_end: bool
) -> list[list[Trace]]:
    """Return one scored child of each of a search's `parents`, and add the costs to that search.
    All questions share one batch of each model."""
    batch = list(itertools.chain(*parents))
    children = list(extend(batch, to_end)) if batch else []
    rewards = score(children) if batch else []
    if any(math.isnan(reward) for reward in rewards):
        raise ValueError("score returned NaN")
    scored = (replace(c, reward=r) for _, c, r in zip(batch, children, rewards, strict=True))
    groups = [list(itertools.islice(scored, len(group))) for group in parents]
    for search, before, after in zip(searches, parents, groups, strict=True):
        search.tokens += sum(t.length for t in after) - sum(t.length for t in before)
        search.prm_calls += bool(after)
        search.scored_trace_count += len(after)
    return groups


def beam_search(
    questions: int,
    extend: Extend,
    score: Score,
    beams: int = 4,
    expansion: int = 2,
    threshold: float = -0.6,
    min_steps: int = 2,
    max_steps: float = math.inf,
) -> list[Search]:
    """Run ZGES. With a `threshold` of minus infinity it is plain beam search.

    A search that reaches `max_steps` decodes that step's candidates, which is the fixed stop. With
    `max_steps=0` these are beams * expansion independent answers, for best-of-N.
    """
    if min(beams, expansion, min_steps) < 1:
        raise ValueError(
            f"beams, expansion and min_steps must be at least 1, not {beams, expansion, min_steps}"
        )
    if not threshold <= 0 <= max_steps:
        raise ValueError(f"expected threshold <= 0 <= max_steps, got {threshold} and {max_steps}")
    searches = [Search([Trace(question)] * beams) for question in range(questions)]

    def is_active(search: Search) -> bool:
        return bool(search.beams) and not search.stopped and len(search.candidates) < max_steps

    def repeat_beams(search: Search) -> list[Trace]:
        return [beam for beam in search.beams for _ in range(expansion)]

    while active := list(filter(is_active, searches)):
        groups = extend_and_score(active, [*map(repeat_beams, active)], extend, score, to_end=False)
        for search, candidates in zip(active, groups, strict=True):
            search.candidates.append(candidates)
            search.stopped = should_stop(search.step_rewards, threshold, min_steps)
            if not search.stopped:
                search.finished += [c for c in candidates if c.finished]
                ranked = sorted((c for c in candidates if not c.finished), key=lambda c: -c.reward)
                search.beams = ranked[:beams] if len(search.finished) < beams * expansion else []

    def get_traces_to_decode(search: Search) -> list[Trace]:
        if not search.beams or not search.candidates:
            return repeat_beams(search)
        # The step that triggered a stop is discarded. Pruned candidates are decoded too.
        return [c for c in search.candidates[-2 if search.stopped else -1] if not c.finished]

    parents = list(map(get_traces_to_decode, searches))
    groups = extend_and_score(searches, parents, extend, score, to_end=True)
    for search, traces in zip(searches, groups, strict=True):
        search.finished += traces
    return searches


# ---- Selecting the answer. Ties go to the earliest ----


def select_best(traces: list[Trace]) -> Trace:
    return max(traces, key=lambda trace: trace.reward)


def vote(
    traces: list[Trace], answer_of: Callable[[Trace], Hashable | None], weighted: bool = True
) -> Trace:
    """Return a trace with the answer that has the greatest total weight, then the most traces.

    A trace's weight is its reward, or 1 if not `weighted`. A negative weight would count against
    its own answer, so if any reward is negative, all are taken as logarithms of the weights.
    """
    groups = defaultdict(list)
    for trace in traces:
        if (answer := answer_of(trace)) is not None:
            groups[answer].append(trace)
    if weighted and any(math.isnan(trace.reward) for trace in traces):
        raise ValueError("a weighted vote needs a reward for every trace, but one is NaN")
    if not groups:
        return select_best(traces) if weighted else traces[0]
    is_logarithmic = any(trace.reward < 0 for trace in traces)
    max_reward = max(trace.reward for group in groups.values() for trace in group)

    def get_weight(trace: Trace) -> float:
        if not weighted or (is_logarithmic and trace.reward == max_reward):  # it may be infinite
            return 1
        return math.exp(trace.reward - max_reward) if is_logarithmic else trace.reward

    return max(groups.values(), key=lambda group: (sum(map(get_weight, group)), len(group)))[0]


# ---- Step quality from rollouts: the PRM's labels, and the diagnostic ----


def estimate_qualities(
    traces: list[Trace], extend: Extend, is_correct: Score, completions: int
) -> list[float]:
    """Return the fraction of `completions` rollouts from each trace that end correctly. A finished
    trace is its own single rollout."""
    if completions < 1:
        raise ValueError(f"completions must be at least 1, not {completions}")
    prefixes = [trace for trace in traces if not trace.finished for _ in range(completions)]
    rollouts = list(extend(prefixes, True)) if prefixes else []
    outcomes = is_correct(rollouts + [trace for trace in traces if trace.finished])
    sampled, final = iter(outcomes[: len(rollouts)]), iter(outcomes[len(rollouts) :])
    return [
        next(final) if trace.finished else statistics.fmean(itertools.islice(sampled, completions))
        for trace in traces
    ]


def compute_rollout_labels(
    traces: list[Trace], extend: Extend, is_correct: Score, completions: int = 8, hard: bool = True
) -> list[list[float]]:
    """For each step of each finished trace: whether any rollout from there is correct or, if not
    `hard`, the fraction that are."""
    prefixes = [
        Trace(trace.question, trace.steps[:step_count], finished=step_count == len(trace.steps))
        for trace in traces
        for step_count in range(1, len(trace.steps) + 1)
    ]
    qualities = estimate_qualities(prefixes, extend, is_correct, completions)
    labels = (float(quality > 0) if hard else quality for quality in qualities)
    return [list(itertools.islice(labels, len(trace.steps))) for trace in traces]


def measure_step_qualities(
    searches: list[Search], extend: Extend, is_correct: Score, completions: int = 4
) -> list[list[float]]:
    """For each step of each search: the mean quality of its candidates, before pruning."""
    traces = [trace for search in searches for step in search.candidates for trace in step]
    qualities = iter(estimate_qualities(traces, extend, is_correct, completions))
    return [
        [statistics.fmean(itertools.islice(qualities, len(step))) for step in search.candidates]
        for search in searches
    ]


# The verdict's limits are this project's. The paper reports correlations of 0.91 to 0.99.
MIN_QUESTION_COUNT, MIN_DECLINE, MIN_CORRELATION = 20, 0.05, 0.5
Estimate = tuple[float, float, float]  # a value, and the bounds of its 95% confidence interval


@dataclass(frozen=True)
class Diagnosis:
    qualities: list[float]  # by step, averaged over questions
    rewards: list[float]
    peak_step: int  # counted from 1
    rise: Estimate  # in quality, from step 1 to the peak
    decline: Estimate  # from the peak to the end of each search
    correlation: Estimate  # Pearson's r of `qualities` and `rewards`; 0 if either is constant
    can_help: bool | None  # None is inconclusive
    reason: str


def average_by_step(curves: Sequence[Sequence[float]]) -> list[float]:
    """A search that has ended keeps its last value. Averaging only the active ones would show a
    decline whenever easy questions finish first."""
    steps = range(max(map(len, curves)))
    return [statistics.fmean([curve[min(t, len(curve) - 1)] for curve in curves]) for t in steps]


def find_peak_index(curves: Sequence[Sequence[float]]) -> int:
    means = average_by_step(curves)
    return means.index(max(means))


def estimate_mean(values: list[float]) -> Estimate:
    mean, margin = statistics.fmean(values), 1.96 * statistics.stdev(values) / len(values) ** 0.5
    return mean, mean - margin, mean + margin


def estimate_correlation(
    qualities: Sequence[Sequence[float]], rewards: Sequence[Sequence[float]]
) -> Estimate:
    """Correlate the two mean curves. The interval is from a bootstrap over questions."""

    def correlate_curves(indices: Sequence[int]) -> float:
        x, y = (average_by_step([curves[i] for i in indices]) for curves in (qualities, rewards))
        is_constant = min(max(x) - min(x), max(y) - min(y)) < 1e-8
        return 0.0 if is_constant else statistics.correlation(x, y)

    rng, indices = random.Random(0), range(len(qualities))
    samples = [correlate_curves(rng.choices(indices, k=len(indices))) for _ in range(400)]
    low, *_, high = statistics.quantiles(samples, n=40, method="inclusive")
    return correlate_curves(indices), low, high


def diagnose_search(
    qualities: Sequence[Sequence[float]], rewards: Sequence[Sequence[float]]
) -> Diagnosis:
    """Test the paper's condition: quality declines with depth, and the mean reward tracks it.

    Both arguments are indexed by question and then step, and come from a plain beam search.
    """
    lengths = list(map(len, qualities))
    if len(lengths) < 2 or not all(lengths) or lengths != list(map(len, rewards)):
        raise ValueError(
            "qualities and rewards need equal, nonzero lengths for 2 or more questions"
        )
    # Each half of the questions is measured at the other half's peak. At its own, noise alone
    # would give a rise and a decline.
    peak_indices = [find_peak_index(qualities[1::2]), find_peak_index(qualities[::2])]
    peaks = [curve[min(peak_indices[i % 2], len(curve) - 1)] for i, curve in enumerate(qualities)]
    rise = estimate_mean([peak - curve[0] for peak, curve in zip(peaks, qualities, strict=True)])
    decline = estimate_mean([peak - q[-1] for peak, q in zip(peaks, qualities, strict=True)])
    correlation = estimate_correlation(qualities, rewards)

    if len(qualities) < MIN_QUESTION_COUNT:
        can_help, reason = None, f"the intervals need at least {MIN_QUESTION_COUNT} questions"
    elif decline[2] < MIN_DECLINE:
        can_help, reason = False, f"step quality declines by less than {MIN_DECLINE}"
    elif decline[1] <= 0:
        can_help, reason = None, "the interval of the decline includes 0"
    elif correlation[2] < MIN_CORRELATION:
        can_help, reason = False, "step quality declines, but the PRM's reward does not track it"
    elif correlation[1] < MIN_CORRELATION:
        can_help, reason = None, f"the interval of the correlation includes {MIN_CORRELATION}"
    else:
        can_help, reason = True, "step quality declines with depth, and the PRM's reward tracks it"
    return Diagnosis(
        average_by_step(qualities), average_by_step(rewards), find_peak_index(qualities) + 1,
        rise, decline, correlation, can_help, reason,
    )  # fmt: skip


if __name__ == "__main__":
    from demos.zges.main import main  # tach-ignore

    main()
