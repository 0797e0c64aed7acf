import copy
import json
import os
import random
import shutil
import signal
from collections import Counter
from dataclasses import replace

import job_runner
import model_fixtures
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import seqco
from demos.seqco import bulletins, dataset, scoring
from demos.seqco import main as command
from demos.seqco.dataset import Example
from demos.seqco.options import DEMO, PLAIN, Options
from demos.seqco.summarizer import Summarizer
from runtime import storage
from seqco import SeqCo, Settings, View

ALIGNED_GOLD = Settings(0.5, 0, pool=False, summed_nll=False)
EVERY_TERM = Settings(0.5, 0.4, 0.3, 0.2, generated_tokens=6, pool=False, summed_nll=False)


@pytest.fixture(params=["bart", "t5"])
def model(request):
    torch.manual_seed(0)
    if request.param == "t5":
        config = transformers.T5Config(
            vocab_size=20,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        )
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        halves = {
            f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()
        }
        config = transformers.BartConfig(vocab_size=20, d_model=16, init_std=0.3, **halves)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


def make_view(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return View(torch.randint(3, 20, mask.shape), mask)


def test_with_no_terms_it_is_plain_fine_tuning(model):
    document, gold = make_view(9, 5, 7), make_view(4, 2, 3)
    plain, losses, expected = copy.deepcopy(model).train(), [], []
    torch.manual_seed(1)
    learner = SeqCo(model, Settings(**PLAIN, label_smoothing=0))
    seqco.fine_tune(
        learner, lambda _: [(document, gold)], 3, 1e-2, lambda nll, _: losses.append(nll)
    )

    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=0.01, fused=True)
    for lr in 1e-2, 1e-2, 5e-3:
        optimizer.param_groups[0]["lr"] = lr
        loss = plain(*document, labels=gold.values.masked_fill(~gold.mask, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-6)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("changes", [{}, {"first_token": True}, {"pool": True}])
def test_loss_ignores_padding_and_without_centering_other_documents(model, changes, centre):
    learner = SeqCo(model, replace(EVERY_TERM, **changes, centre=centre)).eval()
    texts = [
        make_view(9, 5),
        make_view(2, 4),
        make_view(6, 3),
    ]  # the document, the gold and the sample

    def compute_losses(document, gold, sample):
        return torch.stack(learner(document, gold, sample))

    together = compute_losses(*texts)
    padded = [View(F.pad(t.values, (0, 3), value=7), F.pad(t.mask, (0, 3))) for t in texts]
    torch.testing.assert_close(compute_losses(*padded), together)
    if centre:
        return
    alone = [
        compute_losses(
            *(View(t.values[i, t.mask[i]][None], t.mask[i, t.mask[i]][None]) for t in texts)
        )
        for i in (0, 1)
    ]
    torch.testing.assert_close(
        alone[0] * torch.tensor([2 / 6, 0.5]) + alone[1] * torch.tensor([4 / 6, 0.5]), together
    )


def test_loss_is_symmetric_and_the_target_supplies_the_queries(model):
    learner, a, b = (
        SeqCo(model, replace(ALIGNED_GOLD, document_gold=1)).eval(),
        make_view(7),
        make_view(3),
    )
    for parameter in learner.target.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def compute_directed_loss(first, second):
        online = learner.online.project(learner.online.encode(first)).values
        target = learner.target.project(learner.target.encode(second)).values
        return (
            1
            - F.cosine_similarity(
                learner.aligner(query=target, key=online, value=online)[0], target, dim=-1
            ).mean()
        )

    torch.testing.assert_close(
        learner(a, b)[1], compute_directed_loss(a, b) + compute_directed_loss(b, a)
    )
    torch.testing.assert_close(learner(a, b)[1], learner(b, a)[1])


def test_target_gets_no_gradient_and_one_ema_update_per_step(model):
    learner, pair = SeqCo(model, EVERY_TERM).train(), (make_view(9, 5), make_view(2, 4))
    learner(*pair)[1].backward()
    assert all(p.grad is None for p in learner.target.parameters())
    assert all(
        p.grad is not None for p in [*learner.online.parameters(), *learner.aligner.parameters()]
    )
    assert model.training and not any(module.training for module in learner.target.modules())
    before = copy.deepcopy(learner.target.state_dict())
    seqco.fine_tune(learner, lambda _: [pair, pair], 1, 0.1)
    expected = {
        name: 0.99 * before[name] + 0.01 * x for name, x in learner.online.state_dict().items()
    }
    torch.testing.assert_close(learner.target.state_dict(), expected)


def test_matched_views_are_more_similar_after_training_unless_they_have_collapsed(model):
    learner, document = SeqCo(model, ALIGNED_GOLD), make_view(*[6] * 32)
    gold = View(document.values[:, :4], document.mask[:, :4])
    seqco.fine_tune(learner, lambda _: [(document, gold)], 20, 1e-3)
    matched, mismatched = learner.measure_agreement(document, gold)[1]
    assert (matched > mismatched).float().mean() > 0.75
    for network in learner.online, learner.target:
        network.projection[-1].bias.data += 100  # nearly the same vector for every token
    torch.testing.assert_close(
        learner.measure_agreement(document, gold)[1, 0], matched, atol=0.01, rtol=0
    )
    learner.online.centre = learner.target.centre = False
    assert learner.measure_agreement(document, gold)[1].min() > 0.999


def test_default_loss_is_the_pooled_cosine_at_the_authors_scale(model):
    learner = SeqCo(model, Settings(centre=False)).eval()
    document, gold, generated = make_view(7, 7), make_view(4, 2), make_view(3, 3)

    def project_text(text):  # the target is still a copy of the online network
        return learner.online.projection(learner.online.encode(text).values.mean(1))

    cosines = F.cosine_similarity(project_text(document), project_text(generated))
    # The authors' loss for 2 documents is the summed NLL + 0.5 * the mean symmetric loss.
    expected = 0.5 * (2 - 2 * cosines).mean() / gold.mask.sum()
    torch.testing.assert_close(learner(document, gold, generated)[1], expected)


@pytest.mark.parametrize("summed_nll", [False, True])
def test_micro_batches_do_not_change_the_loss(model, summed_nll):
    document, gold, losses = make_view(9, 5, 7), make_view(4, 2, 3), []
    learner = SeqCo(model, replace(ALIGNED_GOLD, centre=False, summed_nll=summed_nll)).eval()
    learner.train = lambda mode=True: learner  # no dropout
    for cuts in [slice(3)], [slice(1), slice(1, 3)]:
        parts = [tuple(View(t.values[cut], t.mask[cut]) for t in (document, gold)) for cut in cuts]
        seqco.fine_tune(
            learner, lambda _, parts=parts: parts, 1, 0, lambda *both: losses.append(both)
        )
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_sample_is_masked_after_its_end_whatever_the_models_settings(model):
    model.generation_config.update(num_beams=4, min_length=5)
    start_id = model.config.decoder_start_token_id
    learner = SeqCo(model, EVERY_TERM)
    tokens, mask = learner.sample_summaries(learner.online.encode(make_view(*[5] * 200)), start_id)
    end = model.config.eos_token_id
    lengths = [row.index(end) + 1 if end in row else 6 for row in tokens.tolist()]
    assert mask.sum(1).tolist() == lengths and min(lengths) < 4


def test_sample_tokens_follows_the_softmax():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.6, 0, 0.1, 0.3])
    counts = seqco.sample_tokens(probabilities.log().expand(10_000, -1)).bincount()
    torch.testing.assert_close(counts / 10_000, probabilities, atol=0.02, rtol=0)


def assert_sampling_logits_match_teacher_forcing(model, monkeypatch):
    """The rows end at different steps, so the KV cache is filtered twice."""
    model.generation_config.eos_token_id, recorded = 2, []
    tokens = torch.tensor([[5, 2, 0, 0], [6, 7, 8, 2], [2, 0, 0, 0]])
    expected = View(tokens, tokens > 0)

    def force_tokens(logits):
        recorded.append(logits)
        return tokens[expected.mask[:, len(recorded) - 1], len(recorded) - 1]

    monkeypatch.setattr(seqco, "sample_tokens", force_tokens)
    document = make_view(9, 5, 7)
    parts = [View(document.values[:1], document.mask[:1]), View(*(x[1:, :7] for x in document))]
    samples = SeqCo(model, EVERY_TERM).train().sample_micro_batches([(p, expected) for p in parts])
    assert [s.values[s.mask].tolist() for s in samples] == [[5, 2], [6, 7, 8, 2, 2]]
    assert model.training
    inputs = seqco.shift_right(model, expected).values
    logits = model.eval()(*document, decoder_input_ids=inputs).logits
    torch.testing.assert_close(torch.cat(recorded), logits.transpose(0, 1)[expected.mask.T])


def test_sampling_logits_match_teacher_forcing(model, monkeypatch):
    assert_sampling_logits_match_teacher_forcing(model, monkeypatch)


def test_sampling_interval_pairs_each_micro_batch_with_its_own_samples(model):
    learner, row_counts, pairs = SeqCo(model, Settings(sampling_interval=2)), [], []
    batches = [[(make_view(5, 3), make_view(2, 2)) for _ in range(2)] for _ in range(3)]

    def copy_documents(micro_batches):
        row_counts.append(len(micro_batches))
        return [document for document, _ in micro_batches]

    learner.sample_micro_batches = copy_documents
    learner.register_forward_pre_hook(lambda _, views: pairs.append(views))
    seqco.fine_tune(learner, batches.__getitem__, 3, 0.01)
    assert row_counts == [4, 2]
    assert [document.values.equal(sample.values) for document, _, sample in pairs] == [True] * 6


@pytest.mark.parametrize(
    "row",
    [
        {"article": "One.  Two!", "highlights": "Sum.", "id": "x"},
        {"Document": "One.\nTwo!", "Summary": " Sum."},
        {"source": ["One. ", " Two!\n"], "target": ["Sum."], "title": "x"},
    ],
)
def test_column_layouts(row):
    assert dataset.make_examples([row], None, 1) == [Example("One. Two!", "One.", ["Sum."])]


@pytest.mark.parametrize("lead", [1, 2, 3, 9])
def test_splitting_off_the_lead_gives_what_splitting_every_sentence_does(lead):
    text = " A b.  C?\n\nD e \n f! G.\th. "
    sentences = dataset.split_sentences(text)
    assert len(sentences) == 6
    assert dataset.make_example(text, "s", lead) == dataset.make_example(sentences, "s", lead)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": "x", "b": "y"}], "--columns"),
        ([{"text": "x", "summary": "y"}, {"text": "x", "summary": ""}], "row 2: has no value in"),
        ([{"text": "x", "summary": 3}], "must be text"),
        ([{"source": [" "], "target": ["y"]}], "is empty"),
        ([{"text": "x", "summary": "y"}] * 20, "no document is left"),
    ],
)
def test_bad_data_is_refused(tmp_path, rows, message):
    (tmp_path / "data.json").write_text(json.dumps(rows))
    with pytest.raises(ValueError, match=message):
        # With the default --model, a missed refusal would download and train BART.
        options = Options(f"{tmp_path}/data.json", model=str(tmp_path), out=f"{tmp_path}/out")
        command.run_command(options)
    assert not (tmp_path / "out").exists()


def test_rouge_takes_the_best_reference_and_the_interval_is_a_normal_one():
    scores = scoring.compute_rouge(["cats sat down"], [Example("", "", ["dogs", "the cat sat"])])
    np.testing.assert_allclose(scores, [[200 / 3, 50, 200 / 3]])
    gains = np.random.default_rng(0).normal(1, 2, (400, 1))
    expected = gains.mean() + np.array([[-1.96], [1.96]]) * gains.std() / 20
    np.testing.assert_allclose(scoring.compute_bootstrap_interval(gains), expected, atol=0.015)


def test_interval_over_seeds_is_students_t_when_documents_agree():
    gains = np.array([1.0, 2.0, 3.0])[:, None, None] * np.ones((3, 20, 3))
    *_, by_documents, by_both = scoring.tabulate_scores({"plain": 0 * gains, "seqco": gains}, {})
    assert by_documents["ROUGE-1"] == "+2.00 [+2.00, +2.00]"
    half_width = 4.303 / np.sqrt(3)  # the 97.5% quantile at 2 degrees of freedom
    interval = json.loads(by_both["ROUGE-1"][6:].replace("+", ""))
    assert interval == pytest.approx([2 - half_width, 2 + half_width], abs=0.1)


def test_report_summary_has_the_most_frequent_value_of_each_field():
    for seed in range(20):
        row = bulletins.make_report(random.Random(seed))
        counts = Counter(row["document"].split())
        assert {word for word in counts if counts[word] == 3} == set(row["summary"].split()[:4])


@pytest.mark.parametrize(
    "first, second",
    [
        ("Мэр открыл новый мост. ", "Погода была плохой."),
        ("市长开通了新桥。", "天气不好。"),
        ("Él está aquí. ", "Ça va."),
        ("महापौर ने पुल खोला। ", "मौसम खराब था।"),
    ],
)
def test_lead_rouge_is_100_in_any_script_when_the_summary_is_the_first_sentence(first, second):
    example = dataset.make_example(first + second, first, 1)
    assert example.document == first + second
    scores = scoring.compute_rouge([example.lead, second], [example] * 2)
    assert scores.tolist() == [[100] * 3, [0] * 3]


def test_rouge_tokenizer_keeps_accents_and_equals_the_default_on_ascii():
    from rouge_score.tokenizers import DefaultTokenizer

    tokenize, text = scoring.UnicodeTokenizer().tokenize, "The cats' snake_case, 3.5% re-running!"
    assert tokenize(text) == DefaultTokenizer(use_stemmer=True).tokenize(text)
    assert tokenize("Côte cafe\u0301 GPU很快") == ["côte", "café", "gpu", "很", "快"]


def make_seq2seq_model(family, decoder_size=16):
    torch.manual_seed(0)
    shape = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    decoder = {"hidden_size": decoder_size}
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    if family == "t5gemma":
        shape |= {"num_key_value_heads": 1, "head_dim": 8}
        config = transformers.T5GemmaConfig(encoder=shape, decoder=shape | decoder, vocab_size=128)
    elif family == "encoder-decoder":
        configs = transformers.BertConfig(**shape), transformers.BertConfig(**shape | decoder)
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*configs)
        config.decoder_start_token_id, config.pad_token_id = 1, 0
    elif family == "mt5":  # its head count does not divide its hidden size
        shape = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 3}
        config = transformers.MT5Config(vocab_size=128, **shape)
    else:
        config = transformers.AutoConfig.for_model(
            family, vocab_size=128, d_model=16, init_std=0.3, pad_token_id=0, **halves
        )
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", ["t5gemma", "encoder-decoder", "mbart", "m2m_100", "mt5"])
def test_nll_equals_the_models_own_loss_and_every_term_trains(family, tmp_path, monkeypatch):
    model, document, gold = make_seq2seq_model(family), make_view(9, 5), make_view(2, 4)
    labels = gold.values.masked_fill(~gold.mask, -100)
    expected = model(input_ids=document.values, attention_mask=document.mask, labels=labels).loss
    learner = SeqCo(model, replace(EVERY_TERM, label_smoothing=0)).eval()
    nll, contrastive = learner(document, gold)
    torch.testing.assert_close(nll, expected)
    contrastive.backward()
    assert learner.online.projection[0].weight.grad.norm() > 0

    summarizer = Summarizer(replace(DEMO, beams=2), model_fixtures.save_model(model, tmp_path))
    if family == "t5gemma":  # SDPA would ignore its soft cap
        assert summarizer.model.config.decoder._attn_implementation == "eager"
    examples = [Example("one", "", ["ab"]), Example("three", "", ["x" * 30])]
    ((_, gold),) = summarizer.make_micro_batches(examples)
    assert gold.values[[0, 1], [3, 11]].tolist() == [model_fixtures.EOS] * 2
    start_id = seqco.shift_right(summarizer.model, gold).values[0, 0]
    assert summarizer.model.generate(document.values, max_length=2)[0, 0] == start_id
    assert len(summarizer.generate_summaries(examples, lambda: None)) == 2
    assert_sampling_logits_match_teacher_forcing(model, monkeypatch)


def test_decoder_term_is_refused_when_hidden_sizes_differ():
    model = make_seq2seq_model("encoder-decoder", decoder_size=8)
    assert SeqCo(model, Settings())(make_view(3, 4), make_view(2, 3))[0].isfinite()
    with pytest.raises(ValueError, match="--decoder needs one hidden size"):
        SeqCo(model, EVERY_TERM)


def test_bfloat16_model_trains_in_float32_and_a_frozen_parameter_stays(model):
    frozen = model.bfloat16().get_input_embeddings().weight.requires_grad_(False)
    expected, pair = frozen.float(), (make_view(9, 5), make_view(2, 4))
    seqco.fine_tune(SeqCo(model, Settings()), lambda _: [pair], 2, 0.1)
    assert model.dtype == torch.float32 and frozen.equal(expected)


def test_python_functions_refuse_arguments_that_train_on_nothing(model):
    for name, value in [
        ("momentum", 1.5),
        ("decoder", -1),
        ("document_gold", float("nan")),
        ("sampling_interval", 0),
    ]:
        with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} must be"):
            Settings(**{name: value})
    learner, pair = SeqCo(model, Settings()), (make_view(3), make_view(2))
    for micro_batches, steps, lr, message in [
        ([pair], 0, 0.1, "--steps must be"),
        ([pair], 1, -1, "--lr must be"),
        ([], 1, 0.1, "is empty"),
        ([(make_view(3, 3), make_view(2, 0))], 1, 0.1, "no tokens"),
        ([pair, pair], 1, 0.1, "batch 2 documents"),
    ]:
        with pytest.raises(ValueError, match=message):
            seqco.fine_tune(learner, [micro_batches].__getitem__, steps, lr)
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="no parameter"):
        seqco.fine_tune(learner, lambda _: [pair], 1, 0.1)


def make_rows(count):
    return [bulletins.make_bulletin(random.Random(seed)) for seed in range(count)]


def write_rows(path, rows):
    path.write_text(json.dumps(rows))
    return str(path)


def test_no_document_of_eval_data_is_trained_on_and_the_split_follows_content(tmp_path):
    rows = make_rows(100)
    data, eval_data = (
        write_rows(tmp_path / "a.json", rows),
        write_rows(tmp_path / "b.json", rows[:30]),
    )
    loaded = dataset.load_dataset(Options(data, eval_data, test_documents=5))
    assert [e.document for e in loaded.train] == [row["document"] for row in rows[30:]]
    assert len(loaded.test) == 5 and list(loaded.counts.values()) == [30, 25]
    reordered = write_rows(tmp_path / "c.json", rows[::-1])
    assert dataset.load_dataset(Options(reordered)).test == dataset.load_dataset(Options(data)).test


def raise_error(*_):
    raise RuntimeError("injected")


@pytest.fixture
def small_run(tmp_path):
    """Options for 4 steps with dropout and sampling. The plot fails, which must not end a run."""
    model = model_fixtures.save_model(make_seq2seq_model("bart"), tmp_path / "model")
    data = write_rows(tmp_path / "data.json", make_rows(20))
    lengths = {"document_tokens": 16, "summary_tokens": 4, "steps": 4, "batch_size": 2, "beams": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "plot_losses", raise_error)
        yield Options(
            data,
            model=model,
            gold_generated=0.5,
            lr=0.01,
            sampling_interval=3,
            out=f"{tmp_path}/out",
            **lengths,
        )


def test_unusable_model_or_prefix_is_refused_before_anything_is_written(small_run, tmp_path):
    with pytest.raises(ValueError, match="leaves none of --document-tokens 16"):
        command.run_command(replace(small_run, prefix="please summarize this: "))
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ValueError, match="--model.*tokenizer"):
        command.run_command(small_run)
    assert not (tmp_path / "out").exists()


def test_pooled_and_centered_batch_of_one_document_is_refused():
    with pytest.raises(ValueError, match="--micro-batch must be at least 2"):
        Options(micro_batch=1).validate_values()
    Options(micro_batch=1, pool=False).validate_values()


def test_run_without_recorded_options_resumes_with_its_original_behavior(tmp_path, monkeypatch):
    saved = {"command": Options.__module__, "format_version": 1}
    saved["options"] = {"document_gold": 0.5, "document_generated": 0, "seeds": 1}
    (tmp_path / "options.json").write_text(json.dumps(saved))
    monkeypatch.setattr("sys.argv", ["seqco.py", "--resume", "--out", str(tmp_path)])
    options = command.fine_tuning.parse_options(Options, command.get_defaults)
    assert options.build_settings() == replace(ALIGNED_GOLD, generated_tokens=12)
    assert (options.task, options.paired_dropout) == ("bulletins", False)
    with pytest.raises(ValueError, match="the run has --pool False"):
        command.run_command(replace(options, pool=True))


def test_paired_dropout_gives_both_methods_the_same_nll_at_lr_0(small_run, tmp_path):
    command.run_command(replace(small_run, lr=0))
    runs = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    plain, contrastive = ([nll for nll, _ in run["losses"]] for (run,) in runs.values())
    assert plain == contrastive


def test_read_only_output_directory_is_refused_before_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod does not restrict root
    with pytest.raises(ValueError, match="is not writable"):
        command.run_command(Options("missing.json", out=str(tmp_path)))


def test_resumed_run_equals_uninterrupted_run(small_run, tmp_path, monkeypatch):
    command.run_command(replace(small_run, out=f"{tmp_path}/whole"))
    options, update_target_network = replace(small_run, resume=True), SeqCo.update_target_network

    def interrupt_seqco(learner):
        update_target_network(learner)
        if learner.terms:
            signal.raise_signal(signal.SIGINT)

    def fail_in_step_3(learner, *views):
        losses = forward(learner, *views)  # which advances the random state
        return raise_error() if len(storage.read_records(log_path)) == 2 else losses

    forward, log_path = SeqCo.forward, tmp_path / "out/metrics/seqco-0.jsonl"
    for target, name, fault, error_type, saved_steps in [
        (Summarizer, "generate_summaries", raise_error, RuntimeError, {}),
        (SeqCo, "update_target_network", interrupt_seqco, SystemExit, {"seqco-0": 1}),
        (SeqCo, "forward", fail_in_step_3, RuntimeError, {"seqco-0": 2}),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error_type):
            patch.setattr(target, name, fault)
            command.run_command(options)
        checkpoint = torch.load(tmp_path / "out/checkpoint.pt")
        assert "plain-0" in checkpoint["results"]
        assert {name: state["step"] for name, state in checkpoint["states"].items()} == saved_steps
        shutil.rmtree(options.model, ignore_errors=True)
    command.run_command(options)

    def read_outputs(directory):
        results = json.loads((directory / "results.json").read_text())
        runs = [run | {"seconds_per_step": 0} for runs in results["runs"].values() for run in runs]
        names = "model.safetensors", "summaries.jsonl"
        return results["counts"], runs, [(directory / "seqco-0" / n).read_bytes() for n in names]

    assert (outputs := read_outputs(tmp_path / "out")) == read_outputs(tmp_path / "whole")
    assert outputs[0] == {
        "training documents are truncated to --document-tokens": 8,
        "training summaries are truncated to --summary-tokens": 8,
        "test documents are truncated to --document-tokens": 2,
    }


def test_the_command_saves_a_plain_model_and_the_docs_example_runs_on_it(tmp_path):
    bulletins.make(tmp_path / "model", 0)
    (tmp_path / "data.json").write_text(json.dumps(make_rows(60)))
    files = {"data": tmp_path / "data.json", "model": tmp_path / "model", "out": tmp_path / "out"}
    command.run_command(
        replace(DEMO, steps=3, seeds=1, decoder=0.5, **{k: str(v) for k, v in files.items()})
    )
    saved = tmp_path / "out/seqco-0"
    model, info = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        saved, output_loading_info=True
    )
    assert not any(info.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    first = json.loads((saved / "summaries.jsonl").read_text().splitlines()[0])
    tokens = model.generate(**tokenizer(first["document"], return_tensors="pt"))
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == first["summary"]
    table = json.loads((tmp_path / "out/results.json").read_text())["table"]
    assert [row[""] for row in table] == ["lead-1", "plain", "seqco", "gain, 95% interval"]

    (tmp_path / "mine").mkdir()
    losses = job_runner.run_example("seqco", ["seqco.py"], str(saved), tmp_path / "mine").split()
    assert float(losses[-2]) < float(losses[0])
