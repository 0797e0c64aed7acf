"""SeqCo: fine-tune a summarizer with a similarity loss between a document and its summaries.

From "Sequence Level Contrastive Learning for Text Summarization" (AAAI 2022, arXiv 2109.03481). A
document, its gold summary and a summary that the model samples are three views of one meaning. From
one view, the online network predicts how a target network, its moving average, represents another.
There are no negatives. Only the plain model is kept after training.

The default term and its scale are those of the authors' script. Their loss has two minima that
ignore the text, and reached them here, so `centre` and `pool` depart from it. Also, padding is
masked, the target has no dropout, its decoder is a copy and not random, and sampling reads the
encoder states of the NLL, which have dropout.

This file takes any transformers seq2seq model, and can be copied out; see docs/seqco.md.

    python seqco.py                                                    a demo on synthetic text
    python seqco.py --model google-t5/t5-small --data train.jsonl --eval-data test.jsonl
"""

# B documents; S and T tokens in two views; D is the model's width.

import copy
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class View(NamedTuple):
    """A batch of sequences, padded on the right: tokens (B, S), or their vectors (B, S, D)."""

    values: Tensor
    mask: Tensor  # (B, S), false at padding


@dataclass(frozen=True)
class Settings:
    document_gold: float = 0.0  # the weight of each term. All at 0 is plain fine-tuning
    document_generated: float = 0.5
    gold_generated: float = 0.0
    decoder: float = 0.0  # gold and generated again, as the decoder sees them
    first_token: bool = False  # the ablation: compare first tokens, with no aligner
    centre: bool = True  # subtract the micro-batch's mean vector; not in the authors' code
    momentum: float = 0.99
    label_smoothing: float = 0.1
    generated_tokens: int = 64
    pool: bool = True  # compare mean states, with no aligner; not in the authors' code
    summed_nll: bool = True  # weights are relative to the NLL of 2 summaries, and not of 1 token
    sampling_interval: int = 1  # steps whose summaries are sampled in one batch; the authors' is 1

    def __post_init__(self) -> None:
        weight_names = "document_gold", "document_generated", "gold_generated", "decoder"
        for name in weight_names:
            check_range(name, getattr(self, name), 0)
        check_range("momentum", self.momentum, 0, 1)
        check_range("label_smoothing", self.label_smoothing, 0, 0.99)
        check_range("generated_tokens", self.generated_tokens, 1)
        check_range("sampling_interval", self.sampling_interval, 1)

    @property
    def needs_two_documents(self) -> bool:
        """A micro-batch of one pooled view is a zero vector after centering."""
        return self.pool and self.centre and not self.first_token


def check_range(name: str, value: float, minimum: float, maximum: float = math.inf) -> None:
    if not minimum <= value <= maximum or value == math.inf:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"--{name.replace('_', '-')} must be {bounds}, not {value}")


def get_stack_config(model: Any, stack: str) -> Any:
    """`stack` is "encoder" or "decoder". T5Gemma and EncoderDecoderModel have a config for each."""
    config = getattr(model.config, stack, model.config)
    return getattr(config, "text_config", config)


def validate_model(model: Any, settings: Settings) -> None:
    sizes = [get_stack_config(model, stack).hidden_size for stack in ("encoder", "decoder")]
    if settings.decoder and sizes[0] != sizes[1]:  # their states share one projection
        raise ValueError(f"--decoder needs one hidden size in the encoder and decoder, not {sizes}")


def shift_right(model: Any, summary: View) -> View:
    """Return the decoder's inputs for the labels `summary`, as the model's own loss builds them."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART's start is its last label
        labels = summary.values.masked_fill(~summary.mask, -100)
        return View(model.prepare_decoder_input_ids_from_labels(labels), summary.mask)
    start_id = model.config.decoder_start_token_id
    return View(F.pad(summary.values[:, :-1], (1, 0), value=start_id), summary.mask)


def get_start_id(model: Any, summary: View) -> int:
    return int(shift_right(model, summary).values[0, 0])


def needs_samples(pairs: Collection[tuple[str, str]]) -> bool:
    return any(name.endswith("generated") for pair in pairs for name in pair)


def average_tokens(view: View) -> Tensor:
    """(B, S, D) -> (B, D)"""
    return (view.values * view.mask[..., None]).sum(1) / view.mask.sum(1, keepdim=True)


def sample_tokens(logits: Tensor) -> Tensor:
    """(B, V) -> (B,). Inverting the CDF takes 1 random number a row, where multinomial takes V."""
    cdf = logits.float().softmax(-1).cumsum(-1)
    return torch.searchsorted(cdf, torch.rand_like(cdf[:, -1:]) * cdf[:, -1:])[:, 0]


def build_mlp(D: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(D, 4 * D), nn.ReLU(), nn.Linear(4 * D, D))


class Network(nn.Module):
    """The parts that the online and the target network both have."""

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.projection = build_mlp(get_stack_config(model, "encoder").hidden_size)
        # EncoderDecoderModel's decoder includes the output head, which `base_model` leaves out.
        self.decoder: Any = model.get_decoder() if settings.decoder else None
        self.decoder = getattr(self.decoder, "base_model", self.decoder)
        self.centre, self.pool = settings.centre, settings.pool and not settings.first_token

    def encode(self, text: View) -> View:
        return View(self.encoder(input_ids=text.values, attention_mask=text.mask)[0], text.mask)

    def decode(self, inputs: View, document: View) -> View:
        states = self.decoder(
            input_ids=inputs.values, encoder_hidden_states=document.values,
            encoder_attention_mask=document.mask, use_cache=False,
        )[0]  # fmt: skip
        return View(states, inputs.mask)

    def project(self, states: View) -> View:
        # The aligner's query is also its label, so it learns to return the key nearest to the
        # query, which any text supplies. A pooled view has one vector, and needs no aligner.
        if self.pool:
            states = View(average_tokens(states)[:, None], states.mask[:, :1])  # (B, 1, D)
        vectors = self.projection(states.values)
        if self.centre:  # otherwise one constant vector minimizes the loss
            vectors = vectors - vectors[states.mask].mean(0)
        return View(F.normalize(vectors, dim=-1), states.mask)


class SeqCo(nn.Module):
    """The model, its heads and its target. Start reading at `forward`, which is the loss."""

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        validate_model(model, settings)
        config = get_stack_config(model, "encoder")
        self.model, self.settings, D = model, settings, config.hidden_size
        if any(p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters()):
            model.float()  # small updates, and those of the target, would round to 0
        # The heads' initialization leaves the random state as it is in plain fine-tuning.
        with torch.random.fork_rng(devices=[]):
            self.online = Network(model, settings)
            self.aligner: nn.Module
            if settings.first_token:
                self.aligner = nn.Sequential(nn.LayerNorm(D), build_mlp(D))
            elif not settings.pool:
                heads = math.gcd(D, config.num_attention_heads)  # mT5-small has 6 for a D of 512
                self.aligner = nn.MultiheadAttention(D, heads, dropout=0.1, batch_first=True)
        terms = {
            ("document", "gold"): settings.document_gold,
            ("document", "generated"): settings.document_generated,
            ("gold", "generated"): settings.gold_generated,
            ("decoded gold", "decoded generated"): settings.decoder,
        }
        self.terms = {pair: weight for pair, weight in terms.items() if weight}
        if self.terms:
            self.target = copy.deepcopy(self.online).requires_grad_(False).eval()
        self.to(model.device)

    def train(self, mode: bool = True) -> "SeqCo":
        super().train(mode)
        if self.terms:
            self.target.eval()
        return self

    def compute_similarity(self, online: View, target: View) -> Tensor:
        """(B,). In the aligner, the *target's* vectors are the queries."""
        if self.settings.first_token:
            return F.cosine_similarity(self.aligner(online.values[:, 0]), target.values[:, 0])
        if self.settings.pool:
            return F.cosine_similarity(online.values[:, 0], target.values[:, 0])
        aligned, _ = self.aligner(
            target.values, online.values, online.values, ~online.mask, need_weights=False
        )  # (B, T, D)
        cosines = F.cosine_similarity(aligned, target.values, dim=-1)
        return (cosines * target.mask).sum(1) / target.mask.sum(1)

    @torch.no_grad()
    def sample_summaries(self, encoded: View, start_id: int) -> View:
        """Sample at temperature 1, whatever the model's generation config says. `encoded` is the
        documents' encoder states. A row leaves the batch at its EOS token."""
        from transformers.modeling_outputs import BaseModelOutput  # slow, so not at start-up

        model, was_training = self.model, self.model.training
        states: Any = encoded.values
        mask, cache = encoded.mask, None
        rows = torch.arange(len(mask), device=mask.device)  # the unfinished ones
        tokens = rows.new_full((len(rows), self.settings.generated_tokens + 1), start_id)
        lengths, eos_ids = torch.zeros_like(rows), model.generation_config.eos_token_id
        eos_ids = rows.new_tensor([] if eos_ids is None else eos_ids)
        model.eval()
        for index in range(self.settings.generated_tokens):
            outputs = model(
                encoder_outputs=BaseModelOutput(states), attention_mask=mask, use_cache=True,
                decoder_input_ids=tokens[rows, index, None], past_key_values=cache,
            )  # fmt: skip
            cache, sampled = outputs.past_key_values, sample_tokens(outputs.logits[:, -1])
            tokens[rows, index + 1], lengths[rows] = sampled, index + 1
            unfinished = torch.isin(sampled, eos_ids, invert=True).nonzero()[:, 0]
            if len(unfinished) == 0:
                break
            if len(unfinished) < len(rows):
                rows, states, mask = rows[unfinished], states[unfinished], mask[unfinished]
                cache.batch_select_indices(unfinished)
        model.train(was_training)
        positions = torch.arange(int(lengths.max()), device=mask.device)
        return View(tokens[:, 1 + positions], positions < lengths[:, None])

    @torch.no_grad()
    def sample_micro_batches(self, micro_batches: Sequence[tuple[View, View]]) -> list[View]:
        """Sample for all of them at once, since decoding a small batch is memory-bound."""
        documents = [document for document, _ in micro_batches]
        length = max(document.mask.shape[1] for document in documents)
        padded = [[F.pad(x, (0, length - x.shape[1])) for x in view] for view in documents]
        was_training = self.training
        encoded = self.eval().online.encode(View(*map(torch.cat, zip(*padded, strict=True))))
        self.train(was_training)
        samples = self.sample_summaries(encoded, get_start_id(self.model, micro_batches[0][1]))
        sizes = [len(document.mask) for document in documents]
        splits = zip(samples.values.split(sizes), samples.mask.split(sizes), strict=True)
        return [View(tokens[:, mask.any(0)], mask[:, mask.any(0)]) for tokens, mask in splits]

    def compute_views(
        self, document: View, gold: View, encoded: View, pairs: Collection[tuple[str, str]],
        generated: View | None = None,
    ) -> tuple[dict[str, View], dict[str, View]]:  # fmt: skip
        """Return the online network's and the target's projections of each view in `pairs`.
        `encoded` is the online encoder's states for `document`."""
        names = dict.fromkeys(name for pair in pairs for name in pair)
        texts = {"gold": gold}
        if needs_samples(pairs):
            start_id = get_start_id(self.model, gold)
            texts["generated"] = generated or self.sample_summaries(encoded, start_id)

        def project_view(network: Network, name: str, states: View) -> View:
            if name.startswith("decoded "):
                summary = texts[name.removeprefix("decoded ")]
                states = network.decode(shift_right(self.model, summary), states)
            elif name != "document":
                states = network.encode(texts[name])
            return network.project(states)

        with torch.no_grad():
            reads_document = names.keys() & {"document", "decoded gold"}
            target_encoded = self.target.encode(document) if reads_document else encoded
            target = {name: project_view(self.target, name, target_encoded) for name in names}
        return {name: project_view(self.online, name, encoded) for name in names}, target

    def forward(
        self, document: View, gold: View, generated: View | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean NLL of a gold token, and the weighted similarity loss to add to it.
        `generated` is sampled here unless it is given."""
        # The document is encoded once, for the NLL, for sampling and for the terms.
        outputs = self.online.encoder(input_ids=document.values, attention_mask=document.mask)
        encoded = View(outputs[0], document.mask)
        logits = self.model(
            encoder_outputs=outputs, attention_mask=document.mask,
            decoder_input_ids=shift_right(self.model, gold).values, use_cache=False,
        ).logits[gold.mask]  # fmt: skip
        nll = F.cross_entropy(
            logits.float(), gold.values[gold.mask], label_smoothing=self.settings.label_smoothing
        )
        contrastive = nll.new_zeros(())
        if self.terms:
            online, target = self.compute_views(document, gold, encoded, self.terms, generated)
            for (a, b), weight in self.terms.items():
                a_to_b = self.compute_similarity(online[a], target[b])
                b_to_a = self.compute_similarity(online[b], target[a])
                contrastive = contrastive + weight * (2 - (a_to_b + b_to_a)).mean()
        if self.settings.summed_nll:
            # The authors add the loss to the summed NLL of a micro-batch, which has 2 documents.
            contrastive = contrastive * len(gold.mask) / (2 * gold.mask.sum())
        return nll, contrastive

    @torch.no_grad()
    def update_target_network(self) -> None:
        """Move the target towards the online network. Once for each step of the optimizer."""
        if self.terms:
            pairs = zip(self.target.parameters(), self.online.parameters(), strict=True)
            for target, online in pairs:
                target.lerp_(online, 1 - self.settings.momentum)

    @torch.no_grad()
    def measure_agreement(
        self, document: View, gold: View, pairs: Collection[tuple[str, str]] = ()
    ) -> Tensor:
        """(2, 2, B): by the loss's similarity and by that of mean vectors, the similarity of each
        document's views to each other, and to those of its neighbor in the batch. `pairs` names
        the views, and defaults to those of the terms.

        A low loss is no evidence of learning unless the first similarity exceeds the second.
        """
        pairs = pairs or self.terms
        online, target = self.compute_views(document, gold, self.online.encode(document), pairs)
        views = [(online[a], target[b]) for pair in pairs for a, b in (pair, pair[::-1])]

        def compare_mean_vectors(first: View, second: View) -> Tensor:
            return F.cosine_similarity(average_tokens(first), average_tokens(second))

        def average_terms(measure: Callable[[View, View], Tensor], shift: int) -> Tensor:
            scores = [measure(View(*(x.roll(shift, 0) for x in a)), b) for a, b in views]
            return torch.stack(scores).mean(0)

        measures = self.compute_similarity, compare_mean_vectors
        return torch.stack([torch.stack([average_terms(m, s) for s in (0, 1)]) for m in measures])


State = dict[str, Any]  # for torch.save


def fine_tune(
    seqco: SeqCo,
    batch: Callable[[int], Sequence[tuple[View, View]]],
    steps: int,
    lr: float,
    log: Callable[[float, float], None] = lambda *_: None,
    state: State | None = None,
    checkpoint: Callable[[Callable[[], State]], Any] = lambda get_state: None,
) -> None:
    """`batch(step)` returns that step's micro-batches of (documents, gold summaries). With a
    `sampling_interval` over 1 it is called twice for a step, and must return the same both times.

    After each step, `checkpoint` receives a function that returns the state of the last finished
    step. Pass that back as `state` to resume.
    """
    check_range("steps", steps, 1)
    check_range("lr", lr, 0)
    if not any(parameter.requires_grad for parameter in seqco.model.parameters()):
        raise ValueError("no parameter of the model has requires_grad, so none can be trained")
    trained = [parameter for parameter in seqco.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, weight_decay=0.01, fused=True)
    optimizer.zero_grad()
    device, warmup_steps = seqco.model.device.type, max(1, steps // 20)
    rng_module: Any = torch.cuda if device == "cuda" else torch  # for dropout and sampling
    autocast = functools.partial(torch.autocast, device, torch.bfloat16, enabled=device == "cuda")
    if state:
        seqco.load_state_dict(state["seqco"])
        optimizer.load_state_dict(state["optimizer"])
        rng_module.set_rng_state(state["rng"])
    # "samples" has the generated summaries of the coming micro-batches, as tuples for torch.load.
    progress = {"step": (state or {}).get("step", 0), "samples": (state or {}).get("samples", [])}
    interval = seqco.settings.sampling_interval
    samples_in_advance = interval > 1 and needs_samples(seqco.terms)

    def get_micro_batches(step: int) -> Sequence[tuple[View, View]]:
        micro_batches = batch(step)
        if not micro_batches or not all(v.mask.any(1).all() for p in micro_batches for v in p):
            raise ValueError(f"batch({step}) is empty, or has a text with no tokens")
        has_single_documents = all(len(gold.mask) == 1 for _, gold in micro_batches)
        if seqco.terms and seqco.settings.needs_two_documents and has_single_documents:
            raise ValueError("one pooled and centered view is 0: batch 2 documents, or pool=False")
        return micro_batches

    def get_state() -> State:
        return progress | {"seqco": seqco.state_dict(), "optimizer": optimizer.state_dict()}

    for step in range(progress["step"], steps):
        warmup, decay = (step + 1) / warmup_steps, (steps - step) / max(1, steps - warmup_steps)
        optimizer.param_groups[0]["lr"] = lr * min(warmup, decay)
        samples = list(progress["samples"])  # a copy, so that a failed step consumes none
        if samples_in_advance and not samples:
            coming_steps = range(step, min(step + interval, steps))
            coming = [pair for index in coming_steps for pair in get_micro_batches(index)]
            with autocast():
                samples = [*map(tuple, seqco.sample_micro_batches(coming))]
        micro_batches, losses = get_micro_batches(step), torch.zeros(2)
        masks = [gold.mask for _, gold in micro_batches]
        token_count, document_count = sum(mask.sum() for mask in masks), sum(map(len, masks))
        for document, gold in micro_batches:
            generated = View(*(x.to(gold.mask.device) for x in samples.pop(0))) if samples else None
            with autocast():
                nll, contrastive = seqco(document, gold, generated)
            token_fraction = gold.mask.sum() / token_count  # each mean is weighted by its fraction
            if seqco.settings.summed_nll:
                contrastive = contrastive * token_fraction
            else:
                contrastive = contrastive * len(gold.mask) / document_count
            weighted = torch.stack([nll * token_fraction, contrastive])
            weighted.sum().backward()
            losses += weighted.detach().cpu()
        nn.utils.clip_grad_norm_(trained, 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        seqco.update_target_network()
        progress.update(step=step + 1, samples=samples, rng=rng_module.get_rng_state())
        log(*losses.tolist())
        checkpoint(get_state)
    seqco.eval()


if __name__ == "__main__":
    from demos.seqco.main import main  # tach-ignore

    main()
