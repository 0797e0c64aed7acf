"""The strategy game's step rate, and how a step of AMCN grows with the number of edges.

python -m benchmarks.paper_speed
"""

import time

import torch
import tyro

import amcn
from demos.red import rts


def time_game(count: int) -> None:
    """With random allowed actions, whose choice is not timed. Only games still going count."""
    games, seconds, steps = rts.Games(count), 0.0, 0
    for _ in range(3):
        _, allowed = games.reset()
        while going := int((~games.done).sum()):
            actions, start = allowed.float().multinomial(1)[:, 0], time.perf_counter()
            _, allowed, _, _ = games.step(actions)
            seconds, steps = seconds + time.perf_counter() - start, steps + going
    print(f"{count} games: {steps / seconds:,.0f} steps/s")


def time_amcn(N: int, edges: int, epochs: int = 10) -> None:
    """Discovery, building the graph and some epochs, on 12 kinds of random edge."""
    size, nodes, settings = edges // 12, torch.arange(N), amcn.Settings(epochs=epochs)
    ends = torch.randint(N, (12, 2, size))
    kinds = {str(r): amcn.Edges(a, b, torch.rand(size) + 1) for r, (a, b) in enumerate(ends)}
    start = time.perf_counter()
    graph = amcn.MultiGraph(kinds | {"discovered": amcn.discover(kinds.values(), N)}, N)
    built = time.perf_counter()
    model = amcn.network(40, lambda D: amcn.AmcnLayer(graph, D), settings)
    amcn.fit(model, torch.randn(N, 40), torch.randn(N), nodes[::2], nodes[1::2], settings)
    epoch = (time.perf_counter() - built) / epochs
    print(f"{N:,} nodes, {edges:,} edges: {built - start:.2f} s to build, {epoch:.3f} s an epoch")


def main() -> None:
    """Time the strategy game and AMCN."""
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for a second or two
    for count in 256, 1200:
        time_game(count)
    for N, edges in (3_000, 300_000), (3_000, 3_000_000), (30_000, 3_000_000):
        time_amcn(N, edges)


if __name__ == "__main__":
    tyro.cli(main)
