"""Collect the rows of each evaluation, log and print its scores, and keep the best model."""

import json
import shutil
from pathlib import Path
from typing import Any

from runtime import checkpoint, scores, storage
from runtime.config import read_settings
from runtime.evaluation import RowResult
from runtime.output_directory import get_scoring_settings
from runtime.run_log import RunLog, describe_row
from runtime.worker_context import WorkerContext


def get_candidate_directory(output_directory: Path, version: int) -> Path:
    """Each version that awaits its score is exported here, since training continues meanwhile."""
    return checkpoint.get_temporary_directory(output_directory) / f"candidate-{version}"


def get_selection_score(record: dict[str, Any]) -> float | None:
    selection = record.get("selection", "held_out")
    return (record if selection == "held_out" else record.get(selection, {})).get("reward")


def update_best_model(output_directory: Path, record: dict[str, Any]) -> str | None:
    """Move the candidate that `record` scores to best/ if its score is higher, or delete it.

    A best/ that was scored in another way is renamed instead of compared. Return its new name.
    """
    candidate = get_candidate_directory(output_directory, record["step"])
    path, score = output_directory / "best" / "eval.json", get_selection_score(record)
    best, new_name = None, None
    if not candidate.exists() or score is None:
        return None
    record["scoring"] = get_scoring_settings(read_settings(output_directory) or {})
    if path.exists():
        best_record = json.loads(path.read_text())
        if best_record.get("scoring") == record["scoring"]:
            best = get_selection_score(best_record)
        else:
            new_name = f"best-step-{best_record['step']}"
            while (output_directory / new_name).exists():
                new_name += "-again"
            path.parent.rename(output_directory / new_name)
    if best is None or score > best:
        storage.write_json_atomically(candidate / "eval.json", record)
        storage.commit_directory(candidate, path.parent)
    shutil.rmtree(candidate, ignore_errors=True)
    return new_name


def describe_summary(summary: dict[str, Any], sample_count: int) -> str:
    if summary["reward"] is None:
        return "unknown on 0 rows"
    text = f"{summary['reward']:.3f} on {summary['rows']} rows"
    if summary["reward_stderr"] is not None:
        text += f" (standard error {summary['reward_stderr']:.3f})"
    if sample_count > 1:
        text += f", pass@{sample_count} {summary[f'pass@{sample_count}']:.3f}"
    notes = {
        "failed": "of them failed, and got the lowest reward",
        "missing": "samples were not returned, and got the lowest reward",
        "timeouts": "rewards timed out",
        "invalid": "more have unusable tests",
        "too_long": "more are too long",
    }
    return text + "".join(f"; {summary[k]} {note}" for k, note in notes.items() if summary[k])


class EvaluationLog:
    def __init__(self, context: WorkerContext, log: RunLog) -> None:
        self.context, self.config, self.log = context, context.config, log
        versions = (version for version in context.eval_versions if version >= context.start.step)
        self.pending_results: dict[int, dict[int, RowResult]] = {v: {} for v in versions}
        path = self.config.output_directory / "evals.jsonl"
        records = storage.read_records(path) if self.config.steps else []
        self.lowest_reward = min([0.0, *(record.get("lowest_reward", 0) for record in records)])

    def handle_result(self, result: RowResult) -> None:
        """Raise ValueError if it completes an evaluation in which no row was scored."""
        if (results := self.pending_results.get(result.version)) is None:
            return  # a restarted worker has repeated it
        results[result.index] = result
        if len(results) == result.total_count:
            del self.pending_results[result.version]
            self.finish_evaluation(result.version, [results[i] for i in range(len(results))])

    def describe_progress(self, result: RowResult) -> str:
        """Describe the evaluation that `result` belongs to, or return "" if that has finished."""
        results = self.pending_results.get(result.version)
        return f"evaluating, {len(results)}/{result.total_count} rows" if results else ""

    def discard_older_versions(self, loaded_version: int) -> None:
        """Engine 0 loads a newer version before an evaluation's end only if it was restarted."""
        for version in [version for version in self.pending_results if version < loaded_version]:
            del self.pending_results[version]
            self.log.warn(f"the evaluation of step {version} was lost with its rollout worker")
            candidate = get_candidate_directory(self.config.output_directory, version)
            shutil.rmtree(candidate, ignore_errors=True)

    def finish_evaluation(self, version: int, results: list[RowResult]) -> None:
        config = self.config
        failures = [result for result in results if result.error]
        for result in failures:
            self.log.log_failure(result.row, result.dropped, result.error, version)
        samples = [sample for result in results for sample in result.samples]
        timeout_count = sum(result.timeout_count for result in results)
        if timeout_count and not any(result.scored_count for result in results):
            raise ValueError(
                f"every held-out row failed: all {timeout_count} calls of the reward exceeded "
                "--reward-timeout"
            )
        if failures and not samples:
            raise ValueError(f"every held-out row failed. The last one:\n{failures[-1].error}")

        self.lowest_reward = min([self.lowest_reward, *(sample["reward"] for sample in samples)])
        summary = scores.summarize_evaluation(results, config.eval_samples, self.lowest_reward)
        record = {"step": version, "seconds": self.log.get_seconds()} | summary
        record["lowest_reward"] = self.lowest_reward
        if not config.steps:
            for name in ("evals.jsonl", "eval_samples.jsonl"):
                storage.truncate_log(config.output_directory / name, last_step=-1)
        self.log.append("eval_samples", self.list_sample_records(results))
        best_record = record | {"selection": self.context.selection}
        if name := self.log.retry_write(lambda: update_best_model(self.log.directory, best_record)):
            self.log.print_line(f"the earlier best/ was scored in another way, and is now {name}/")
        self.log.log_metrics("evals", record, prefix="eval/")
        self.print_scores(record)

    def list_sample_records(self, results: list[RowResult]) -> list[dict[str, Any]]:
        return [
            {"step": result.version, "split": result.split, "file": result.file}
            | {"position": result.index, **describe_row(result.row), "prompt": result.prompt}
            | {"completion": sample["completion"], "truncated": sample["truncated"]}
            | {"reward_parts": {k: v for k, v in sample["reward_parts"].items() if k}}
            | {"reward": sample["reward"] if sample["is_scored"] else self.lowest_reward}
            | {"correct": scores.is_correct_sample(sample)}
            for result in results
            for sample in result.samples
        ]

    def print_scores(self, record: dict[str, Any]) -> None:
        config = self.config
        metric = "reward" if config.has_custom_reward or config.workflow else "accuracy"
        summaries = {f"step {record['step']}: held-out {metric}": record}
        for key in ("files", "data_sources"):
            if len(record.get(key, ())) > 1:
                summaries |= {f"  {name}:": summary for name, summary in record[key].items()}
        if "validation" in record:
            summaries["  validation, which chooses best/:"] = record["validation"]
        for label, summary in summaries.items():
            self.log.print_line(f"{label} {describe_summary(summary, config.eval_samples)}")
