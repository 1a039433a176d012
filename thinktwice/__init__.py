"""DSPy modules that make any language model reason better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinktwice.serialization import migrations

if TYPE_CHECKING:
    from thinktwice import evaluation, metrics, programs, sandbox, signatures
    from thinktwice.backends import load_lm
    from thinktwice.core.budget import Budget
    from thinktwice.core.errors import (
        ConfigError,
        NoAnswerError,
        NoMajorityError,
        ThinkTwiceError,
        UnsupportedBackendError,
        VerifierError,
    )
    from thinktwice.evaluation.batch.runner import run_batch
    from thinktwice.modules import (
        CoTDecoding,
        Direct,
        Discriminator,
        ExecutionVote,
        Judge,
        MathPrompter,
        MultiChainVote,
        ProgramOfThought,
        RStar,
        SelfConsistency,
        ZeroShotCoT,
    )
    from thinktwice.programs import Auto, Calibrate, Cascade, load

__all__ = [
    "Auto",
    "Budget",
    "Calibrate",
    "Cascade",
    "CoTDecoding",
    "ConfigError",
    "Direct",
    "Discriminator",
    "ExecutionVote",
    "Judge",
    "MathPrompter",
    "MultiChainVote",
    "NoAnswerError",
    "NoMajorityError",
    "ProgramOfThought",
    "RStar",
    "SelfConsistency",
    "ThinkTwiceError",
    "UnsupportedBackendError",
    "VerifierError",
    "ZeroShotCoT",
    "evaluation",
    "load",
    "load_lm",
    "metrics",
    "programs",
    "run_batch",
    "sandbox",
    "signatures",
]
_SUBPACKAGES = ("evaluation", "metrics", "programs", "sandbox", "signatures")
_MODULE_BY_NAME = {
    "Budget": "core.budget",
    "load_lm": "backends",
    "run_batch": "evaluation.batch.runner",
    **dict.fromkeys(("Auto", "Calibrate", "Cascade", "load"), "programs"),
}

migrations.install_finder()


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the sandbox's workers never load DSPy."""
    if name not in __all__:
        raise AttributeError(f"module 'thinktwice' has no attribute {name!r}")
    if name in _SUBPACKAGES:
        return import_module(f"thinktwice.{name}")
    default = "core.errors" if name.endswith("Error") else "modules"
    return getattr(import_module(f"thinktwice.{_MODULE_BY_NAME.get(name, default)}"), name)


def __dir__() -> list[str]:
    return __all__
