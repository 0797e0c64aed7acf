"""LAGOON: train a robot to imitate a motion that has the right meaning but may be infeasible.

From "LAGOON: Language-Guided Motion Control" (ICRA 2024, arXiv 2306.10518). A sentence becomes a
human motion, that is retargeted to the robot, and PPO learns to imitate the result. This file is
the last phase. It has two rewards. A discriminator scores how much a transition resembles the
clip's. The other comes from the best order-preserving matching of the clip's frames to an episode's
steps, so the robot may skip infeasible frames and shift the others in time.

Only the abstract and summaries could be checked. The similarity, the networks and every setting
are this project's. Two departures: the actor has a clock input, without which descending into a
crouch and rising from it are the same observation; and a `SeekableBody` first trains on short
episodes that start inside the clip.

This file needs torch alone, and can be copied out; see docs/lagoon.md. demos/lagoon/ has the other
two phases and the quadruped.

    python lagoon.py --command "walk backwards"
"""

# N episodes of T steps; H frames in the clip; O observations, A actions and F features.

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Method = Literal["lagoon", "adversarial", "tracking", "tracking_adversarial"]


class Body(Protocol):
    """N copies of a robot in simulation. Observations and actions should be of about unit size."""

    action_size: int

    def reset(self) -> Tensor:
        """Start new episodes, and return the observations: (N, O)."""

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next observations, and which robots fell since the reset: (N, O), (N,)."""

    def features(self) -> Tensor:
        """The state after each step since the reset, in the features of the frames: (N, T, F).
        Scaled so that a distance of 1 is a similarity of 0.5. The actor does not observe these."""


@runtime_checkable
class SeekableBody(Body, Protocol):
    """A body that can start inside the clip. Short episodes then cover all of a long clip."""

    reference_actions: Tensor  # (H, A), each frame's pose as an action; the actor adds a residual

    def seek(self, progress: float) -> tuple[Tensor, Tensor]:
        """Like `reset`, but from any frame. Return the observations, and the index of each robot's
        next frame: (N, O), (N,). `progress` rises from 0 to 1 over training, for a curriculum."""


@dataclass(frozen=True)
class Settings:
    method: Method = "lagoon"
    steps: int = 3_000_000  # simulation steps, summed over the robots
    slack: float = 1.5  # a whole episode's length divided by the clip's
    horizon: int = 48  # the mean length of a SeekableBody's short episodes
    seek_fraction: float = 1.0  # of the steps are in short episodes; whole ones follow
    adversarial_weight: float = 0.3  # the similarity reward's is 1
    informed_critic: bool = True
    gradient_penalty: float = 0.1
    width: int = 96
    lr: float = 3e-3  # the upper limit, which decays linearly to 0
    kl: float = 0.05  # from the behavior policy; above it the learning rate is lowered
    epochs: int = 3
    minibatch: int = 1024
    gamma: float = 0.97
    gae_lambda: float = 0.9
    clip: float = 0.2
    noise: float = 0.3  # the initial standard deviation of the actions
    final_noise: float | None = None  # it decays linearly to this; None learns it
    noise_correlation: float = 0.0  # between consecutive steps; PPO's ratio uses the marginal

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, not {self.method!r}")
        for name in "steps slack horizon width lr kl epochs minibatch clip noise".split():
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        for name in "adversarial_weight gradient_penalty gamma gae_lambda".split():
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")
        if self.final_noise is not None and not self.final_noise > 0:
            raise ValueError(f"final_noise must be positive or None, not {self.final_noise}")
        if not 0 <= self.noise_correlation < 1:
            raise ValueError(f"noise_correlation must be in [0, 1), not {self.noise_correlation}")
        if not 0 <= self.seek_fraction <= 1:
            raise ValueError(f"seek_fraction must be in [0, 1], not {self.seek_fraction}")


# ---- The two rewards ----


def compute_similarity(frames: Tensor, states: Tensor) -> Tensor:
    """(..., H, F), (..., T, F) -> (..., H, T), in (0, 1]. The heavy tail rewards far progress."""
    return torch.cdist(frames, states).square_().add_(1).reciprocal_()


def match_frames(similarity: Tensor) -> Tensor:
    """(N, H, T) -> (N, T): the index of the frame that each step is matched to, or -1.

    The pairs increase strictly in frame and in step, and have the greatest total similarity. It is
    a weighted longest common subsequence: with best[i, j] the total for i frames and j steps,
    best[i, j] = max(best[i-1, j], best[i, j-1], best[i-1, j-1] + similarity[i, j]).
    """
    N, H, T = similarity.shape
    best = similarity.new_zeros(H + 1, N, T + 1)
    for i in range(H):
        skip_or_match = torch.maximum(best[i, :, 1:], best[i, :, :-1] + similarity[:, i])
        best[i + 1, :, 1:] = skip_or_match.cummax(1).values  # skipping steps is a running maximum

    matched = torch.full((N, T + 1), -1)  # column 0 receives the frames that are skipped
    steps_left = torch.full((N, 1), T)
    for i in reversed(range(H)):
        total = best[i + 1].gather(1, steps_left)
        is_used = total > best[i].gather(1, steps_left)
        step = torch.searchsorted(best[i + 1], total)  # the first to reach that total
        matched.scatter_(1, step * is_used, i)
        steps_left = torch.where(is_used, step - 1, steps_left)
    return matched[:, 1:]


def optimal_matching(similarity: Tensor) -> list[tuple[int, int]]:
    """Return the (frame, step) pairs for one episode's (H, T) similarities."""
    frame_indices = match_frames(similarity[None])[0].tolist()
    return [(frame, step) for step, frame in enumerate(frame_indices) if frame >= 0]


def describe_next_match(matched: Tensor, frames: Tensor) -> Tensor:
    """Return the critic's extra inputs, (N, T, F + 2): the next matched frame, log(1 + the steps
    until it) and a 1, or zeros after the last match. They distinguish a step with no reward because
    its frame is matched later from a step with a bad state."""
    T = matched.shape[1]
    steps = torch.arange(T)
    next_step = torch.where(matched >= 0, steps, T).flip(1).cummin(1).values.flip(1)
    frame = frames[matched.gather(1, next_step.clamp(max=T - 1))]
    delay = (next_step - steps).log1p()[..., None]
    return torch.cat([frame, delay, torch.ones_like(delay)], -1) * (next_step < T)[..., None]


def make_transitions(states: Tensor) -> Tensor:
    """(..., T, F) -> (..., T, 2F): each state after its predecessor. The first is repeated."""
    return torch.cat([torch.cat([states[..., :1, :], states[..., :-1, :]], -2), states], -1)


def compute_discriminator_loss(
    discriminator: nn.Module, real: Tensor, fake: Tensor, gradient_penalty: float
) -> Tensor:
    """-log D(real) - log(1 - D(fake)). Without the gradient penalty D would saturate, and give the
    same reward to every feasible transition."""
    real = real.clone().requires_grad_()
    logits = discriminator(real)
    (gradient,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
    loss = F.softplus(-logits).mean() + F.softplus(discriminator(fake)).mean()
    return loss + gradient_penalty * gradient.square().sum(-1).mean()


# ---- PPO ----


def compute_gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """(N, T), (N, T + 1) -> advantages, (N, T). Rewards and values are 0 after termination."""
    td_errors = rewards + gamma * values[:, 1:] - values[:, :-1]
    steps = torch.arange(rewards.shape[1])
    return td_errors @ ((gamma * lam) ** (steps[:, None] - steps).abs()).tril()


def make_mlp(input_size: int, width: int, output_size: int) -> nn.Sequential:
    first, second = nn.Linear(input_size, width), nn.Linear(width, width // 2)
    last = nn.Linear(width // 2, output_size)
    last.weight.data *= 0.1  # so that the initial output is near 0
    nn.init.zeros_(last.bias)
    return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True), last)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Move each singular value to about 1, by five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T  # for the smaller Gram matrix
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum (Jordan et al., 2024), scaled to the size of Adam's updates.
    torch.optim.Muon computes in bfloat16, which is ten times slower on a CPU without that type."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                update = orthogonalize(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9))
                weight.sub_(update, alpha=0.2 * group["lr"] * max(weight.shape) ** 0.5)


def make_optimizers(*modules: nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden layers' weights, and Adam for the other parameters.
    Each has one parameter group per module."""
    hidden_weights = [[p for p in m.parameters() if p.ndim == 2][:-1] for m in modules]
    others = [
        [p for p in module.parameters() if p not in set(weights)]
        for module, weights in zip(modules, hidden_weights, strict=True)
    ]
    return [
        Muon([{"params": group} for group in hidden_weights], {"lr": 1e-3}),
        torch.optim.Adam([{"params": group} for group in others], fused=True),
    ]


class Actor(nn.Module):
    """(observation, step index) -> the mean action. `clock` (T, C) is an extra input for each step,
    and `feedforward` (T, A) is added to the output. Later steps use their last rows."""

    clock: Tensor
    feedforward: Tensor

    def __init__(
        self, observation_size: int, clock: Tensor, feedforward: Tensor, settings: Settings
    ) -> None:
        super().__init__()
        self.steps, action_size = feedforward.shape
        self.register_buffer("clock", clock)
        self.register_buffer("feedforward", feedforward)
        self.noise_correlation = settings.noise_correlation
        self.input_size = observation_size + clock.shape[1]
        self.network = make_mlp(self.input_size, settings.width, action_size)
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(settings.noise)))

    def forward(self, observation: Tensor, step: Tensor) -> Tensor:
        step = step.clamp(max=self.steps - 1)
        return self.network(torch.cat([observation, self.clock[step]], -1)) + self.feedforward[step]

    def sample_noise(self, step_count: int, episode_count: int) -> Tensor:
        """(T, N, A): a stationary first-order autoregressive process."""
        noise, rho = (
            torch.randn(step_count, episode_count, len(self.log_std)),
            self.noise_correlation,
        )
        for t in range(1, step_count):
            noise[t] = rho * noise[t - 1] + math.sqrt(1 - rho**2) * noise[t]
        return noise * self.log_std.exp()

    def compute_logp(self, noise: Tensor) -> Tensor:
        """The log-probability of the mean action + `noise`, up to a constant."""
        return noise.square() @ (-0.5 * (-2 * self.log_std).exp()) - self.log_std.sum()


def make_actor(body: Body, frame_count: int, settings: Settings) -> Actor:
    T = round(frame_count * settings.slack)
    if isinstance(body, SeekableBody):
        # A radial basis function every 5 steps, a phase with a period of 16 steps for gaits, and
        # the reference pose with its change over the next 4 steps.
        T = T if settings.seek_fraction < 1 else frame_count  # short episodes end with the clip
        steps = torch.arange(T)[:, None]
        feedforward = body.reference_actions[steps[:, 0].clamp(max=frame_count - 1)]
        basis = 2 * (-(((steps - torch.arange(0, T + 3, 5)) / 4) ** 2)).exp()
        phase = steps * math.pi / 8
        change = feedforward[(steps[:, 0] + 4).clamp(max=T - 1)] - feedforward
        clock = torch.cat([basis, phase.sin(), phase.cos(), feedforward, change], -1)
    else:
        # Cosines, from half a period per episode to one period in about 30 steps.
        feedforward = torch.zeros(T, body.action_size)
        clock = (torch.arange(T)[:, None] / T * torch.arange(1, T // 15 + 2) * math.pi).cos()
    return Actor(body.reset().shape[1], clock, feedforward, settings)


@dataclass
class Episodes:
    inputs: Tensor  # (N, T + 1, O + C), the actor's; the last is for bootstrapping
    actions: Tensor  # (N, T, A), without the feedforward term
    logp: Tensor  # (N, T)
    states: Tensor  # (N, T, F), after each action
    standing: Tensor  # (N, T), after each action
    start_steps: Tensor | None = None  # (N,) for truncated episodes from `seek`

    @property
    def action_mask(self) -> Tensor:
        """(N, T): the steps up to and including the one that ends in a fall."""
        return F.pad(self.standing[:, :-1], (1, 0), value=True)

    def get_frame_indices(self, frame_count: int) -> Tensor:
        """(N, T + 1): each step's frame at the clip's own timing. The last frame is held."""
        N, T = self.standing.shape
        start = 0 if self.start_steps is None else self.start_steps[:, None]
        return (start + torch.arange(T + 1)).clamp(max=frame_count - 1).expand(N, -1)


@contextlib.contextmanager
def use_one_thread() -> Iterator[None]:
    """Between small products, torch's idle threads busy-wait on cores that the physics needs."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@torch.no_grad()
@use_one_thread()
def play(
    actor: Actor,
    body: Body,
    explore: bool = True,
    start: tuple[Tensor, Tensor] | None = None,
    horizon: int | None = None,
) -> Episodes:
    """Collect whole episodes, or `horizon` steps from `start`, which is the result of `seek`."""
    observation, start_steps = start or (body.reset(), None)
    N, T = len(observation), horizon or actor.steps
    steps = torch.arange(T + 1)[:, None] + (0 if start_steps is None else start_steps)
    steps = steps.clamp(max=actor.steps - 1).expand(-1, N)
    clock, feedforward = actor.clock[steps], actor.feedforward[steps]
    noise = actor.sample_noise(T, N) * explore
    inputs, actions, fallen = [torch.cat([observation, clock[0]], -1)], [], []
    for t in range(T):
        actions.append(actor.network(inputs[-1]).add_(noise[t]))
        observation, has_fallen = body.step(actions[-1] + feedforward[t])
        inputs.append(torch.cat([observation, clock[t + 1]], -1))
        fallen.append(has_fallen)
    return Episodes(
        torch.stack(inputs, 1), torch.stack(actions, 1), actor.compute_logp(noise).T,
        body.features(), ~torch.stack(fallen, 1), start_steps,
    )  # fmt: skip


def imitation_reward(frames: Tensor, episodes: Episodes, by_clock: bool) -> tuple[Tensor, Tensor]:
    """Return each step's similarity to its frame, and that frame's index or -1: (N, T), (N, T).

    `by_clock` is the tracking baseline: step t gets frame t. Otherwise a whole episode is matched
    to the whole clip, and a truncated one to the frames of its own time span.
    """
    indices = episodes.get_frame_indices(len(frames))[:, :-1]
    if by_clock:
        similarity = compute_similarity(frames[indices, None], episodes.states[:, :, None])
        return similarity[..., 0, 0] * episodes.standing, indices
    if episodes.start_steps is None:
        indices = torch.arange(len(frames)).expand(len(indices), -1)
    similarity = compute_similarity(frames[indices], episodes.states)
    matched = match_frames(similarity.mul_(episodes.standing[:, None]))
    is_matched, rows = matched >= 0, matched.clamp(min=0)
    reward = similarity.gather(1, rows[:, None])[:, 0] * is_matched
    return reward, torch.where(is_matched, indices.gather(1, rows), -1)


def make_critic_inputs(
    frames: Tensor, episodes: Episodes, matched: Tensor, is_informed: bool
) -> Tensor:
    """(N, T + 1, O + C + 2F + 2): the actor's inputs, the true state and the next match."""
    states = torch.cat([episodes.states[:, :1], episodes.states], 1)  # before each action
    # A truncated episode is assumed to continue at the clip's own timing.
    last = episodes.get_frame_indices(len(frames))[:, -1:]
    matched = torch.cat([matched, last if episodes.start_steps is not None else 0 * last - 1], 1)
    next_match = describe_next_match(matched, frames) * is_informed
    return torch.cat([episodes.inputs, states, next_match], -1)


def run_ppo_update(
    actor: Actor,
    critic: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    episodes: Episodes,
    critic_inputs: Tensor,
    rewards: Tensor,
    max_lr: float,
    settings: Settings,
) -> None:
    with torch.no_grad():
        values = critic(critic_inputs)[..., 0] * F.pad(episodes.standing, (1, 0), value=True)
    values[:, -1] *= episodes.start_steps is not None  # a whole episode's end is terminal
    advantages = compute_gae(rewards, values, settings.gamma, settings.gae_lambda)
    mask = episodes.action_mask
    returns, advantages = (advantages + values[:, :-1])[mask], advantages[mask]
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    columns = [
        episodes.inputs[:, :-1][mask], episodes.actions[mask], episodes.logp[mask], advantages,
        critic_inputs[:, :-1][mask], returns,
    ]  # fmt: skip

    minibatch_count = math.ceil(len(returns) / settings.minibatch)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(returns)).chunk(minibatch_count):
            x, action, old_logp, advantage, state, target = (
                column.index_select(0, rows) for column in columns
            )
            log_ratio = (actor.compute_logp(action - actor.network(x)) - old_logp).clamp(-10, 10)
            ratio = log_ratio.exp()
            clipped_ratio = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            objective = torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()
            (F.mse_loss(critic(state)[:, 0], target) - objective).backward()
            # As the noise shrinks, the same learning rate gives a larger KL, until divergence.
            exceeds_kl = (ratio - 1 - log_ratio).mean().item() > settings.kl
            for optimizer in optimizers:
                actor_group, critic_group = optimizer.param_groups
                actor_group["lr"] = min(actor_group["lr"] * (0.9 if exceeds_kl else 1.03), max_lr)
                critic_group["lr"] = max_lr
                optimizer.step()
                optimizer.zero_grad()


# ---- The algorithm ----


def train(
    body: Body,
    frames: Tensor,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
    log: Callable[[dict[str, float]], None] = lambda _: None,
    iterate: Callable[[Iterable[int], dict[str, Any]], Iterable[int]] = lambda items, _: items,
    actor: Actor | None = None,
) -> Actor:
    """Return a policy for one clip, whose `frames` (H, F) are one step of the body apart.

    The loop runs over `iterate(iterations, objects)`, which may save and restore `objects`.
    An `actor` is trained further, in place of a new one.
    """
    if frames.ndim != 2 or not len(frames) or not frames.isfinite().all():
        raise ValueError(f"frames must be finite and of shape (H, F), got {tuple(frames.shape)}")
    H, feature_count = frames.shape
    actor = actor or make_actor(body, H, settings)
    critic = make_mlp(actor.input_size + 2 * feature_count + 2, settings.width, 1)
    discriminator = make_mlp(2 * feature_count, settings.width, 1)
    optimizers = make_optimizers(actor, critic)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), settings.lr, fused=True)
    adversarial_weight, imitation_weight, by_clock = {
        "lagoon": (settings.adversarial_weight, 1.0, False),
        "tracking_adversarial": (settings.adversarial_weight, 1.0, True),
        "tracking": (0.0, 1.0, True),
        "adversarial": (1.0, 0.0, False),
    }[settings.method]
    is_informed = settings.informed_critic and imitation_weight > 0
    real, counters = make_transitions(frames), {"steps": 0}
    objects = dict(
        actor=actor, critic=critic, discriminator=discriminator, muon=optimizers[0],
        adam=optimizers[1], discriminator_optimizer=discriminator_optimizer, progress=counters,
    )  # fmt: skip

    for _ in iterate(itertools.count(), objects):
        if (progress := counters["steps"] / settings.steps) >= 1:
            break
        if settings.final_noise is not None:
            noise = settings.noise + progress * (settings.final_noise - settings.noise)
            actor.log_std.requires_grad_(False).fill_(math.log(noise))
        if isinstance(body, SeekableBody) and progress < settings.seek_fraction:
            # A constant length would truncate all episodes from frame 0 at the same frame.
            horizon = math.ceil(settings.horizon * (0.5 + torch.rand(()).item()))
            episodes = play(actor, body, start=body.seek(progress), horizon=horizon)
        else:
            episodes = play(actor, body)
        fake = make_transitions(episodes.states)

        # Compute the rewards.
        start_time = time.perf_counter()
        imitation, matched = imitation_reward(frames, episodes, by_clock)
        matching_seconds = time.perf_counter() - start_time
        with torch.no_grad():
            adversarial = F.softplus(discriminator(fake))[..., 0] * episodes.standing  # -log(1 - D)
        rewards = adversarial_weight * adversarial + imitation_weight * imitation

        # Update the actor and the critic.
        inputs = make_critic_inputs(frames, episodes, matched, is_informed)
        max_lr = settings.lr * (1 - progress)
        rewards *= 0.1  # for values of about unit size
        run_ppo_update(actor, critic, optimizers, episodes, inputs, rewards, max_lr, settings)

        # Update the discriminator.
        fake = fake[episodes.action_mask]
        for _ in range(2 if adversarial_weight else 0):
            batch = real[torch.randint(H, (256,))], fake[torch.randint(len(fake), (256,))]
            discriminator_optimizer.zero_grad()
            compute_discriminator_loss(discriminator, *batch, settings.gradient_penalty).backward()
            discriminator_optimizer.step()

        counters["steps"] += len(fake)
        matches_whole_clip = episodes.start_steps is None and not by_clock
        max_reward = H if matches_whole_clip else imitation.shape[1]
        log({
            "steps": counters["steps"],
            "similarity": imitation.sum(1).mean().item() / max_reward,
            "adversarial": adversarial[episodes.action_mask].mean().item(),
            "falls": 1 - episodes.standing[:, -1].float().mean().item(),
            "matching_seconds": matching_seconds,
        })  # fmt: skip
    return actor


if __name__ == "__main__":
    from demos.lagoon.main import main  # tach-ignore

    main()
