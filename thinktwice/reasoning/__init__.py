"""The toolkit for method authors.

A method subclasses `TaskMethod` to prompt from a signature, or `Method` to compose other modules,
and implements `solve`, which returns a `MethodResult`. Inside it:

- `BoundPredictor.complete` requests one completion, as described by `CompletionOptions`.
- `generate_chain` generates reasoning and its typed answer, as a `Chain`.
- `thinktwice.voting.run_vote` samples several chains and selects the winner.
- A subclass of `Details` adds the method's own values to a chain or to the result.
- `run_blocking` runs blocking code, since `solve` runs on an event loop that all calls share.

The other names are the individual steps of these, for a method that needs finer control.
"""

from thinktwice.backends import Completion, CompletionOptions
from thinktwice.core.budget import run_blocking
from thinktwice.core.chain import Chain, ChainStatus, Details
from thinktwice.core.result import MethodResult, Prediction
from thinktwice.reasoning.answering import record_answer, request_answer
from thinktwice.reasoning.branching import BranchPoint
from thinktwice.reasoning.confidence import FieldDetails, ProbabilityDetails, measure_confidence
from thinktwice.reasoning.generation import (
    apply_explicit_answer,
    generate_chain,
    generate_reasoning,
    request_final_answer,
    trace_chain,
)
from thinktwice.reasoning.grounding import (
    GroundingDetails,
    contains_value,
    has_named_labels,
    list_source_texts,
    normalize_text,
    record_grounding,
)
from thinktwice.reasoning.mentions import find_answer_spans, find_last_mention
from thinktwice.reasoning.method import Method, TaskMethod, record_methods
from thinktwice.reasoning.prompting import BoundPredictor, Demos, format_question, validate_demos
from thinktwice.reasoning.solvers import (
    add_logprobs,
    call_module,
    convert_to_chain,
    get_output_types,
    get_own_signature,
    run_sample,
    run_solver,
    validate_modules,
)
from thinktwice.reasoning.streaming import get_stream
from thinktwice.reasoning.tools import (
    forbid_tool_use,
    list_tools,
    validate_no_tools,
)
from thinktwice.serialization.config import (
    CommonSettings,
    ModelSettings,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Probability,
    SettingsWithoutSeed,
    SettingsWithSeed,
    validate_config,
)
from thinktwice.serialization.registry import register_method

__all__ = [
    "BoundPredictor",
    "BranchPoint",
    "Chain",
    "ChainStatus",
    "CommonSettings",
    "Completion",
    "CompletionOptions",
    "Demos",
    "Details",
    "FieldDetails",
    "GroundingDetails",
    "Method",
    "MethodResult",
    "ModelSettings",
    "NonNegativeFloat",
    "NonNegativeInt",
    "PositiveInt",
    "Prediction",
    "Probability",
    "ProbabilityDetails",
    "SettingsWithSeed",
    "SettingsWithoutSeed",
    "TaskMethod",
    "add_logprobs",
    "apply_explicit_answer",
    "call_module",
    "contains_value",
    "convert_to_chain",
    "find_answer_spans",
    "find_last_mention",
    "forbid_tool_use",
    "format_question",
    "generate_chain",
    "generate_reasoning",
    "get_output_types",
    "get_own_signature",
    "get_stream",
    "has_named_labels",
    "list_source_texts",
    "list_tools",
    "measure_confidence",
    "normalize_text",
    "record_answer",
    "record_grounding",
    "record_methods",
    "register_method",
    "request_answer",
    "request_final_answer",
    "run_blocking",
    "run_sample",
    "run_solver",
    "trace_chain",
    "validate_config",
    "validate_demos",
    "validate_modules",
    "validate_no_tools",
]
