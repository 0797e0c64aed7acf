import copy
import functools
import random

import pytest
import torch
from model_fixtures import (
    EOS,
    EXTENDED_TYPES,
    HYBRID_TYPES,
    MODEL_TYPES,
    PLAIN_TYPES,
    compute_reference_logps,
    make_eager_model,
    make_groups,
    make_model,
    make_sample,
    needs_gpu,
)
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AutoConfig

import packing
from packing import FLEX_BLOCK, PackedForward, pack_sequences
from runtime import cpu_kernels
from runtime.entropy import EntropyForward
from trainer import Example, PaddedForward

# ---- Packed rows and their attention masks ----


def test_positions_restart_and_sequences_without_common_prefix_are_separate():
    row = pack_sequences([[1, 2, 3], [4, 5]])
    assert row.position_ids.tolist() == [0, 1, 2, 0, 1]
    assert row.ends.tolist() == [3, 3, 3, 5, 5]


@pytest.mark.parametrize("seed", range(30))
def test_each_token_attends_to_exactly_its_prefix(seed):
    rng = random.Random(seed)
    # Two token ids give shared prefixes, duplicates, and sequences that are prefixes of others.
    sequences = [rng.choices([5, 6], k=rng.randint(1, 7)) for _ in range(rng.randint(1, 9))]
    row = pack_sequences(sequences, length_multiple=4)
    slots = torch.arange(len(row.input_ids))
    mask = packing.compute_attention_mask(row.ends, slots[:, None], slots[None, :])
    prefixes = {tuple(s[: i + 1]) for s in sequences for i in range(len(s))}
    assert len(slots) == len(prefixes) + -len(prefixes) % 4
    for sequence, sequence_slots in zip(sequences, row.slots, strict=True):
        for i, slot in enumerate(sequence_slots):
            assert row.input_ids[mask[slot]].tolist() == sequence[: i + 1]
            assert row.position_ids[slot] == i


@pytest.mark.parametrize("seed", range(10))
def test_block_mask_matches_create_block_mask(seed):
    rng = random.Random(seed)
    prompts = [[1] * 200 + rng.choices(range(99), k=rng.randint(1, 300)) for _ in range(2)]
    sequences = [p + rng.choices(range(99), k=rng.randint(1, 400)) for p in prompts * 2]
    ends = pack_sequences(sequences, FLEX_BLOCK).ends
    actual = packing.build_block_mask(ends)
    expected = create_block_mask(actual.mask_mod, None, None, len(ends), len(ends), "cpu")
    assert expected.full_kv_num_blocks.any()
    torch.testing.assert_close(actual.as_tuple()[:10], expected.as_tuple()[:10], atol=0, rtol=0)


# ---- Running a model on a packed row ----


@pytest.mark.parametrize("model_type", PLAIN_TYPES)
def test_packed_logits_match_separate_sequences(model_type):
    reference = make_model(model_type)
    model = copy.deepcopy(reference)
    packing.enable_packed_attention(model)
    sequences = [[4, 9, 2, 7], [4, 9, 8], [7, 2], [4, 9, 2, 7, 30]]
    row = pack_sequences(sequences)
    attend = packing.build_chunked_attention(row.ends, row.position_ids, chunk_size=3)
    states = packing.compute_hidden_states(model, row.input_ids, row.position_ids, attend, 5)
    logits = model.get_output_embeddings()(states)
    for sequence, slots in zip(sequences, row.slots, strict=True):
        expected = reference(torch.tensor([sequence])).logits[0]
        torch.testing.assert_close(logits[slots], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_packed_forward_preserves_padded_forward_pass_and_generate(model_type):
    model = make_model(model_type)
    input_ids = torch.tensor([[4, 9, 8, 7, 30], [EOS, EOS, EOS, 7, 5]])
    attention_mask = input_ids != EOS  # padded on the left, where a causal mask is not enough
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask.long()}

    def compute_outputs():
        generated = model.generate(
            **inputs, max_new_tokens=4, do_sample=False, pad_token_id=EOS,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return model(**inputs).logits[attention_mask], generated.sequences, generated.logits

    expected = compute_outputs()
    PackedForward(model).forward_sequences([Example.from_sample(make_sample([4], [9, 8]), 0)])
    torch.testing.assert_close(compute_outputs(), expected, atol=1e-6, rtol=0)


def make_examples(model, max_length=12):
    groups = make_groups(model, max_length=max_length)[:2]
    return [Example.from_sample(sample, 0) for group in groups for sample in group]


@pytest.mark.parametrize("model_type", [*EXTENDED_TYPES, "mixtral"])
def test_logps_entropies_and_gradient_match_eager_forward_pass(model_type):
    reference = make_eager_model(model_type)
    examples, results = make_examples(reference), []
    networks = [cls(copy.deepcopy(reference), 0.7) for cls in (PaddedForward, EntropyForward)]
    if cpu_kernels.supports_onednn("cpu", torch.float32):
        cpu_kernels.patch_for_training(networks[1])
    for network in networks:
        with_entropy = network.forward_sequences(examples, with_entropy=True)
        logps = network.forward_sequences(examples)
        (logps.mean() + with_entropy.mean()).backward()
        results.append([logps, with_entropy, *(p.grad for p in network.parameters())])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", HYBRID_TYPES)
def test_packed_forward_rejects_model_with_state_outside_attention(model_type):
    with pytest.raises(ValueError, match="packing (changes this model's|cannot replace)"):
        PackedForward(make_model(model_type))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_forward_rejects_unknown_logit_scale(dtype):
    assert PackedForward(make_model("cohere", logit_scale=1.0).to(dtype)).model.dtype == dtype
    with pytest.raises(ValueError, match="packing changes this model's log-probs"):
        PackedForward(make_model("cohere", logit_scale=0.99).to(dtype))


def test_packed_forward_rejects_only_sequences_longer_than_a_window_that_it_cannot_apply():
    # This type has its window only in the mask, which packing replaces.
    model = make_model("phimoe", sliding_window=8, num_local_experts=2)
    sample = make_sample([4, 9], list(range(10, 17)))  # 8 input tokens, and the last target
    expected, network = compute_reference_logps(model, sample, 1.0), PackedForward(model)
    actual = network.forward_sequences([Example.from_sample(sample, 0)])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    sample.append(17, -1.0, 0)
    with pytest.raises(ValueError, match="exceeds a window"):
        network.forward_sequences([Example.from_sample(sample, 0)])


@pytest.mark.parametrize("length", [8, 9, 200])
def test_sliding_window_applies_from_the_first_token_beyond_it(length):
    model = make_model("mistral", sliding_window=8)
    sample = make_sample([4], [3 + i % 100 for i in range(length)])
    expected = compute_reference_logps(model, sample, 1.0)
    actual = PackedForward(model).forward_sequences([Example.from_sample(sample, 0)])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_packed_forward_rejects_sequence_longer_than_position_count():
    network = PackedForward(make_model(max_position_embeddings=8))
    with pytest.raises(ValueError, match="9 tokens.* up to 8"):
        network.forward_sequences([Example.from_sample(make_sample([4], [5] * 9), 0)])


def test_max_length_is_position_count_and_not_sliding_window():
    assert packing.get_max_length(AutoConfig.for_model("gpt2", n_positions=99)) == 99
    assert packing.get_max_length(AutoConfig.for_model("mistral", sliding_window=64)) == 131072
    assert packing.get_max_length(AutoConfig.for_model("gemma3")) == 131072  # in its text_config
    assert packing.get_max_length(AutoConfig.for_model("mamba")) > 10**9


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type, settings, graph_count",
    [
        ("llama", {}, 1),
        ("mistral", {"sliding_window": 1000}, 1),
        ("mistral", {"sliding_window": 150}, 1),
        ("gemma2", {"sliding_window": 150}, 2),  # one for each kind of block
    ],
)
def test_all_blocks_and_row_lengths_share_one_compiled_graph(
    model_type, settings, graph_count, monkeypatch
):
    torch._dynamo.reset()
    compiled, eager = (make_model(model_type, num_hidden_layers=4, **settings) for _ in range(2))
    graphs = []
    options = {"fullgraph": True, "backend": lambda graph, inputs: graphs.append(graph) or graph}
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, **options))
    # Bypass functools.cache, so that no other test shares functions compiled with this backend.
    compile_function = functools.cache(packing.compile_function.__wrapped__)
    monkeypatch.setattr(packing, "compile_function", compile_function)
    PackedForward(compiled, compile=True)
    packing.enable_packed_attention(eager)
    for length in (300, 700):
        row = pack_sequences([[3 + i % 97 for i in range(length)], [3, 4, 6, 7]], FLEX_BLOCK)
        inputs = row.input_ids, row.position_ids
        with torch.no_grad():  # FlexAttention has no backward pass on a CPU
            flex_attention = packing.build_flex_attention(row.ends, row.position_ids)
            actual = packing.compute_hidden_states(compiled, *inputs, flex_attention, length)
            chunked_attention = packing.build_chunked_attention(row.ends, row.position_ids)
            expected = packing.compute_hidden_states(eager, *inputs, chunked_attention, length)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert len(graphs) == graph_count
    # A float graph input becomes a float64 CPU tensor, which needs a C++ kernel even on a GPU.
    nodes = [node for graph in graphs for node in graph.graph.find_nodes(op="placeholder")]
    inputs = [node.meta["example_value"] for node in nodes]
    assert torch.float64 not in {getattr(value, "dtype", None) for value in inputs}


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("model_type", EXTENDED_TYPES)
def test_gpu_logps_and_gradient_match_eager_forward_pass(model_type, compile):
    torch._dynamo.reset()
    reference = make_eager_model(model_type)
    examples, results = make_examples(reference, max_length=300), []
    packed = EntropyForward(copy.deepcopy(reference).cuda(), 0.7, compile)
    for network in (PaddedForward(reference, 0.7), packed):
        outputs = network.forward_sequences(examples, with_entropy=True)
        outputs.mean().backward()
        results.append([outputs, *(p.grad for p in network.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=0, check_device=False)


# ---- The output head ----


def test_temperature_applies_before_softmax():
    states, target_ids = torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([0])
    logp = packing.compute_per_token_logps(states, torch.eye(3), target_ids, 0.5)
    assert logp.item() == pytest.approx(-0.14293, abs=1e-5)


@pytest.mark.parametrize("head", [packing.compute_per_token_logps, cpu_kernels.TokenLogps.apply])
def test_chunked_logps_match_dense_logps_and_save_one_chunk_of_logits(head):
    torch.manual_seed(0)
    weight = torch.nn.Linear(16, 8000).weight
    states, target_ids = torch.randn(5000, 16, requires_grad=True), torch.randint(8000, (5000,))
    saved_row_counts = []

    def record_saved_tensor(tensor):
        if tensor.shape[-1:] == (8000,) and tensor.shape != weight.T.shape:
            saved_row_counts.append(len(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        chunked = packing.apply_in_chunks(head, states, weight, target_ids, 0.7)
    # One chunk's logits, and its target mask.
    assert 0 < sum(saved_row_counts) <= 2 * packing.HEAD_CHUNK_TOKENS
    dense = (states @ weight.T / 0.7).log_softmax(-1)[range(5000), target_ids]
    results = [[x, *torch.autograd.grad(x.mean(), [states, weight])] for x in (chunked, dense)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
