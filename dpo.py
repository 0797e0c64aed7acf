"""DPO, reward models and iterative DPO: one side of "Is DPO Superior to PPO?" (arXiv 2404.10719).

RLHF fits a reward to preference pairs, then maximizes it less a KL term. The best policy for a
reward r is proportional to ref * exp(r / beta). DPO reads that backwards, as
r = beta * log(policy / ref), and so fits the policy to the pairs directly. The paper shows the
price: the pairs say nothing about completions outside them, and DPO never looks at those.

The other side is `async_ppo.py --critic --kl-coef 0.1 --reward-model DIR`. The paper does not say
how iterative DPO pairs its samples; here it is the best against the worst.

    python dpo.py                                       the theory, on synthetic problems
    python dpo.py --data pairs.jsonl                    DPO
    python dpo.py --data pairs.jsonl --lora-rank 16     the same, with LoRA
    python dpo.py --data pairs.jsonl --method reward    a reward model
    python dpo.py --data prompts.jsonl --method iterative --reward-model DIR

This file needs torch alone, and can be copied out; docs/dpo.md has an example.
"""

import contextlib
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- The losses ----


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """The mean loss of (B,) rewards, if chosen wins with the chance sigmoid(chosen - rejected)."""
    return -F.logsigmoid(chosen - rejected).mean()


def dpo_loss(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    """The same loss of the implied reward. Each (B,) argument is a completion's log-prob."""
    return bradley_terry_loss(beta * (chosen - ref_chosen), beta * (rejected - ref_rejected))


# ---- Pairs ----


@dataclass
class Pair:
    chosen: list[int]  # the prompt, then the completion
    rejected: list[int]
    prompt_length: int  # these first tokens are read but not scored; DPO needs at least one

    @property
    def token_count(self) -> int:
        return len(self.chosen) + len(self.rejected) - self.prompt_length


def get_common_prefix_length(a: Sequence, b: Sequence) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def is_empty(completion: Any) -> bool:
    """Whether it is null, blank text, or a chat in which the assistant's last turn is missing."""
    if not isinstance(completion, list):
        return not (isinstance(completion, str) and completion.strip())
    last_turn = itertools.takewhile(lambda m: m["role"] != "user", reversed(completion))
    return not any(
        m.get("tool_calls") or str(m.get("content") or "").strip()
        for m in last_turn
        if m["role"] == "assistant"
    )


def merge_messages(prompt: list[dict], repeated: list[dict]) -> list[dict]:
    """Return `repeated`, which both completions start with, after what only `prompt` has."""
    known, given = ([(m["role"], m.get("content")) for m in chat] for chat in (repeated, prompt))
    if given[-len(known) :] == known:
        return prompt
    missing = [message for message, key in zip(prompt, given, strict=True) if key not in known]
    system_count = int(repeated[0]["role"] == "system")
    return repeated[:system_count] + missing + repeated[system_count:]


def prepend_text(prompt: Any, text: str | None, role: str) -> Any:
    """Put `text` at the start of a text prompt, or of the first message of `role`."""
    if not text or not text.strip():
        return prompt
    if isinstance(prompt, str):
        return prompt if prompt.startswith(text) else f"{text}\n\n{prompt}"
    index = next((i for i, message in enumerate(prompt) if message["role"] == role), None)
    if index is None:
        return [{"role": role, "content": text}, *prompt]
    if any(m["role"] == role and m["content"].startswith(text) for m in prompt):
        return prompt
    message = prompt[index] | {"content": prepend_text(prompt[index]["content"], text, role)}
    return [*prompt[:index], message, *prompt[index + 1 :]]


def get_prompt(row: dict[str, Any]) -> Any:
    """Return `prompt`, or else Alpaca's `instruction` and `input`, or else None."""
    if row.get("prompt") not in (None, row.get("instruction")):
        return row["prompt"]
    if row.get("instruction") and row.get("input"):
        return f"{row['instruction']}\n\n{row['input']}"
    return row.get("instruction")


def add_instructions(prompt: Any, row: dict[str, Any]) -> Any:
    prompt = prepend_text(prompt, row.get("instruction"), "user")
    return prepend_text(prompt, row.get("system"), "system")


def split_row(row: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Return (prompt, chosen, rejected), all as text or all as chat, from any of TRL's layouts."""
    for name in ("chosen", "rejected"):
        if is_empty(row.get(name)):
            raise ValueError(f"{name!r} is {row.get(name)!r:.40}, which has no completion")
    prompt, chosen, rejected = get_prompt(row), row["chosen"], row["rejected"]
    if type(chosen) is not type(rejected):
        raise ValueError("one of chosen and rejected is text, and the other chat")
    if isinstance(prompt, list) and isinstance(chosen, str):
        chosen, rejected = ([{"role": "assistant", "content": c}] for c in (chosen, rejected))
    is_chat = isinstance(chosen, list)
    if prompt is None or (is_chat and chosen[0]["role"] != "assistant"):  # both start with it
        if is_chat:
            prefix = chosen[: get_common_prefix_length(chosen[:-1], rejected[:-1])]
        else:
            prefix = chosen[: get_common_prefix_length(chosen, rejected)].removesuffix(" ")
        chosen, rejected = chosen[len(prefix) :], rejected[len(prefix) :]
        prompt = merge_messages(prompt, prefix) if prefix and isinstance(prompt, list) else prefix
    elif is_chat and prompt and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not prompt:
        raise ValueError("there is no prompt, and chosen and rejected do not start alike")
    return add_instructions(prompt, row), chosen, rejected


def encode_content(content: Any, row: dict[str, Any], tokenizer: Any, is_prompt: bool) -> list[int]:
    """As TRL does: chat goes into the template, and text stays as it is, with an end token."""
    if isinstance(content, str):
        end = "" if is_prompt or content.endswith(tokenizer.eos_token) else tokenizer.eos_token
        return tokenizer.encode(content + end, verbose=False)
    if not tokenizer.chat_template:
        raise ValueError("chat messages need a model with a chat template")
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    return tokenizer.apply_chat_template(
        content, tools=tools or None, add_generation_prompt=is_prompt, return_dict=False,
        **row.get("chat_template_kwargs") or {},
    )  # fmt: skip


def encode_parts(parts: Sequence[Any], row: dict[str, Any], tokenizer: Any) -> Pair:
    """`parts` is what `split_row` returns."""
    prompt, *completions = parts
    prompt_ids = encode_content(prompt, row, tokenizer, is_prompt=True)
    chosen, rejected = (encode_content(prompt + c, row, tokenizer, False) for c in completions)
    # A token may span the end of the prompt, and then belongs to the completion.
    length = min(get_common_prefix_length(prompt_ids, ids) for ids in (chosen, rejected))
    return Pair(chosen, rejected, max(1, length))  # nothing predicts the very first token


def encode_pair(row: dict[str, Any], tokenizer: Any) -> Pair:
    return encode_parts(split_row(row), row, tokenizer)


Scorer = Callable[[list[Pair]], Tensor]  # B pairs -> (B, 2), chosen then rejected


def padded_logps(model: Any, pairs: list[Pair]) -> Tensor:
    """A padded Scorer for any transformers causal LM. demos/dpo/models.py has a packed one."""
    sequences = [torch.tensor(ids) for pair in pairs for ids in (pair.chosen, pair.rejected)]
    # With padding on the right, no real token can see it.
    ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)  # (2B, L)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits.float()
    logps = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[:, :, 0]  # column t: token t + 1
    rows = [logps[i, pairs[i // 2].prompt_length - 1 : len(s) - 1] for i, s in enumerate(sequences)]
    return torch.stack([row.sum() for row in rows]).view(-1, 2)


# ---- Training ----

Log = Callable[[dict[str, float]], Any]
State = dict[str, Any]  # for torch.save. Pass it back as `state` to resume
# Called after each step, with a function that returns the State of the last finished step.
Checkpoint = Callable[[Callable[[], State]], Any]


@dataclass(frozen=True)
class Settings:
    beta: float = 0.1
    """The weight of the KL term that DPO implies."""
    lr: float = 1e-6
    """AdamW's learning rate, constant. For --method reward the default is 1e-5."""
    epochs: int = 2
    """For --method reward the default is 1."""
    batch_size: int = 32
    """Pairs per update."""
    micro_batch_tokens: int = 1024
    """Tokens per pass. It sets the memory and never changes the result."""
    max_grad_norm: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        # Below 1e-6, the gradient would be smaller than AdamW's epsilon.
        min_values = {"seed": 0, "lr": 0, "beta": 1e-6, "max_grad_norm": 1e-6}
        min_values |= {"epochs": 1, "batch_size": 1, "micro_batch_tokens": 1}
        for name, minimum in min_values.items():
            value, flag = getattr(self, name), "--" + name.replace("_", "-")
            if not value >= minimum or (value == math.inf and name != "max_grad_norm"):
                raise ValueError(f"{flag} must be at least {minimum} and finite, not {value}")


def split_micro_batches(
    pairs: list[Pair], indices: Sequence[int], max_tokens: int
) -> Iterator[list[int]]:
    """Longest first, so that the pairs in a pass are of about one size."""
    order = sorted(indices, key=lambda i: pairs[i].token_count)
    while order:
        count = max(1, max_tokens // pairs[order[-1]].token_count)
        yield order[-count:]
        del order[-count:]


@torch.no_grad()
def score_pairs(score: Scorer, pairs: list[Pair], settings: Settings) -> Tensor:
    scores = torch.zeros(len(pairs), 2)
    for indices in split_micro_batches(pairs, range(len(pairs)), settings.micro_batch_tokens):
        scores[indices] = score([pairs[i] for i in indices]).float().cpu()
    return scores


def prepare_model(model: nn.Module) -> None:
    """Turn off dropout, which would make the policy differ from its reference, and use float32."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if not dtypes:
        raise ValueError("no parameter of the model has requires_grad, so none can be trained")
    if dtypes & {torch.bfloat16, torch.float16}:  # most updates of 1e-6 would round to 0
        model.float()
    model.eval().zero_grad()


@contextlib.contextmanager
def keep_gradient_checkpointing(model: nn.Module) -> Iterator[None]:
    """transformers checkpoints a layer only if its `training` is set when it is called.

    The hooks unset it inside that call, where it would turn on dropout.
    """
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if getattr(layer, "gradient_checkpointing", False):
                layer.training = True
                stack.callback(setattr, layer, "training", False)
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda m, _: setattr(m, "training", False))
                )
                stack.enter_context(
                    layer.register_forward_hook(
                        lambda m, *_: setattr(m, "training", True), always_call=True
                    )
                )
        yield


def minimize_loss(
    model: nn.Module,
    pairs: list[Pair],
    compute_loss: Callable[[list[int]], Tensor],
    settings: Settings,
    log: Log,
    state: State | None,
    checkpoint: Checkpoint,
) -> None:
    """`compute_loss` returns the mean loss of the pairs at some indices."""
    if all(pair.chosen == pair.rejected for pair in pairs):
        raise ValueError(f"none of the {len(pairs)} pairs has a chosen that differs from rejected")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.lr, weight_decay=0, fused=True)
    step = state["step"] if state else 0
    # Frozen weights, such as the base of a LoRA adapter, are not part of the state.
    frozen = {
        n: p for n, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad
    }
    if state:
        model.load_state_dict(frozen | state["model"])
        optimizer.load_state_dict(state["optimizer"])
        optimizer.param_groups[0]["lr"] = settings.lr

    def get_state() -> State:
        weights = {name: w for name, w in model.state_dict().items() if name not in frozen}
        return {"step": step, "model": weights, "optimizer": optimizer.state_dict()}

    generator = torch.Generator().manual_seed(settings.seed)
    orders = (torch.randperm(len(pairs), generator=generator) for _ in range(settings.epochs))
    batches = (batch.tolist() for order in orders for batch in order.split(settings.batch_size))
    with keep_gradient_checkpointing(model):
        for batch in itertools.islice(batches, step, None):
            batch_loss = 0.0
            for indices in split_micro_batches(pairs, batch, settings.micro_batch_tokens):
                loss = compute_loss(indices) * len(indices) / len(batch)
                loss.backward()
                batch_loss += loss.item()
            grad_norm = nn.utils.clip_grad_norm_(
                parameters, settings.max_grad_norm, error_if_nonfinite=True, foreach=True
            )
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            log({"loss": batch_loss, "grad_norm": grad_norm.item()})
            checkpoint(get_state)
    for moments in optimizer.state.values():  # or a stored `get_state` would keep them in memory
        moments.clear()


def extend_state(checkpoint: Checkpoint, **entries: Any) -> Checkpoint:
    return lambda get_state: checkpoint(lambda: get_state() | entries)


def extend_log(log: Log, entries: Mapping[str, float]) -> Log:
    return lambda metrics: log({**metrics, **entries})


def train_dpo(
    model: nn.Module,
    logps: Scorer,
    pairs: list[Pair],
    settings: Settings,
    log: Log = print,
    state: State | None = None,
    checkpoint: Checkpoint = lambda get_state: None,
) -> None:
    """The reference is `model` as it is now. Scoring it once saves holding a second copy."""
    if any(pair.prompt_length < 1 for pair in pairs):
        raise ValueError("each pair needs a prompt_length of at least 1")
    prepare_model(model)
    reference = state["reference"] if state else score_pairs(logps, pairs, settings)

    def compute_loss(indices: list[int]) -> Tensor:
        policy = logps([pairs[i] for i in indices])
        chosen, rejected = policy.T
        ref_chosen, ref_rejected = reference[indices].to(policy.device).T
        return dpo_loss(chosen, rejected, ref_chosen, ref_rejected, settings.beta)

    checkpoint = extend_state(checkpoint, reference=reference)
    minimize_loss(model, pairs, compute_loss, settings, log, state, checkpoint)


def train_reward_model(
    model: nn.Module,
    rewards: Scorer,
    pairs: list[Pair],
    settings: Settings,
    log: Log = print,
    state: State | None = None,
    checkpoint: Checkpoint = lambda get_state: None,
) -> None:
    def compute_loss(indices: list[int]) -> Tensor:
        return bradley_terry_loss(*rewards([pairs[i] for i in indices]).T)

    prepare_model(model)
    minimize_loss(model, pairs, compute_loss, settings, log, state, checkpoint)


def pair_best_with_worst(
    prompts: list[list[int]], groups: list[list[list[int]]], rewards: list[list[float]]
) -> list[Pair]:
    pairs = []
    for prompt, group, scores in zip(prompts, groups, rewards, strict=True):
        if len(group) < 2 or len(scores) != len(group) or not all(map(math.isfinite, scores)):
            raise ValueError(
                "each prompt needs at least 2 completions with a finite reward each, got "
                f"{len(group)} with the rewards {scores}"
            )
        best, worst = group[scores.index(max(scores))], group[scores.index(min(scores))]
        if best != worst:
            pairs.append(Pair(prompt + best, prompt + worst, len(prompt)))
    return pairs


def iterative_dpo(
    model: nn.Module,
    logps: Scorer,
    prompts: list[list[int]],
    sample: Callable[[], list[list[list[int]]]],
    label: Callable[[list[list[list[int]]]], list[list[float]]],
    rounds: int,
    settings: Settings,
    log: Log = print,
    state: State | None = None,
    checkpoint: Checkpoint = lambda get_state: None,
) -> None:
    """`sample` returns a group of completions for each prompt, from `model`. `label` scores them.

    Each round's reference is the model that the round starts from.
    """
    if rounds < 1:
        raise ValueError(f"--rounds must be at least 1, not {rounds}")
    prepare_model(model)
    for round_number in range(state["round"] if state else 1, rounds + 1):
        if state:
            pairs = [Pair(**fields) for fields in state["pairs"]]
        else:
            groups = sample()
            pairs = pair_best_with_worst(prompts, groups, label(groups))
        if not pairs:
            message = f"round {round_number} has no pairs: each prompt's rewards are all equal"
            if round_number == 1:
                raise ValueError(message)
            return warnings.warn(f"{message}. Training ends here", stacklevel=2)
        counts = {"round": round_number, "tied_prompts": len(prompts) - len(pairs)}
        round_checkpoint = extend_state(checkpoint, round=round_number, pairs=[*map(vars, pairs)])
        train_dpo(model, logps, pairs, settings, extend_log(log, counts), state, round_checkpoint)
        state = None


if __name__ == "__main__":
    from demos.dpo.main import main  # tach-ignore

    main()
