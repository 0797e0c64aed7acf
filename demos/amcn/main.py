"""`python amcn.py`: predict each county's income from migration, by AMCN and by its baselines."""

import csv
import functools
import math
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm import tqdm

import amcn
from demos import commands
from demos.amcn import counties, county_files, discovery
from demos.amcn.counties import Counties
from demos.amcn.methods import SKLEARN_METHODS, Method, Models, split_counties
from demos.extras import require_modules
from runtime import reporting
from runtime.config import check_ranges
from runtime.progress import keep_refreshing, show_elapsed_time


@dataclass(frozen=True)
class Options:
    """Predict a county's economy from who moves in and out. With no files, a synthetic one."""

    flows: tuple[str, ...] = ()
    """The IRS's countyinflowYYYY.csv and countyoutflowYYYY.csv, or its workbooks for each state:
    files, zips or directories."""
    target: str | None = None
    """A BEA table such as CAINC1, zipped or not."""
    centres: str | None = None
    """The Census's county centers, for edges to nearby counties and for the map."""
    adjacency: str | None = None
    """The Census's county_adjacency.txt, for edges between counties that share a border."""
    download: str | None = None
    """A directory to fetch all four into from the agencies, and then to use."""
    years: tuple[int, ...] | None = None
    """Of the flows: 2015 is the file named 1415. None is all that are given, or 2012 to 2014."""
    target_year: int | None = None
    """None is the year after the last flows."""
    line: int = 3
    """The table's LineCode. In CAINC1, 3 is personal income per head."""
    irs_income: bool = False
    """Use the IRS's income column, which is close to being the answer."""
    split: Literal["random", "state"] = "random"
    """60% of the counties to train on, 20% to validate and 20% to test; or whole states."""
    methods: tuple[Method, ...] = Method.__args__  # type: ignore[attr-defined]
    """AMCN is always run."""
    discovered: int = 10
    """Neighbors to add to each county."""
    seed: int = 0
    seeds: int = 1
    """Repeat with this many splits, counting up from --seed."""
    out: str | None = None
    """The output directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out. Flags that are not given keep that run's values."""
    save_minutes: float = 15.0
    """As in the other commands. A fit is short, so a checkpoint follows each one."""

    def check(self) -> None:
        check_ranges(self, {0: "seed", 1: "seeds discovered line"})
        has_geography = self.centres or self.adjacency
        if self.download and (self.flows or self.target or has_geography):
            raise ValueError("--download replaces --flows, --target, --centres and --adjacency")
        if bool(self.flows) != bool(self.target) or has_geography and not self.flows:
            raise ValueError("--flows and --target are both needed")
        commands.check_common_options(self)
        if methods := [method for method in self.methods if method in SKLEARN_METHODS]:
            require_modules(f"amcn --methods {' '.join(methods)}", "sklearn")


def load_counties(options: Options) -> Counties:
    flows: list[Any] = list(options.flows)
    target: Any = options.target
    centers: Any = options.centres
    adjacency: Any = options.adjacency
    requested_years = options.years
    if options.download:
        flows, requested_years = [options.download], requested_years or (2012, 2013, 2014)
        target, centers, adjacency = county_files.download_files(Path(flows[0]), requested_years)
    if not flows:
        return counties.generate_counties(options.seed)
    with reporting.announce_reading("--flows", " ".join(flows)):
        years = county_files.read_years([Path(path) for path in flows], requested_years)
    year = options.target_year or max(years) + 1
    if year < max(years):
        raise ValueError(f"the flows of {max(years)} are later than {year}; choose some by --years")
    with reporting.announce_reading("--target", target):
        values = county_files.read_series(Path(target), options.line, year)
    with reporting.prefix_errors(f"--centres {centers}"):
        coordinates = county_files.read_centers(Path(centers)) if centers else {}
    with reporting.prefix_errors(f"--adjacency {adjacency}"):
        adjacent_pairs = county_files.read_adjacency(Path(adjacency)) if adjacency else []
    print(f"flows of {', '.join(map(str, years))}; predicting line {options.line} of {year}")
    data = counties.assemble_counties(
        years, values, coordinates, options.irs_income, adjacent_pairs
    )
    report_coverage(data, years, values)
    return data


def report_coverage(data: Counties, years: counties.Years, target: dict[int, float]) -> None:
    codes = set(data.codes)
    all_flows = [flows for year in years.values() for flows in year.values()]
    described_codes = codes.intersection(*({code for code, _ in f.totals} for f in all_flows))
    counts = {
        "rows of --flows are suppressed": sum(flows.suppressed_count for flows in all_flows),
        "counties of --target are not in --flows, and are left out": len(target.keys() - codes),
        "counties have no target, and are only predicted": len(codes - target.keys()),
        "counties have no totals in some file, and get the median features there": len(
            codes - described_codes
        ),
    }
    for description, count in counts.items():
        if count:
            print(f"{count:,} {description}")


def write_predictions(
    path: Path, data: Counties, predictions: Tensor, parts: tuple[Tensor, ...]
) -> None:
    named = zip(["train", "validation", "test"], parts, strict=True)
    role = {i: name for name, part in named for i in part.tolist()}
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["fips", "split", "actual", "predicted"])
        for i, values in enumerate(torch.stack([data.target, predictions], 1).exp().tolist()):
            cells = ["" if math.isnan(value) else f"{value:.6g}" for value in values]
            writer.writerow([f"{data.codes[i]:05}", role.get(i, "no target"), *cells])


def plot_errors(
    image_path: Path, data: Counties, predictions: Tensor, test: Tensor, attention: dict[str, float]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 1])
    error = 100 * ((predictions - data.target).exp() - 1)
    sizes = torch.full((len(predictions),), 6).index_fill(0, test, 26)
    if data.coordinates.isfinite().any():
        positions = data.coordinates.T
        left.set(xlim=(-126, -66), ylim=(24, 50), aspect=1.25, xticks=[], yticks=[])
    else:
        positions = torch.stack([data.target, predictions]).exp()
        left.set(
            xlabel="actual (--centres gives a map)", ylabel="predicted", xscale="log", yscale="log"
        )
    dots = left.scatter(
        *positions.numpy(), sizes.numpy(), error.numpy(), cmap="coolwarm", vmin=-40, vmax=40
    )
    left.set(title="AMCN's errors; test counties are the large dots")
    figure.colorbar(dots, label="% above the actual value", shrink=0.8)
    right.barh(list(attention)[::-1], list(attention.values())[::-1])
    right.set(title="Mean attention")
    figure.savefig(image_path, dpi=100)


def evaluate_method(
    data: Counties, models: Models, method: str, splits: tuple[Tensor, ...], seed: int
) -> dict[str, Any]:
    """Fit `method`, and return its test metrics, its predictions and, for AMCN, its attention."""
    start_time, (train, validation, test) = time.perf_counter(), splits
    labels = data.target.index_fill(0, test, torch.nan)
    predictions = models.predict_targets(method, labels, train, validation, seed)
    error = predictions[test] - data.target[test]
    metrics = {
        "MSE": error.square().mean().item(),
        "MAE": error.abs().mean().item(),
        "R2": 1 - (error.square().mean() / data.target[test].var(correction=0)).item(),
        "seconds": time.perf_counter() - start_time,
    }
    attention = amcn.mean_attention(models.network) if method == "amcn" else None
    return {"metrics": metrics, "predictions": predictions, "attention": attention}


def run(options: Options) -> None:
    options.check()
    data, seeds = load_counties(options), range(options.seed, options.seed + options.seeds)
    splits_by_seed = {seed: split_counties(data, options.split == "state", seed) for seed in seeds}
    edge_columns = [column for edges in data.kinds.values() for column in edges]
    fingerprint = commands.compute_fingerprint([data.features, data.target, *edge_columns])
    with commands.TrainingRun(options, ["seeds", "methods"], fingerprint) as training_run:
        compare_methods(options, data, splits_by_seed, training_run)


def compare_methods(
    options: Options,
    data: Counties,
    splits_by_seed: dict[int, tuple[Tensor, Tensor, Tensor]],
    training_run: commands.TrainingRun,
) -> None:
    output_directory = training_run.directory
    models = Models(data, options.discovered, options.split == "state")
    # A stored fit is reused only if it had these inputs, which the data's fingerprint omits.
    inputs_digest = commands.compute_fingerprint([models.x, *(data.borders or ())])[:8]
    synthetic = "" if options.flows or options.download else "synthetic "
    edge_count = sum(len(kind.node) for kind in data.kinds.values())
    print(
        f"{len(data.codes):,} {synthetic}counties, {edge_count:,} flows of {len(data.kinds)} kinds"
    )

    results: dict[str, list[dict[str, float]]] = {m: [] for m in options.methods if m != "amcn"}
    results["amcn"], attentions = [], []
    for seed, splits in splits_by_seed.items():
        with keep_refreshing((bar := tqdm(results, f"seed {seed}", unit="fit")).refresh):
            for method in bar:
                evaluate = functools.partial(evaluate_method, data, models, method, splits, seed)
                fit = training_run.run_stage(f"seed {seed}, {method}, {inputs_digest}", evaluate)
                results[method].append(fit["metrics"])
        attentions.append(fit["attention"])  # AMCN is fitted last
        predictions, image_path = fit["predictions"], output_directory / f"errors-{seed}.png"
        write_predictions(output_directory / f"predictions-{seed}.csv", data, predictions, splits)
        with reporting.report_plot_errors(image_path):
            plot_errors(image_path, data, predictions, splits[2], fit["attention"])

    mse = {method: statistics.fmean(r["MSE"] for r in fits) for method, fits in results.items()}
    table = [
        {"": method}
        | {
            name: reporting.format_mean_and_std([r[name] for r in fits], digits)
            for name, digits in [("MSE", 4), ("MAE", 3), ("R2", 3), ("seconds", 1)]
        }
        | {"AMCN's MSE is lower by": f"{1 - mse['amcn'] / mse[method]:.1%}"}
        for method, fits in results.items()
    ]
    print(f"\nErrors in the log of the target, on {synthetic}test counties ({options.split} split)")
    reporting.print_table(table)
    attention = {kind: statistics.fmean(a[kind] for a in attentions) for kind in attentions[0]}
    recall = discovery.measure_recall(data, options.discovered, options.seed)
    print(f"\nHidden small flows found by {options.discovered} picks for each county")
    reporting.print_table([recall])
    content = {"table": table, "seeds": results, "attention": attention, "recall": recall}
    reporting.write_results(output_directory, {"options": asdict(options)} | content)


def main() -> None:
    with reporting.exit_on_input_error():
        options = commands.parse_options(Options())
        with show_elapsed_time():
            run(options)
