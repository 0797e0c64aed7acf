"""Each core file's example in the docs, run in a directory with only the files that its page names.

The papers' examples are run the same way by their own tests.
"""

import re

import job_runner
import model_fixtures
import pytest

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2".split()


def run_page(page, expected_files, model, directory, launcher=None):
    """Return the lines that the example prints."""
    text = (job_runner.ROOT / "docs" / f"{page}.md").read_text()
    (copy_sentence,) = re.findall(r"^Copy (.*?)\. ", text, re.M)
    assert re.findall(r"`(\w+\.py)`", copy_sentence) == expected_files
    return job_runner.run_example(page, expected_files, model, directory, launcher).splitlines()


@pytest.fixture(scope="module")
def unlisted_model(tmp_path_factory):
    """Granite scales its logits, attention and residuals, which generic code would ignore."""
    scales = {"logits_scaling": 0.02, "attention_multiplier": 0.3, "residual_multiplier": 0.5}
    model = model_fixtures.make_model("granite", initializer_range=0.002, **scales)
    return model_fixtures.save_model(model, tmp_path_factory.mktemp("granite"))


def test_trainer_runs_alone_under_torchrun(unlisted_model, tmp_path):
    lines = run_page("trainer", ["trainer.py"], unlisted_model, tmp_path, TORCHRUN)
    logp_gap, logp_gain = map(float, lines[-1].split())
    assert logp_gap < 1e-4 and logp_gain > 0


def test_rollout_runs_alone(unlisted_model, tmp_path):
    lines = run_page("rollout", ["rollout.py"], unlisted_model, tmp_path)
    assert [line.split(" ", 1)[1] for line in lines] == ["[0, 0, 0, 0, 1, 1, 1, 1]"] * 2


def test_trainer_and_rollout_alone_train_an_unlisted_family(unlisted_model, tmp_path):
    lines = run_page("minimal_loop", ["trainer.py", "rollout.py"], unlisted_model, tmp_path)
    _, rewards, logp_gaps = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert max(logp_gaps) < 1e-4
    assert rewards[-1] > 2 * rewards[0] + 0.05


def test_packing_runs_alone(tiny_model, tmp_path):
    lines = run_page("packing", ["packing.py"], tiny_model, tmp_path)
    packed_losses, own_losses = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert len(lines) == 2 and packed_losses == pytest.approx(own_losses, abs=1e-5)


def test_channel_runs_alone(tmp_path):
    lines = run_page("channel", ["channel.py"], "", tmp_path, launcher=[])
    pairs = [tuple(map(int, line.split())) for line in lines]
    assert [version for version, _ in pairs] == list(range(6))
    assert {version - oldest for version, oldest in pairs} == {0, 1}
