"""--lora-rank, and an adapter as --model, from the command lines of async_ppo.py and dpo.py."""

import json
import os
import shutil
import statistics

import fork_server
import peft
import pytest
import torch
from job_runner import (
    FUNCTIONS_FILE,
    ROOT,
    assert_launch_fails,
    assert_no_row_is_lost_or_repeated,
    make_toy_flags,
    run,
    run_forked,
)
from model_fixtures import (
    TEMPLATE,
    assert_tensors_close,
    make_model,
    make_tokenizer,
    save_model,
    save_multimodal_model,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from runtime import inputs
from runtime.config import Config
from runtime.export import export_checkpoint, export_merged_model
from runtime.processes import CPU_SETTINGS

IDS = torch.tensor([[1, 5, 9, 40, 41, 42]])


@torch.no_grad()
def compute_logits(directory, model_class=AutoModelForCausalLM):
    return model_class.from_pretrained(directory)(IDS).logits


def assert_exports_agree(out, base, model_class=AutoModelForCausalLM):
    adapter_class = getattr(peft, model_class.__name__.replace("Auto", "AutoPeft"))
    merged_logits = compute_logits(out / "model", model_class)
    torch.testing.assert_close(compute_logits(out / "adapter", adapter_class), merged_logits)
    assert (merged_logits - compute_logits(base, model_class)).abs().max() > 1e-3


def read_config(out, name="config.json"):
    return json.loads((out / name).read_text())


def save_foreign_adapter(model_directory, directory, **options):
    """Return the logits of an adapter with random weights, which peft saves."""
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    settings = {"r": 2, "lora_alpha": 5, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    torch.manual_seed(0)
    wrapper = peft.get_peft_model(model, peft.LoraConfig(**settings | options)).eval()
    wrapper.save_pretrained(directory)
    return wrapper(IDS).logits.detach()


@pytest.mark.slow
def test_merged_model_is_current_after_a_failure_and_keeps_a_small_update(
    toy_flags, tiny_model, tmp_path
):
    out, flags = tmp_path / "run", f"{toy_flags} --lora-rank 8 --dtype bfloat16 --eval-rows 0"
    run_forked(out, f"{flags} --steps 1 --lr 1e-4")
    loss_path = tmp_path / "loss.py"
    loss_path.write_text(
        "from pathlib import Path\n"
        "def compute_loss(logp, logp_prox, logp_behav, advantages):\n"
        f"    assert not Path({str(out / 'checkpoints/step-3')!r}).exists()\n"
        "    return -logp * advantages\n"
    )
    run_forked(out, f"--resume --steps 9 --save-every 1 --loss {loss_path}:compute_loss", 1)
    assert (out / "checkpoints/step-3").exists()
    assert_exports_agree(out, tiny_model)


@pytest.mark.slow
def test_job_learns_resumes_on_two_ranks_and_exports(toy_flags, tiny_model, tmp_path):
    out, flags = tmp_path / "run", toy_flags + " --lr 5e-3 --lora-rank 8 --eval-every 6"
    run_forked(out, f"{flags} --steps 10 --kl-coef 0.001")
    job = run_forked(out, "--resume --steps 12 --trainer-workers 2")
    assert_no_row_is_lost_or_repeated(job, 12)
    metrics, evaluations = job.read(), job.read("evals")
    assert evaluations[-1]["reward"] > evaluations[0]["reward"] + 0.15
    assert max(record["logp_gap"] or 0 for record in metrics) < 1e-4
    assert abs(metrics[0]["kl"]) < 1e-4 and metrics[-1]["kl"] > 0.5

    assert_exports_agree(out, tiny_model)
    export_checkpoint(str(out / "checkpoints/step-12"), tmp_path / "exported", "float32")
    assert_tensors_close(
        *(load_file(d / "model.safetensors") for d in (tmp_path / "exported", out / "model"))
    )
    checkpoint_bytes = sum(path.stat().st_size for path in out.glob("checkpoints/*/*.distcp"))
    assert checkpoint_bytes < (out / "model/model.safetensors").stat().st_size
    assert (out / "best/adapter_model.safetensors").exists()
    assert (
        "--resume cannot change --lora-rank" in run_forked(out, "--resume --lora-rank 4", 1).output
    )

    # The moved adapter is evaluated as its merged model is. Its base moved with it.
    moved = shutil.move(out, tmp_path / "moved")
    completions = []
    for name in ("adapter", "model"):
        options = f"--model {moved / name} --steps 0 --eval-temperature 0"
        samples = run_forked(tmp_path / name, f"{toy_flags} {options}").read("eval_samples")
        completions.append([sample["completion"] for sample in samples])
    assert completions[0] == completions[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "flags", "expected_rank"),
    [
        ({"use_rslora": True, "layers_to_transform": [1]}, "--kl-coef 0.1 --critic", 2),
        ({}, "--lora-rank 4", 4),
        ({"use_dora": True}, "", 0),
        ({"alpha_pattern": {"q_proj": 40}, "modules_to_save": ["norm"]}, "--lora-rank 2", 2),
    ],
)
def test_run_starts_from_adapter_of_peft(
    toy_flags, tiny_model, tmp_path, options, flags, expected_rank
):
    out, expected = tmp_path / "run", save_foreign_adapter(tiny_model, tmp_path / "a", **options)
    run_forked(out, f"{toy_flags} --model {tmp_path}/a --steps 1 --lr 0 --eval-rows 0 {flags}")
    shutil.rmtree(tmp_path / "a")
    job = run_forked(out, "--resume --steps 2")
    assert read_config(out)["lora_rank"] == expected_rank
    assert (out / "inputs/adapter").exists() == ("use_rslora" in options)
    assert all(abs(record.get("kl", 0)) < 1e-4 for record in job.read())  # --model is the reference
    torch.testing.assert_close(compute_logits(out / "model"), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_run_continues_multimodal_adapter_with_its_own_chat_template(tmp_path):
    base = save_multimodal_model(make_model("gemma3_text"), tmp_path / "base")
    expected = save_foreign_adapter(base, tmp_path / "a", target_modules=["q_proj", "fc1"])
    make_tokenizer("adapter:" + TEMPLATE).save_pretrained(tmp_path / "a")
    flags = make_toy_flags(tmp_path / "a", tmp_path) + " --steps 1 --lr 0 --eval-rows 0"
    out = run_forked(tmp_path / "run", flags).out
    torch.testing.assert_close(compute_logits(out / "model"), expected, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(out / "model").chat_template.startswith("adapter:")


def test_adapter_template_in_tokenizer_config_replaces_base_template_file(tiny_model, tmp_path):
    save_foreign_adapter(tiny_model, adapter := tmp_path / "a")
    make_tokenizer("adapter").save_pretrained(adapter, save_jinja_files=False)
    config = Config(model=str(adapter), out=str(tmp_path / "run"))
    stored = inputs.store_model(inputs.resolve_model(config, None), config)
    assert AutoTokenizer.from_pretrained(stored).chat_template == "adapter"
    assert torch.equal(compute_logits(stored), compute_logits(tiny_model))


def test_merge_keeps_separate_head_and_refuses_unused_tensor(tmp_path):
    base = save_model(make_model(tie_word_embeddings=False), tmp_path / "base")
    expected = save_foreign_adapter(base, adapter := tmp_path / "a")
    config = read_config(tmp_path / "base") | {"tie_word_embeddings": True}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    export_merged_model(base, adapter, tmp_path / "merged")
    torch.testing.assert_close(compute_logits(tmp_path / "merged"), expected, atol=1e-4, rtol=0)

    config = read_config(adapter, "adapter_config.json") | {"target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="cannot merge the adapter"):
        export_merged_model(base, adapter, tmp_path / "other")


@pytest.mark.slow
def test_invalid_flags_and_adapters_are_refused(toy_flags, tiny_model, tmp_path):
    out, adapter = tmp_path / "run", tmp_path / "a"
    assert_launch_fails(out, f"{toy_flags} --lora-rank 513", "--lora-rank must be from 0 to 512")
    assert_launch_fails(out, f"{toy_flags} --lora-targets q_proj", "need --lora-rank")
    save_foreign_adapter(tiny_model, adapter)
    config, flags = read_config(adapter, "adapter_config.json"), f"{toy_flags} --model {adapter}"
    for changes, message in [
        ({"base_model_name_or_path": str(tmp_path / "absent")}, "absent' does not exist"),
        ({"task_type": "SEQ_CLS"}, "is an adapter for SEQ_CLS"),
        ({"r": 3}, "does not fit its base model"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(config | changes))
        assert message in run_forked(out, flags, status=1).output and not out.exists()
    (adapter / "adapter_model.safetensors").write_bytes(b"truncated")
    assert_launch_fails(out, flags, "cannot read the adapter")


@pytest.mark.vllm
def test_job_learns_on_vllm(toy_flags, tiny_model, tmp_path):
    flags = "--engine vllm --dtype bfloat16 --lora-rank 8 --lr 5e-3 --steps 12 --eval-rows 0"
    job = run(tmp_path / "run", f"{toy_flags} {flags} --gpus {int(torch.cuda.is_available())}")
    rewards = [record["reward"] for record in job.read()]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.1
    assert job.read()[-1]["checked_version"] >= 10


def prepare_dpo():
    os.environ.update(CPU_SETTINGS)  # or the command would start again, to set them


def run_dpo(tmp_path, name, flags):
    rows = [
        {"prompt": f"{i}:", "chosen": "111", "rejected": "abc", "kind": "isdigit"}
        for i in range(40)
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = f"--data {tmp_path}/pairs.jsonl --out {tmp_path / name} --batch-size 8 {flags}"
    log_path = tmp_path / f"{name}.log"
    status = fork_server.run_script(ROOT / "dpo.py", arguments.split(), log_path, prepare_dpo)
    assert status == 0, log_path.read_text()
    return tmp_path / name


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "reward", "iterative"])
def test_dpo_command_trains_adapter(tiny_model, tmp_path, method):
    flags = f"--model {tiny_model} --method {method} --lora-rank 4 --lr 3e-3"
    if method == "iterative":
        flags += f" --reward {FUNCTIONS_FILE}:reward --rounds 2 --max-new-tokens 8"
    out = run_dpo(tmp_path, "run", flags)
    before, after = read_config(out, "results.json")["table"]
    if method == "iterative":
        assert after["held-out reward"] > before["held-out reward"] + 0.05
    else:
        assert after["held-out loss"] < before["held-out loss"] / 2
    model_class = AutoModelForSequenceClassification if method == "reward" else AutoModelForCausalLM
    assert_exports_agree(out, out / "initial_model", model_class)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora-rank 0"])
def test_dpo_command_starts_from_adapter(tiny_model, tmp_path, flags):
    expected = save_foreign_adapter(tiny_model, tmp_path / "a")
    out = run_dpo(tmp_path, "run", f"--model {tmp_path}/a --lr 0 --epochs 1 {flags}")
    assert (out / "adapter").exists() == (not flags)
    torch.testing.assert_close(compute_logits(out / "model"), expected, atol=1e-4, rtol=0)
