import json

import model_fixtures
import pytest
import torch
from model_fixtures import MODEL_TYPES, TEMPLATE, TOKENIZER, make_model, save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from channel import SharedMemoryTransport
from rollout import decode_completion
from runtime import models


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("is_tied", [True, False])
def test_model_saved_from_shared_weights_loads_identically(model_type, is_tied, tmp_path):
    name = save_model(make_model(model_type, tie_word_embeddings=is_tied), tmp_path / "base")
    trained = make_model(model_type, seed=1, tie_word_embeddings=is_tied)
    template = models.build_meta_model(models.load_config(name)).state_dict(keep_vars=True)
    transport = SharedMemoryTransport(template, torch.float32, engine_count=1, queue_bytes=1)
    assert len(transport.flat_weights) == trained.num_parameters()
    transport.write_weights(trained.state_dict().items(), version=1)
    with transport.read_weights(engine_index=0) as update:
        models.save_model(name, update.tensors, TOKENIZER, tmp_path / "out")

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)
    head, embedding = loaded.get_output_embeddings(), loaded.get_input_embeddings()
    assert (head.weight is embedding.weight) == is_tied
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_saved_model_keeps_stop_tokens_and_records_dtype_of_its_weights(tmp_path):
    model = make_model().bfloat16()
    name = save_model(model, tmp_path / "base")
    settings = {"eos_token_id": [2, 9], "top_k": 1}  # published models set top_k without do_sample
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps(settings))
    models.save_model(name, model.float().state_dict(), TOKENIZER, tmp_path / "out")
    assert models.load_stop_tokens(str(tmp_path / "out"), TOKENIZER) == {2, 9}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32


@pytest.mark.parametrize(
    "model_type, settings, message",
    [
        ("t5", {}, "type t5, which is not a causal LM"),
        ("bart", {}, "type bart, which is not a causal LM"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_validate_model_rejects_unsupported_model(model_type, settings, message):
    with pytest.raises(ValueError, match=message):
        models.validate_model(AutoConfig.for_model(model_type, **settings))


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_language_model_is_extracted_from_multimodal_checkpoint(model_type, is_tied, tmp_path):
    model = make_model(model_type, tie_word_embeddings=is_tied)
    name = model_fixtures.save_multimodal_model(model, tmp_path / "wrapper")
    assert models.load_config(name).model_type == model_type
    models.save_language_model(name, tmp_path / "text")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_multimodal_checkpoint_with_unknown_weight_names_is_rejected(tmp_path, monkeypatch):
    name = model_fixtures.save_multimodal_model(make_model("gemma3_text"), tmp_path)
    monkeypatch.setattr(models, "TEXT_WEIGHT_NAMES", {})
    with pytest.raises(ValueError, match="lacks the weight"):
        models.load_model(name, "auto")


def test_template_adds_a_stop_token_and_other_special_tokens_are_decoded(tiny_model):
    template = "{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}"
    tokenizer = model_fixtures.make_tokenizer(template)
    tokenizer.add_tokens(["<think>", "<|end|>"], special_tokens=True)
    think, letter, end = tokenizer.convert_tokens_to_ids(["<think>", "a", "<|end|>"])
    stop_tokens = models.load_stop_tokens(tiny_model, tokenizer)
    assert stop_tokens == {model_fixtures.EOS, end}
    assert decode_completion(tokenizer, stop_tokens, [think, letter, end]) == "<think>a"
