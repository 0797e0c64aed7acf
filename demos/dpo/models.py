"""Load a policy or a classifier for training, with the function that scores pairs by it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForSequenceClassification
from transformers.modeling_layers import GenericForSequenceClassification

import dpo
from dpo import Pair
from packing import PackedForward, TokenSequence, get_max_length
from runtime import cpu_kernels, lora, models, reward_model
from runtime.lora_flags import LoraFlags
from runtime.model_paths import choose_paths
from runtime.model_probe import Probe
from trainer import PaddedForward, PPOConfig, apply_fsdp

FULL_TRAINING = LoraFlags()


def use_autocast(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def compute_packed_logps(network: Any, device: str, pairs: list[Pair]) -> Tensor:
    """A Scorer with no padding, each prompt computed once, and logits for completions only."""
    sequences = []
    for pair in pairs:
        for ids in (pair.chosen, pair.rejected):
            indices = torch.arange(pair.prompt_length - 1, len(ids) - 1)
            sequences.append(TokenSequence(ids[:-1], indices, torch.tensor(ids)[indices + 1]))
    with use_autocast(device):
        logps = network.forward_sequences(sequences).split([len(s.target_ids) for s in sequences])
    return torch.stack([completion_logps.sum() for completion_logps in logps]).view(-1, 2)


def prepare_network(network: nn.Module, device: str) -> nn.Module:
    if cpu_kernels.supports_onednn(device, torch.float32):
        cpu_kernels.patch_for_training(network)
    apply_fsdp(network, PPOConfig(activation_checkpointing=device == "cuda"), "cpu")
    for weight in network.parameters():
        if device == "cuda" and not weight.requires_grad:  # an adapter's base, in the compute dtype
            weight.data = weight.data.bfloat16()
    return network.to(device)


def load_policy(name: str, device: str, flags: LoraFlags = FULL_TRAINING) -> tuple[Any, dpo.Scorer]:
    paths = choose_paths(models.build_meta_model(models.load_config(name)), samples=False)
    model, is_cuda = models.load_model(name, torch.float32, paths.attention), device == "cuda"
    if flags.lora_rank:
        lora.add_adapter(model, flags, torch.initial_seed())
    if paths.packing_mismatch:
        print(f"{name} {paths.describe(trains=True, samples=False)}")
        network = prepare_network(PaddedForward(model), device)
    else:
        packed = PackedForward(model, compile=is_cuda, save_memory=is_cuda, verify=False)
        network = prepare_network(packed, device)
    return model, functools.partial(compute_packed_logps, network, device)


class PackedClassifier(PackedForward):
    """`reward_model.compute_scores` for a decoder, without padding or repeated prompts."""

    def compute_scores(self, id_lists: list[list[int]]) -> Tensor:
        sequences, pad_token_id = [], self.model.config.pad_token_id
        for ids in id_lists:  # transformers pools the last token that is not padding
            index = next((i for i in reversed(range(len(ids))) if ids[i] != pad_token_id), 0)
            sequences.append(TokenSequence(ids, torch.tensor([index]), torch.tensor([0])))
        return self.forward_sequences(sequences)

    def apply_head(self, states: Tensor, target_ids: Tensor) -> Tensor:
        return self.model.score(states)[:, 0].float()


def supports_packing(classifier: Any, tokenizer: Any) -> bool:
    """Whether it has transformers' standard head, on a decoder that passes the policy's probe."""
    config = classifier.config
    return (
        isinstance(classifier, GenericForSequenceClassification)
        and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        and config.get_text_config() is config
        and reward_model.get_max_input_length(config, tokenizer) <= get_max_length(config)
        and not Probe(models.build_meta_model(config)).find_packing_mismatch()
    )


def load_classifier(
    name: str, tokenizer: Any, device: str, flags: LoraFlags = FULL_TRAINING
) -> tuple[Any, dpo.Scorer]:
    """Any model that transformers can put a classification head on, with one output."""
    model = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, ignore_mismatched_sizes=True, dtype=torch.float32
    )
    models.enable_softcap(model).config.use_cache = False
    if model.config.pad_token_id is None:  # so that other libraries can batch it too
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id
    packed = PackedClassifier(model, verify=False) if supports_packing(model, tokenizer) else None
    compute_scores = (
        packed.compute_scores if packed else functools.partial(reward_model.compute_scores, model)
    )
    if flags.lora_rank:
        lora.add_adapter(model, flags, torch.initial_seed())
    prepare_network(packed or model, device)

    def compute_rewards(pairs: list[Pair]) -> Tensor:
        with use_autocast(device):
            sequences = [ids for pair in pairs for ids in (pair.chosen, pair.rejected)]
            return compute_scores(sequences).view(-1, 2)

    return model, compute_rewards
