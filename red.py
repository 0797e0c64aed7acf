"""RED: a policy that plays to win under the empty command, and obeys any other command.

From "Grounded Reinforcement Learning: Learning to Win the Game under Human Commands" (NeurIPS
2022). Cloning people's games teaches what commands mean, and also to play as poorly as they did.
RL plays better but forgets the commands. RED maximizes the return under the *empty* command,
subject to a bound on the cloning loss. It alternates PPO with cloning on the demonstrations plus
its own won games, and the ratio of those two is what enforces the bound.

Departures: the policy is an MLP over a vector and picks one action from a list, and the value head
is a network of its own. The paper's appendix could not be checked, so the phase lengths, PPO's
settings and the details of Joint and IRL are this project's.

This file needs torch alone, and can be copied out; see docs/red.md.
"""

# N games of up to T steps; B steps in a batch; O observation features; A actions;
# W ids for each command.

import copy
import math
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_COMMAND_WORDS = 32  # the LSTM ignores later words
COMMAND_WIDTH = 32
MIN_SIMILARITY = 0.35  # a cosine; chosen for all-MiniLM-L6-v2
MAX_GAME_STEPS = 100_000

# A training loop runs over `iterate(items, objects)`, which may save and restore `objects`.
Iterate = Callable[[Iterable[Any], dict[str, Any]], Iterable[Any]]
# From sentences to their vectors, (sentences, dimensions), as a tensor or an array.
SentenceEncoder = Callable[[list[str]], Any]


def iterate_all(items: Iterable[Any], objects: dict[str, Any]) -> Iterable[Any]:
    return items


class Game(Protocol):
    """A batch of N games. A game is won if its rewards add up to more than 0."""

    def reset(self) -> tuple[Tensor, Tensor]:
        """Start new games. Returns the observations (N, O), and the allowed actions (N, A)."""

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns observations, allowed actions, rewards (N,) and done flags (N,). A game that is
        done must accept any action, and its outputs are ignored."""


@dataclass(frozen=True)
class Settings:
    cloning_epochs: int = 8
    cloning_lr: float = 3e-3
    value_warmup: int = 10  # batches of games
    rounds: int = 25
    ppo_batches: int = 5  # in a round
    lr: float = 2e-3  # PPO's; it falls to 0 over the rounds
    cloning_phase_lr: float = 2e-3  # RED's; it also falls to 0
    cloned_per_round: int = 16_384  # steps of the demonstrations
    own_ratio: float = 1.0  # |D_k| : |D|. A higher ratio loosens the bound on the cloning loss
    beta: float = 0.1  # Joint's weight on the cloning loss
    irl_weight: float = 0.01  # of IRL's learned reward
    minibatch: int = 1024
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.01

    def __post_init__(self) -> None:
        optional_names = "cloning_epochs value_warmup own_ratio beta irl_weight gae_lambda entropy"
        for name, value in vars(self).items():
            may_be_zero = name in optional_names.split()
            if not (value > 0 or (may_be_zero and value == 0)):
                bound = "at least 0" if may_be_zero else "positive"
                raise ValueError(f"{name} must be {bound}, not {value}")


@dataclass(frozen=True)
class Steps:
    observations: Tensor  # (B, O)
    allowed: Tensor  # (B, A)
    actions: Tensor  # (B,)
    words: Tensor  # (B, W), from Policy.spell. All zeros is the empty command

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, index: Tensor | slice) -> "Steps":
        return Steps(*(getattr(self, field.name)[index] for field in fields(self)))

    def sample(self, count: int) -> "Steps":
        """Sample with replacement only if `count` exceeds the number of steps."""
        if count > len(self):
            return self[torch.randint(len(self), (count,))]
        return self[torch.randperm(len(self))[:count]]


def concatenate_steps(parts: Iterable[Steps]) -> Steps:
    parts = list(parts)
    max_length = max(part.words.shape[1] for part in parts)
    parts = [replace(p, words=F.pad(p.words, (0, max_length - p.words.shape[1]))) for p in parts]
    return Steps(*(torch.cat([getattr(p, field.name) for p in parts]) for field in fields(Steps)))


# ---- The policy ----


def build_mlp(input_size: int, width: int, output_size: int) -> nn.Sequential:
    hidden = nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, output_size))


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())[:MAX_COMMAND_WORDS]


class CommandIndex:
    """Nearest-neighbor search over the demonstrated commands, by a sentence encoder's cosine."""

    def __init__(self, commands: list[str], encoder: SentenceEncoder) -> None:
        self.commands, self.encoder = commands, encoder
        self.vectors = self.encode_texts(commands)  # (commands, dimensions)
        self.matches = {text: (i, 1.0) for i, text in enumerate(commands)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "CommandIndex":
        return self  # nothing here is trained, and `encoder` may hold a large model

    def encode_texts(self, texts: list[str]) -> Tensor:
        vectors = torch.as_tensor(self.encoder(texts)).detach().float().cpu()
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.isfinite().all():
            raise ValueError(
                f"encoder must return {len(texts)} finite vectors, got shape {tuple(vectors.shape)}"
            )
        return F.normalize(vectors)

    def find_nearest(self, texts: Sequence[str]) -> list[tuple[int, float]]:
        """Return each text's nearest index in `commands`, and the cosine to that command."""
        if new_texts := [text for text in texts if text not in self.matches]:
            cosines, indices = (self.encode_texts(new_texts) @ self.vectors.T).max(1)
            matches = zip(indices.tolist(), cosines.tolist(), strict=True)
            self.matches.update(zip(new_texts, matches, strict=True))
        return [self.matches[text] for text in texts]


class Policy(nn.Module):
    """pi(action | observation, command). `commands` are those of the demonstrations.

    By default an LSTM encodes a command's words, as in the paper. With `encoder`, a command is
    replaced by the nearest of `commands`, and a linear layer projects that one's vector. Projecting
    a new sentence's own vector is less accurate, since the layer was fitted to `commands` alone.
    """

    def __init__(
        self, observations: int, actions: int, commands: Iterable[str], width: int = 128,
        encoder: SentenceEncoder | None = None, min_similarity: float = MIN_SIMILARITY,
    ) -> None:  # fmt: skip
        super().__init__()
        texts = sorted(text for text in set(commands) if split_words(text))
        self.index = CommandIndex(texts, encoder) if encoder else None
        self.min_similarity = min_similarity
        if self.index:
            self.projection = nn.Linear(self.index.vectors.shape[1], COMMAND_WIDTH, bias=False)
        else:
            texts = sorted({word for text in texts for word in split_words(text)})
            self.vocabulary = {word: i for i, word in enumerate(texts, 2)}  # 0 pads, and 1 masks
            self.embedding = nn.Embedding(len(texts) + 2, COMMAND_WIDTH)
            self.lstm = nn.LSTM(COMMAND_WIDTH, COMMAND_WIDTH, batch_first=True)
        self.arguments = observations, actions, texts, width
        self.network = build_mlp(observations + COMMAND_WIDTH, width, actions)

    def tokenize_commands(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids: none if it is not understood, which makes it the empty command.
        Unknown words are dropped, since one at the end can dominate the LSTM's last state."""
        if not self.index:
            ids = self.vocabulary
            return [[ids[word] for word in split_words(text) if word in ids] for text in texts]
        worded = [text for text in texts if split_words(text)]
        matches = zip(worded, self.index.find_nearest(worded), strict=True)
        rows = {text: [i + 1] for text, (i, cosine) in matches if cosine >= self.min_similarity}
        return [rows.get(text, []) for text in texts]

    def interpret_command(self, text: str) -> str:
        """Return the command that the policy receives for `text`, or "" if it is not understood."""
        (ids,), entries = self.tokenize_commands([text]), self.arguments[2]
        return " ".join(entries[i - (1 if self.index else 2)] for i in ids)

    def spell(self, commands: Sequence[str]) -> Tensor:
        """Return the commands' ids, (B, W), padded with 0."""
        distinct = {text: i for i, text in enumerate(dict.fromkeys(commands))}
        rows = self.tokenize_commands(list(distinct))
        max_length = max(1, *map(len, rows))
        table = torch.tensor([row + [0] * (max_length - len(row)) for row in rows])
        return table[torch.tensor([distinct[text] for text in commands])]

    def embed_commands(self, words: Tensor) -> Tensor:
        """(B, W) -> (B, COMMAND_WIDTH). The empty command is the zero vector."""
        vectors, has_command = torch.zeros(len(words), COMMAND_WIDTH), words[:, 0] > 0
        if not has_command.any():
            return vectors
        if self.index:
            ids, inverse = words[has_command, 0].unique(return_inverse=True)  # most are repeats
            # A fixed norm keeps every command away from the empty one.
            embeddings = 4 * F.normalize(self.projection(self.index.vectors[ids - 1]))
        else:
            words, inverse = words[has_command].unique(dim=0, return_inverse=True)
            if self.training:  # word dropout
                words = words.masked_fill((torch.rand(words.shape) < 0.05) & (words > 0), 1)
            states, _ = self.lstm(self.embedding(words))
            embeddings = states[torch.arange(len(words)), (words > 0).sum(1) - 1]
        return vectors.index_put((has_command,), embeddings[inverse])

    def compute_logits(self, observations: Tensor, words: Tensor) -> Tensor:
        return self.network(torch.cat([observations, self.embed_commands(words)], 1))

    def forward(self, observations: Tensor, allowed: Tensor, words: Tensor) -> Tensor:
        """Log-probs, (B, A)."""
        return self.compute_logits(observations, words).masked_fill(~allowed, -1e9).log_softmax(1)

    def save(self, path: str | Path, **metadata: str) -> None:
        """The encoder is not saved, but one of its vectors is, by which `load` recognizes it."""
        saved = {"format": 1, "recipe": self.arguments, "weights": self.state_dict()}
        if self.index:
            first_vector = self.index.vectors[0].clone()
            saved |= dict(format=2, first_vector=first_vector, min_similarity=self.min_similarity)
        torch.save(saved | metadata, path)

    @staticmethod
    def load(path: str | Path, encoder: SentenceEncoder | None = None) -> "Policy":
        """`encoder` is the one that the policy was trained with. An LSTM policy ignores it."""
        saved = torch.load(path, weights_only=True)
        arguments = saved["recipe"]
        if (expected := saved.get("first_vector")) is not None:
            actual = CommandIndex(arguments[2][:1], encoder).vectors[0] if encoder else None
            if actual is None or actual.shape != expected.shape or actual @ expected < 0.99:
                raise ValueError(f"{path} needs the sentence encoder that it was trained with")
            arguments = *arguments, encoder, saved["min_similarity"]
        policy = Policy(*arguments)
        policy.load_state_dict(saved["weights"])
        return policy.eval()


Player = Callable[[Tensor, Tensor, Tensor], Tensor]  # as Policy.forward
Commander = Callable[[Tensor], Tensor]  # observations (N, O) -> words (N, W)


def give_no_command(observations: Tensor) -> Tensor:
    return torch.zeros(len(observations), 1, dtype=torch.long)


def compute_log_likelihood(player: Player, steps: Steps) -> Tensor:
    logp = player(steps.observations, steps.allowed, steps.words)
    return logp.gather(1, steps.actions[:, None])[:, 0]


# ---- Playing, cloning and PPO ----


@dataclass(frozen=True)
class Trajectories:
    """The trajectories of a batch of games."""

    steps: Steps  # those that were played, in the order of `live`
    live: Tensor  # (T, N)
    rewards: Tensor  # (T, N)

    @property
    def won(self) -> Tensor:
        return self.rewards.sum(0) > 0

    def scatter_by_time(self, values: Tensor) -> Tensor:
        """(B,) -> (T, N), with 0 once a game is done."""
        return torch.zeros_like(self.rewards).masked_scatter(self.live, values)


@torch.no_grad()
def play(player: Player, game: Game, commander: Commander = give_no_command) -> Trajectories:
    observations, allowed = game.reset()
    live, steps, live_masks, rewards = torch.ones(len(allowed), dtype=torch.bool), [], [], []
    while live.any():
        inputs = observations[live], allowed[live]
        words = commander(observations)[live]
        chosen = player(*inputs, words).exp().multinomial(1)[:, 0]
        steps.append(Steps(*inputs, chosen, words))
        actions = torch.zeros(len(live), dtype=torch.long).masked_scatter(live, chosen)
        observations, allowed, reward, done = game.step(actions)
        live_masks.append(live)
        rewards.append(reward.float().where(live, 0))
        if not (inputs[0].isfinite().all() and rewards[-1].isfinite().all()):
            raise ValueError(
                f"the game's observation or reward is not finite at step {len(live_masks)}"
            )
        if len(live_masks) > MAX_GAME_STEPS:
            raise ValueError(f"a game has not ended after {MAX_GAME_STEPS} steps")
        live = live & ~done
    return Trajectories(concatenate_steps(steps), torch.stack(live_masks), torch.stack(rewards))


def compute_gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages, (T, N)."""
    advantages = rewards + gamma * F.pad(values[1:], (0, 0, 0, 1)) - values
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1]
    return advantages


def split_minibatches(count: int, size: int) -> tuple[Tensor, ...]:
    return torch.randperm(count).chunk(math.ceil(count / size))


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()


def run_cloning_epoch(
    policy: Policy, optimizer: torch.optim.Optimizer, data: Steps, lr: float, size: int
) -> None:
    """One pass of behavior cloning."""
    policy.train()
    for i in split_minibatches(len(data), size):
        step_optimizer(optimizer, -compute_log_likelihood(policy, data[i]).mean(), lr)
    policy.eval()


def behaviour_cloning(
    policy: Policy, demonstrations: Steps, settings: Settings, iterate: Iterate = iterate_all
) -> Policy:
    """Every other method starts from what this returns."""
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    objects = dict(policy=policy, optimizer=optimizer)
    for epoch in iterate(range(settings.cloning_epochs), objects):
        lr = settings.cloning_lr * (1 - epoch / settings.cloning_epochs)
        run_cloning_epoch(policy, optimizer, demonstrations, lr, settings.minibatch // 4)
    return policy


class PPO:
    """A copy of the cloned policy, and a value head fitted to it while it was frozen."""

    def __init__(self, cloned: Policy, game: Game, settings: Settings) -> None:
        self.policy, self.settings = copy.deepcopy(cloned).eval(), settings
        self.value = build_mlp(cloned.arguments[0], 64, 1)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), fused=True)
        self.value_optimizer = torch.optim.Adam(self.value.parameters(), fused=True)
        self.progress = {"has_reward": False}
        self.objects: dict[str, Any] = dict(
            policy=self.policy, value=self.value, optimizer=self.optimizer,
            value_optimizer=self.value_optimizer, progress=self.progress,
        )  # fmt: skip
        for _ in range(settings.value_warmup):
            self.fit_values(play(self.policy, game))

    def fit_values(self, games: Trajectories) -> Tensor:
        """Returns the advantages, computed from the values before this update."""
        settings, observations = self.settings, games.steps.observations
        self.progress["has_reward"] |= bool(games.rewards.any())
        with torch.no_grad():
            values = games.scatter_by_time(self.value(observations))
        advantages = compute_gae(games.rewards, values, settings.gamma, settings.gae_lambda)
        returns = (values + advantages)[games.live]
        for i in split_minibatches(len(returns), settings.minibatch):
            loss = F.mse_loss(self.value(observations[i])[:, 0], returns[i])
            step_optimizer(self.value_optimizer, loss, 2e-3)
        return advantages[games.live]

    def update(
        self, games: Trajectories, lr: float, extra_loss: Callable[[], Tensor | float] = lambda: 0
    ) -> None:
        settings, advantages = self.settings, self.fit_values(games)
        if not self.progress["has_reward"]:  # the advantages are only the value network's errors
            warnings.warn("every reward so far is 0, so PPO's advantages are 0", stacklevel=1)
            advantages = torch.zeros_like(advantages)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        with torch.no_grad():
            logp_old = compute_log_likelihood(self.policy, games.steps)
        for i in split_minibatches(len(advantages), settings.minibatch):
            steps = games.steps[i]
            logp = self.policy(steps.observations, steps.allowed, steps.words)
            ratio = (logp.gather(1, steps.actions[:, None])[:, 0] - logp_old[i]).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            surrogate = torch.minimum(ratio * advantages[i], clipped * advantages[i]).mean()
            entropy = -(logp.exp() * logp).sum(1).mean()
            loss = extra_loss() - surrogate - settings.entropy * entropy
            step_optimizer(self.optimizer, loss, lr)


# ---- RED ----


def red(
    cloned: Policy, demonstrations: Steps, game: Game, settings: Settings,
    iterate: Iterate = iterate_all,
) -> Policy:  # fmt: skip
    ppo = PPO(cloned, game, settings)
    cloning_optimizer = torch.optim.Adam(ppo.policy.parameters(), fused=True)
    wins: deque[dict[str, Tensor]] = deque(maxlen=settings.ppo_batches)  # the fields of Steps
    objects = ppo.objects | dict(cloning_optimizer=cloning_optimizer, wins=wins)
    for k in iterate(range(settings.rounds), objects):
        decay = 1 - k / settings.rounds
        # RL phase, under the empty command. Cloning has just moved the policy, so lr warms up.
        for batch in range(settings.ppo_batches):
            games = play(ppo.policy, game)
            ppo.update(games, settings.lr * decay * (batch + 1) / settings.ppo_batches)
            if games.won.any():
                wins.append(vars(games.steps[games.won.expand_as(games.live)[games.live]]))
        # Cloning phase. The demonstrations restore obedience, and the won games preserve skill.
        data = [demonstrations.sample(min(settings.cloned_per_round, len(demonstrations)))]
        if wins:
            won_steps = concatenate_steps(Steps(**columns) for columns in wins)
            data.append(won_steps.sample(round(settings.own_ratio * len(data[0]))))
        steps, lr = concatenate_steps(data), settings.cloning_phase_lr * decay
        run_cloning_epoch(ppo.policy, cloning_optimizer, steps, lr, settings.minibatch)
    return ppo.policy


# ---- Baselines ----


def make_lr_schedule(settings: Settings) -> list[float]:
    """One for each batch of games, as many as RED plays. With no cloning phase, one warm-up."""
    total = settings.rounds * settings.ppo_batches
    return [
        settings.lr * min(1, (i + 1) / settings.ppo_batches) * (1 - i / total) for i in range(total)
    ]


def rl(
    cloned: Policy, demonstrations: Steps, game: Game, settings: Settings,
    iterate: Iterate = iterate_all,
) -> Policy:  # fmt: skip
    """Baseline: PPO under the empty command, with no cloning loss."""
    ppo = PPO(cloned, game, settings)
    for lr in iterate(make_lr_schedule(settings), ppo.objects):
        ppo.update(play(ppo.policy, game), lr)
    return ppo.policy


def switch(cloned: Player, trained: Player) -> Player:
    """Baseline: the clone when there is a command, and RL when there is none."""
    return lambda observations, allowed, words: torch.where(
        words[:, :1] > 0,
        cloned(observations, allowed, words),
        trained(observations, allowed, 0 * words),
    )


def joint(
    cloned: Policy, demonstrations: Steps, game: Game, settings: Settings,
    iterate: Iterate = iterate_all,
) -> Policy:  # fmt: skip
    """Baseline: PPO's loss and the cloning loss in each update."""
    ppo = PPO(cloned, game, settings)

    def compute_cloning_loss() -> Tensor:
        batch = demonstrations[torch.randint(len(demonstrations), (settings.minibatch // 2,))]
        return -settings.beta * compute_log_likelihood(ppo.policy, batch).mean()

    for lr in iterate(make_lr_schedule(settings), ppo.objects):
        ppo.update(play(ppo.policy, game), lr, compute_cloning_loss)
    return ppo.policy


def fit_commander(demonstrations: Steps, settings: Settings) -> Commander:
    """Return a commander that samples from p(command | observation) of the demonstrations."""
    commands, labels = demonstrations.words.unique(dim=0, return_inverse=True)
    network = build_mlp(demonstrations.observations.shape[1], 64, len(commands))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for i in split_minibatches(len(labels), settings.minibatch // 4):
        loss = F.cross_entropy(network(demonstrations.observations[i]), labels[i])
        step_optimizer(optimizer, loss, settings.cloning_lr)

    def sample_commands(observations: Tensor) -> Tensor:
        cdf = network(observations).softmax(1).cumsum(1)
        indices = (cdf < torch.rand(len(observations), 1)).sum(1)
        return commands[indices.clamp(max=len(commands) - 1)]

    return sample_commands


def irl(
    cloned: Policy, demonstrations: Steps, game: Game, settings: Settings,
    iterate: Iterate = iterate_all,
) -> Policy:  # fmt: skip
    """Baseline: PPO on the game's reward plus AIRL's, in the half of the games that are commanded.
    The discriminator's logit is f(o, c, a) - log pi(a | o, c), and that is also the reward."""
    ppo, commander = PPO(cloned, game, settings), fit_commander(demonstrations, settings)
    reward_model = copy.deepcopy(cloned)  # f is its logits
    optimizer = torch.optim.Adam(reward_model.parameters(), fused=True)

    def command_even_games(observations: Tensor) -> Tensor:
        return commander(observations) * (torch.arange(len(observations))[:, None] % 2 == 0)

    def score_steps(steps: Steps) -> Tensor:
        scores = reward_model.compute_logits(steps.observations, steps.words)
        with torch.no_grad():
            logp = compute_log_likelihood(ppo.policy, steps)
        return scores.gather(1, steps.actions[:, None])[:, 0] - logp

    objects = ppo.objects | dict(f=reward_model, f_optimizer=optimizer)
    for lr in iterate(make_lr_schedule(settings), objects):
        games = play(ppo.policy, game, command_even_games)
        commanded = games.steps.words[:, 0] > 0
        for _ in range(2):
            real = demonstrations.sample(settings.minibatch)
            fake = games.steps[commanded].sample(settings.minibatch)
            loss = F.softplus(-score_steps(real)).mean() + F.softplus(score_steps(fake)).mean()
            step_optimizer(optimizer, loss, settings.cloning_lr)
        with torch.no_grad():
            irl_rewards = games.scatter_by_time(score_steps(games.steps).clamp(-5, 5) * commanded)
        ppo.update(replace(games, rewards=games.rewards + settings.irl_weight * irl_rewards), lr)
    return ppo.policy


if __name__ == "__main__":
    from demos.red.main import main  # tach-ignore

    main()
