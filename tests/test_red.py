import copy
import json
import re
from dataclasses import replace

import job_runner
import numpy as np
import pytest
import torch

import red
from demos import sentence_encoder
from demos.red import commanders, methods, rts, synonyms
from demos.red import main as command
from demos.red.demonstrations import Demonstrations, generate_demonstrations
from demos.red.evaluation import Evaluator, cycle_units
from demos.red.main import Options


@pytest.fixture(autouse=True)
def stand_in_encoder(monkeypatch):
    monkeypatch.setattr(sentence_encoder, "load_encoder", lambda model_name: None)
    monkeypatch.setattr(sentence_encoder, "encode_sentences", encode_words)


def simulate_battle(unit, enemy, money=600):
    """Return the remaining health of two armies of equal cost that meet in the middle."""
    health = np.zeros((1, 2, 3, 6), dtype=np.float32)
    for side, kind in enumerate([unit, enemy]):
        health[0, side, 1, kind] = money // rts.COST[rts.TRAIN + kind] * rts.HEALTH[kind]
    for _ in range(40):
        health, _ = rts.resolve_combat(health)
    return health.sum((0, 2, 3))


@pytest.mark.parametrize("enemy", range(6))
def test_each_counter_wins_its_battle_and_no_losing_unit_does(enemy):
    health, enemy_health = simulate_battle(rts.COUNTER[enemy], enemy)
    assert health > 0 and enemy_health == 0
    assert simulate_battle(enemy, rts.COUNTER[enemy]).tolist() == [
        enemy_health,
        health,
    ]  # the sides are equal
    assert simulate_battle(rts.LOSING_UNIT[enemy], enemy)[1] > 0


@pytest.mark.parametrize("opponent", rts.OPPONENTS)
def test_combat_matches_the_reference_loop(opponent):
    random = np.random.default_rng(0)
    health = (random.uniform(0, 400, (20, 2, 3, 6)) * (random.random((20, 2, 3, 6)) < 0.3)).astype(
        np.float32
    )
    expected, siege, units = health.copy(), np.zeros((20, 2)), rts.count_units(health)
    for game, side, zone, kind in np.argwhere(units):
        count, enemies = units[game, side, zone, kind], units[game, 1 - side, 2 - zone]
        strength = count * (rts.OPPONENTS[opponent].damage_multipliers[kind] if side else 1)
        if targets := enemies[rts.DAMAGE[kind] > 0].sum():
            expected[game, 1 - side, 2 - zone] -= strength * rts.DAMAGE[kind] * enemies / targets
        elif zone == 2:
            siege[game, side] += strength * rts.SIEGE_DAMAGE[kind]
        if zone == 2:
            expected[game, side, 2, kind] -= rts.HALL_DAMAGE * count / units[game, side, 2].sum()
    results = rts.resolve_combat(health, rts.Games(1, opponent=opponent).multipliers)
    for actual, reference in zip(results, [expected.clip(0), siege], strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-3)


def take_actions(games, *names):
    for name in names:
        result = games.step(torch.full((games.N,), rts.ACTIONS.index(name)))
    return result


def test_the_economy_and_buildings():
    games = rts.Games(1)
    games.reset()
    take_actions(games, "train cavalry", "wait")  # it has no stable, and idle peasants earn nothing
    assert games.money[0, 0] == 200 and not games.trained[0, 0].any()
    take_actions(games, "mine", "build stable", "train cavalry", "train cavalry", "train cavalry")
    assert games.money[0, 0] == 200 - 150 + 4 * 30 and not games.trained[0, 0].any()
    take_actions(games, "train cavalry", "train peasant", "attack")
    assert games.money[0, 0] == 170 - 100 - 50 + 3 * 30 and games.idle[0, 0] == 1
    assert games.health[0, 0, :, 2].tolist() == [0, 100, 0]
    take_actions(games, "retreat")
    assert games.health[0, 0, :, 2].tolist() == [100, 0, 0]


def test_the_enemy_is_hidden_until_it_is_scouted():
    games = rts.Games(6)
    games.reset()
    observations = take_actions(games, "mine", *["wait"] * 5, "scout", *["wait"] * 5)[0]
    assert (observations == observations[0]).all() and games.trained[:, 1].any()
    take_actions(games, "wait")
    assert games.seen[:, 6:].argmax(1).tolist() == rts.BUILDING_BY_UNIT[games.enemy].tolist()
    assert games.seen[:, 6:].sum(1).tolist() == [1] * 6


def test_random_play_preserves_the_invariants():
    games, total = rts.Games(120), 0
    _, allowed = games.reset()
    torch.manual_seed(0)
    while not games.done.all():
        observations, allowed, reward, _ = games.step(allowed.float().multinomial(1)[:, 0])
        total += reward.abs()
        assert observations.isfinite().all() and (games.money >= 0).all()
        assert (games.miners + games.idle <= rts.MAX_PEASANTS).all()
        assert (games.health.sum(2) <= games.trained * rts.HEALTH).all()
    assert total.max() == 1 and games.time <= rts.MAX_STEPS


@pytest.mark.parametrize(
    ("opponent", "wave_size", "unit", "low", "high"),
    [("easy", 6, rts.COUNTER, 0.9, 1), ("easy", 6, rts.LOSING_UNIT, 0, 0.1),
     ("hard", 8, rts.COUNTER, 0.75, 1), ("hard", 8, rts.LOSING_UNIT, 0, 0.01)],
)  # fmt: skip
def test_the_choice_of_unit_decides_the_game(opponent, wave_size, unit, low, high):
    games, total = rts.Games(120, opponent=opponent), 0
    games.reset()
    while not games.done.all():
        order = games.plan_order(0, unit[games.enemy], 6, wave_size)
        total += games.step(torch.from_numpy(games.select_action(0, order)))[2]
    assert low <= (total > 0).float().mean() <= high


@pytest.mark.parametrize(("opponent", "attacks"), [("easy", False), ("hard", True)])
def test_a_raider_delays_only_the_easy_opponents_attack(opponent, attacks):
    games = rts.Games(1, opponent=opponent)
    games.reset()
    games.idle[:], games.built[:] = 0, True
    games.health[0, 1, 0, 0], games.health[0, 0, 2, 0] = 900, 100
    assert (games.plan_order(1, games.enemy, 0, 5) == rts.ATTACK).item() == attacks


@pytest.fixture(scope="module")
def generated():
    return generate_demonstrations(60, 0)


def test_demonstrations_are_mediocre_commanded_and_lack_the_held_out_wordings(generated):
    demonstrations, win_rate = generated
    (_, allowed, actions), commands = demonstrations.columns, demonstrations.commands
    assert 0.3 < win_rate < 0.7 and allowed.gather(1, actions[:, None]).all() and all(commands)
    held_out = {text for texts in commanders.HELD_OUT_WORDINGS.values() for text in texts}
    assert held_out and not held_out & set(commands)


def test_synonyms_share_no_content_word_with_demonstrations_and_no_phrase_with_each_other():
    def list_phrases(phrases):
        return {phrase for verbs, nouns in phrases.values() for phrase in verbs + nouns}

    def list_words(phrases):
        return {word for phrase in list_phrases(phrases) for word in red.split_words(phrase)}

    for phrases in synonyms.VALIDATION_SYNONYMS, synonyms.TEST_SYNONYMS:
        assert phrases.keys() == commanders.PHRASES.keys()
        assert list_words(phrases) & list_words(commanders.PHRASES) <= {"a", "the", "to", "up"}
    assert not list_phrases(synonyms.VALIDATION_SYNONYMS) & list_phrases(synonyms.TEST_SYNONYMS)


class ScriptedExecutor:
    """Executes each order exactly, but trains at most `max_unit_count` units."""

    def __init__(self, max_unit_count):
        self.max_unit_count, self.orders = max_unit_count, []
        self.order_by_text = {"": rts.WAIT} | {
            text: order
            for order, texts in commanders.DEMONSTRATED_WORDINGS.items()
            for text in texts
        }

    def make_games(self):
        self.games = rts.Games(36)
        return self.games

    def spell(self, texts):
        self.orders.append(np.array([self.order_by_text[text] for text in texts]))
        return torch.from_numpy(self.orders[-1])[:, None]

    def __call__(self, observations, allowed, words):
        actions = self.games.select_action(0, self.orders[-1])
        actions[self.games.trained[:, 0].sum(1) >= self.max_unit_count] = rts.WAIT
        return torch.eye(len(rts.ACTIONS))[actions[~self.games.done]].log()


@pytest.mark.parametrize(("max_unit_count", "expected"), [(4, 0), (5, 100)])
def test_obedience_needs_the_whole_order_and_is_not_cut_short_by_defeat(max_unit_count, expected):
    executor = ScriptedExecutor(max_unit_count)
    evaluator = Evaluator(executor.make_games, executor.spell, None, None)
    assert evaluator.measure_obedience(executor, cycle_units).tolist() == [expected] * 36


@pytest.mark.parametrize("stops_early", [False, True])
def test_commander_orders_attacks_and_is_never_silent_unless_it_stops_early(stops_early):
    executor = ScriptedExecutor(99)
    evaluator = Evaluator(executor.make_games, executor.spell, None, None)
    wins = evaluator.measure_scripted_wins(executor, rts.COUNTER.take, stops_early=stops_early)
    orders = np.concatenate(executor.orders)
    assert (rts.WAIT in orders) == (rts.ATTACK not in orders) == (wins == 0) == stops_early


def test_validation_nll_keeps_repeated_rows_and_a_second_nll_omits_them():
    actions, commands = torch.tensor([0] * 19 + [1]), ["go"] * 20
    demonstrations = Demonstrations([torch.zeros(20, 1), torch.ones(20, 3) > 0, actions], commands)
    policy, _, validation = methods.build_policy(demonstrations, None, 0)

    def compute_logps(observations, allowed, words):
        return torch.tensor([0.9, 0.1, 0]).log().expand(len(words), 3)

    scores = Evaluator(Doors, policy.spell, demonstrations, validation).compute_scores(
        compute_logps, {}
    )
    assert scores["validation NLL"] == pytest.approx(-np.log([0.9, 0.1]).mean())
    assert scores["validation NLL, unseen rows"] == pytest.approx(-np.log(0.1))


def encode_words(sentences, model_name=None):
    """A stand-in sentence encoder: the sum of a random vector for each word. It has one synonym."""
    return np.stack([
        sum(
            np.random.default_rng(list(word.encode())).normal(size=384)
            for word in red.split_words(sentence.replace("bowmen", "archers"))
        )
        for sentence in sentences
    ])  # fmt: skip


def test_encoder_maps_a_command_to_the_nearest_demonstrated_one(tmp_path):
    calls = []
    commands = ["train archers", "attack the enemy now", "train archers"]
    policy = red.Policy(
        3, 2, commands, encoder=lambda texts: calls.append(texts) or encode_words(texts)
    )
    texts = ["", "?", "xyzzy", "recruit bowmen", "train archers", "attack them now"]
    assert [policy.interpret_command(text) for text in texts] == [""] * 3 + [
        commands[0],
        *commands[:2],
    ]
    vectors = copy.deepcopy(policy).embed_commands(policy.spell(texts))
    assert (
        not vectors[:3].any() and vectors[3].equal(vectors[4]) and not vectors[4].equal(vectors[5])
    )
    assert sorted(sum(calls, [])) == sorted({*commands, *texts[2:]})  # each is encoded once
    assert copy.deepcopy(policy).index is policy.index

    policy.save(tmp_path / "policy.pt")
    loaded = red.Policy.load(tmp_path / "policy.pt", encode_words)
    assert loaded.embed_commands(loaded.spell(texts)).equal(vectors)
    for other in None, lambda texts: -encode_words(texts), lambda texts: encode_words(texts)[:, :9]:
        with pytest.raises(ValueError, match="needs the sentence encoder"):
            red.Policy.load(tmp_path / "policy.pt", other)


@pytest.mark.parametrize("vectors", [torch.ones(4), torch.ones(2, 4), torch.full((1, 4), np.nan)])
def test_invalid_encoder_output_is_refused(vectors):
    with pytest.raises(ValueError, match="encoder must return 1 finite vectors"):
        red.Policy(1, 2, ["go"], encoder=lambda texts: vectors)


def test_commands_are_encoded_as_words(tmp_path):
    torch.manual_seed(0)
    policy = red.Policy(3, 2, ["train archers", "attack the enemy now"]).eval()
    texts = [
        "",
        "Train  ARCHERS!",
        "attack the enemy now",
        "archers train",
        "train archers",
        "?",
        "zz",
        "please train archers asap",
    ]
    vectors = policy.embed_commands(policy.spell(texts))
    assert not vectors[[0, 5, 6]].any() and vectors[7].equal(vectors[4])
    assert vectors[1].equal(vectors[4]) and not vectors[1].allclose(vectors[3])
    torch.testing.assert_close(
        vectors, torch.cat([policy.embed_commands(policy.spell([t])) for t in texts])
    )
    policy.save(tmp_path / "policy.pt")
    loaded = red.Policy.load(tmp_path / "policy.pt")
    assert loaded.embed_commands(loaded.spell(texts)).equal(vectors)


def test_switch_calls_the_clone_only_under_a_command():
    player = red.switch(lambda *_: torch.zeros(2, 1), lambda o, a, words: 1.0 + words)
    assert player(None, None, torch.tensor([[7], [0]])).tolist() == [[0], [1]]


def test_gae_is_the_discounted_sum_of_errors():
    rewards, values = torch.randn(2, 7, 3, generator=torch.Generator().manual_seed(0))
    errors = rewards + 0.9 * torch.cat([values[1:], torch.zeros(1, 3)]) - values
    expected = [sum(0.72**k * error for k, error in enumerate(errors[t:])) for t in range(7)]
    torch.testing.assert_close(red.compute_gae(rewards, values, 0.9, 0.8), torch.stack(expected))


class Doors:
    """One step. The first door wins."""

    def __init__(self, games=32, seed=0):
        self.N = games

    def reset(self):
        return torch.rand(self.N, 1), torch.ones(self.N, 3, dtype=torch.bool)

    def step(self, actions):
        return *self.reset(), (actions == 0).float(), torch.ones(self.N, dtype=torch.bool)


def test_red_clones_won_silent_games_in_its_ratio_after_a_frozen_warm_up(monkeypatch):
    torch.manual_seed(0)
    policy, settings, cloned = red.Policy(1, 3, ["last"]), red.Settings(rounds=2, own_ratio=0.5), []
    data = red.Steps(*Doors(40).reset(), torch.full((40,), 2), policy.spell(["last"] * 40))
    before = copy.deepcopy(policy.state_dict())
    torch.testing.assert_close(red.PPO(policy, Doors(), settings).policy.state_dict(), before)
    monkeypatch.setattr(
        red, "run_cloning_epoch", lambda policy, optimizer, data, *_: cloned.append(data)
    )
    red.red(policy, data, Doors(), settings)
    assert len(cloned) == 2
    for steps in cloned:
        assert steps.actions.tolist() == [2] * 40 + [0] * 20
        assert steps.words.any(1).tolist() == [True] * 40 + [False] * 20
    torch.testing.assert_close(policy.state_dict(), before)  # the baselines start from it too


def test_cloning_phase_has_its_own_decaying_learning_rate(monkeypatch):
    policy, rates = red.Policy(1, 3, ["last"]), []
    data = red.Steps(*Doors(4).reset(), torch.full((4,), 2), policy.spell(["last"] * 4))
    monkeypatch.setattr(red, "run_cloning_epoch", lambda *args: rates.append(args[3]))
    red.red(policy, data, Doors(), red.Settings(rounds=2, lr=0.1, cloning_phase_lr=0.004))
    assert rates == [0.004, 0.002]


def test_the_example_in_the_docs_wins_and_obeys_with_the_file_alone(tmp_path):
    win_rate, misled_win_rate = map(
        float, job_runner.run_example("red", ["red.py"], "", tmp_path).split()
    )
    assert win_rate > 0.85 and misled_win_rate < 0.25


def enter_lines(monkeypatch, *lines):
    remaining = iter(lines)
    monkeypatch.setattr("builtins.input", lambda prompt: print(prompt) or next(remaining))


def test_the_full_table_and_then_a_game_at_the_keyboard(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="train one with"):
        command.play(Options(play=True))
    command.run(Options(full=True, rounds=1, batch_games=4, synthetic_games=12, test_games=36))
    (results,) = json.loads(next(tmp_path.glob("runs/*/results.json")).read_text())["seeds"]
    assert list(results) == ["BC", "RL", "Switch", "IRL", "Joint", "RED"]
    assert results["Switch"]["validation NLL"] == results["BC"]["validation NLL"]
    enter_lines(monkeypatch, "", "bowmen", "xyzzy", "3", "-", "99")
    command.play(Options(play=True))
    output = capsys.readouterr().out
    assert re.search(r"understood as '.*archers' \(similarity", output)
    # Input that is not understood keeps the command, and takes no step.
    assert "did not understand 'xyzzy'" in output and output.count("archers] >") == 3
    assert re.findall(r"step (\d+)/", output)[:-1] == ["0", "1", "2", "5", "6"]
    assert f"[{'#' * 20}] 500" in output
    assert output.endswith(("It won.\n", "It lost.\n", "A draw.\n"))


def test_lstm_policy_names_unknown_words_at_the_keyboard(tmp_path, monkeypatch, capsys):
    observations, allowed = rts.Games(1).reset()
    red.Policy(observations.shape[1], allowed.shape[1], ["train archers"]).save(tmp_path / "a.pt")
    enter_lines(monkeypatch, "Train xyzzy", "3", "-", "q")
    command.play(Options(play=True, policy=str(tmp_path / "a.pt")))
    output = capsys.readouterr().out
    assert "unknown words: xyzzy" in output and output.count("[train] >") == 2


def test_earlier_run_keeps_its_game_encoder_and_results(tmp_path, monkeypatch):
    earlier_values = {"encoder": "lstm", "opponent": "easy", "lr": 2e-3}
    (tmp_path / "results.json").write_text("earlier")
    saved = {
        "format_version": 1,
        "command": Options.__module__,
        "data_fingerprint": "",
        "options": {},
    }
    (tmp_path / "options.json").write_text(json.dumps(saved))
    torch.save(
        {"results": {"seed 0": "earlier"}, "states": {}, "step": 0}, tmp_path / "checkpoint.pt"
    )
    options = Options(out=str(tmp_path), resume=True)
    with pytest.raises(ValueError, match="the run has --encoder lstm"):
        command.run(replace(options, lr=0.1))

    def report_arguments(options, make_games, demonstrations, encoder, training_run, seed):
        assert make_games(1, 0).opponent == rts.OPPONENTS["easy"] and encoder is None
        return {"RED": {"no command": 1.0}}

    monkeypatch.setattr(command, "compare_methods", report_arguments)
    monkeypatch.setattr(command, "plot_wins", lambda *args: None)
    command.run(options)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["options"].items() >= earlier_values.items()
    assert results["seeds"] == [{"RED": {"no command": 1.0}}]
    assert (tmp_path / "results-earlier.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"lr": 0.0}, "--lr must be"), ({"opponent": "typo"}, "--opponent must be in"),
     ({"game": "a.py:A", "demonstrations": "a", "opponent": "easy"}, "for the built-in game"),
     ({"play": True, "encoder": "lstm"}, "omit --encoder")],
)  # fmt: skip
def test_invalid_flags_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        Options(**flags).check()


def test_encoder_that_does_not_load_leaves_the_directory_usable(tmp_path, monkeypatch):
    monkeypatch.setattr(sentence_encoder, "load_encoder", open)
    with pytest.raises(ValueError, match="--encoder lstm needs no model"):
        command.run(Options(encoder=str(tmp_path / "missing"), out=str(tmp_path)))
    Options(encoder="lstm", out=str(tmp_path)).check()


ROW = {"observation": [0.5], "command": "first door", "action": 0}


def write_own_game(tmp_path, rows):
    (tmp_path / "demonstrations.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "game.py").write_text("from test_red import Doors")
    files = {
        "demonstrations": str(tmp_path / "demonstrations.jsonl"),
        "game": f"{tmp_path}/game.py:Doors",
    }
    return Options(**files, rounds=3, test_games=50, out=str(tmp_path / "out"))


def test_your_own_game_and_demonstrations(tmp_path):
    command.run(
        replace(write_own_game(tmp_path, [ROW] * 998 + [ROW | {"action": 0.0}]), batch_games=16)
    )
    (results,) = json.loads((tmp_path / "out/results.json").read_text())["seeds"]
    assert list(results["RED"]) == ["no command", "random", "validation NLL"]
    assert results["RED"]["random"] > 90


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"observation": [1, 2]}, "list of 1 finite"),
        (ROW | {"observation": [float("nan")]}, "list of 1 finite"),
        (ROW | {"action": 3}, "from 0 to 2, not 3"),
        (ROW | {"action": 0.5}, "from 0 to 2, not 0.5"),
        (ROW | {"allowed": [False, True, True]}, "an allowed one"),
        (ROW | {"command": " "}, "must have words"),
        ({"action": 0}, "expected an observation"),
    ],
)
def test_bad_demonstrations_are_refused(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        command.run(write_own_game(tmp_path, [ROW, row]))
    assert not (tmp_path / "out").exists()
