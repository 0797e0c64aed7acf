"""The methods that the command compares, their tuned settings, and the command encoders."""

import functools

import torch

import red
from demos import sentence_encoder
from demos.red.demonstrations import Demonstrations
from runtime import reporting

METHODS = {"RL": red.rl, "IRL": red.irl, "Joint": red.joint, "RED": red.red}
# For the built-in game. benchmarks/red_tuning.py chose these, and the weights in red.Settings.
LEARNING_RATES = {"RL": 1.6e-2, "IRL": 2e-3, "Joint": 1.6e-2, "RED": 1.6e-2}
LSTM = "lstm"


def load_encoder(name: str) -> red.SentenceEncoder | None:
    """`name` is LSTM, for which there is no sentence encoder, or a Hugging Face model."""
    if name == LSTM:
        return None
    print(f"loading {name}", flush=True)
    with reporting.prefix_errors(
        f"--encoder {name} did not load (--encoder {LSTM} needs no model)"
    ):
        sentence_encoder.load_encoder(name)
    return functools.partial(sentence_encoder.encode_sentences, model_name=name)


def build_policy(
    demonstrations: Demonstrations, encoder: red.SentenceEncoder | None, seed: int
) -> tuple[red.Policy, red.Steps, red.Steps]:
    """Return an untrained policy, and the training and validation steps in its command ids."""
    torch.manual_seed(seed)
    observations, allowed, actions = demonstrations.columns
    commands, train_count = demonstrations.commands, demonstrations.train_count
    sizes = observations.shape[1], allowed.shape[1]
    policy = red.Policy(*sizes, commands[:train_count], encoder=encoder)
    steps = red.Steps(observations, allowed, actions, policy.spell(commands))
    return policy, steps[:train_count], steps[train_count:]


def derive_seeds(seed: int) -> tuple[int, int, int]:
    """Return the seeds of the demonstrated, the training and the evaluation games."""
    return 3 * seed, 3 * seed + 1, 3 * seed + 2
