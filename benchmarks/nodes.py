"""The sorting task of benchmarks/staleness.py on 1, 2 and 3 nodes, each under its own torchrun.

The nodes are processes on loopback. Each has its own /dev/shm, IPC namespace and monotonic clock,
which needs util-linux's `unshare`. They share the cores, so this says nothing about speed.

    python -m benchmarks.nodes
"""

import socket
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import tyro

from benchmarks import synthetic
from runtime import reporting
from runtime.config import format_flags
from runtime.storage import read_records

SCRIPT = Path(__file__).parents[1] / "async_ppo.py"


def run_on_nodes(node_count: int, settings: dict[str, Any]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = []
    for node_rank in range(node_count):
        isolation = f"unshare -UrmiT --fork --kill-child --monotonic {node_rank * 10**5}".split()
        isolation += ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={node_count}"]
        torchrun += [f"--node-rank={node_rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        with open(f"{settings['out']}.{node_rank}.log", "w") as log:
            command = [*isolation, *torchrun, str(SCRIPT), *format_flags(settings)]
            nodes.append(subprocess.Popen(command, stdout=log, stderr=log))
    if any([node.wait() for node in nodes]):
        raise SystemExit(f"error: the job failed; see {settings['out']}.0.log")


def summarize_run(directory: Path, batch_size: int) -> dict[str, Any]:
    metrics, evals, samples = (
        read_records(directory / f"{name}.jsonl") for name in ("metrics", "evals", "samples")
    )
    start_versions: dict[int, int] = {}  # by row index
    for sample in samples:
        version = min(sample["versions"][0], start_versions.get(sample["position"], len(metrics)))
        start_versions[sample["position"]] = version
    batches_ahead = max(
        sum(start <= version for start in start_versions.values()) / batch_size - version - 1
        for version in range(len(metrics))
    )
    return {
        "before": evals[0]["reward"],
        "after": evals[-1]["reward"],
        "largest logp_gap": f"{max(record['logp_gap'] or 0 for record in metrics):.1e}",
        "mean age": statistics.fmean(record["age_mean"] for record in metrics),
        "most batches ahead": f"{batches_ahead:g}",
    }


def main(
    out: str | None = None,
    node_counts: tuple[int, ...] = (1, 2, 3),
    seeds: tuple[int, ...] = (10,),
    staleness: int = 2,
    steps: int = 30,
    prompts_per_step: int = 32,
) -> None:
    output_directory, rows = reporting.create_output_directory(out), []
    settings = synthetic.sorting_task(output_directory) | {
        "steps": steps, "prompts_per_step": prompts_per_step, "log_groups": prompts_per_step,
        "staleness": staleness, "minibatches": 4, "lr": 1e-4, "max_batch": 512,
        "micro_batch_tokens": 1000,
    }  # fmt: skip
    for node_count in node_counts:
        for seed in seeds:
            directory = output_directory / f"nodes-{node_count}-seed-{seed}"
            world_size = max(1, node_count - 1)  # so that on 3 nodes the ranks span two
            run_settings = {"out": directory, "seed": seed, "trainer_workers": world_size}
            run_on_nodes(node_count, settings | run_settings)
            rows.append(
                {"nodes": node_count, "seed": seed} | summarize_run(directory, prompts_per_step)
            )
    reporting.print_table(rows)
    reporting.write_results(output_directory, {"runs": rows})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
