"""Output directories that earlier commits wrote, in tests/stored_runs/COMMIT/, must still resume.

Each was trained for 2 steps. 27db4b7 and ebbc59d used 2 ranks, and the latter --critic, --kl-coef,
--reference-ema and --eval-every. Their config.json has relative paths, which the tests replace.
b8894e8 and c64def4-lora are of format 2, with --reference-ema. The paths that they name are gone.
"""

import json
import shutil
from pathlib import Path

import model_fixtures
import pytest
import torch
import torch.distributed.checkpoint as dcp
from job_runner import ROOT, run, run_forked
from safetensors.torch import load_file

from runtime.critic import ValueNormalizer
from runtime.storage import append_records, read_records

pytestmark = pytest.mark.slow


def copy_stored_run(commit, directory):
    out = shutil.copytree(ROOT / "tests" / "stored_runs" / commit, directory / "run")
    # The stored runs started from other weights, so a tensor that is not restored differs.
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = model_fixtures.make_model(seed=1, tie_word_embeddings=True, **shape)
    settings = json.loads((out / "config.json").read_text())
    settings["model"] = model_fixtures.save_model(model, directory / "base")
    if settings["reward"]:
        (directory / "reward.py").write_text(
            "def compute_reward(completion, row):\n    return sum(map(str.isalpha, completion))\n"
        )
        settings["reward"] = str(directory / settings["reward"])
    (out / "config.json").write_text(json.dumps(settings))
    return out


def read_checkpoint(path):
    """Return every entry of the checkpoint, unsharded, under its stored key."""
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, dcp.TensorStorageMetadata)
        else None
        for key, entry in dcp.FileSystemReader(path).read_metadata().state_dict_metadata.items()
    }
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def test_format_1_run_resumes(tmp_path):
    out = copy_stored_run("27db4b7", tmp_path)
    before = read_records(out / "metrics.jsonl")

    saved = load_file(out / "model" / "model.safetensors")
    shutil.rmtree(out / "model")
    run(out, "--resume")  # nothing is left to train, so it only exports the checkpoint again
    torch.testing.assert_close(
        load_file(out / "model" / "model.safetensors"), saved, atol=0, rtol=0
    )
    after = run(out, "--resume --steps 3").read()
    assert after[:2] == before and after[2]["logp_gap"] < 1e-4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resume_restores_critic_value_moments_and_reference(tmp_path):
    out = copy_stored_run("ebbc59d", tmp_path)
    stored = read_checkpoint(out / "checkpoints" / "step-2")
    stored_metrics = read_records(out / "metrics.jsonl")
    stored_evals = read_records(out / "evals.jsonl")

    # With a learning rate of 0, the next checkpoint is a known function of the restored state.
    job = run(out, "--resume --steps 3 --lr 0")
    resumed = read_checkpoint(out / "checkpoints" / "step-3")
    assert resumed.keys() == stored.keys()

    parameters = [key.removesuffix(".exp_avg") for key in stored if key.endswith(".exp_avg")]
    assert "critic.head.weight" in parameters and stored["critic.head.weight.weight"].any()
    for name in parameters:  # of the actor and of the critic
        assert torch.equal(resumed[f"{name}.weight"], stored[f"{name}.weight"]), name
        assert resumed[f"{name}.step"] == 3, name
        # Adam decays its second moment by beta2 and adds a non-negative term.
        assert (resumed[f"{name}.exp_avg_sq"] >= 0.998 * stored[f"{name}.exp_avg_sq"]).all(), name

    # The first entry is the moving average of 1, which depends only on the number of updates.
    assert resumed["value_moments"][0].item() == pytest.approx(1 - ValueNormalizer.DECAY**3)

    reference_keys = [key for key in stored if key.startswith("reference.")]
    assert reference_keys
    reference_ema = json.loads((out / "config.json").read_text())["reference_ema"]
    for key in reference_keys:
        actor_weight = stored[key.removeprefix("reference.model.") + ".weight"]
        torch.testing.assert_close(resumed[key], stored[key].lerp(actor_weight, reference_ema))

    metrics, evals = job.read(), job.read("evals")
    assert metrics[:2] == stored_metrics and metrics[2]["logp_gap"] < 1e-4
    assert evals[:3] == stored_evals and [record["step"] for record in evals] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["ebbc59d-data", "ebbc59d-eval-data"])
def test_format_1_run_keeps_its_rows_and_their_order(name, tmp_path):
    """next_steps.json has the prompts of steps 3 and 4 when that commit resumed the run itself."""
    out = copy_stored_run(name, tmp_path)
    settings = json.loads((out / "config.json").read_text())
    for flag, numbers in [("data", range(60)), ("eval_data", range(55, 65))]:
        if settings[flag]:
            settings[flag] = str(tmp_path / settings[flag])
            rows = [{"prompt": f"row {i}"} for i in numbers]
            append_records(Path(settings[flag]), rows)
    (out / "config.json").write_text(json.dumps(settings))
    stored_evals = read_records(out / "evals.jsonl")

    job = run_forked(out, "--resume --steps 3")
    assert ("5 rows of --eval-data are also trained on" in job.output) == ("eval" in name)
    assert [path.name for path in out.glob("best*")] == ["best"] and len(job.read("changes")) == 1
    Path(settings["data"]).unlink()  # the migrated run has its own copy
    job = run_forked(out, "--resume --steps 4")
    prompts = [s["prompt"].removeprefix("<s>") for s in job.read("samples") if s["step"] > 2]
    assert prompts == json.loads((out / "next_steps.json").read_text())
    evals = job.read("evals")
    assert evals[:3] == stored_evals and {r["rows"] for r in evals} == {stored_evals[0]["rows"]}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["b8894e8", "c64def4-lora"])
def test_format_2_run_resumes_from_its_own_inputs(name, tmp_path):
    out = shutil.copytree(ROOT / "tests" / "stored_runs" / name, tmp_path / "run")
    stored, exported = (
        read_checkpoint(out / "checkpoints/step-2"),
        load_file(out / "model/model.safetensors"),
    )
    job = run_forked(out, "--resume --steps 3 --lr 0")
    assert len(job.read()) == 3 and job.read()[2]["logp_gap"] < 1e-4
    torch.testing.assert_close(load_file(out / "model/model.safetensors"), exported, atol=0, rtol=0)
    resumed = read_checkpoint(out / "checkpoints/step-3")
    assert resumed.keys() == stored.keys()
    references = {key: key.removeprefix("reference.model.") for key in stored if "reference" in key}
    assert references
    for key, parameter_name in references.items():
        torch.testing.assert_close(
            resumed[key], stored[key].lerp(stored[f"{parameter_name}.weight"], 0.25)
        )
