"""From years of migration to AMCN's inputs: features for each county, and edges by kind.

The features and the kinds are this project's, not the paper's.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import amcn
from amcn import Edges
from demos.amcn.county_files import Flows

EARTH_RADIUS_KM = 6371
Years = dict[int, dict[str, Flows]]


@dataclass(frozen=True)
class Counties:
    codes: list[int]  # N FIPS codes, in order
    features: Tensor  # (N, F), standardized
    kinds: dict[str, Edges]
    target: Tensor  # (N,), its logarithm, or NaN for none
    coordinates: Tensor  # (N, 2), longitude and latitude, or NaN
    sizes: Tensor  # (N,), tax returns that did not move in the last year, or 0
    borders: Edges | None = None


def build_flow_edges(flows: Flows, index: dict[int, int]) -> dict[str, Edges]:
    """The files have no ages or incomes by pair of counties. The nearest to demographic groups that
    they give are those who file a return, and the spouses and dependants on it."""
    origin, destination = torch.tensor([[index[a], index[b]] for a, b in flows.moves]).T
    returns, people, _ = torch.tensor(list(flows.moves.values())).float().T
    kinds = {}
    for group, weight in [("filers", returns), ("dependants", people - returns)]:
        is_positive = weight > 0
        kinds[f"in, {group}"] = Edges(
            destination[is_positive], origin[is_positive], weight[is_positive]
        )
        kinds[f"out, {group}"] = Edges(
            origin[is_positive], destination[is_positive], weight[is_positive]
        )
    return kinds


def compute_year_features(
    year: dict[str, Flows], codes: list[int], with_income: bool
) -> list[Tensor]:
    """Size, and then all else as a ratio, so that one feature carries size and not all of them."""

    def get_log_totals(flows: Flows, total: str) -> Tensor:  # (3, N), NaN where suppressed
        counts = torch.tensor([flows.totals.get((code, total), (0, 0, 0)) for code in codes]).T
        return counts.where(counts > 0, torch.nan).log()

    size, people, income = get_log_totals(year["in"], "stayed")
    columns = [size, people - size] + [income - people] * with_income
    for flows in year.values():
        for total in "all", "other states":
            movers, people, income = get_log_totals(flows, total)
            columns += [movers - size, people - movers, movers.isnan().float()]
            columns += [income - people] * with_income
    return columns


def standardize_columns(x: Tensor) -> Tensor:
    """Replace NaN by the column's median, and clip at 5 standard deviations."""
    x = x.where(~x.isnan(), x.nanmedian(0).values).nan_to_num()
    return ((x - x.mean(0)) / x.std(0).clamp(min=1e-3)).clamp(-5, 5)


def assemble_counties(
    years: Years,
    target: dict[int, float],
    centers: dict[int, tuple[float, float]],
    with_income: bool = False,
    adjacent_pairs: Collection[tuple[int, int]] = (),
) -> Counties:
    # The two directions list the same moves, so the edges come from the inflow files alone.
    inflows = [year["in"] for year in years.values()]
    codes = sorted(
        {c for f in inflows for pair in f.moves for c in pair}
        | {c for f in inflows for c, _ in f.totals}
    )
    index, N = {code: i for i, code in enumerate(codes)}, len(codes)
    kinds, columns = dict[str, Edges](), list[Tensor]()
    for number, year in years.items():
        edges = build_flow_edges(year["in"], index)
        kinds |= {f"{number} {name}": each for name, each in edges.items()}
        columns += compute_year_features(dict(sorted(year.items())), codes, with_income)
        columns += [
            edges[f"{way}, filers"].node.bincount(minlength=N).log1p() for way in ("in", "out")
        ]
    x = standardize_columns(torch.stack(columns, 1))
    y = torch.tensor([target.get(code, torch.nan) for code in codes]).log()
    coordinates = torch.tensor([centers.get(code, (torch.nan, torch.nan)) for code in codes])
    sizes = torch.tensor([inflows[-1].totals.get((code, "stayed"), (0,))[0] for code in codes])
    borders = None
    if pairs := [(index[a], index[b]) for a, b in adjacent_pairs if a in index and b in index]:
        node, neighbor = torch.tensor(pairs).T
        borders = Edges(node, neighbor, torch.ones(len(pairs)))
    elif adjacent_pairs:
        raise ValueError("--adjacency has no pair of counties that are in --flows")
    return Counties(codes, x, kinds, y, coordinates, sizes, borders)


def compute_distances(coordinates: Tensor) -> Tensor:
    """Return (N, N) chord lengths in km: infinite on the diagonal and for unknown coordinates."""
    longitude, latitude = coordinates.double().deg2rad().T
    points = torch.stack(
        [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], 1
    )
    distances = (EARTH_RADIUS_KM * torch.cdist(points, points)).float().clamp(min=1)
    return distances.nan_to_num(torch.inf).fill_diagonal_(torch.inf)


def link_nearest(distances: Tensor, count: int) -> Edges:
    """Link each county to the `count` nearest at a finite distance, weighted by the inverse."""
    nearest = distances.topk(min(count, len(distances)), largest=False)
    node, rank = nearest.values.isfinite().nonzero().T
    return Edges(node, nearest.indices[node, rank], 1 / nearest.values[node, rank])


def build_extra_kinds(data: Counties) -> dict[str, Edges]:
    """Return kinds of edge that differ from the flows, whose kinds all correlate closely."""
    # A flow-weighted mean is dominated by a few neighbors, so this kind weighs them all alike.
    flows = amcn.merge_edges(data.kinds.values(), len(data.codes))
    kinds = {"any flow": flows._replace(weight=torch.ones(len(flows.node)))}
    if data.borders:
        kinds["adjacent"] = data.borders
    if data.coordinates.isfinite().any():
        distances = compute_distances(data.coordinates)
        feature_gaps = torch.cdist(data.features, data.features).square() / data.features.shape[1]
        kinds["nearby"] = link_nearest(distances, 30)
        kinds["nearby and similar"] = link_nearest(distances / 200 + feature_gaps, 15)
    return kinds


def generate_counties(seed: int, N: int = 600) -> Counties:
    """People move to counties that are large, near and richer than their own. Wealth is partly
    regional, and flows of under 10 returns are hidden, as in the IRS's files."""
    rng = np.random.default_rng(seed)
    coordinates = rng.uniform([-120, 28], [-75, 48], (N, 2))
    region = ((coordinates[:, 0] + 120) // 9 * 4 + (coordinates[:, 1] - 28) // 5).astype(int)
    codes = [1000 * (state + 1) + i + 1 for i, state in enumerate(region.tolist())]
    distance = np.linalg.norm(coordinates[:, None] - coordinates, axis=-1)
    size, nearness = np.exp(rng.normal(9.5, 1.2, N)), np.exp(-((distance / 4) ** 2))
    wealth = nearness @ rng.normal(size=N) / np.linalg.norm(nearness, axis=1)
    wealth = 0.12 * wealth + 0.12 * rng.normal(size=N) + 0.04 * np.log(size)
    pull = size * np.exp(wealth - wealth[:, None]) / (0.5 + distance) ** 3 * (distance > 0)
    rate = pull * (0.06 * size.sum() / (size @ pull).sum()) * size[:, None]  # (origin, destination)

    def sample_counts(returns: int) -> tuple[int, int, int]:
        return int(returns), int(returns + rng.poisson(returns)), 0

    years: Years = {}
    for year in 2001, 2002:
        moved = rng.poisson(rate)
        moves = {
            (codes[a], codes[b]): sample_counts(moved[a, b]) for a, b in np.argwhere(moved >= 10)
        }
        years[year] = {"in": Flows("in", moves), "out": Flows("out", moves)}
        for axis, flows in enumerate(years[year].values()):
            far = moved * (region[:, None] != region)
            for total, numbers in [
                ("stayed", size),
                ("all", moved.sum(axis)),
                ("other states", far.sum(axis)),
            ]:
                flows.totals |= {
                    (c, total): sample_counts(n)
                    for c, n in zip(codes, numbers, strict=True)
                    if n >= 10
                }
    target = dict(zip(codes, (25_000 * np.exp(wealth)).tolist(), strict=True))
    return assemble_counties(
        years, target, dict(zip(codes, map(tuple, coordinates.tolist()), strict=True))
    )
