"""`python red.py --play`: show one game in the terminal, and take commands from the keyboard."""

from pathlib import Path

import numpy as np
import torch

import red
from demos.red import methods, rts
from runtime import reporting

BAR_WIDTH = 20


def load_policy(file: str | None, observation_size: int) -> red.Policy:
    """Load `file`, or the newest policy in runs/, with the encoder that the file names."""
    saved_paths = Path("runs").glob("*/red-*.pt")
    path = file or max(saved_paths, key=lambda each: each.stat().st_mtime, default=None)
    if not path:
        raise ValueError("runs/ has no policy; train one with `python red.py`, or give --policy")
    try:
        saved = torch.load(path, weights_only=True)
        sizes, encoder_name = tuple(saved["recipe"][:2]), saved.get("encoder", methods.LSTM)
    except Exception as error:  # torch raises many types for a file that is not its own
        raise ValueError(f"{path} is not a policy saved by red.py: {error!r:.200}") from None
    if sizes != (observation_size, len(rts.ACTIONS)):
        raise ValueError(f"{path} was trained on another game")
    return red.Policy.load(path, methods.load_encoder(encoder_name))


def format_game(game: rts.Games) -> str:
    """Format the first game. Of the enemy's army and buildings, it shows what the player sees."""

    def format_army(health: rts.Floats) -> str:
        counts = zip(rts.count_units(health), rts.UNITS, strict=True)
        return ", ".join(f"{count:.0f} {unit}" for count, unit in counts if count) or "-"

    def format_names(names: list[str], mask: np.ndarray) -> str:
        return ", ".join(np.array(names)[mask]) or "-"

    def format_hall(health: float) -> str:
        bar = "#" * int(np.ceil(BAR_WIDTH * health / rts.HALL_HEALTH))
        return f"[{bar:.<{BAR_WIDTH}}] {health:3.0f}"

    hall, enemy_hall = map(format_hall, game.hall[0].clip(0))
    lines = [
        f"step {game.time}/{game.max_steps}   money {game.money[0, 0]}   peasants "
        f"{game.miners[0, 0]} mining, {game.idle[0, 0]} idle"
        + ", 1 scouting"
        * bool(game.scouting[0, 0]),
        f"  buildings   {format_names(rts.BUILDINGS, game.built[0, 0])}",
        f"  enemy has   {format_names(rts.UNITS + rts.BUILDINGS, game.seen[0])} (seen so far)",
    ]
    for i, (zone, bar) in enumerate([("home", hall), ("middle", ""), ("enemy hall", enemy_hall)]):
        army, enemy_army = format_army(game.health[0, 0, i]), format_army(game.visible[0, i])
        lines.append(f"  {zone:11} {bar:27} ours: {army:16} theirs: {enemy_army}")
    return "\n".join(lines)


def describe_interpretation(policy: red.Policy, text: str) -> str:
    """Return what to tell the user about how `policy` interprets `text`."""
    if not (command := policy.interpret_command(text)):
        return f"did not understand {text!r}; try other words"
    description = f"understood as {reporting.escape_control_characters(command)!r}"
    if policy.index:
        return f"{description} (similarity {policy.index.find_nearest([text])[0][1]:.2f})"
    unknown_words = [word for word in red.split_words(text) if word not in policy.vocabulary]
    return description + f"; unknown words: {', '.join(unknown_words)}" * bool(unknown_words)


def prompt_user(policy: red.Policy, command: str) -> tuple[str, int]:
    """Return the next command, and the number of steps to play: 0 to quit. Input that is not
    understood neither takes a step nor replaces `command`."""
    while True:
        try:
            text = input(f"[{command or 'no command'}] > ").strip()
        except EOFError:
            text = "q"
        if text.lower() in ("q", "quit"):
            return command, 0
        if not text or text.isdecimal():
            return command, max(1, int(text or 1))
        if text == "-":
            return "", 1
        print(f"  {describe_interpretation(policy, text)}")
        if new_command := policy.interpret_command(text):
            return new_command, 1


@torch.no_grad()
def play_in_terminal(policy_file: str | None, opponent: str, seed: int) -> None:
    game, command, remaining_steps = rts.Games(1, seed, opponent), "", 0
    observation, allowed = game.reset()
    policy = load_policy(policy_file, observation.shape[1])
    torch.manual_seed(seed)
    print('Type a command, such as "train archers" or "attack them". It holds until the next.')
    print("Enter takes a step, a number takes that many, - ends the command, and q quits.")
    while not game.done[0]:
        if not remaining_steps:
            print(f"\n{format_game(game)}")
            command, remaining_steps = prompt_user(policy, command)
            if not remaining_steps:
                return
        action = policy(observation, allowed, policy.spell([command])).exp().multinomial(1)[0]
        print(f"  step {game.time + 1}: {rts.ACTIONS[action]}")
        observation, allowed, reward, _ = game.step(action)
        remaining_steps -= 1
    print(f"\n{format_game(game)}\n{['A draw', 'It won', 'It lost'][int(reward)]}.")
