"""Faster kernels and thread allocation for the CPU. They change no result, and never run on a GPU.

PyTorch dispatches fp32 matmuls to MKL, which uses no AVX-512 on AMD cores and so runs at half speed
on recent ones. oneDNN also ships with PyTorch, and uses the widest instructions on any x86 core.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packing import PackedForward
from runtime.models import list_blocks

LINEAR_TYPES = (nn.Linear, Conv1D)  # GPT-2's Conv1D is a linear layer with a transposed weight
GATED_MLP_FAMILIES = "Llama Qwen2 Qwen3 Mistral SmolLM3 Olmo2 Olmo3 Gemma Gemma2 Gemma3 Granite"
GATED_MLP_NAMES = [f"{name}MLP" for name in GATED_MLP_FAMILIES.split()]
SMALL_BATCH_ROWS = 128
SMALL_WEIGHT_ELEMENTS = 2**18


def supports_onednn(device: str, dtype: torch.dtype) -> bool:
    has_avx = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device == "cpu" and dtype == torch.float32 and has_avx


def multiply_with_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def multiply_matrices(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for matrices, by the kernel that is fastest for their shapes."""
    is_batch_small = len(x) <= SMALL_BATCH_ROWS
    is_weight_small = weight.numel() <= SMALL_WEIGHT_ELEMENTS
    if is_batch_small and is_weight_small:  # oneDNN takes longer to build a kernel for each shape
        return x @ weight.T
    if is_batch_small and weight.is_contiguous():
        # A kernel repacks its second operand, which a small batch cannot amortize for the weight.
        return multiply_with_onednn(weight, x.contiguous()).T.contiguous()
    # With AVX2, oneDNN is slower than MKL for the transposed operands of a backward pass.
    is_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if is_avx512 or (weight.is_contiguous() and not is_weight_small):
        return multiply_with_onednn(x, weight)
    return x @ weight.T


class MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiply_matrices(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        weight_grad = multiply_matrices(grad.T, x.T) if weight.requires_grad else None
        return multiply_matrices(grad, weight.T), weight_grad


class GatedProduct(torch.autograd.Function):
    """(activation(gate) * up) @ weight.T. Recomputing the elementwise part in the backward pass
    costs little, and saves a quarter of a block's activation memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: Any) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return multiply_matrices(activation(gate) * up, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        *inputs, weight = ctx.saved_tensors
        gate, up = (tensor.detach().requires_grad_() for tensor in inputs)
        with torch.enable_grad():
            hidden = ctx.activation(gate) * up
        grad = grad.contiguous()
        input_grads = torch.autograd.grad(hidden, (gate, up), multiply_matrices(grad, weight.T))
        weight_grad = multiply_matrices(grad.T, hidden.T) if weight.requires_grad else None
        return *input_grads, weight_grad, None


class TokenLogps(torch.autograd.Function):
    """`packing.compute_per_token_logps`, in one (T, V) buffer, not five. It has no soft cap."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, targets: Tensor, temperature: float,
        cap: None = None,
    ) -> Tensor:  # fmt: skip
        indices = torch.arange(len(targets))
        logits = multiply_matrices(hidden_states / temperature, weight)  # (T, V)
        target_logits = logits.sub_(logits.amax(1, keepdim=True))[indices, targets]
        exp_sums = logits.exp_().sum(1)
        logits[indices, targets] -= exp_sums  # now exp_sums * (softmax - one-hot)
        ctx.save_for_backward(hidden_states, weight, logits, -1 / (exp_sums * temperature))
        return target_logits - exp_sums.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden_states, weight, residuals, scales = ctx.saved_tensors
        scales = (grad * scales)[:, None]  # applied to the (T, hidden size) side of each product
        grad_states = scales * multiply_matrices(residuals, weight.T)
        if not weight.requires_grad:
            return grad_states, None, None, None, None
        scaled_states = scales * hidden_states
        if weight.grad is None:
            return grad_states, multiply_matrices(residuals.T, scaled_states.T), None, None, None
        # Later micro-batches add to the gradient in slices, without a second (V, hidden size).
        for grad_slice, columns in zip(
            weight.grad.split(4096), residuals.split(4096, 1), strict=True
        ):
            grad_slice += multiply_matrices(columns.T, scaled_states.T)
        return grad_states, None, None, None, None


def patch_linear_layers(model: nn.Module) -> None:
    def forward(layer: Any, x: Tensor) -> Tensor:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        y = MatrixProduct.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
        return y if layer.bias is None else y + layer.bias

    for layer in model.modules():
        if type(layer) in LINEAR_TYPES:  # a subclass, such as a router, has its own `forward`
            layer.forward = functools.partial(forward, layer)  # type: ignore[method-assign]


def patch_gated_mlps(model: nn.Module) -> None:
    def forward(mlp: Any, x: Tensor) -> Tensor:
        gate, up = mlp.gate_proj(x).flatten(0, -2), mlp.up_proj(x).flatten(0, -2)
        return GatedProduct.apply(gate, up, mlp.down_proj.weight, mlp.act_fn).view(x.shape)

    for mlp in model.modules():
        down = getattr(mlp, "down_proj", None)  # with an adapter it is not an nn.Linear
        if type(mlp).__name__ in GATED_MLP_NAMES and type(down) is nn.Linear and down.bias is None:
            mlp.forward = functools.partial(forward, mlp)  # type: ignore[method-assign]


def patch_for_training(network: nn.Module) -> None:
    """Apply every kernel here to a float32 network, in place."""
    patch_linear_layers(network)
    patch_gated_mlps(network)
    if type(network) is PackedForward:  # neither a critic nor sharded, which both subclass it
        # The few rows of a sparse gradient are added to the tied head's dense one.
        embedding = network.model.get_input_embeddings()
        embedding.sparse = embedding.weight is network.model.get_output_embeddings().weight
    if isinstance(network, PackedForward):
        if not getattr(network.model.config, "final_logit_softcapping", None):
            network.logp_function = TokenLogps.apply


def share_cores(models: Iterable[nn.Module], count_busy_workers: Callable[[], int]) -> None:
    """Divide the CPU threads among the busy workers, since engines and ranks share the cores.

    The thread count is updated after each block, in the forward and the backward pass.
    """
    total_thread_count = torch.get_num_threads()

    def update_thread_count(*_: Any) -> None:
        thread_count = max(1, total_thread_count // max(1, count_busy_workers()))
        if thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)

    def handle_block_output(block: nn.Module, inputs: Any, output: Any) -> None:
        update_thread_count()
        output = output[0] if isinstance(output, tuple | list) else output
        if output.requires_grad:
            output.register_hook(update_thread_count)

    for block in (block for model in models for block in list_blocks(model)):
        block.register_forward_hook(handle_block_output)
