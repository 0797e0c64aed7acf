"""Collectives on JSON values, over a gloo group. torch's `*_object` collectives would unpickle.

Rank 0 of `group` is the root of each.
"""

import json
from typing import Any

import torch
from torch import Tensor


def encode_json(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(data: Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


def broadcast_json(value: Any, group: Any) -> Any:
    data = encode_json(value)
    group.broadcast([size := torch.tensor([len(data)])]).wait()
    if group.rank():
        data = torch.empty(int(size), dtype=torch.uint8)
    group.broadcast([data]).wait()
    return decode_json(data)


def scatter_json(values: list[Any], group: Any) -> Any:
    """Return this rank's entry of rank 0's `values`."""
    if group.rank():
        return receive_json([0], group)[0]
    send_json(dict(enumerate(values[1:], 1)), group)
    return values[0]


def gather_json(value: Any, group: Any) -> list[Any]:
    """Return every rank's `value` on rank 0, and an empty list on the others."""
    if group.rank():
        send_json({0: value}, group)
        return []
    return [value, *receive_json(list(range(1, group.size())), group)]


def send_json(value_by_rank: dict[int, Any], group: Any) -> None:
    sends = []
    for rank, value in value_by_rank.items():
        data = encode_json(value)
        sends += [group.send([torch.tensor([len(data)])], rank, 0), group.send([data], rank, 1)]
    for send in sends:
        send.wait()


def receive_json(ranks: list[int], group: Any) -> list[Any]:
    def receive_tensors(tensors: list[Tensor], tag: int) -> list[Tensor]:
        for receive in [group.recv([t], rank, tag) for t, rank in zip(tensors, ranks, strict=True)]:
            receive.wait()
        return tensors

    sizes = receive_tensors([torch.tensor([0]) for _ in ranks], tag=0)
    buffers = receive_tensors([torch.empty(int(size), dtype=torch.uint8) for size in sizes], tag=1)
    return list(map(decode_json, buffers))
