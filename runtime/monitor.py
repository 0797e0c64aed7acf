"""Metrics and guards for the training loop, and how a run ends.

Rank 0 receives every message of the channel, so it knows the outcome of each row. The other ranks
only take part in the methods that are marked as collective.
"""

import contextlib
import copy
import itertools
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from channel import GroupMessage, TrainerChannel, WeightCheck
from rollout import NOT_SAMPLED, Group
from runtime.data_loading import get_row_name
from runtime.evaluation import RowResult
from runtime.evaluation_log import EvaluationLog
from runtime.json_collectives import gather_json
from runtime.processes import is_connection_error
from runtime.reporting import escape_control_characters
from runtime.run_log import RunLog, describe_row
from runtime.sample_summary import summarize_group
from runtime.saving import Saver, WriteModel
from runtime.scores import compute_part_means
from runtime.tool_metrics import compute_tool_metrics, describe_tool_use
from runtime.worker_context import WorkerContext
from trainer import Trainer

# The largest mean |engine - trainer| log-prob that rounding can explain. In bfloat16 it is three
# times the gap measured on SmolLM2-135M.
MAX_LOGP_GAP = {"float32": 0.01, "bfloat16": 0.1}
MAX_NONFINITE_STEPS = 5
EVENT_NAMES = ("too_long", "filtered", "failed", "invalid", "timeouts")

SampleRecord = tuple[int, int, dict[str, Any]]  # its group's index in the batch, and its own


def compute_batch_metrics(groups: list[Group], version: int) -> dict[str, float]:
    summaries = list(map(summarize_group, groups))
    samples = list(itertools.chain(*summaries))
    token_count = sum(sample.sampled_count for sample in samples)
    ages = [version - sample.first_version for sample in samples if sample.sampled_count]
    return {
        "reward": statistics.fmean(sample.reward for sample in samples),
        **compute_part_means([call for group in groups for call in group.reward_parts]),
        "equal_reward_groups": statistics.fmean(
            len({sample.reward for sample in group}) == 1 for group in summaries
        ),
        "tokens": token_count,
        "length": token_count / len(samples),
        "truncated": statistics.fmean(sample.truncated for sample in samples),
        # The mean negative log-prob of sampled tokens estimates it without a forward pass.
        "entropy": -sum(sample.logp_sum for sample in samples) / token_count,
        "age_mean": statistics.fmean(ages),
        "age_max": max(ages),
        "interrupted": statistics.fmean(s.first_version != s.last_version for s in samples),
        **compute_tool_metrics([sample.tool_use for sample in samples]),
    }


def describe_missing_gradient(record: dict[str, Any]) -> str:
    if record["truncated"] > 0.9:
        return f"{record['truncated']:.0%} of the completions reached --max-new-tokens"
    if record["equal_reward_groups"] == 1:
        return f"the rewards within each group are equal (their mean is {record['reward']:.3g})"
    return "every advantage is 0, or every token was clipped or masked"


class DiscardedStepError(Exception):
    """Every rank raises this after a step whose batch must be trained on again after a resume."""


class Monitor:
    """`decode(tokens, is_prompt)` returns text. `write_model` is as in `Saver`."""

    def __init__(
        self,
        context: WorkerContext,
        channel: TrainerChannel,
        trainer: Trainer,
        decode: Callable[..., str],
        write_model: WriteModel,
    ) -> None:
        config = self.config = context.config
        self.context, self.channel, self.trainer, self.decode = context, channel, trainer, decode
        self.is_rank_zero = channel.rank == 0
        self.saver = Saver(context, channel, trainer, write_model)
        self.progress = copy.deepcopy(context.start)
        self.row_indices: dict[Group, int] = {}  # of the groups in the replay buffer
        self.filtered_rewards: list[float] = []  # since the last group that was kept
        self.event_counts: Counter[str] = Counter()  # since the last step
        self.consecutive_drop_counts: Counter[str] = Counter()
        self.last_kept_index = -1  # the highest row index of a group that was not dropped
        self.nonfinite_step_count = 0  # consecutive
        self.no_gradient_step_count = 0  # in this launch
        self.weight_checks: dict[int, WeightCheck] = {}  # each engine's latest
        self.error: str | None = None  # the reason to save and stop
        self.last_state: dict[str, Any] = {}  # the trainer's live tensors, between two steps
        self.step_start_time = time.monotonic()
        self.step_start_idle_seconds = context.channel.idle_tracker.get_idle_seconds()
        self.bar = tqdm(
            initial=self.progress.step, total=config.steps, unit="step", disable=channel.rank > 0
        )
        if self.is_rank_zero:
            self.log = RunLog(context)
            self.evaluation_log = EvaluationLog(context, self.log)

    # ---- How a run ends ----

    def stop_after_saving(self, error: str) -> None:
        self.error = self.error or error
        self.context.channel.request_stop()

    def abort_run(self, error: str) -> None:
        """Exit without saving, so that the last checkpoint is kept."""
        self.bar.close()
        self.saver.remove_incomplete_files()
        sys.exit(escape_control_characters(f"error: {error}"))

    @contextlib.contextmanager
    def stop_on_error(self) -> Iterator[None]:
        """For code that only rank 0 runs. An exception there would leave the others waiting."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.stop_after_saving(str(error))
        except Exception:
            self.stop_after_saving(traceback.format_exc())

    def run_training(self, training_loop: Callable[[], None]) -> None:
        """Collective. Run the loop, and save however it ends, unless a guard calls `abort_run`."""
        with self.abort_on_write_error():
            self.saver.restore_exports()
        try:
            training_loop()
        except DiscardedStepError as error:
            self.trainer.version -= 1
            self.stop_after_saving(str(error))
        except Exception:  # such as running out of memory
            if self.context.world_size > 1:
                raise  # the other ranks are in another collective
            if self.context.node_count > 1 and is_connection_error():
                raise  # while publishing, when the weights are a step ahead of `progress`
            self.stop_after_saving(f"the trainer failed:\n{traceback.format_exc()}")
            if self.last_state and self.progress.step != self.saver.saved_step:
                with self.abort_on_write_error():  # FSDP's own state may be mid-step
                    self.saver.save_checkpoint(self.last_state, self.progress)
            return
        self.save_if_due(is_final=True)

    @contextlib.contextmanager
    def abort_on_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            time.sleep(0 if self.is_rank_zero else 30)  # rank 0's report ends every process
            self.abort_run(f"{error}. --resume continues from step {self.saver.saved_step}")

    def save_if_due(self, is_final: bool = False) -> None:
        """Collective."""
        if self.context.world_size == 1:
            self.last_state = self.trainer.get_state()
        with self.abort_on_write_error():
            self.saver.save_if_due(self.progress, is_final)

    def finish_run(self) -> None:
        """Wait for the evaluations of published versions. Exit with the error, if there was one."""
        self.channel.set_idle(True)
        if not self.is_rank_zero:
            return
        self.channel.wait_until(
            lambda: all(v > self.trainer.version for v in self.evaluation_log.pending_results),
            self.handle_message,
        )
        self.bar.close()
        self.saver.remove_incomplete_files()
        if self.no_gradient_step_count:
            step_count = self.progress.step - self.context.start.step
            self.log.warn(f"{self.no_gradient_step_count} of {step_count} steps had no gradient")
        self.log.finish(has_failed=bool(self.error))
        if self.error:
            self.abort_run(self.error)

    # ---- Messages ----

    def handle_message(self, message: GroupMessage | WeightCheck | RowResult) -> None:
        with self.stop_on_error():
            if isinstance(message, GroupMessage):
                row_index = self.context.start.get_row_index(message.group_index)
                self.handle_group(message.group, row_index)
            elif isinstance(message, WeightCheck):
                self.handle_weight_check(message)
            else:
                self.evaluation_log.handle_result(message)
                self.bar.desc = self.evaluation_log.describe_progress(message)

    def handle_group(self, group: Group, row_index: int) -> None:
        self.event_counts["timeouts"] += group.timeout_count
        drop_counts = self.consecutive_drop_counts
        self.filtered_rewards += group.filtered_rewards
        if not group.dropped:
            self.row_indices[group] = row_index
            # It carries the rewards of the groups that it replaces into its step's metrics.
            group.filtered_rewards, self.filtered_rewards = self.filtered_rewards, []
            self.last_kept_index = max(self.last_kept_index, row_index)
            drop_counts.clear()
            return
        self.event_counts[group.dropped] += 1
        # Rows that hang time out together, long after the rows around them were kept.
        drop_counts[group.dropped] += row_index > self.last_kept_index
        if group.error:
            self.log.log_failure(group.row, group.dropped, group.error, self.progress.step + 1)
        if self.error:
            return  # the row stays unfinished, so a resumed run generates it again
        self.progress.mark_finished(row_index)
        # A run that drops every group would use its GPUs indefinitely without a step.
        if drop_counts["failed"] >= self.config.max_failures:
            self.stop_after_saving(
                f"{drop_counts['failed']} groups in a row failed (--max-failures). "
                f"The last one:\n{group.error}"
            )
        elif drop_counts["invalid"] >= self.config.max_filtered:
            self.stop_after_saving(
                f"{drop_counts['invalid']} rows in a row have unusable tests (--max-filtered). "
                f"The last one, {get_row_name(group.row)}: {group.error}"
            )
        elif drop_counts["filtered"] >= self.config.max_filtered:
            self.stop_after_saving(
                f"{drop_counts['filtered']} groups in a row were dropped by --dynamic-filter or "
                "the workflow (--max-filtered): the task is too easy or too hard for the model"
            )

    def handle_weight_check(self, check: WeightCheck) -> None:
        if check.checksum != check.expected_checksum:
            self.abort_run(
                f"engine {check.engine_index} does not hold the trainer's weights after loading "
                f"version {check.version}: its checksum is {check.checksum}, and the trainer's is "
                f"{check.expected_checksum}"
            )
        self.weight_checks[check.engine_index] = check
        if check.engine_index == 0:
            self.evaluation_log.discard_older_versions(check.version)

    # ---- Steps ----

    def check_step(self, metrics: dict[str, Any]) -> None:
        """Stop if the engine's log-probs are wrong, or the gradient is repeatedly not finite."""
        if self.trainer.loss_error:
            raise DiscardedStepError(f"--loss failed:\n{self.trainer.loss_error}")
        if not self.is_rank_zero:
            return
        # The mean of few tokens is noisy, so it is computed as if 16 more tokens had no gap.
        fresh_token_count = metrics["fresh_tokens"]
        gap = (metrics["logp_gap"] or 0) * fresh_token_count / (fresh_token_count + 16)
        if not gap <= MAX_LOGP_GAP[self.config.dtype]:
            self.abort_run(
                f"logp_gap is {metrics['logp_gap']:.3g}. The engine and the trainer hold "
                "different models, or the workflow changed tokens after they were sampled"
            )
        is_finite = metrics["grad_norm"] is not None
        self.nonfinite_step_count = 0 if is_finite else self.nonfinite_step_count + 1
        if self.nonfinite_step_count >= MAX_NONFINITE_STEPS:
            self.stop_after_saving(
                f"the gradient was not finite for {MAX_NONFINITE_STEPS} steps in a row; "
                "none was applied"
            )

    def log_step(self, batch: list[Group], trainer_metrics: dict[str, Any]) -> None:
        """Collective."""
        samples = self.collect_samples(batch[: self.config.log_groups])
        if not self.is_rank_zero:
            return
        row_indices = [self.row_indices.pop(group) for group in batch]
        for row_index in row_indices:
            self.progress.mark_finished(row_index)
        self.progress.step += 1
        self.progress.seconds = self.log.get_seconds()
        with self.stop_on_error():
            self.log_metrics(batch, trainer_metrics)
            self.log_samples(samples, batch, row_indices)

    def log_metrics(self, batch: list[Group], trainer_metrics: dict[str, Any]) -> None:
        record = {"step": self.progress.step, "seconds": self.progress.seconds}
        record |= compute_batch_metrics(batch, version=self.progress.step - 1)
        if self.config.dynamic_filter:
            rewards = [sample.reward for group in batch for sample in summarize_group(group)]
            rewards += [reward for group in batch for reward in group.filtered_rewards]
            record["unfiltered_reward"] = statistics.fmean(rewards)
        record |= trainer_metrics | self.collect_system_metrics()
        self.log.log_metrics("metrics", record)
        if record["grad_norm"] == 0:
            self.no_gradient_step_count += 1
            if self.no_gradient_step_count in (1, 10, 100, 1000):
                self.log.warn(
                    f"step {record['step']} had no gradient ({self.no_gradient_step_count} such "
                    f"so far): {describe_missing_gradient(record)}"
                )
        postfix = {name: record[name] for name in ("reward", "length", "age_mean")}
        self.bar.set_postfix(postfix, refresh=False)
        self.bar.update()

    def collect_samples(self, groups: list[Group]) -> list[SampleRecord]:
        """Collective. Return the records of all samples of `groups`, on rank 0."""
        with self.stop_on_error():
            return self.describe_samples(groups) if self.is_rank_zero else []
        return []

    def describe_samples(self, groups: list[Group]) -> list[SampleRecord]:
        """Decode the samples that this rank holds. One of another rank has no prompt."""
        advantages, records = iter(self.trainer.sample_advantages), []
        for group_index, group in enumerate(groups):
            prompts = {tuple(sample.prompt) for sample in group.samples if sample.prompt}
            prompt_texts = {ids: self.decode(list(ids), is_prompt=True) for ids in prompts}
            for index, (sample, advantage) in enumerate(
                zip(group.samples, advantages, strict=False)
            ):
                if sample.prompt:
                    record = {
                        "prompt": prompt_texts[tuple(sample.prompt)],
                        "completion": self.decode(sample.tokens),
                        "reward": sample.reward,
                        "reward_parts": {k: v for k, v in sample.reward_parts.items() if k},
                        "advantage": advantage,
                        "versions": sorted(set(sample.versions) - {NOT_SAMPLED}),
                        "truncated": sample.truncated,
                    }
                    records.append((group_index, index, record | describe_tool_use(sample)))
        return records

    def log_samples(
        self, samples: list[SampleRecord], batch: list[Group], row_indices: list[int]
    ) -> None:
        time_origin, records = self.log.time_origin, []
        for group_index, _, record in samples:
            group = batch[group_index]
            span = [group.start_time - time_origin, group.end_time - time_origin]
            header = {"step": self.progress.step, "position": row_indices[group_index]}
            records.append(header | describe_row(group.row) | record | {"span": span})
        self.log.append("samples", records)

    def collect_system_metrics(self) -> dict[str, Any]:
        """Return the timings and counts since the previous call."""
        channel, checks = self.context.channel, self.weight_checks.values()
        now, idle_seconds = time.monotonic(), channel.idle_tracker.get_idle_seconds()
        idle_fractions = [
            (after - before) / (now - self.step_start_time)
            for before, after in zip(self.step_start_idle_seconds, idle_seconds, strict=True)
        ]
        self.step_start_time, self.step_start_idle_seconds = now, idle_seconds
        counts, self.event_counts = self.event_counts, Counter()
        has_all_checks = len(checks) == channel.engine_count
        return {
            "publish_seconds": self.channel.publish_seconds,
            "reload_seconds": sum(check.load_seconds for check in checks) / channel.engine_count,
            "check_seconds": max((check.check_seconds for check in checks), default=0.0),
            "checked_version": min(check.version for check in checks) if has_all_checks else -1,
            "rollout_idle": statistics.fmean(idle_fractions[: channel.engine_count]),
            "trainer_idle": idle_fractions[channel.engine_count],
            **{name: counts[name] for name in EVENT_NAMES},
        }


class DistributedMonitor(Monitor):
    """On several nodes, each rank decodes the logged samples that it trained on."""

    def collect_samples(self, groups: list[Group]) -> list[SampleRecord]:
        records, process_group = self.describe_samples(groups), self.channel.process_group
        if process_group:
            records = list(itertools.chain(*gather_json(records, process_group)))
        return sorted(records, key=lambda record: tuple(record[:2]))
