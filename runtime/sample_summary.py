"""What the metrics and the assignment of samples to ranks need of a sample, without its tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout import NOT_SAMPLED, Group, Sample
from runtime.tool_metrics import describe_tool_use


class SampleSummary(NamedTuple):
    reward: float
    prompt_length: int
    completion_length: int
    sampled_count: int  # of the tokens that the model generated
    logp_sum: float
    first_version: int  # of those tokens, or NOT_SAMPLED if there is none
    last_version: int
    truncated: bool
    tool_use: dict[str, Any]


@dataclass(eq=False)
class RemoteGroup(Group):
    """A group whose samples stay on the node that generated them, until a rank takes each."""

    handle: str = ""  # of their payloads in the transport
    summaries: list[SampleSummary] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.summaries = list(map(SampleSummary._make, self.summaries))  # JSON makes them lists


def summarize_sample(sample: Sample) -> SampleSummary:
    return SampleSummary(
        sample.reward,
        len(sample.prompt),
        len(sample.tokens),
        len(sample.versions) - sample.versions.count(NOT_SAMPLED),
        sum(sample.logps),
        next((v for v in sample.versions if v != NOT_SAMPLED), NOT_SAMPLED),
        next((v for v in reversed(sample.versions) if v != NOT_SAMPLED), NOT_SAMPLED),
        sample.truncated,
        describe_tool_use(sample),
    )


def summarize_group(group: Group) -> list[SampleSummary]:
    if isinstance(group, RemoteGroup):
        return group.summaries
    return list(map(summarize_sample, group.samples))
