"""Tiny models with random weights, and reference implementations that process one sequence."""

import asyncio
import contextlib
import copy
import itertools
import math
import random
import string
from pathlib import Path

import fork_server
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from rollout import Request, Rollout, Sample, sample_and_score
from runtime.config import Config
from runtime.vllm_compatibility import load_beside_vllm
from trainer import PPOConfig, compute_advantages, decoupled_ppo_loss, gather_full_tensor

UNK, BOS, EOS = 0, 1, 2
CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
VOCAB_SIZE = 128  # more head rows than the tokenizer has entries, as in Qwen's models
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}!{% endif %}a:"
)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_TYPES = "llama qwen2 qwen3 mistral smollm3 olmo2 phi3 gemma gpt2 gpt_neox".split()
# Packing supports these too, with windows, soft caps, scaled logits or experts.
EXTENDED_TYPES = ["gemma2", "gemma3_text", "granite", "olmo3", "qwen3_moe"]
MODEL_TYPES = PLAIN_TYPES + EXTENDED_TYPES
HYBRID_TYPES = ["mamba", "bamba", "lfm2", "qwen3_5_text"]  # state passes outside attention
PADDED_TEST_TYPES = ["granite", "gemma2", "mixtral", "mamba", "bamba", "lfm2"]
WINDOW_SETTINGS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# Settings under which a generic forward pass is wrong.
TYPE_SETTINGS = {
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "gemma2": {
        "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "sliding_window": 4,
        "head_dim": 64,
    },
    "gemma3_text": WINDOW_SETTINGS | {"head_dim": 64},
    "olmo3": WINDOW_SETTINGS,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},  # a mixture of experts
    "mamba": {"state_size": 4, "expand": 1},  # a state-space model
    "bamba": {  # with a cache, its positions restart at 0 unless they are passed
        "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # a hybrid of convolution and attention
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"], "head_dim": 64,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "glm4_moe": {  # its router's bias is a buffer in the state dict
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    },
}  # fmt: skip
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_cpu_build = pytest.mark.skipif(torch.cuda.is_available(), reason="needs vLLM's CPU build")


def find_data_file(name):
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the published data set {name} is not in {path.parent}")
    return path


def make_tokenizer(template=TEMPLATE):
    vocab = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *CHARACTERS])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template,
        unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="</s>",
    )  # fmt: skip


def make_model(model_type="llama", seed=0, **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE, "hidden_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.05,
        "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None,
    }  # fmt: skip
    if model_type != "gpt2":
        settings["intermediate_size"] = 128
    if model_type not in ("gpt2", "gpt_neox"):
        settings["num_key_value_heads"] = 1
    if model_type in ("qwen3", "gemma"):
        settings["head_dim"] = 64
    settings |= TYPE_SETTINGS.get(model_type, {}) | overrides
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **settings)
    model = load_beside_vllm(lambda: AutoModelForCausalLM.from_config(config))  # of an earlier test
    with torch.no_grad():  # biases start at 0 and norms at 1, which would hide an omitted one
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def save_model(model, directory):
    model.save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def make_eager_model(model_type, seed=0, **overrides):
    """transformers' default attention, SDPA, ignores a soft cap."""
    model = make_model(model_type, seed, **overrides)
    model.set_attn_implementation("eager")
    return model


def save_multimodal_model(model, directory):
    """Save `model` as the language model of a wrapper, as Gemma 3 4B and Qwen3.5 are published."""
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if model.config.model_type == "gemma3_text":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
        settings = {"mm_tokens_per_image": 4}
    else:
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 128}
        settings = {}
    config = AutoConfig.for_model(
        model.config.model_type.removesuffix("_text"), text_config=model.config.to_dict(),
        vision_config=vision, tie_word_embeddings=model.config.tie_word_embeddings, **settings,
    )  # fmt: skip
    wrapper = AutoModelForImageTextToText.from_config(config)
    wrapper.model.language_model.load_state_dict(model.model.state_dict())
    wrapper.lm_head.load_state_dict(model.lm_head.state_dict())
    return save_model(wrapper, directory)


def compute_reference_logps(model, sample, temperature):
    """Return the completion's log-probs from the model's own uncached, unpadded forward pass."""
    ids = torch.tensor(sample.ids)
    logits = model(ids[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(sample.tokens)), sample.tokens]


def make_sample(prompt, tokens, reward=0.0, version=0, logp=-1.0):
    sample = Sample(prompt, reward=reward)
    for token in tokens:
        sample.append(token, logp, version)
    return sample


# ---- Engines and rollouts ----

REQUEST_IDS = itertools.count()


def add_request(engine, prompt, max_new_tokens, temperature=0.7, stop_tokens=()):
    request_id = next(REQUEST_IDS)
    request = Request(prompt, max_new_tokens, temperature, frozenset(stop_tokens))
    engine.add_request(request_id, request)
    return request_id


def collect_samples(engine, request_ids):
    finished = {}
    while len(finished) < len(request_ids):
        finished |= engine.step()
    return [finished[request_id] for request_id in request_ids]


@torch.no_grad()
def assert_logps_match_versions(sample, models, temperature=0.7, tolerance=1e-4):
    """Compare each token's log-prob with that under `models[version]`, for its own version."""
    logps = {v: compute_reference_logps(models[v], sample, temperature) for v in {*sample.versions}}
    expected = [logps[version][i].item() for i, version in enumerate(sample.versions)]
    assert sample.logps == pytest.approx(expected, abs=tolerance)


class ScriptedEngine:
    """Generates the tokens `script(request)`, one per step, for tests of an engine's callers.

    With `is_late`, a finished request is returned by the next call, as under async scheduling.
    """

    def __init__(self, script, is_late=False):
        self.script, self.version, self.jobs, self.requests = script, 0, {}, []
        self.is_late, self.undelivered = is_late, {}

    def add_request(self, request_id, request):
        self.requests.append(request)
        self.jobs[request_id] = (request, Sample(request.prompt), iter(self.script(request)))

    def step(self):
        finished = {}
        for request_id, (request, sample, tokens) in list(self.jobs.items()):
            sample.append(next(tokens, EOS), -1.0, self.version)
            has_stopped = sample.tokens[-1] in request.stop_tokens
            if has_stopped or len(sample.tokens) == request.max_new_tokens:
                sample.truncated = not has_stopped
                finished[request_id] = self.jobs.pop(request_id)[1]
        if self.is_late:
            finished, self.undelivered = self.undelivered, finished
        return finished

    def load_weights(self, weights, version):
        self.version, self.weights = version, [tensor.clone() for tensor in weights.values()]

    def read_weights(self):
        return self.weights


TOKENIZER = make_tokenizer()


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


async def compute_length_reward(completion, row):
    return {"length": len(completion), "bonus": row.get("bonus", 0)}


def make_rollout(script, workflow=sample_and_score, reward=compute_length_reward, max_new_tokens=8):
    return Rollout(
        ScriptedEngine(script), TOKENIZER, lambda row: encode_text(row["prompt"]), reward,
        stop_tokens=frozenset({EOS, 9}), vocab_size=VOCAB_SIZE, max_prompt_tokens=16,
        max_new_tokens=max_new_tokens, workflow=workflow,
    )  # fmt: skip


def run_until_complete(rollout, coroutine):
    async def step_rollout():
        task = asyncio.create_task(coroutine)
        while not task.done():
            await rollout.step()
        return task.result()

    return asyncio.run(step_rollout())


def generate_group(script, row=None, sample_count=2, **options):
    rollout, row = make_rollout(script, **options), row or {"prompt": "hi"}
    return run_until_complete(rollout, rollout.group(row, sample_count, temperature=0.7))


# ---- Trainers ----

TRAINER_SETTINGS = {"temperature": 0.7, "lr": 1e-3, "adam_eps": 1e-4, "max_grad_norm": math.inf}
CRITIC_SETTINGS = {
    "critic": True, "kl_coef": 0.3, "reference_ema": 0.25, "normalise": "batch", "gamma": 0.95,
    "gae_lambda": 0.9, "minibatches": 2, "value_clip": 0.02, "micro_batch_tokens": 60,
}  # fmt: skip


def make_job_config(**overrides):
    return Config(**TRAINER_SETTINGS | overrides)


def make_ppo_config(**overrides):
    return PPOConfig(**TRAINER_SETTINGS | overrides)


@torch.no_grad()
def make_groups(model, seed=0, logp_noise=0.3, max_length=12):
    """Return off-policy samples with shared prefixes, duplicates and masked tokens.

    All rewards in group 2 are equal, so its advantages are zero.
    """
    rng, groups = random.Random(seed), []
    for group_index in range(4):
        prompt, group = [1, 9, 9] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 20)), []
        for sample_index in range(4):
            tokens = rng.choices([5, 6, 7], k=rng.randint(1, max_length))
            sample = make_sample(prompt, tokens, reward=1 if group_index == 2 else rng.random())
            logps = compute_reference_logps(model, sample, 0.7).tolist()
            sample.logps = [logp + rng.gauss(0, logp_noise) for logp in logps]
            if sample_index == 3:
                sample.mask = [t == 0 or rng.random() < 0.5 for t in range(len(tokens))]
            group.append(sample)
        groups.append([*group, copy.deepcopy(group[0])])
    return groups


def create_reference_optimizer(network, lr):
    eps = TRAINER_SETTINGS["adam_eps"]
    return torch.optim.AdamW(network.parameters(), lr, eps=eps, weight_decay=0)


def run_reference_step(model, groups, config, optimizer=None, advantages=None):
    """Update `model` in place, one sequence per pass. Return the last minibatch's gradient."""
    optimizer = optimizer or create_reference_optimizer(model, config.lr)
    advantages = iter(advantages or compute_advantages(groups, config))

    def compute_logps(sample):
        return compute_reference_logps(model, sample, config.temperature)[sample.mask]

    with torch.no_grad():
        batch = [[(s, next(advantages), compute_logps(s)) for s in group] for group in groups]
    for i in range(config.minibatches):
        losses = []
        for sample, advantage, logp_prox in itertools.chain(*batch[i :: config.minibatches]):
            logp_behav = torch.tensor(sample.logps)[sample.mask]
            center = logp_prox if config.loss == "decoupled" else logp_behav
            logps = compute_logps(sample), center, logp_behav
            limits = config.clip, config.clip_high, config.weight_cap
            losses.append(decoupled_ppo_loss(*logps, advantage, *limits))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def gather_all_weights(trainer):
    """Collective. Return the float32 state dicts of the actor, the critic and the reference."""

    def gather_weights(network):
        return {name: gather_full_tensor(t).clone() for name, t in network.state_dict().items()}

    trainer.swap_reference()
    reference = gather_weights(trainer.model)
    trainer.swap_reference()
    return [gather_weights(trainer.model), gather_weights(trainer.critic.network), reference]


def assert_tensors_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


# ---- Process groups ----


def destroy_process_group():
    if dist.is_initialized():
        dist.destroy_process_group()


def init_single_rank_group():
    destroy_process_group()  # a bfloat16 Trainer in an earlier test may have created one
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@contextlib.contextmanager
def use_single_rank_group():
    init_single_rank_group()
    yield
    destroy_process_group()


def run_on_ranks(function, world_size, directory, *args):
    """Return `function(*args)` from each of `world_size` processes in a gloo group."""
    fork_server.get_context()
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork
    rank_args = function, world_size, directory, args
    mp.start_processes(run_rank, rank_args, world_size, start_method=method)
    return [torch.load(directory / f"rank{rank}.pt") for rank in range(world_size)]


def run_rank(rank, function, world_size, directory, args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=world_size)
    torch.save(function(*args), directory / f"rank{rank}.pt")
    dist.destroy_process_group()
