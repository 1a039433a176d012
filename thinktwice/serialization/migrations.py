"""Open the programs and runs that an earlier release saved.

A pickle or a saved LM names classes and functions by their modules, and DSPy imports those itself.
`MOVED_NAMES` says where each is now. It lists only what can be in a saved file.

`core` cannot import this module, so its classes get their `__setstate__` from here, when a pickle
refers to them by an old name. `import thinktwice` runs this module, so it must not import DSPy.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_RESULT_NAMES = {"Evidence": "core.result:MethodResult", "Prediction": "core.result"}
_STOPPING_RULES = dict.fromkeys(("beta", "lead", "lead_of", "never", "quick"), "voting.stopping")
_WEIGHTS = dict.fromkeys(
    ("combined", "delta", "likelihood", "normalized_likelihood"), "voting.weights"
)

# {old module: {old name: "new module" or "new module:new name"}}
MOVED_NAMES: dict[str, dict[str, str]] = {
    # 0.1.0
    "backends.embedded.engine": {"EmbeddedEngine": "backends.engines.embedded.engine"},
    "backends.embedded.weights": {"Weights": "backends.engines.embedded.weights"},
    "backends.identity": {"ServerLM": "backends.loading"},
    "backends.ledger": {"Budget": "core.budget", "Spent": "core.usage:Usage"},
    "backends.logprobs": {"Token": "core.chain"},
    "backends.replicas": {"ReplicaEngine": "backends.engines.replicas"},
    "modules.chain": {"Chain": "core.chain"},
    "modules.evidence": _RESULT_NAMES,
    "modules.mathprompter.checks": {"Check": "modules.mathprompter:Trial"},
    "modules.stopping": _STOPPING_RULES,
    "modules.weights": _WEIGHTS,
    # 0.2.0. A user's class is pickled by value, with each function and exception that it names.
    "backends.config.addresses": {"key_for": "backends.identity:get_api_key_for_custom_url"},
    "backends.requests.failures": {"NoPrefillError": "backends"},
    "backends.requests.unusable": {"RefusalError": "backends"},
    "errors": dict.fromkeys(
        ("ConfigError", "NoAnswerError", "ThinkTwiceError", "UnsupportedBackendError"),
        "core.errors",
    ),
    "evaluation.data.questions": dict.fromkeys(("Data", "Question", "load_data"), "evaluation"),
    "evaluation.runs.run": {"Run": "evaluation"},
    "evaluation.runs.runner": {"evaluate": "evaluation"},
    "metrics.reading.conversion": {"convert_answer": "parsing"},
    "metrics.reading.fields": {"read_fields": "parsing"},
    "metrics.reading.finding": dict.fromkeys(
        ("extract_answer", "find_answer", "find_first", "find_mentions"), "parsing"
    ),
    "metrics.reading.reader": {"Found": "parsing"},
    "metrics.reading.values": {"as_text": "core.values:format_answer"},
    "programs.loading": {"load": "programs"},
    "backends.requests.logprobs": {"Token": "core.chain"},
    "backends.requests.spent": {"Spent": "core.usage:Usage"},
    "backends.sampling.ledger": {
        "Budget": "core.budget",
        "BudgetSpentError": "core.budget:BudgetExceededError",
    },
    "metrics.chances": {"ChanceModel": "metrics.calibrations:LogisticCalibrator"},
    "metrics.routing": {"Route": "metrics.calibrations"},
    "modules.core.chain": {"Chain": "core.chain"},
    "modules.core.evidence": _RESULT_NAMES | {"evidence_of": "core.result:get_result"},
    "modules.core.method": dict.fromkeys(("Method", "TaskMethod"), "reasoning"),
    "modules.discriminator": {"Check": "modules.candidates"},
    "modules.mathprompter.cross_check": {"Trial": "modules.mathprompter"},
    "modules.mathprompter.module": {"MathPrompter": "modules.mathprompter"},
    "modules.multi_chain_vote": {"MultiChainVote": "modules.self_consistency"},
    "modules.rstar.module": {"RStar": "modules.rstar"},
    "modules.rstar.tree": {"Node": "modules.tree_search"},
    "modules.voting.judge": {"Judge": "voting"},
    "modules.voting.stopping": _STOPPING_RULES,
    "modules.voting.weights": _WEIGHTS,
    "programs.calibrated": {"Subject": "programs.calibrated:ProgramFingerprint"},
    "saving.construction": {
        "Construction": "serialization.config",
        "RecordsConstruction": "dspy.primitives.module:ProgramMeta",  # of a class pickled by value
    },
}
_PREFIX = "thinktwice."

# Errors of chains that reached max_tokens, but that 0.2.0 stored without `truncated`.
LEGACY_TRUNCATION_ERRORS = frozenset(
    {
        "The program reached the token limit.",
        "Its answer reached the token limit. Raise max_tokens.",
    }
)


class _MigratingLoader(Loader):
    """Loads a module, or an empty one in place of a removed one, and resolves its old names."""

    def __init__(self, loader: Loader | None) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        moved_names = MOVED_NAMES.get(module.__name__.removeprefix(_PREFIX), {})

        def resolve_moved_name(name: str) -> Any:
            if name not in moved_names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            module_name, _, new_name = moved_names[name].partition(":")
            prefix = "" if module_name.startswith("dspy.") else _PREFIX
            value = getattr(import_module(prefix + module_name), new_name or name)
            if set_state := _STATE_SETTERS.get(new_name or name):
                value.__setstate__ = set_state
            return value

        vars(module)["__getattr__"] = resolve_moved_name
        if any((_PREFIX + name).startswith(f"{module.__name__}.") for name in MOVED_NAMES):
            vars(module).setdefault("__path__", [])  # It may have been a package.
        if self._loader:
            self._loader.exec_module(module)


class _MigratingFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = f"{name.removeprefix(_PREFIX)}."
        if not (name.startswith(_PREFIX) and any(f"{m}.".startswith(package) for m in MOVED_NAMES)):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin):  # A directory of stale bytecode has no origin.
            return ModuleSpec(name, _MigratingLoader(None), is_package=True)
        spec.loader = _MigratingLoader(spec.loader)
        return spec


@dataclass(frozen=True)
class _StoredFindings:
    """The `findings` dict of a chain or a result of 0.2.0 or earlier, in the role of `Details`."""

    values: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.values


def _set_chain_state(chain: Any, state: dict[str, Any]) -> None:
    """Up to 0.2.0, a chain had `findings` and `generated`, and flags instead of `status`."""
    from thinktwice.core.chain import Chain, ChainStatus

    if "status" in state:
        vars(chain).update(state)
        return
    findings = dict(state["findings"])
    is_truncated = findings.pop("truncated", False)
    Chain.__init__(
        chain,
        **{field.name: state[field.name] for field in fields(Chain) if field.name in state},
        truncated=is_truncated,
        completion_tokens=state.get("generated", 0),
    )
    if findings:
        chain.set_details(_StoredFindings(findings))
    if state.get("says_none"):
        chain.status = ChainStatus.ANSWERED
    elif state.get("cut_short"):
        chain.status = ChainStatus.BUDGET_EXCEEDED


def _set_result_state(result: Any, state: dict[str, Any]) -> None:
    """Up to 0.2.0, a result had `findings` instead of `details`."""
    vars(result).update(state)
    if "details" not in state:
        result.set_details(_StoredFindings(vars(result).pop("findings", {})))


_STATE_SETTERS = {"Chain": _set_chain_state, "MethodResult": _set_result_state}


def migrate_method_state(
    method_class: type, state: dict[str, Any], holds_tools: Callable[[Any], bool]
) -> dict[str, Any]:
    """Upgrade the attributes of a pickled method.

    Args:
        method_class: The method's class.
        state: Its pickled attributes.
        holds_tools: Returns whether a solver has tools.

    Returns:
        `state` as this release would have pickled it.
    """
    if "_repeat_tools" in state:
        return state
    state, construction = dict(state), state.get("_construction")
    options = construction.named if construction else {}
    if _has_library_base(method_class, "RStar"):
        stop = options.get("stop")  # Up to 0.2.0, "lead" gave the same attributes as the default.
        is_lead = getattr(stop, "__name__", stop) == "lead"
        return state | {"_has_explicit_lead": True} if is_lead else state
    if _has_library_base(method_class, "MultiChainVote"):
        repeated_solvers = state["solvers"]
        if "scoring" not in state:  # It was `score`, which an optimizer may have overwritten.
            state["scoring"] = state.pop("score") if callable(state["score"]) else len
    elif _has_library_base(method_class, "Cascade"):
        repeated_solvers = state["stages"][:-1]
    else:
        return state
    # Up to 0.2.0, only the constructor used `repeat_tools`.
    is_recorded = bool(options.get("repeat_tools"))
    return state | {"_repeat_tools": is_recorded or any(map(holds_tools, repeated_solvers))}


def _has_library_base(value_class: type, name: str) -> bool:
    bases = value_class.__mro__
    return any(base.__name__ == name and base.__module__.startswith(_PREFIX) for base in bases)


def restore_digest_attribute_names(value_class: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` under the names in stored run digests: a vote's `scoring` is `score`."""
    if _has_library_base(value_class, "MultiChainVote"):
        attributes = dict(attributes)
        attributes["score"] = attributes.pop("scoring")
    return attributes


def list_changed_revisions(
    stored: Mapping[str, int] | None, current: Mapping[str, int]
) -> list[str]:
    """Return the keys whose revision differs. One that is not stored, as in 0.2.0, was 1."""
    return [key for key, revision in current.items() if (stored or {}).get(key, 1) != revision]


def migrate_run_program(
    stored: Mapping[str, Any], current: Mapping[str, Any], legacy_digest: str | None
) -> dict[str, Any]:
    """Upgrade the `program` object of a run.json entry, so that it is comparable with `current`.

    Args:
        stored: The object in run.json.
        current: The object that this release computes for the program with the same label.
        legacy_digest: The program's digest including its credentials, as 0.2.0 computed it.

    Returns:
        `stored` as this release would have written it.
    """
    migrated = dict(stored)
    migrated.pop("prompts", None)  # Superseded by `revisions`.
    if legacy_digest and stored.get("content") == legacy_digest:
        migrated["content"] = current["content"]
    if "imports" in current:  # 0.2.0 did not store them.
        migrated.setdefault("imports", current["imports"])
    return migrated


def install_finder() -> None:
    """Make the old module paths in `MOVED_NAMES` importable."""
    sys.meta_path.insert(0, _MigratingFinder())
