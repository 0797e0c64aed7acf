"""When the trainer saves a checkpoint and exports its model, and what it does on a full disk."""

import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from channel import TrainerChannel
from runtime import checkpoint, inputs, lora, models, storage
from runtime.checkpoint import Progress
from runtime.evaluation_log import get_candidate_directory
from runtime.worker_context import WorkerContext
from trainer import Trainer, gather_full_tensor

WriteModel = Callable[[dict[str, Any], Path], None]  # (weights, directory)


class Saver:
    """Its methods are collective, and raise OSError if the disk stays full for --disk-timeout."""

    def __init__(
        self,
        context: WorkerContext,
        channel: TrainerChannel,
        trainer: Trainer,
        write_model: WriteModel,
    ) -> None:
        self.context, self.config, self.channel = context, context.config, channel
        self.trainer, self.write_model = trainer, write_model
        self.is_rank_zero, self.directory = channel.rank == 0, self.config.output_directory
        self.policy_directory = self.directory / ("adapter" if self.config.lora_rank else "model")
        self.saved_step, self.save_time = context.start.step, time.monotonic()

    def is_checkpoint_due(self, is_final: bool) -> bool:
        config, step = self.config, self.trainer.version
        is_due_by_step = bool(config.save_every) and step % config.save_every == 0
        is_due_by_time = time.monotonic() - self.save_time >= config.save_minutes * 60
        return step != self.saved_step and (is_final or is_due_by_step or is_due_by_time)

    def save_if_due(self, progress: Progress, is_final: bool = False) -> None:
        """Save a checkpoint and export its policy, or a candidate for best/, if one is due."""
        if not is_final:
            self.export_candidate_if_due()
        if self.channel.broadcast_object(self.is_checkpoint_due(is_final)):  # by rank 0's clock
            self.save_checkpoint(self.trainer.get_state(), progress)
            self.export_policy(self.policy_directory)
            self.save_time = time.monotonic()

    def save_checkpoint(self, state: dict[str, Any], progress: Progress) -> None:
        write_shards = checkpoint.write_shards
        if self.context.node_count > 1:
            from runtime.node_checkpoint import write_shards
        write = functools.partial(write_shards, self.directory, state)
        timeout, broadcast = self.config.disk_timeout, self.channel.broadcast_object
        storage.retry_write(write, self.directory, timeout, broadcast)
        if self.is_rank_zero:
            for log_path in self.directory.glob("*.jsonl"):  # before the checkpoint that covers it
                storage.sync_to_disk(log_path)
            keep = self.config.keep_checkpoints
            self.retry_write(lambda: checkpoint.commit_checkpoint(self.directory, progress, keep))
        self.saved_step = progress.step

    def restore_exports(self) -> None:
        """A crash may have occurred between the resumed checkpoint and its exports."""
        if self.trainer.version:
            self.export_policy(self.policy_directory)
            self.export_candidate_if_due()

    def export_candidate_if_due(self) -> None:
        version = self.trainer.version
        if self.config.eval_every and self.context.selection:
            if version in self.context.eval_versions:
                self.export_policy(get_candidate_directory(self.directory, version))

    def export_policy(self, target: Path) -> None:
        """Write the model in the compute dtype, or only its adapter, in float32."""
        tensors, write_weights = self.trainer.weights(), self.write_model
        if self.config.lora_rank:
            shards = lora.get_adapter_weights(self.trainer.model).items()
            tensors = ((name, gather_full_tensor(shard.detach())) for name, shard in shards)
            write_weights = self.write_adapter
        weights = {name: tensor.cpu() for name, tensor in tensors if self.is_rank_zero}
        write = functools.partial(write_weights, weights)
        if self.is_rank_zero:
            self.retry_write(lambda: storage.write_directory(target, write))

    def write_adapter(self, weights: dict[str, Any], directory: Path) -> None:
        base = inputs.describe_base_model(self.config)
        lora.export_adapter(self.trainer.model, weights, base, directory)
        models.load_tokenizer(self.context.model_directory).save_pretrained(directory)

    def retry_write(self, write: Callable[[], None]) -> None:
        storage.retry_write(write, self.directory, self.config.disk_timeout)

    def remove_incomplete_files(self) -> None:
        if self.is_rank_zero:
            shutil.rmtree(checkpoint.get_temporary_directory(self.directory), ignore_errors=True)
