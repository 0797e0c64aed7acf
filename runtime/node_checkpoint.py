"""Save and load checkpoint.py's format on several nodes, without sending a pickle between them.

torch.distributed.checkpoint pickles its plans and its errors to rank 0 and back. Here each rank
plans alone, and rank 0 merges the metadata files that they wrote.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult

from runtime import checkpoint, storage
from runtime.json_collectives import broadcast_json, gather_json


class RankWriter(dcp.FileSystemWriter):
    """It names its files after this rank, where a save with `no_dist` would say rank 0."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_writer(is_coordinator, rank=dist.get_rank(), use_collectives=False)


def write_shards(output_directory: Path, state: dict[str, Any]) -> None:
    """A collective, which raises OSError on every rank if a disk is full for any."""
    directory = checkpoint.get_temporary_directory(output_directory) / "shards"
    with warnings.catch_warnings(action="ignore"):  # about `no_dist`, and a retry's overwriting
        run_on_all_ranks(
            lambda: dcp.save(state, storage_writer=RankWriter(directory), no_dist=True)
        )
    run_on_all_ranks(lambda: merge_metadata(directory) if dist.get_rank() == 0 else None)


def run_on_all_ranks(write: Callable[[], Any]) -> None:
    cause = None
    try:
        write()
    except BaseException as error:  # torch's CheckpointException is no Exception
        if not (cause := storage.describe_disk_error(error)):
            raise
    causes = gather_json(cause, dist.group.WORLD)
    if cause := broadcast_json(next(filter(None, causes), None), dist.group.WORLD):
        raise OSError(cause)


def merge_metadata(directory: Path) -> None:
    """Of a tensor that every rank has in full, such as Adam's step, one copy is listed."""
    reader, ranks = dcp.FileSystemReader(directory), range(dist.get_world_size())
    chunks: dict[str, dict[Any, Any]] = {}  # by tensor name and offsets
    locations: dict[Any, Any] = {}
    for rank in reversed(ranks):  # so that rank 0's entries remain
        metadata: Any = reader.read_metadata(rank=rank)
        locations |= metadata.storage_data
        for name, entry in metadata.state_dict_metadata.items():
            chunks.setdefault(name, {}).update({chunk.offsets: chunk for chunk in entry.chunks})
    for name, entry in metadata.state_dict_metadata.items():
        entry.chunks = list(chunks[name].values())
    results = [WriteResult(index, where.length, where) for index, where in locations.items()]
    dcp.FileSystemWriter(directory).finish(metadata, [results])
    for rank in ranks:
        (directory / f"__{rank}.metadata").unlink()


def load_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):  # about `no_dist`
        dcp.load(state, checkpoint_id=path, no_dist=True)
