"""Build the job's engine from its config. The launcher imports this, so torch is imported late."""

import functools
from typing import TYPE_CHECKING, Any

from runtime.inputs import find_initial_adapter
from runtime.worker_context import WorkerContext

if TYPE_CHECKING:
    from rollout import Engine


def build_engine(context: WorkerContext, engine_index: int) -> "Engine":
    import torch

    config, dtype = context.config, getattr(torch, context.config.dtype)
    restarts = [context.restart_count] if context.restart_count else []
    options: dict[str, Any] = {
        "device": config.device,
        "dtype": dtype,
        "max_batch": config.max_batch,
        # With equal seeds, engines would sample alike, and a resumed run would repeat its start.
        "seed": hash((config.seed, engine_index, context.start.step, *restarts)) % 2**31,
    }
    engine = (build_vllm_engine if config.uses_vllm else build_torch_engine)(context, options)
    if config.lora_rank and not config.steps:  # no trainer will publish the adapter
        from channel import SharedMemoryTransport
        from runtime import lora, models

        model = models.build_meta_model(models.load_config(context.model_directory))
        weights = lora.read_initial_weights(model, config, find_initial_adapter(config))
        # Through one buffer, since a tensor-parallel engine needs a file descriptor for each.
        transport = SharedMemoryTransport(weights, dtype, engine_count=1, queue_bytes=1)
        transport.write_weights(((name, w.to(dtype)) for name, w in weights.items()), 0)
        engine.load_weights(transport.get_weight_views(), 0)
    return engine


def build_vllm_engine(context: WorkerContext, options: dict[str, Any]) -> "Engine":
    import torch

    from rollout import VllmEngine
    from runtime.lora_engines import VllmAdapterEngine
    from runtime.vllm_cpu import VllmCpuEngine

    config, cache_bytes = context.config, context.memory_plan.kv_cache_bytes
    options = options | {"context": config.max_length, "compile": config.compile}
    if config.gpus:  # given a cache size, vLLM only checks that the fraction is free
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory
        options |= {"kv_cache_bytes": cache_bytes, "gpu_memory": cache_bytes / gpu_bytes}
    if config.lora_rank:
        options["flags"] = config
    plain_class = VllmEngine if config.gpus else VllmCpuEngine
    engine_class = VllmAdapterEngine if config.lora_rank else plain_class
    build = functools.partial(engine_class, context.model_directory, **options)
    if config.tensor_parallel_size == 1:
        return build()
    from runtime.tensor_parallel import MAX_CALL_SECONDS, TensorParallelEngine

    size, timeout = config.tensor_parallel_size, min(MAX_CALL_SECONDS, config.stall_timeout / 2)
    return TensorParallelEngine(build, size, config.device, options["seed"], timeout)


def build_torch_engine(context: WorkerContext, options: dict[str, Any]) -> "Engine":
    from runtime import cpu_kernels
    from runtime.lora_engines import AdapterEngine
    from runtime.model_paths import build_builtin_engine

    config, cache_bytes = context.config, context.memory_plan.kv_cache_bytes
    if config.gpus:
        options |= {"cache_bytes": cache_bytes * 7 // 8, "prefix_cache_bytes": cache_bytes // 8}
    elif not config.workflow:  # no completion is extended, so only prompts are worth caching
        options["prefix_cache_bytes"] = 2**24
    engine: Any = build_builtin_engine(context.model_directory, context.paths, **options)
    if not config.gpus:
        cpu_kernels.share_cores([engine.model], context.channel.idle_tracker.count_busy_workers)
    return AdapterEngine(engine, config) if config.lora_rank else engine
