"""`python red.py`: train RED and its baselines from one clone, and test them under commands."""

import copy
import functools
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import red
from demos import sentence_encoder
from demos.commands import TrainingRun, check_common_options, compute_fingerprint, parse_options
from demos.red import commanders, methods, rts, synonyms, terminal
from demos.red.demonstrations import Demonstrations, generate_demonstrations, read_demonstrations
from demos.red.evaluation import Evaluator
from red import Player, Settings
from runtime import reporting, resumable
from runtime.config import check_ranges
from runtime.progress import show_elapsed_time
from runtime.user_functions import UserFunction

MakeGames = Callable[[int, int], red.Game]  # from the number of games and a seed
Scores = dict[str, dict[str, float]]  # by method, then by row


@dataclass(frozen=True)
class Options:
    """Train a policy that wins a strategy game and still obeys commands."""

    full: bool = False
    """Add the baselines IRL, Switch and Joint."""
    play: bool = False
    """Train nothing: show a game in the terminal, and take commands from the keyboard."""
    policy: str | None = None
    """The file to --play with. None is the newest in runs/."""
    demonstrations: str | None = None
    """JSONL of observation, command, action and, optionally, allowed. None makes synthetic ones."""
    game: str | None = None
    """FILE.py:NAME, where NAME(games, seed) gives a red.Game. None is the built-in game."""
    opponent: Literal["hard", "easy"] = "hard"
    """In the built-in game. The hard one deals 3.25 times the damage, and attacks sooner."""
    encoder: str = sentence_encoder.MODEL_NAME
    """A mean-pooled sentence encoder from Hugging Face, or lstm to train the paper's encoder."""
    rounds: int = Settings.rounds
    """Each is 5 batches of games for PPO, and then for RED a pass of cloning."""
    batch_games: int = 256
    lr: float | None = None
    """PPO's learning rate. None is each method's tuned one, or 0.002 with --game."""
    own_ratio: float = Settings.own_ratio
    """RED's own won steps for each demonstrated step in a pass of cloning."""
    beta: float = Settings.beta
    """Joint's weight on the cloning loss."""
    irl_weight: float = Settings.irl_weight
    synthetic_games: int = 2000
    """The number of games to demonstrate."""
    test_games: int = 1200
    """For each cell of the table."""
    seed: int = 0
    seeds: int = 1
    """Repeat with this many, counting up from --seed."""
    out: str | None = None
    """The output directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out. Flags that are not given keep that run's values."""
    save_minutes: float = 15.0
    """Minutes between checkpoints. A stop signal and the end of a stage also write one."""

    def check(self) -> None:
        min_values = {0: "seed own_ratio beta irl_weight", 1: "rounds batch_games seeds"}
        check_ranges(self, min_values | {6: "synthetic_games test_games"})
        if self.lr is not None and not 0 < self.lr < 1:
            raise ValueError(f"--lr must be between 0 and 1, not {self.lr}")
        if self.game and (self.play or not self.demonstrations):
            raise ValueError("--game needs --demonstrations, and cannot be shown by --play")
        if self.game and self.opponent != Options.opponent:
            raise ValueError("--opponent is for the built-in game, and not for --game")
        if self.policy and not self.play:
            raise ValueError("--policy is for --play")
        if self.play and self.encoder != Options.encoder:
            raise ValueError(
                "--play uses the encoder that the policy was trained with: omit --encoder"
            )
        if not self.play:
            check_common_options(self)


def restore_implicit_options(options: Options) -> Options:
    """A run from before --opponent, --encoder and --lr continues with the values that it used."""
    saved = resumable.read_options(options.out)
    if not saved or "encoder" in saved["options"]:
        return options
    values: dict[str, Any] = {"encoder": methods.LSTM, "lr": 2e-3}
    if not options.game:
        values["opponent"] = "easy"
    flags = " ".join(f"--{name} {value}" for name, value in values.items())
    if any(getattr(options, k) not in (v, getattr(Options, k)) for k, v in values.items()):
        raise ValueError(f"--resume: the run has {flags}")
    print(f"--out is from an earlier release: it continues with {flags}, and is scored again")
    return replace(options, **values)


def compare_methods(
    options: Options, make_games: MakeGames, demonstrations: Demonstrations | None,
    encoder: red.SentenceEncoder | None, training_run: TrainingRun, seed: int,
) -> Scores:  # fmt: skip
    data_seed, train_seed, test_seed = methods.derive_seeds(seed)
    if not demonstrations:
        demonstrations, win_rate = generate_demonstrations(options.synthetic_games, data_seed)
        step_count = len(demonstrations.commands)
        print(f"{step_count:,} synthetic steps, by scripts that won {win_rate:.0%}", flush=True)
    settings = Settings(
        rounds=options.rounds,
        own_ratio=options.own_ratio,
        beta=options.beta,
        irl_weight=options.irl_weight,
    )
    cloned, train, validation = methods.build_policy(demonstrations, encoder, seed)

    def clone_policy() -> dict[str, Tensor]:
        print(f"cloning {len(train):,} steps", flush=True)
        return red.behaviour_cloning(cloned, train, settings, training_run.iterate).state_dict()

    def train_policy(name: str) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        games = make_games(options.batch_games, train_seed)
        game_objects = {"game_generator": games.random} if isinstance(games, rts.Games) else {}

        def iterate(items: Iterable[Any], objects: dict[str, Any]) -> Iterable[Any]:
            items = tqdm(items, f"seed {seed}, {name}", delay=2)
            return training_run.iterate(items, objects | game_objects, bool(options.game))

        default_lr = settings.lr if options.game else methods.LEARNING_RATES[name]
        method_settings = replace(settings, lr=options.lr or default_lr)
        return methods.METHODS[name](cloned, train, games, method_settings, iterate).state_dict()

    cloned.load_state_dict(training_run.run_stage(f"seed {seed}, BC", clone_policy))
    players: dict[str, Player] = {"BC": cloned.eval()}
    for name in methods.METHODS if options.full else ["RL", "RED"]:
        players[name] = trained = copy.deepcopy(cloned)
        stage_name = f"seed {seed}, {name}"
        trained.load_state_dict(
            training_run.run_stage(stage_name, functools.partial(train_policy, name))
        )
        trained.save(training_run.directory / f"{name.lower()}-{seed}.pt", encoder=options.encoder)
        if name == "RL" and options.full:
            players["Switch"] = red.switch(cloned, trained)

    def make_test_games() -> red.Game:
        training_run.exit_if_stopped()
        return make_games(options.test_games, test_seed)

    evaluator = Evaluator(make_test_games, cloned.spell, demonstrations, validation)
    test_synonyms = commanders.list_wordings(synonyms.TEST_SYNONYMS)
    return {
        name: evaluator.compute_scores(player, test_synonyms)
        for name, player in tqdm(players.items(), f"seed {seed}, test", unit="method", delay=2)
    }


def plot_wins(repeats: list[Scores], image_path: Path) -> None:
    """Plot a bar for each method's mean, and a point for each seed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, names = figure.subplots(), list(repeats[0])
    rows = ["no command", "oracle", "random", "adversarial", "obeys bad orders", "obeys synonyms"]
    rows = [row for row in rows if row in repeats[0]["RED"]]
    for i, name in enumerate(names):
        scores = np.array([[repeat[name][row] for repeat in repeats] for row in rows])
        positions = np.arange(len(rows)) + 0.8 * (i + 0.5) / len(names) - 0.4
        axes.bar(positions, scores.mean(1), 0.8 / len(names), label=name)
        axes.plot(positions, scores, "k.", markersize=3, clip_on=False)
    axes.set_xticks(range(len(rows)), [row if "obeys" in row else f"wins: {row}" for row in rows])
    axes.set(ylabel="% of games", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=len(names))
    figure.savefig(image_path, dpi=100)


def write_report(options: Options, repeats: list[Scores], output_directory: Path) -> None:
    def format_cell(name: str, row: str) -> str:
        scores = [repeat[name][row] for repeat in repeats]
        return reporting.format_mean_and_std(scores, 3 if "NLL" in row else 1)

    table = [
        {"": row} | {name: format_cell(name, row) for name in repeats[0]}
        for row in repeats[0]["RED"]
        if all(row in repeat["RED"] for repeat in repeats)
    ]
    print(f"\nWins and obedience, in % of {options.test_games} games")
    reporting.print_table(table)
    with reporting.report_plot_errors(output_directory / "wins.png"):
        plot_wins(repeats, output_directory / "wins.png")
    results = {"options": asdict(options), "table": table, "seeds": repeats}
    reporting.write_results(output_directory, results)


def run(given_options: Options) -> None:
    given_options.check()
    options = restore_implicit_options(given_options)
    make_games: MakeGames = functools.partial(rts.Games, opponent=options.opponent)
    if options.game:
        make_games = UserFunction("--game", options.game)
    demonstrations, fingerprint = None, ""
    if options.demonstrations:
        observations, allowed = make_games(options.batch_games, 0).reset()
        sizes = observations.shape[1], allowed.shape[1]
        with reporting.announce_reading("--demonstrations", options.demonstrations):
            uses_lstm = options.encoder == methods.LSTM
            demonstrations = read_demonstrations(options.demonstrations, *sizes, uses_lstm)
        fingerprint = compute_fingerprint([*demonstrations.columns, demonstrations.commands])
    with TrainingRun(options, ["seeds"], fingerprint) as training_run:
        directory = training_run.directory
        if options is not given_options and (directory / "results.json").exists():
            shutil.copy(directory / "results.json", directory / "results-earlier.json")
        encoder = methods.load_encoder(options.encoder)
        arguments = options, make_games, demonstrations, encoder, training_run
        # Not "seed N", which in an earlier release's checkpoint holds scores of other tests.
        repeats = [
            training_run.run_stage(
                f"seed {seed}, scores", functools.partial(compare_methods, *arguments, seed)
            )
            for seed in range(options.seed, options.seed + options.seeds)
        ]
        write_report(options, repeats, directory)


def play(options: Options) -> None:
    options.check()
    terminal.play_in_terminal(options.policy, options.opponent, options.seed)


def main() -> None:
    with reporting.exit_on_input_error():
        options = parse_options(Options())
        if options.play:
            return play(options)
        with show_elapsed_time():
            run(options)
