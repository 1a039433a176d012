"""The identity of a program: the digests that calibrations and evaluation runs store.

Both hash the description from `_describe_value`. They differ in the attributes that they cover,
and stored files depend on each of them staying exactly as it is.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache, partial
from typing import Any

import dspy

from thinktwice.backends import get_model_identity
from thinktwice.core.budget import Budget
from thinktwice.core.redaction import redact_settings, remove_credentials
from thinktwice.core.values import convert_to_json
from thinktwice.serialization.arguments import dump_budget
from thinktwice.serialization.migrations import restore_digest_attribute_names
from thinktwice.serialization.models import describe_model
from thinktwice.serialization.types import get_json_schema

_RUNTIME_ATTRIBUTES = ("history", "callbacks", "stage", "traces", "train")
_OPTIMIZER_ATTRIBUTES = ("candidate_programs", "mb_candidate_programs", "trial_logs")


def compute_program_digest(program: dspy.Module) -> str:
    """Return the digest that a calibration stores: of prompts, demos, output types and settings.

    For a user's `dspy.Module` it covers only submodules and LMs, as other attributes may change.
    """
    return compute_digest(_describe_value(program, _get_calibrated_attributes, describe_model))


def compute_run_digest(value: Any, *, include_credentials: bool = False) -> str:
    """Return the digest that an evaluation run stores, which covers every public attribute.

    Args:
        value: A program, a string, or a list of those.
        include_credentials: Also cover API keys, as 0.2.0 did. Never store such a digest.
    """

    def filter_settings(settings: Any) -> Any:
        return settings if include_credentials else remove_credentials(settings)

    def get_attributes(item: Any) -> dict[str, Any]:
        attributes = restore_digest_attribute_names(type(item), _get_public_attributes(item))
        if isinstance(item, dspy.Predict):
            attributes["config"] = filter_settings(item.config)
        return attributes

    return compute_digest(
        _describe_value(value, get_attributes, lambda lm: filter_settings(get_model_identity(lm)))
    )


def compute_digest(description: Any) -> str:
    """Return the SHA-256 hex digest of `description` as JSON with sorted keys."""
    text = json.dumps(description, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def dump_demos(predictor: dspy.Predict) -> Any:
    """Return the demos of `predictor` as JSON-compatible data, with sets in sorted order."""
    demos = [
        {
            name: sorted(value, key=str) if isinstance(value, set | frozenset) else value
            for name, value in demo.items()
        }
        for demo in predictor.demos
    ]
    return convert_to_json(demos, "example")


def _describe_value(
    value: Any,
    get_attributes: Callable[[Any], dict[str, Any]],
    describe_lm: Callable[[dspy.BaseLM], Any],
    ancestor_ids: tuple[int, ...] = (),
) -> Any:
    """Return a program's settings, prompts and demos as data that has no memory addresses."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dspy.BaseLM):
        return describe_lm(value)
    if isinstance(value, type(dspy.Signature)):
        return [value.signature, value.dump_state()]

    def describe_child(child: Any) -> Any:
        return _describe_value(child, get_attributes, describe_lm, (*ancestor_ids, id(value)))

    if id(value) not in ancestor_ids:
        if isinstance(value, list | tuple):
            return [describe_child(item) for item in value]
        if isinstance(value, dict | dspy.Example):
            return {str(name): describe_child(item) for name, item in value.items()}
        if isinstance(value, dspy.Module) or is_dataclass(value):
            return [type(value).__name__, describe_child(get_attributes(value))]
    return getattr(value, "__qualname__", type(value).__name__)


def _get_public_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, Budget):
        return dump_budget(value)
    attributes = getattr(value, "__dict__", {}).items()
    return {k: v for k, v in attributes if k not in _RUNTIME_ATTRIBUTES and not k.startswith("_")}


def _get_calibrated_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, dspy.Predict):
        return {
            "signature": value.signature,
            "types": _hash_output_schemas(value.signature),
            "demos": dump_demos(value),
            "config": redact_settings(value.config),
        }
    attributes = _get_public_attributes(value)
    if not isinstance(value, dspy.Module):
        return attributes
    if construction := vars(value).get("_construction"):
        names = attributes.keys() & construction.attributes
        return {name: _expand_setting(attributes[name]) for name in names}
    return {
        name: attribute
        for name, attribute in attributes.items()
        if name not in _OPTIMIZER_ATTRIBUTES and _contains_module_or_lm(attribute)
    }


def _expand_setting(setting: Any) -> Any:
    """Return the contents of a stopping rule such as `stop=2`, a weighting or a `Judge`."""
    if isinstance(setting, partial):
        return [setting.func, *setting.args]
    if hasattr(setting, "lm") and not isinstance(setting, dspy.Module):
        return _get_public_attributes(setting)
    return setting


def _contains_module_or_lm(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    members = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(member, dspy.Module | dspy.BaseLM) for member in members)


@lru_cache(maxsize=256)
def _hash_output_schemas(signature: type[dspy.Signature]) -> str:
    return compute_digest(
        [get_json_schema(field.annotation) for field in signature.output_fields.values()]
    )
