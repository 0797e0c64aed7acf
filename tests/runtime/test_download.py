"""A hub model is pinned to one commit. The hub here is a cache directory, used offline."""

import json
import shutil

import model_fixtures
import pytest
from huggingface_hub.utils import filter_repo_objects
from job_runner import run

from runtime import download

COMMITS = ["a" * 40, "b" * 40]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Two commits of the model `owner/tiny`. The branch main is at the first."""
    directory = tmp_path / "cache" / "models--owner--tiny"
    for seed, commit in enumerate(COMMITS):
        model = model_fixtures.make_model(seed=seed)
        model_fixtures.save_model(model, directory / "snapshots" / commit)
    (directory / "refs").mkdir()
    (directory / "refs" / "main").write_text(COMMITS[0])
    for name, value in [("HF_HUB_CACHE", str(directory.parent)), ("HF_HUB_OFFLINE", "1")]:
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return directory


def test_resume_keeps_commit_after_main_moves(repository, toy_flags, tmp_path):
    job = run(tmp_path / "run", f"{toy_flags} --model owner/tiny --steps 1 --kl-coef 0.1 --lr 1e-6")
    settings = json.loads((job.out / "config.json").read_text())
    assert (settings["model"], settings["model_revision"]) == ("owner/tiny", COMMITS[0])
    (repository / "refs" / "main").write_text(COMMITS[1])
    # The reference model is read from --model again. The other commit would give a large KL.
    assert abs(run(job.out, "--resume --steps 2").read()[1]["kl"]) < 0.05
    rejected = run(job.out, f"--resume --steps 3 --model-revision {COMMITS[1]}", status=1)
    assert f"has --model-revision {COMMITS[0]}" in rejected.output


def test_each_request_matches_a_file_and_skips_other_subdirectories(tmp_path, monkeypatch):
    def record_matches(model, revision, **patterns):
        matches.append(list(filter_repo_objects(["config.json", "onnx/config.json"], **patterns)))
        return tmp_path

    matches = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", record_matches)
    download.fetch_config("owner/tiny", None)
    assert matches == [["config.json"]] * 2


def test_missing_model_and_missing_weights_are_reported(repository):
    with pytest.raises(ValueError, match="--model owner/other is no directory"):
        download.fetch_config("owner/other", None)
    directory, commit = download.fetch_config("owner/tiny", COMMITS[1])
    download.fetch_weights("owner/tiny", commit)
    shutil.move(f"{directory}/model.safetensors", f"{directory}/model.onnx")
    with pytest.raises(ValueError, match="no safetensors or PyTorch weights"):
        download.fetch_weights("owner/tiny", commit)
