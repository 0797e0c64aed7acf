"""How many hidden flows neighbor discovery finds, beside simpler rules."""

import torch
from torch import Tensor

import amcn
from amcn import Edges
from demos.amcn import counties
from demos.amcn.counties import Counties


def measure_recall(data: Counties, count: int, seed: int) -> dict[str, float]:
    """Hide the last year's flows of under twice the least, as the IRS did when it went from 10
    returns to 20. Return the share of the unlinked pairs among each rule's `count` picks."""
    N = len(data.codes)
    flows = [edges for name, edges in data.kinds.items() if name.endswith("filers")][-2:]
    threshold = 2 * flows[0].weight.min()
    visible = [Edges(*(column[edges.weight >= threshold] for column in edges)) for edges in flows]

    def build_adjacency(kinds: list[Edges]) -> Tensor:  # (N, N)
        node, neighbor, _ = amcn.merge_edges(kinds, N)
        return torch.zeros(N, N, dtype=torch.bool).index_put((node, neighbor), torch.tensor(True))

    is_known = build_adjacency(visible) | torch.eye(N, dtype=torch.bool)
    is_hidden = build_adjacency(flows) & ~is_known
    scores = {"random": torch.rand(N, N, generator=torch.Generator().manual_seed(seed))}
    if data.coordinates.isfinite().any():
        distances = counties.compute_distances(data.coordinates)
        scores |= {"nearest counties": 1 / distances, "gravity": data.sizes / distances**2}
    hits = {"discovery": (build_adjacency([amcn.discover(visible, N, count)]) & is_hidden).sum()}
    for name, score in scores.items():
        picks = score.masked_fill(is_known, -1).topk(min(count, N)).indices
        hits[name] = is_hidden.gather(1, picks).sum()
    hits["best possible"] = is_hidden.sum(1).clamp(max=count).sum()
    return {name: (number / is_hidden.sum().clamp(min=1)).item() for name, number in hits.items()}
