"""The flags of `python seqco.py`."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from runtime.config import check_ranges
from seqco import Settings

PLAIN: dict[str, Any] = {
    "document_gold": 0, "document_generated": 0, "gold_generated": 0, "decoder": 0,
}  # fmt: skip
# The behavior of a run whose options.json predates these options.
UNRECORDED_OPTIONS: dict[str, Any] = {
    "task": "bulletins", "pool": False, "summed_nll": False, "paired_dropout": False,
    "sampling_interval": 1,
}  # fmt: skip


@dataclass(frozen=True)
class Options:
    """Fine-tune a summarizer with sequence-level contrastive learning."""

    data: str | None = None
    """A JSONL, JSON, CSV or Parquet file, or a hub set as NAME[:CONFIG]. None is the demo: a tiny
    model on synthetic text, with defaults of its own that results.json records."""
    eval_data: str | None = None
    """Its documents are not trained on. None is a hub set's test split, or a tenth of a file."""
    columns: tuple[str, str] | None = None
    """The document's and the summary's. None finds those of CNN/DailyMail, XSum or SciTLDR."""
    model: str = "facebook/bart-base"
    prefix: str | None = None
    """Put before each document. None is "summarize: " for T5, and nothing for others."""
    document_gold: float = Settings.document_gold
    """This and the next three are the weights of the similarity losses."""
    document_generated: float = Settings.document_generated
    gold_generated: float = 0
    decoder: float = 0
    first_token: bool = False
    """The ablation: compare first tokens, with no aligner."""
    centre: bool = True
    """Centre the projected vectors over a micro-batch. The authors' code does not."""
    momentum: float = Settings.momentum
    baseline: bool = True
    """Also fine-tune plainly."""
    steps: int = 1000
    batch_size: int = 8
    micro_batch: int = 8
    """Documents in memory at a time. It changes the loss only through --centre."""
    lr: float = 1e-4
    document_tokens: int = 512
    """Longer documents are truncated and counted, as are summaries over --summary-tokens."""
    summary_tokens: int = 64
    beams: int = 4
    lead: int = 1
    """Sentences in the baseline that copies a document's start. News is usually given 3."""
    test_documents: int = 1000
    """At most."""
    gpus: int = 0
    """0 or 1."""
    seed: int = 0
    seeds: int = 1
    """Repeat with this many, counting up from --seed."""
    out: str | None = None
    """An empty or new directory. None makes one in runs/."""
    resume: bool = False
    """Continue the run in --out, with its options."""
    save_minutes: float = 10
    """The interval between checkpoints. A stop signal or an error also saves one."""
    pool: bool = True
    """Compare the views' mean states. --no-pool aligns their tokens, as the authors' code does."""
    summed_nll: bool = True
    """The weights are relative to the summed NLL of two summaries, as in the authors' code.
    --no-summed-nll makes them relative to the mean NLL of a token."""
    sampling_interval: int = Settings.sampling_interval
    """Sample the summaries of this many steps in one batch. It is faster for a small --batch-size,
    and the samples are up to this many steps old. The authors' code samples at each step."""
    paired_dropout: bool = True
    """Reseed at each step, so that both methods get the same dropout masks in its first
    micro-batch. That reduces the variance of their difference."""
    task: Literal["reports", "bulletins"] = "reports"
    """The synthetic text, without --data. Both methods reach a ROUGE of 100 on bulletins."""

    def validate_values(self) -> None:
        min_values = {
            0: "lr gpus seed",
            1: "steps batch_size micro_batch beams lead test_documents seeds",
            4: "document_tokens summary_tokens",
        }
        check_ranges(self, min_values, {1: "gpus"})
        settings = self.build_settings()  # which validates the rest
        if settings.needs_two_documents and min(self.batch_size, self.micro_batch) == 1:
            raise ValueError(
                "--batch-size and --micro-batch must be at least 2, since one pooled and centered "
                "document is a zero vector; or pass --no-pool"
            )
        if not self.data and (self.eval_data or self.columns or self.model != Options.model):
            raise ValueError("--model, --eval-data and --columns need --data")

    def build_settings(self, **changes: Any) -> Settings:
        shared = {f.name: getattr(self, f.name) for f in fields(Settings) if hasattr(self, f.name)}
        return Settings(**shared | changes, generated_tokens=self.summary_tokens)


DEMO = Options(
    steps=300, batch_size=16, micro_batch=32, lr=2e-3, document_tokens=64, summary_tokens=12,
    seeds=3,
)  # fmt: skip
