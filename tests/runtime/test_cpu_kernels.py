import model_fixtures
import pytest
import torch

import packing
from runtime import cpu_kernels

needs_onednn = pytest.mark.skipif(
    not cpu_kernels.supports_onednn("cpu", torch.float32), reason="needs an x86 processor"
)


@pytest.fixture(params=["AVX2", "AVX512"])
def cpu_capability(request, monkeypatch):
    """Each value selects different kernels, all of which run on both kinds of CPU."""
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: request.param)
    monkeypatch.setattr(cpu_kernels, "SMALL_WEIGHT_ELEMENTS", 0)  # or these sizes would use MKL


@needs_onednn
@pytest.mark.parametrize("shape", [(1, 1, 24), (5, 24), (1, 137, 24)])
@pytest.mark.parametrize(
    "make_layer", [lambda: torch.nn.Linear(24, 140), lambda: cpu_kernels.Conv1D(140, 24)]
)
def test_patched_linear_layers_match_torch(make_layer, shape, cpu_capability):
    torch.manual_seed(0)
    layer, x = make_layer(), torch.randn(shape, requires_grad=True)

    def compute_output_and_gradients():
        y = layer(x)
        return [y, *torch.autograd.grad(y.sin().sum(), [x, layer.weight, layer.bias])]

    expected = compute_output_and_gradients()
    cpu_kernels.patch_linear_layers(layer)
    torch.testing.assert_close(compute_output_and_gradients(), expected, atol=1e-4, rtol=1e-5)


@needs_onednn
@pytest.mark.parametrize("row_count", [1, 200])
def test_output_heads_match_float64_log_softmax(row_count, cpu_capability):
    torch.manual_seed(0)
    inputs = [torch.randn(count, 24, requires_grad=True) for count in (row_count, 300)]
    targets, scales = torch.randint(300, (row_count,)), torch.randn(row_count)

    def append_gradients(logps):
        return [logps.float(), *torch.autograd.grad((logps * scales).sum(), inputs)]

    logits = inputs[0].double() @ inputs[1].double().T / 0.1  # beyond the range of float32's exp
    expected = append_gradients(logits.log_softmax(1)[range(row_count), targets])
    for head in (cpu_kernels.TokenLogps.apply, packing.compute_per_token_logps):
        actual = append_gradients(head(*inputs, targets, 0.1))
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=1e-4)


@needs_onednn
@pytest.mark.parametrize("model_type", model_fixtures.MODEL_TYPES)
def test_patched_mlp_saves_fewer_activations_with_same_gradient(model_type):
    model, ids = model_fixtures.make_model(model_type), torch.arange(100)[None]

    def compute_gradient_and_saved_bytes():
        storages = {}

        def record_saved_tensor(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
            loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss, list(model.parameters())), sum(storages.values())

    expected, baseline_bytes = compute_gradient_and_saved_bytes()
    cpu_kernels.patch_gated_mlps(model)
    actual, saved_bytes = compute_gradient_and_saved_bytes()
    torch.testing.assert_close(actual, expected)
    is_gated = model_type not in ("phi3", "gpt2", "gpt_neox", "qwen3_moe")
    # In each of 2 blocks, 2 float32 tensors of shape (100, 128) are no longer saved.
    assert baseline_bytes - saved_bytes == is_gated * 2 * 2 * 100 * 128 * 4


def test_thread_count_follows_busy_worker_count():
    model, busy_count, thread_count = model_fixtures.make_model(), 4, torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        cpu_kernels.share_cores([model], lambda: busy_count)
        loss = model(torch.tensor([[5, 6]])).logits.sum()
        assert torch.get_num_threads() == 2
        busy_count = 1
        loss.backward()
        assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(thread_count)
