import dataclasses
import typing

import pytest
import torch
from model_fixtures import (
    CRITIC_SETTINGS,
    assert_tensors_close,
    gather_all_weights,
    make_groups,
    make_job_config,
    make_model,
    save_model,
    use_single_rank_group,
)

from packing import PackedForward
from runtime import cpu_kernels
from runtime.config import Config
from runtime.trainer_setup import build_trainer, list_networks, run_trial_micro_batch
from trainer import PPOConfig


def test_job_config_has_every_ppo_config_field_with_same_type_and_default():
    def describe_fields(cls):
        types = typing.get_type_hints(cls)
        return {field.name: (types[field.name], field.default) for field in dataclasses.fields(cls)}

    expected, job_fields = describe_fields(PPOConfig), describe_fields(Config)
    assert {name: job_fields.get(name) for name in expected} == expected


def test_default_config_loads_neither_critic_nor_reference(tiny_model):
    trainer = build_trainer(tiny_model, Config())
    assert list_networks(trainer) == [trainer.actor]
    assert trainer.critic is None and not trainer.reference


@pytest.mark.skipif(not cpu_kernels.supports_onednn("cpu", torch.float32), reason="needs x86")
def test_every_network_uses_packing_and_cpu_kernels(tiny_model):
    networks = list_networks(build_trainer(tiny_model, make_job_config(**CRITIC_SETTINGS)))
    assert len(networks) == 2
    for network in networks:
        assert isinstance(network, PackedForward)
        assert network.logp_function == cpu_kernels.TokenLogps.apply


@use_single_rank_group()
def test_trial_micro_batch_does_not_affect_next_step(tiny_model):
    config = make_job_config(**CRITIC_SETTINGS, dtype="bfloat16")
    baseline, trainer = build_trainer(tiny_model, config), build_trainer(tiny_model, config)
    run_trial_micro_batch(trainer, 100, max_length=30)
    groups = make_groups(make_model())
    baseline.step(groups)
    trainer.step(groups)
    for weights in zip(gather_all_weights(trainer), gather_all_weights(baseline), strict=True):
        assert_tensors_close(*weights, tolerance=0)


def test_trial_micro_batch_stays_within_max_position_embeddings(tmp_path):
    trainer, lengths = build_trainer(save_model(make_model("gpt2"), tmp_path), Config()), []
    trainer.actor.register_forward_pre_hook(lambda _, inputs: lengths.append(len(inputs[0])))
    run_trial_micro_batch(trainer, 2000, max_length=1024)
    assert len(lengths) == 2 and min(lengths) > 1990
