"""The probe, and the choice that it leads to. Most models here have no weights."""

import pytest
import torch
from model_fixtures import EXTENDED_TYPES, make_model, make_ppo_config, save_model
from transformers import AutoConfig

import packing
from rollout import TransformersEngine
from runtime import models, torch_engine
from runtime.critic import Critic
from runtime.model_paths import ModelPaths, choose_paths
from runtime.model_probe import Probe
from runtime.offline_generation import Generator
from runtime.torch_engine import TorchEngine

SMALL_HEADS = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def build_meta_model(model_type, **settings):
    """With transformers' default settings, which are those of a published model."""
    if model_type.startswith("gemma"):
        settings["head_dim"] = 16
    config = AutoConfig.for_model(model_type, dtype="bfloat16", **SMALL_HEADS | settings)
    return models.build_meta_model(config)


@pytest.mark.parametrize("model_type", EXTENDED_TYPES)
def test_fast_paths_are_chosen_without_changing_random_state(model_type):
    model, state = build_meta_model(model_type), torch.get_rng_state()
    assert choose_paths(model) == ModelPaths()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text"])
def test_slow_paths_are_chosen_for_hybrid(model_type):
    paths = choose_paths(make_model(model_type))
    assert paths.packing_mismatch.startswith("is off by") and paths.sampler_mismatch
    assert paths.describe(True, True).count("own forward pass") == 2


@pytest.mark.parametrize("argument", ["softcap", "sliding_window"])
def test_probe_detects_attention_that_ignores(argument, monkeypatch):
    dispatch = packing.dispatch_attention

    def dispatch_without_argument(*inputs, **kw):
        return dispatch(*inputs, **kw | {argument: None})

    monkeypatch.setattr(packing, "dispatch_attention", dispatch_without_argument)
    paths = choose_paths(build_meta_model("gemma2"))  # a cap of 50, and a window of 4,096
    assert "is off by" in paths.packing_mismatch and "is off by" in paths.sampler_mismatch
    assert paths.attention == "eager"  # SDPA ignores the cap too


@pytest.mark.parametrize(
    "model_type, settings", [("gemma2", {}), ("granite", {"logits_scaling": 1.01})]
)
def test_probe_detects_head_without_soft_cap_or_scale(model_type, settings, monkeypatch):
    def get_default(config, name, default):
        return default if "logit" in name else getattr(config, name, default)

    for module in (packing, torch_engine):
        monkeypatch.setattr(module, "getattr", get_default, raising=False)
    paths = choose_paths(build_meta_model(model_type, **settings))
    assert "is off by" in paths.packing_mismatch and "is off by" in paths.sampler_mismatch


def test_window_that_packing_cannot_apply_matters_only_within_context():
    model = build_meta_model("phimoe", sliding_window=4096, num_hidden_layers=2)
    assert not Probe(model, context=4096).find_packing_mismatch()
    assert Probe(model, context=4097).find_packing_mismatch()


def test_miniature_has_layers_up_to_the_last_new_kind():
    layer_types = ["full_attention"] * 5 + ["conv"] + ["full_attention"] * 4
    probe = Probe(build_meta_model("lfm2", num_hidden_layers=10, layer_types=layer_types))
    assert len(probe.miniature.model.layers) == 6 and probe.find_packing_mismatch()


def test_model_that_is_not_causal_is_rejected():
    with pytest.raises(ValueError, match="is not a causal LM"):
        choose_paths(build_meta_model("bert"))


def test_direct_callers_are_refused_and_generator_falls_back(tmp_path, capsys):
    model = make_model("lfm2")
    name = save_model(model, tmp_path)
    with pytest.raises(ValueError, match="use rollout.TransformersEngine"):
        TorchEngine(name)
    with pytest.raises(ValueError, match="a critic needs packing"):
        Critic(model, make_ppo_config())
    generator = Generator(name)
    assert isinstance(generator.engine, TransformersEngine)
    assert "samples on the model's own forward pass" in capsys.readouterr().out
    assert generator.list_random_generators() == [generator.engine.generator]
