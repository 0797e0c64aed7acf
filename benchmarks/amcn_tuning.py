"""Choose the settings of AMCN and of its neural baselines, from one grid.

    python -m benchmarks.amcn_tuning --flows irs/ --target CAINC1.zip --centres centres.txt \\
        --adjacency county_adjacency.txt --seeds 3

It takes the flags of amcn.py. Settings are scored on counties that none of --seeds tests on, under
either --split.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from demos import commands
from demos.amcn import methods
from demos.amcn.counties import Counties
from demos.amcn.main import Options, load_counties
from runtime import reporting

GRID = [
    replace(methods.BASE_SETTINGS, layers=layers, weight_decay=weight_decay)
    for layers, weight_decay in itertools.product((1, 2), (1e-3, 3e-3, 1e-2))
]


def split_for_tuning(data: Counties, seeds: range) -> tuple[Tensor, Tensor]:
    """Return training and validation indices, as many as a seed has. No seed tests the latter."""
    splits = [methods.split_counties(data, b, seed) for b in (False, True) for seed in seeds]
    train_count, validation_count, _ = map(len, splits[0])
    labeled = torch.cat(splits[0]).sort().values
    labeled = labeled[torch.randperm(len(labeled), generator=torch.Generator().manual_seed(1000))]
    is_tested = torch.isin(labeled, torch.cat([test for _, _, test in splits]))
    validation = labeled[~is_tested][:validation_count]
    return labeled[~torch.isin(labeled, validation)][:train_count], validation


def main() -> None:
    options = commands.parse_options(Options())
    options.check()
    data = load_counties(options)
    train, validation = split_for_tuning(data, range(options.seed, options.seed + options.seeds))
    models = methods.Models(data, options.discovered, by_state=False)
    rows = []
    for settings in tqdm(GRID, unit="setting"):
        row = {"layers": str(settings.layers), "weight decay": str(settings.weight_decay)}
        for method in methods.SETTINGS:
            torch.manual_seed(0)
            predictions = models.fit_network(method, data.target, train, validation, settings)
            row[method] = f"{(predictions - data.target)[validation].square().mean():.5f}"
        rows.append(row)
    print(f"MSE on {len(validation)} validation counties")
    reporting.print_table(rows)


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        main()
