"""What the launcher passes to every worker process."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runtime.checkpoint import Progress
from runtime.config import Config
from runtime.model_paths import ModelPaths
from runtime.placement import MemoryPlan

if TYPE_CHECKING:
    from channel import Channel
    from runtime.recovery import WorkerState


@dataclass(frozen=True)
class WorkerContext:
    config: Config
    channel: "Channel"
    launch_time: float  # on time.monotonic(), which the processes of one node share
    start: Progress = field(default_factory=Progress)  # step 0, or the checkpoint to resume from
    eval_versions: frozenset[int] = frozenset()  # those that have not been evaluated yet
    world_size: int = 1
    model_directory: str = ""  # the run's copy of --model
    memory_plan: MemoryPlan = MemoryPlan()
    worker_states: tuple["WorkerState", ...] = ()  # one for each engine
    selection: str = "held_out"  # the split that chooses best/, or "" if there is none
    restart_count: int = 0  # of this worker
    node_rank: int = 0
    node_count: int = 1
    network_interface: str = "lo"  # for the trainer's collectives and the weights
    paths: ModelPaths = ModelPaths()  # as the launcher's probe chose them
