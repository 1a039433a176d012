"""The revision of each method's prompts and algorithm, on which calibrations and runs depend.

Raise a revision when a request, an answer or a confidence changes; tests/programs/test_revisions.py
fails until then. The keys are stored in users' files, so they must not follow a rename.
"""

from typing import Any

import dspy

from thinktwice import modules
from thinktwice.core.module_tree import list_submodules
from thinktwice.parsing import get_answer_type
from thinktwice.programs.auto import Auto
from thinktwice.programs.cascade import Cascade
from thinktwice.reasoning import TaskMethod, get_own_signature
from thinktwice.signatures.annotations import unwrap_type
from thinktwice.signatures.ratings import is_rating_task
from thinktwice.signatures.records import list_voted_fields

_BY_SIGNATURE = {
    "boolean": 1,
    "choice": 1,
    "math": 2,
    "number": 2,
    "structured": 2,  # also any signature with several outputs
    "text": 2,
    "history": 2,  # any signature with a dspy.History input
}
_WITH_DIRECT_LABELS = _BY_SIGNATURE | {"boolean": 2, "choice": 2}
_BY_VOTE_OPTION = {"judge": 1, "weighted": 2, "rating": 1, "verifier": 1, "key": 1}

# An answer type that is not listed has revision 1.
# To raise one method's revision alone, write for example `_BY_SIGNATURE | {"choice": 2}`.
REVISIONS: dict[str, dict[str, int]] = {
    "Auto": _WITH_DIRECT_LABELS | _BY_VOTE_OPTION | {"rating": 2},
    "Cascade": {"routing": 1},
    "CoTDecoding": _BY_SIGNATURE,
    "Direct": _WITH_DIRECT_LABELS,
    "Discriminator": _BY_SIGNATURE,
    "ExecutionVote": {"text": 1},
    "MathPrompter": _BY_SIGNATURE,
    "MultiChainVote": _BY_SIGNATURE | _BY_VOTE_OPTION,
    "ProgramOfThought": _BY_SIGNATURE,
    "RStar": {variant: revision + 1 for variant, revision in _BY_SIGNATURE.items()},
    "ZeroShotCoT": _BY_SIGNATURE,
}
_METHOD_NAMES: dict[type, list[str]] = {
    Auto: ["Auto"],
    Cascade: ["Cascade"],
    modules.CoTDecoding: ["CoTDecoding"],
    modules.Direct: ["Direct"],
    modules.Discriminator: ["Discriminator"],
    modules.ExecutionVote: ["ExecutionVote"],
    modules.MathPrompter: ["MathPrompter"],
    modules.MultiChainVote: ["MultiChainVote"],
    modules.ProgramOfThought: ["ProgramOfThought"],
    modules.RStar: ["RStar"],
    modules.ZeroShotCoT: ["ZeroShotCoT"],
    TaskMethod: ["MultiChainVote", "ZeroShotCoT"],  # A user's method is built from their parts.
}


def get_all_revisions() -> dict[str, int]:
    """Return every revision of this release, under keys such as "Direct/choice"."""
    return {
        f"{name}/{variant}": revision
        for name, table in REVISIONS.items()
        for variant, revision in table.items()
    }


def get_revisions(*programs: Any) -> dict[str, int]:
    """Return the revisions that the programs depend on, under keys such as "Direct/choice"."""
    revisions = {}
    for module in list_submodules(*programs):
        base = next((base for base in type(module).__mro__ if base in _METHOD_NAMES), None)
        for name in _METHOD_NAMES[base] if base else ():
            for variant in _list_variants(module):
                revisions[f"{name}/{variant}"] = REVISIONS[name].get(variant, 1)
    return dict(sorted(revisions.items()))


def _list_variants(module: dspy.Module) -> set[str]:
    if isinstance(module, Cascade):
        return {"routing"}
    variants = _list_signature_variants(module)
    if isinstance(module, modules.MultiChainVote):
        if isinstance(module.same, modules.Judge):
            variants.add("judge")
        if module.scoring is not len:
            variants.add("weighted")
        variants |= {name for name in ("verifier", "key") if getattr(module, name) is not None}
        is_auto_rating = isinstance(module, Auto) and is_rating_task(module.solvers[0].task)
        if is_auto_rating or module.aggregate != "vote":
            variants.add("rating")
    return variants


def _list_signature_variants(module: dspy.Module) -> set[str]:
    if isinstance(module, modules.MultiChainVote):
        return set().union(*map(_list_signature_variants, module.solvers))
    if not (signature := get_own_signature(module)):
        return set(_BY_SIGNATURE)  # A user's `forward` may return any type.
    outputs = signature.output_fields
    variants: set[str] = {
        get_answer_type(outputs[name].annotation).name for name in list_voted_fields(outputs)
    }
    if len(outputs.keys() - {"reasoning"}) > 1:
        variants.add("structured")
    if any(unwrap_type(f.annotation) is dspy.History for f in signature.input_fields.values()):
        variants.add("history")
    return variants
