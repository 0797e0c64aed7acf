"""The measurements of the DPO versus PPO benchmarks, against enumeration and known answers."""

import itertools
import math

import pytest
import torch

from benchmarks import dpo_shift, dpo_shift_task, grid_search, ppo_factors, synchronous_ppo


def test_optimum_equals_enumeration_of_all_completions(monkeypatch):
    monkeypatch.setattr(dpo_shift_task, "COMPLETION_LENGTH", 3)
    torch.manual_seed(0)
    logits, token_scores, beta = torch.randn(4, 4), torch.randn(4), 0.7
    ids = torch.tensor(list(itertools.product(range(4), repeat=4))).view(4, -1, 4)  # by prompt
    logp_ref = logits.log_softmax(1)[ids[..., :-1], ids[..., 1:]].sum(2)
    rewards = token_scores[ids[..., 1:]].sum(2)
    logp = (logp_ref + rewards / beta).log_softmax(1)
    expected = [(logp.exp() * x).sum(1).mean().item() for x in (rewards, logp - logp_ref)]
    actual = dpo_shift_task.compute_optimum(logits, token_scores, beta)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_reward_is_read_where_the_kl_first_reaches_its_limit():
    curve = [{"KL": kl, "reward": r} for kl, r in [(0, 0), (3, 2), (7, 1), (3.5, 9)]]
    assert dpo_shift.interpolate_reward(curve, max_kl=4) == 1.75
    assert dpo_shift.interpolate_reward(curve[:2], max_kl=4) == 2


def test_grid_search_selects_the_best_mean_and_reports_an_edge():
    scores = {(2, 1): [0.6, 0.6], (3, 2): [1.0, 0.0]}
    row, records = grid_search.search_grid(
        {}, {"lr": (1, 2, 3), "beta": (1, 2)}, [0, 1],
        lambda trial, case: scores.get((trial["lr"], trial["beta"]), [0, 0])[case],
    )  # fmt: skip
    assert row == {"lr": "2", "beta": "1", "validation score": 0.6, "at an edge": "beta"}
    assert len(records) == 6


def test_synchronous_ppo_trains_on_fresh_samples_and_increases_the_reward():
    torch.manual_seed(0)
    policy = synchronous_ppo.build_tiny_model(vocab_size=3, layer_count=1)
    prompts = torch.randint(3, (32, 2))
    config = synchronous_ppo.make_ppo_config(lr=3e-3, steps=3, max_new_tokens=2, minibatches=2)

    def compute_rewards(ids):
        return (ids[:, 2:] == 1).float().mean(1)

    for metrics in synchronous_ppo.run_ppo_steps(policy, config, lambda: prompts, compute_rewards):
        assert metrics["fresh_tokens"] == 64 and metrics["logp_gap"] < 1e-5
    assert compute_rewards(synchronous_ppo.sample_completions(policy, prompts, 2)[0]).mean() > 0.55


def test_only_the_sorted_list_is_rewarded():
    prompt = [3, 1, 4, 1, 5, 9, 2, 6, ppo_factors.SEPARATOR]
    ids = torch.tensor([prompt + [1, 1, 2, 3, 4, 5, 6, 9], prompt + [1, 2, 2, 3, 4, 5, 6, 9]])
    assert ppo_factors.compute_rewards(ids).tolist() == [10, 0]


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"answers": 255}, "--answers must be at least 256"),
        ({"lr": math.nan}, "--lr must be"),
        ({"seeds": ()}, "--seeds must each be"),
        ({"tune": True, "lr": 1e-4}, "omit --lr"),
        ({"tune": True, "seeds": (5,)}, "omit --seeds"),
    ],
)
def test_ppo_factors_refuses_bad_flags(flags, message):
    with pytest.raises(ValueError, match=message):
        ppo_factors.Options(**flags).validate_values()
