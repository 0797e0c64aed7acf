"""Choose, with `model_probe`, between the fast paths and the model's own forward pass.

A job chooses once, at launch, and passes the result to every worker. The launcher imports this, so
torch is imported late.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout import Engine

# Random weights amplify small inconsistencies of a model's own code. A wrong mask gives more.
SLOW_PATH_TOLERANCE = 0.5


@dataclass(frozen=True)
class ModelPaths:
    """A mismatch says how a fast path differs from the model's own. If it is "", that is used."""

    packing_mismatch: str = ""
    sampler_mismatch: str = ""
    attention: str | None = None  # for the model's own forward pass; None is transformers' default

    def describe(self, trains: bool, samples: bool) -> str:
        parts = []
        if trains:
            mismatch = self.packing_mismatch
            slow_path = f"trains on the model's own forward pass (packing {mismatch})"
            parts.append(slow_path if mismatch else "trains on packed rows")
        if samples:
            mismatch = self.sampler_mismatch
            slow_path = f"samples on the model's own forward pass (the fast sampler {mismatch})"
            parts.append(slow_path if mismatch else "samples on the fast sampler")
        return ", ".join(parts)


def choose_paths(
    model: Any, context: int = 2**31, trains: bool = True, samples: bool = True
) -> ModelPaths:
    """Raise ValueError if even the slow path is wrong, as for a model that is not causal."""
    from rollout import TransformersEngine
    from runtime.model_probe import Probe
    from runtime.torch_engine import find_sampler_mismatch
    from trainer import PaddedForward

    probe = Probe(model, context)
    packing_mismatch = probe.find_packing_mismatch() if trains else ""
    sampler_mismatch = find_sampler_mismatch(probe) if samples else ""

    def find_slow_path_mismatch() -> str:
        mismatch = packing_mismatch and probe.find_forward_mismatch(PaddedForward)
        return mismatch or (sampler_mismatch and probe.find_engine_mismatch(TransformersEngine))

    if not find_slow_path_mismatch():
        return ModelPaths(packing_mismatch, sampler_mismatch)
    # The default, SDPA, ignores a soft cap. An exception may come from the miniature's sizes alone.
    if "miniature" in vars(probe):
        probe.miniature.set_attn_implementation("eager")
    probe.tolerance = SLOW_PATH_TOLERANCE
    if (mismatch := find_slow_path_mismatch()).startswith("is off"):
        raise ValueError(
            f"--model {model.config.name_or_path} is not a causal LM that can be trained here: "
            f"with padding or a KV cache, its own forward pass {mismatch}"
        )
    return ModelPaths(packing_mismatch, sampler_mismatch, "eager")


def build_builtin_engine(name: str, paths: ModelPaths, **options: Any) -> "Engine":
    """`options` are TorchEngine's, and must include `device`, `dtype` and `seed`."""
    from rollout import TransformersEngine
    from runtime.models import load_model
    from runtime.torch_engine import TorchEngine

    if not paths.sampler_mismatch:
        return TorchEngine(name, verify=False, **options)
    model = load_model(name, options["dtype"], paths.attention)
    return TransformersEngine(model.to(options["device"]), options["seed"])
