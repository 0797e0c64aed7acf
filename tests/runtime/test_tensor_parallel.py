"""Each leader runs in its own process, since it joins a process group and may exit."""

import functools
import multiprocessing
import os
import signal
import time

import fork_server
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from model_fixtures import (
    add_request,
    assert_logps_match_versions,
    collect_samples,
    make_model,
    save_model,
)
from transformers import AutoConfig

from channel import SharedMemoryTransport, compute_checksum
from rollout import Sample, VllmEngine
from runtime import processes, tensor_parallel, weight_shards
from runtime.tensor_parallel import TensorParallelEngine


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_combined_checksum_counts_replicas_once_and_detects_any_bit_on_any_rank(dtype):
    query, key, norm = torch.randn(4, 3).to(dtype), torch.randn(2, 3).to(dtype), torch.randn(3)
    norm = norm.to(dtype)
    ranks = [[(query[i], 1), (key[i // 2].clone(), 2), (norm.clone(), 4)] for i in range(4)]
    expected = compute_checksum([query, key, norm])

    def compute_combined_checksum():
        checksums = [weight_shards.compute_rank_checksums(shards) for shards in ranks]
        return compute_checksum([weight_shards.combine_checksums(checksums)])

    assert compute_combined_checksum() == expected
    for tensor in (tensor for shards in ranks for tensor, _ in shards):
        for bit in range(8 * dtype.itemsize):
            tensor.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
            assert compute_combined_checksum() != expected
            tensor.view(torch.uint8)[bit // 8] ^= 1 << bit % 8


@pytest.mark.parametrize(
    "size, settings, expected_message",
    [
        (4, {"num_key_value_heads": 2}, None),
        (2, {"num_key_value_heads": 4}, None),
        (8, {}, "8 does not divide 12, the attention head count"),
        (4, {"num_key_value_heads": 6}, "4 does not divide 6, the KV head count"),
        (4, {"intermediate_size": 30}, "4 does not divide 30, the intermediate size"),
        (3, {"vocab_size": 99}, "3 does not divide 128, the padded vocabulary size"),
    ],
)
def test_size_must_divide_sharded_dimensions(size, settings, expected_message):
    dimensions = {"num_attention_heads": 12, "hidden_size": 96, "intermediate_size": 96}
    model_config = AutoConfig.for_model("llama", **dimensions | settings)
    if expected_message:
        with pytest.raises(ValueError, match=expected_message):
            weight_shards.validate_tensor_parallel_size(size, model_config)
    else:
        assert weight_shards.validate_tensor_parallel_size(size, model_config) is None


# ---- The leader and its followers, without vLLM ----


def disconnect_then_exit():
    """The other ranks notice the closed sockets long before the leader can read the exit status."""
    for connection in psutil.Process().net_connections("all"):
        os.dup2(os.open(os.devnull, os.O_RDWR), connection.fd)
    time.sleep(3 * tensor_parallel.WATCHDOG_SECONDS)
    os._exit(3)


class ReplicatedEngine:
    """Samples one token from each global generator. Rank 2 has the fault that `fault` names."""

    has_replicated_weights = True

    def __init__(self, fault=None, **engine_options):
        self.fault, self.requests = fault if dist.get_rank() == 2 else None, {}
        if self.fault == "start":
            disconnect_then_exit()

    def add_request(self, request_id, request):
        self.requests[request_id] = request

    def step(self):
        if self.fault in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        if self.fault == "step":
            disconnect_then_exit()
        dist.barrier()
        tokens = [np.random.randint(2**30), int(torch.randint(2**30, ()))]
        tokens += [0] * (self.fault == "token")
        return {i: Sample(self.requests.pop(i).prompt, tokens) for i in list(self.requests)}

    def load_weights(self, weights, version):
        self.weights = dict(weights)  # not a copy, so that the test can tell that they are shared
        if self.fault == "weight":
            self.weights["b"] = weights["b"] + 1

    def read_weights(self):
        return self.weights.values()


def fork_followers():
    """Call this in a leader on the CPU, whose followers then need not repeat its imports."""
    torch.set_num_threads(1)
    processes.start_process = functools.partial(processes.start_process, method="fork")


def start_replicated_engine(fault=None, **options):
    fork_followers()
    tensor_parallel.disable_named_shared_memory = lambda: None  # it would import vLLM
    return TensorParallelEngine(functools.partial(ReplicatedEngine, fault), 3, "cpu", **options)


def call_in_leader(function, *args):
    fork_server.get_context()
    return processes.call_in_process(function, *args, method="forkserver")


def sample_between_other_random_draws(seed):
    engine, tokens, draws = start_replicated_engine(seed=seed), [], []
    np.random.seed(0), torch.manual_seed(0)
    for _ in range(3):
        draws.append((np.random.rand(), torch.rand(()).item()))
        tokens += collect_samples(engine, [add_request(engine, [5], 2)])[0].tokens
    return tokens, draws


def test_ranks_sample_alike_and_leave_the_global_generators_unchanged():
    tokens, draws = call_in_leader(sample_between_other_random_draws, 1)
    other_tokens, _ = call_in_leader(sample_between_other_random_draws, 2)
    assert len({*tokens, *other_tokens}) == 12
    np.random.seed(0), torch.manual_seed(0)
    assert draws == [(np.random.rand(), torch.rand(()).item()) for _ in range(3)]


def compare_checksums_of_shared_buffer(fault):
    engine, buffer = start_replicated_engine(fault), torch.randn(10).share_memory_()
    engine.load_weights({"a": buffer[:4], "b": buffer[4:].view(2, 3)}, 1)
    buffer.normal_()
    return bool(compute_checksum(engine.read_weights()) == compute_checksum([buffer]))


@pytest.mark.parametrize("fault", [None, "weight"])
def test_followers_map_the_weight_buffer_and_replicated_weights_are_checked(fault):
    assert call_in_leader(compare_checksums_of_shared_buffer, fault) == (fault is None)


def run_leader_until_failure(fault, log_path):
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT), 2)
    engine = start_replicated_engine(fault, timeout=0.5 if fault == "SIGSTOP" else 60)
    log_path.with_suffix(".pids").write_text(" ".join(str(p.pid) for p in engine.followers))
    if fault == "leader":
        os.kill(os.getpid(), signal.SIGKILL)
    collect_samples(engine, [add_request(engine, [5], 2)])


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "fault, expected_message",
    [
        ("start", "engine's tensor-parallel rank 2 exited with status 3"),
        ("step", "engine's tensor-parallel rank 2 exited with status 3"),
        ("SIGKILL", "engine's tensor-parallel rank 2 was killed by SIGKILL"),
        ("SIGSTOP", "engine's tensor-parallel ranks did not finish step in 0.5 s"),
        ("token", "tensor-parallel ranks 0 and 2 sampled different tokens"),
        ("leader", ""),
    ],
)
def test_failure_of_one_rank_ends_all_ranks(fault, expected_message, tmp_path):
    fork_server.get_context()
    arguments = run_leader_until_failure, fault, tmp_path / "log"
    leader = processes.start_process("engine", *arguments, method="forkserver")
    leader.join(60)
    exit_code = leader.exitcode
    processes.kill_process_group(leader)
    assert exit_code == (-signal.SIGKILL if fault == "leader" else 1)
    assert expected_message in (tmp_path / "log").read_text()
    pids = [] if fault == "start" else (tmp_path / "log.pids").read_text().split()
    deadline = time.monotonic() + 10
    while any(is_running(int(pid)) for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.02)


# ---- On vLLM ----

FAULTY_TENSORS = ["norm.weight", "k_proj.weight", "k_proj.bias", "q_proj.weight", "o_proj.weight"]
FAULTY_TENSORS += ["up_proj.weight", ("embed_tokens.weight", "lm_head.weight")]
FAULT_VERSION = 100


class FaultyVllmEngine(VllmEngine):
    """Version FAULT_VERSION * (rank + 1) + i has FAULTY_TENSORS[i] wrong on that rank only."""

    def load_weights(self, weights, version):
        if version // FAULT_VERSION == dist.get_rank() + 1:
            suffix = FAULTY_TENSORS[version % FAULT_VERSION]
            weights = {n: t * 1.1 if n.endswith(suffix) else t for n, t in weights.items()}
        super().load_weights(weights, version)


def check_vllm_engine(directory, size, device, dtype, model_type="qwen2", **overrides):
    if device == "cpu":
        fork_followers()
        os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
        with processes.disable_gc():
            import vllm.v1.engine.llm_engine  # noqa: F401
            import vllm.v1.worker.cpu_worker  # noqa: F401
    # One KV head, which both ranks hold, and a vocabulary that vLLM pads.
    overrides = {"vocab_size": 120, "tie_word_embeddings": True} | overrides
    models = [make_model(model_type, seed, **overrides) for seed in range(3)]
    options = {"context": 256, "device": device, "dtype": dtype, "max_batch": 8, "gpu_memory": 0.01}
    options |= {"kv_cache_bytes": 2**26} if device == "cuda" else {}
    model_directory = save_model(models[0], directory)
    engine = TensorParallelEngine(
        functools.partial(FaultyVllmEngine, model_directory, **options), size, device
    )
    template = models[0].state_dict(keep_vars=True)
    transport = SharedMemoryTransport(template, dtype, 1, 1, pin_memory=device == "cuda")

    def update_weights(model, version):
        """Return whether the weight check passes."""
        transport.write_weights(((n, t.to(dtype)) for n, t in model.state_dict().items()), version)
        with transport.read_weights(0) as update:
            engine.load_weights(update.tensors, version)
        return int(compute_checksum(engine.read_weights())) == update.checksum

    prompts = [[3 + i % 100 for i in range(200)]] * 3 + [[5], [110, 7, 119]]
    request_ids = [add_request(engine, prompt, 12) for prompt in prompts]
    for version, step_count in [(1, 5), (2, 4)]:
        for _ in range(step_count):
            assert not engine.step()
            np.random.rand(), torch.rand(1, device=device)  # as a workflow may, on this rank only
        assert update_weights(models[version], version)
    samples, delay = collect_samples(engine, request_ids), int(device == "cuda")
    assert len({tuple(sample.tokens) for sample in samples}) == len(samples)
    for sample in samples:
        assert sample.versions == [0] * (5 - delay) + [1] * (4 - delay) + [2] * (3 + 2 * delay)
        assert_logps_match_versions(sample, models, tolerance=0.05 if delay else 1e-4)

    for rank in range(size):
        for index, name in enumerate(FAULTY_TENSORS):
            if any(key.endswith(name) for key in template):
                assert not update_weights(models[0], FAULT_VERSION * (rank + 1) + index), name
    assert update_weights(models[0], 3)
    for process in [multiprocessing.current_process(), *engine.followers]:
        for connection in psutil.Process(process.pid).net_connections():
            assert connection.laddr.ip in ("127.0.0.1", "::1")
    return True


@pytest.mark.vllm
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logps_match_versions_and_wrong_weight_is_detected_on_every_rank(device, tmp_path):
    """With one GPU there is no follower, which still runs the leader's CUDA code."""
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip(f"needs vLLM's {device} build")
    size = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    assert processes.call_in_process(check_vllm_engine, tmp_path, size, device, dtype)
