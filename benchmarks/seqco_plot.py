"""Draw docs/seqco.png from the output directory of a run with several seeds.

python -m benchmarks.seqco_plot --run scitldr --image docs/seqco.png
"""

import json
import re
from pathlib import Path

import tyro
from matplotlib.figure import Figure

from demos.seqco.scoring import ROUGE

VIEW_LABELS = {"the aligner": "sampled summary", "document and gold summary": "gold summary"}


def main(run: Path, image: Path) -> None:
    results = json.loads((run / "results.json").read_text())
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    similarities = [row for result in results["runs"]["seqco"] for row in result["similarity"]]
    for key, label, color in ("matched", "its own", "C0"), ("mismatched", "another's", "C1"):
        rows = [row for row in similarities if row["by"] in VIEW_LABELS]
        names = [VIEW_LABELS[row["by"]] for row in rows]
        left.scatter(names, [row[key] for row in rows], color=color, label=label, alpha=0.7)
    left.set(title="A document's similarity to summaries, by seed", ylabel="cosine")
    left.set_xlim(-0.5, 1.5)
    left.legend(loc="upper left")

    table = {row[""]: row for row in results["table"]}
    for index, column in enumerate(ROUGE):
        cell = table["gain, over seeds and documents"][column]
        mean, low, high = map(float, re.findall(r"[+-][\d.]+", cell))
        right.errorbar(index, mean, [[mean - low], [high - mean]], fmt="o", color="C0", capsize=4)
    right.axhline(0, color="gray", lw=1)
    right.set_xticks(range(len(ROUGE)), list(ROUGE))
    right.set(title="SeqCo minus plain fine-tuning, 95% interval", ylabel="points")
    right.set_xlim(-0.5, len(ROUGE) - 0.5)
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
