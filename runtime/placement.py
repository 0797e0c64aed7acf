"""Decide, from sizes alone, which GPU each process uses and how its memory is divided.

The trainer gets the fastest settings that fit, and an engine on the same GPU gets the remaining
memory. The estimates are verified at launch: the engines allocate their KV caches, and the trainer
runs its largest micro-batch within its own limit.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

from runtime.config import Config

GIB = 2**30
PROCESS_BYTES = int(1.5 * GIB)  # a CUDA context, NCCL's buffers and CUDA graphs
ENGINE_MEMORY_FRACTION = 0.9  # of a GPU that only generates
MIN_KV_CACHE_FRACTION = 0.1  # of a shared GPU; below it, slower trainer settings are preferred


@dataclass(frozen=True)
class ModelSize:
    parameter_count: int
    layer_count: int
    hidden_size: int
    mlp_size: int
    attention_size: int  # query heads x head size
    kv_size: int  # key heads x head size
    vocab_size: int
    head_size: int = dataclasses.field(default=1, kw_only=True)
    reward_parameter_count: int = 0  # of --reward-model, which each engine's process loads
    adapter_parameter_count: int = 0  # with LoRA, beside the frozen `parameter_count`
    is_packed: bool = True  # otherwise the trainer runs the model's own forward pass

    @property
    def trained_parameter_count(self) -> int:
        return self.adapter_parameter_count or self.parameter_count

    @classmethod
    def from_config(
        cls, config: Any, parameter_count: int, reward_parameter_count: int = 0
    ) -> "ModelSize":
        head_count, hidden_size = getattr(config, "num_attention_heads", 1), config.hidden_size
        head_size = getattr(config, "head_dim", None) or hidden_size // head_count
        mlp_size = getattr(config, "intermediate_size", None) or 4 * hidden_size
        if expert_count := getattr(config, "num_experts_per_tok", None):
            mlp_size = expert_count * getattr(config, "moe_intermediate_size", mlp_size)
        return cls(
            parameter_count=parameter_count,
            layer_count=config.num_hidden_layers,
            hidden_size=hidden_size,
            mlp_size=max(mlp_size) if isinstance(mlp_size, list) else mlp_size,
            attention_size=head_count * head_size,
            kv_size=(getattr(config, "num_key_value_heads", None) or head_count) * head_size,
            vocab_size=config.vocab_size,
            head_size=head_size,
            reward_parameter_count=reward_parameter_count,
        )


@dataclass(frozen=True)
class MemoryPlan:
    engines_per_gpu: int = 1
    engine_bytes: int = 0  # for each engine, its KV cache included
    kv_cache_bytes: int = 0
    trainer_limit_bytes: int = 0  # the most that a rank's allocator may take
    activation_checkpointing: bool = False
    reshard_each_pass: bool = False


def split_workers(config: Config, node_count: int = 1) -> tuple[int, int]:
    """Return the job's numbers of rollout and of trainer workers: GPUs, or processes on the CPU."""
    rollout_count, world_size = config.rollout_workers, config.trainer_workers
    if is_gpu_shared(config, node_count):
        if (rollout_count or 1) + (world_size or 1) > 2:
            raise ValueError(
                "--gpus 1 allows one --rollout-workers and one --trainer-workers; "
                "for more engines use --engines-per-gpu"
            )
        return 1, 1
    if not config.gpus:  # by default a worker for each node, and at least one of each role
        rollout_count = rollout_count or max(1, node_count - (world_size or node_count // 2))
        world_size = world_size or max(1, node_count - rollout_count)
        if rollout_count + world_size < node_count:
            raise ValueError(
                f"--rollout-workers {rollout_count} and --trainer-workers {world_size} leave one "
                f"of the {node_count} nodes without a worker"
            )
        return rollout_count, world_size
    gpu_count = config.gpus * node_count
    rollout_count = rollout_count or gpu_count - (world_size or gpu_count // 2)
    world_size = world_size or gpu_count - rollout_count
    if min(rollout_count, world_size) < 1 or rollout_count + world_size != gpu_count:
        node_note = f" x {node_count} nodes" if node_count > 1 else ""
        raise ValueError(
            f"--rollout-workers and --trainer-workers must each be 1 or more, and add up to "
            f"--gpus {config.gpus}{node_note}"
        )
    return rollout_count, world_size


def is_gpu_shared(config: Config, node_count: int) -> bool:
    return config.gpus * node_count == 1


def split_by_node(config: Config, node_count: int) -> list[tuple[int, int]]:
    """Return each node's numbers of rollout and of trainer workers. Ranks fill the first nodes."""
    rollout_count, world_size = split_workers(config, node_count)
    if not config.steps:  # an evaluation has no trainer, so every GPU generates
        rollout_count, world_size = config.rollout_workers or (config.gpus or 1) * node_count, 0
    total, counts = rollout_count + world_size, []
    for node_rank in range(node_count):
        start, end = (math.ceil(total * n / node_count) for n in (node_rank, node_rank + 1))
        rank_count = max(0, min(end, world_size) - start)
        counts.append((end - start - rank_count, rank_count))
        if config.gpus and (gpu_count := counts[-1][0]) % config.tensor_parallel_size:
            raise ValueError(
                f"--tensor-parallel-size {config.tensor_parallel_size} must divide the {gpu_count} "
                f"GPUs that generate{f' on node {node_rank}' if node_count > 1 else ''}; change "
                "--rollout-workers"
            )
    return counts


@dataclass(frozen=True)
class WorkerPlacement:
    role: Literal["trainer", "engine", "receiver"]  # a receiver stores the weights on its node
    index: int  # the rank, the engine index, or a receiver's node rank
    gpu_ids: tuple[int, ...]  # visible to it. A rank sees those of its node's ranks, for NCCL
    node_rank: int = 0
    device_index: int = 0  # of a rank's own GPU in `gpu_ids`


def place_workers(
    config: Config, engines_per_gpu: int, node_count: int = 1
) -> list[WorkerPlacement]:
    """Return the ranks, which use a node's last GPUs, the engines, and the weights' receivers."""
    ranks: list[WorkerPlacement] = []
    engines: list[WorkerPlacement] = []
    receivers: list[WorkerPlacement] = []
    gpu_ids, width = tuple(range(config.gpus)), config.tensor_parallel_size if config.gpus else 1
    for node_rank, (rollout_count, rank_count) in enumerate(split_by_node(config, node_count)):
        for i in range(rank_count):
            ranks.append(
                WorkerPlacement("trainer", len(ranks), gpu_ids[-rank_count:], node_rank, i)
            )
        for first_gpu in range(0, rollout_count, width):
            for _ in range(engines_per_gpu):
                engine_gpus = gpu_ids[first_gpu : first_gpu + width]
                engines.append(WorkerPlacement("engine", len(engines), engine_gpus, node_rank))
        if node_rank and rollout_count and config.steps:
            receivers.append(WorkerPlacement("receiver", node_rank, gpu_ids[:1], node_rank))
    return ranks + engines + receivers


def get_queue_bytes(config: Config) -> int:
    """Size the queue for every submitted group, at 20 bytes a token.

    A full queue only delays a group.
    """
    sample_count = (config.staleness + 1) * config.prompts_per_step * config.samples_per_prompt
    return min(max(20 * sample_count * config.max_length, 2**24), 2**30)


def describe_split(gpu_count: int, rollout_count: int, world_size: int) -> str:
    if gpu_count == 0:
        return f"on the CPU, {rollout_count} generating and {world_size} training"
    if gpu_count == 1:
        return "GPU 0 both generates and trains"
    gpu_ids = list(range(gpu_count))
    return f"GPUs {gpu_ids[:rollout_count]} generate, GPUs {gpu_ids[rollout_count:]} train"


def describe_nodes(config: Config, node_count: int) -> str:
    counts, descriptions = enumerate(split_by_node(config, node_count)), []
    for (rollout_count, rank_count), entries in itertools.groupby(counts, lambda entry: entry[1]):
        first, *others = (node_rank for node_rank, _ in entries)
        nodes = f"each of nodes {first} to {others[-1]}" if others else f"node {first}"
        descriptions.append(f"on {nodes}, {rollout_count} generating and {rank_count} training")
    return "; ".join(descriptions)


def get_element_size(config: Config) -> int:
    return 2 if config.dtype == "bfloat16" else 4


def get_max_pass_tokens(config: Config) -> int:
    """A sequence is never split, so one longer than --micro-batch-tokens sets the peak."""
    return max(config.micro_batch_tokens, config.max_length)


def get_frozen_bytes(config: Config, model: ModelSize) -> int:
    """The base of an adapter is in the compute dtype. A critic has its own."""
    base_count = bool(model.adapter_parameter_count) * (1 + config.critic)
    return base_count * get_element_size(config) * model.parameter_count


def estimate_trainer_bytes(config: Config, model: ModelSize, world_size: int) -> int:
    """Estimate the peak bytes of one rank's tensors on a GPU."""
    parameter_count, element_size = model.trained_parameter_count, get_element_size(config)
    # float32 weights and two Adam moments; as much for a critic; a reference's weights.
    state_bytes = (
        (12 + 12 * config.critic + 4 * bool(config.kl_coef)) * parameter_count // world_size
    )
    head_parameters = model.vocab_size * model.hidden_size
    if frozen_bytes := get_frozen_bytes(config, model):
        if config.reshard_each_pass and world_size > 1:  # as below, but they get no gradient
            gathered_bytes = 2 * element_size * head_parameters
            frozen_bytes = frozen_bytes // world_size + 2 * frozen_bytes // model.layer_count
            frozen_bytes += gathered_bytes
        state_bytes, head_parameters = state_bytes + frozen_bytes, 0
    if not config.steps:
        return state_bytes
    # The critic trains while the actor's gradient is already freed.
    if config.reshard_each_pass:  # the embedding, the head and two blocks are gathered
        gathered_parameters = 2 * head_parameters + 2 * parameter_count // model.layer_count
        gradient_bytes = (
            4 * parameter_count // world_size + (element_size + 4) * gathered_parameters
        )
    else:  # all weights stay gathered, and the gradient accumulates unsharded in float32
        gradient_bytes = (element_size + 4) * parameter_count + 2 * element_size * head_parameters

    token_count = get_max_pass_tokens(config)
    block_elements = 4 * model.hidden_size + 4 * model.attention_size + 3 * model.mlp_size
    if not (config.compile and model.is_packed):  # each operator keeps its input, norms in float32
        block_elements += 6 * model.hidden_size + 4 * model.attention_size + model.mlp_size
    if config.activation_checkpointing:
        activation_bytes = (
            token_count
            * element_size
            * (model.layer_count * model.hidden_size + 2 * block_elements)
        )
    else:
        activation_bytes = token_count * element_size * (model.layer_count + 1) * block_elements
    if not model.is_packed:  # all logits at once, with float32 copies
        logit_bytes = 16 * token_count * model.vocab_size
    elif config.compile and not config.activation_checkpointing:
        logit_bytes = 2 * element_size * token_count * model.vocab_size  # with their gradient
    else:
        logit_bytes = 24 * min(token_count, 1024) * model.vocab_size  # two chunks, in float32
    return state_bytes + gradient_bytes + activation_bytes + logit_bytes


def estimate_engine_bytes(config: Config, model: ModelSize) -> int:
    """Estimate an engine's bytes on each of its GPUs: weights, prefill activations and logits."""
    element_size = get_element_size(config)
    prefill_bytes = 8192 * element_size * (4 * model.hidden_size + 3 * model.mlp_size)
    logit_bytes = config.max_batch * model.vocab_size * (element_size + 8)
    shard_parameters = model.parameter_count // config.tensor_parallel_size
    weight_bytes = element_size * (shard_parameters + model.reward_parameter_count)
    return weight_bytes + prefill_bytes + logit_bytes + PROCESS_BYTES


def estimate_receiver_bytes(config: Config, model: ModelSize) -> int:
    """It holds two buckets of weights on an engine's GPU. One may end with the embedding."""
    element_size = get_element_size(config)
    bucket_bytes = GIB + element_size * model.vocab_size * model.hidden_size
    return PROCESS_BYTES + min(2 * bucket_bytes, element_size * model.trained_parameter_count)


def choose_engines_per_gpu(
    config: Config, model: ModelSize, gpu_bytes: int, is_shared: bool
) -> int:
    """With a small model vLLM is CPU-bound, and the GPU idles unless the trainer shares it."""
    if config.engines_per_gpu:
        return config.engines_per_gpu
    is_small = estimate_engine_bytes(config, model) < gpu_bytes / 8
    is_small = is_small and config.tensor_parallel_size == 1
    return 2 if config.uses_vllm and not is_shared and is_small else 1


def plan_gpu_memory(
    config: Config, model: ModelSize, world_size: int, gpu_bytes: int, node_count: int = 1
) -> MemoryPlan:
    """Raise ValueError if the trainer or the engines cannot fit on a GPU of `gpu_bytes`."""
    is_shared, usable_bytes = is_gpu_shared(config, node_count), gpu_bytes - PROCESS_BYTES
    engine_count = choose_engines_per_gpu(config, model, gpu_bytes, is_shared)
    fixed_bytes = estimate_engine_bytes(config, model)
    # vLLM divides the key heads among an engine's GPUs, and repeats them if there are too few.
    kv_size = max(model.kv_size // config.tensor_parallel_size, model.head_size)
    sequence_bytes = 2 * model.layer_count * kv_size * get_element_size(config)
    sequence_bytes *= config.max_length + 128  # the KV cache is allocated in whole blocks
    max_kv_bytes = (config.max_batch + 1) * sequence_bytes  # more would never be used
    receiver_bytes = estimate_receiver_bytes(config, model) if node_count > 1 else 0

    def get_kv_bytes(trainer_bytes: int) -> int:
        if is_shared and not config.engine_memory:
            available_bytes = usable_bytes - trainer_bytes
        else:
            available_bytes = int((config.engine_memory or ENGINE_MEMORY_FRACTION) * gpu_bytes)
            available_bytes = min(available_bytes, gpu_bytes - receiver_bytes)
        return min(max_kv_bytes, available_bytes // engine_count - fixed_bytes)

    # Fastest first: resharding adds mostly overlapped communication, recomputation 33% compute.
    for recompute, reshard in [(False, False), (False, True), (True, True)]:
        settings = dataclasses.replace(
            config,
            activation_checkpointing=recompute or config.activation_checkpointing,
            reshard_each_pass=reshard or config.reshard_each_pass,
        )
        # The extra 5% allows for fragmentation.
        trainer_bytes = int(1.05 * estimate_trainer_bytes(settings, model, world_size))
        kv_bytes = get_kv_bytes(trainer_bytes)
        engine_bytes = fixed_bytes + max(kv_bytes, sequence_bytes)
        limit_bytes = usable_bytes - is_shared * engine_count * engine_bytes
        min_kv_bytes = min(max_kv_bytes, MIN_KV_CACHE_FRACTION * gpu_bytes / engine_count)
        if trainer_bytes <= limit_bytes and kv_bytes >= min(min_kv_bytes, get_kv_bytes(0)):
            break

    if trainer_bytes > limit_bytes:
        raise ValueError(
            f"each trainer rank needs {trainer_bytes / GIB:.1f} GiB for --model {config.model}, "
            f"but has {max(0, limit_bytes) / GIB:.1f} GiB on its GPU; use more --gpus or "
            "--trainer-workers, fewer --micro-batch-tokens or --max-prompt-tokens, or a smaller "
            "--model"
        )
    if kv_bytes < sequence_bytes:
        raise ValueError(
            f"each engine needs {engine_bytes / GIB:.1f} GiB for --model {config.model}, but has "
            f"{(fixed_bytes + kv_bytes) / GIB:.1f} GiB; raise --engine-memory or "
            "--tensor-parallel-size, or lower --engines-per-gpu or --max-batch"
        )
    return MemoryPlan(
        engines_per_gpu=engine_count,
        engine_bytes=engine_bytes,
        kv_cache_bytes=kv_bytes,
        trainer_limit_bytes=limit_bytes,
        activation_checkpointing=settings.activation_checkpointing,
        reshard_each_pass=settings.reshard_each_pass,
    )


def describe_plan(plan: MemoryPlan) -> str:
    recomputation = "on" if plan.activation_checkpointing else "off"
    unit = "micro-batch" if plan.reshard_each_pass else "minibatch"
    return (
        f"trainer up to {plan.trainer_limit_bytes / GIB:.1f} GiB, recomputation {recomputation}, "
        f"one gather per {unit}; {plan.engines_per_gpu} x {plan.engine_bytes / GIB:.1f} GiB of "
        f"engines per GPU, each with {plan.kv_cache_bytes / GIB:.1f} GiB of KV cache"
    )
