"""Run a program with a fitted calibration, and check that the calibration still applies."""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import dspy
from pydantic import BaseModel, Discriminator, Tag

from thinktwice.backends import resolve_lm, track_usage
from thinktwice.backends.dspy_internals import get_adapter
from thinktwice.core.budget import BudgetTracker
from thinktwice.core.chain import Details
from thinktwice.core.context import get_sample_context
from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_predictors, list_submodules
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import run_in_thread
from thinktwice.metrics import same_answer
from thinktwice.metrics.calibrations import ConfidenceFeatures, FittedCalibration
from thinktwice.metrics.field_calibration import FieldCalibration
from thinktwice.metrics.thresholds import DEFAULT_GUARANTEE
from thinktwice.programs.auto import Auto
from thinktwice.programs.calibrate_fields import (
    ReviewDetails,
    apply_field_calibration,
    observe_fields,
    parse_confidence,
)
from thinktwice.programs.cascade import Stage, StageDetails, list_stages, run_stages
from thinktwice.programs.revisions import get_all_revisions, get_revisions
from thinktwice.reasoning import FieldDetails, GroundingDetails, Method, TaskMethod, record_methods
from thinktwice.serialization.arguments import ArgumentLoader
from thinktwice.serialization.files import SavedProgram, dump_program
from thinktwice.serialization.identity import compute_program_digest
from thinktwice.serialization.migrations import list_changed_revisions
from thinktwice.serialization.models import describe_model
from thinktwice.serialization.nesting import CalibratedPart
from thinktwice.voting import VerdictDetails, compute_laplace_confidence

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationDetails(Details):
    """Whether the answer is within the error bound, and the program's uncalibrated confidence."""

    accepted: bool | None
    raw_confidence: float | None


@dataclass(frozen=True)
class StatedConfidenceDetails(Details):
    """The value of an output named `confidence`, whose name the calibrated probability takes."""

    stated_confidence: Any


@dataclass(frozen=True)
class ProgramFingerprint:
    """The identity of the program that a calibration was fitted on.

    Args:
        program: The digest of its prompts, demos, output types and settings.
        models: The name and settings of each distinct model that it runs on.
        revisions: The revisions of the release that fitted it. None for 0.2.0.
        adapter: The name of DSPy's adapter, if that formats any of its prompts.
    """

    program: str
    models: list[dict[str, Any]]
    revisions: dict[str, int] | None = None
    adapter: str | None = None

    @classmethod
    def from_program(cls, program: dspy.Module) -> ProgramFingerprint:
        """Return the fingerprint of `program` under DSPy's current settings."""
        lms = [
            stage.lm or resolve_lm(own_lm)
            for stage in list_stages(program)
            for own_lm in [predictor.lm for predictor in list_predictors(stage.module)] or [None]
        ]
        models = [describe_model(lm) for lm in dict.fromkeys(lms) if lm is not None]
        models = [model for index, model in enumerate(models) if model not in models[:index]]
        return cls(
            compute_program_digest(program), models, get_all_revisions(), _get_adapter_name(program)
        )


def _get_fit_kind(fit: Any) -> str:
    is_saved_by_field = isinstance(fit, dict) and "field_model" in fit
    return "field" if is_saved_by_field or isinstance(fit, FieldCalibration) else "answer"


class SavedCalibration(BaseModel):
    """The `calibration` object of a saved program."""

    fit: Annotated[
        Annotated[FittedCalibration, Tag("answer")] | Annotated[FieldCalibration, Tag("field")],
        Discriminator(_get_fit_kind),
    ]
    subject: ProgramFingerprint


class Calibrated(Method, CalibratedPart):
    """The program that `Calibrate` returns. Its predictions have `confidence` and `accepted`.

    `print(program.calibration)` shows the accepted fraction, or how many labels the bound needs.

    Args:
        program: The module to run.
        calibration: The fitted calibration, or its saved form.
        subject: The fingerprint of `program` when it was fitted, or its saved form.
    """

    def __init__(
        self,
        program: dspy.Module,
        calibration: FittedCalibration | dict[str, Any],
        subject: ProgramFingerprint | dict[str, Any],
    ) -> None:
        super().__init__()
        self._set_state(program, calibration, subject)
        self._compiled = True

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        if overrides := [name for name in ("config", "demos") if inputs.get(name)]:
            raise ConfigError(
                f"The calibration does not hold for a call with {overrides[0]}=. Omit it."
            )
        await run_in_thread(self.validate_unchanged)
        route = self.calibration.route
        stages = list_fitted_stages(self.program, is_split=self._has_stage_models)
        with track_call(self.program) as tracker, record_methods() as methods:
            result = await run_stages(
                [stages[index] for index in route.stages],
                inputs,
                route.stop_at,
                partial(self._select_most_probable, inputs),
                include_inferred_chains=False,
            )
        details, is_by_field = result.get_details(CalibrationDetails), self._is_by_field
        if details and details.accepted is not None and (details.accepted or is_by_field):
            is_resampled = get_sample_context().temperature is not None  # by an enclosing vote
            is_changed = self._has_other_adapter() or self._has_outdated_method(methods)
            if tracker.is_interrupted or is_resampled or is_changed:
                result.set_details(replace(details, accepted=False))
                if is_by_field and (fields := result.get_details(FieldDetails)):
                    result.set_details(ReviewDetails(list(fields.field_confidence)))
        return result

    @property
    def _is_by_field(self) -> bool:
        return isinstance(self.calibration, FieldCalibration)

    @property
    def _has_stage_models(self) -> bool:
        """Whether each stage of a cascade was calibrated, as opposed to the whole program."""
        return len(self.calibration.models) > 1

    async def _select_most_probable(
        self, inputs: dict[str, Any], best: MethodResult, result: MethodResult, index: int
    ) -> MethodResult:
        if result.winner is None:
            return best
        features = await run_in_thread(compute_confidence_features, result)
        probability = self.calibration.models[index](features)
        if best.confidence is not None and probability <= best.confidence:
            return best
        if isinstance(self.calibration, FieldCalibration):
            fields = await run_in_thread(observe_fields, self.program, inputs, result)
            confidences, review = apply_field_calibration(self.calibration, fields)
            result.set_details(confidences)
            result.set_details(review)
            is_accepted = None if review.fields_to_review is None else not review.fields_to_review
        else:
            is_accepted = self.calibration.accepts(features, probability)
        result.set_details(CalibrationDetails(is_accepted, features.get("confidence")))
        if self._has_stage_models:
            result.set_details(StageDetails(index))
        outputs = dict(result.winner.outputs)
        if "confidence" in outputs:
            result.set_details(StatedConfidenceDetails(outputs.pop("confidence")))
        winner = replace(result.winner, outputs=outputs)
        return replace(result, winner=winner, confidence=probability)

    def _has_outdated_method(self, methods: set[Method]) -> bool:
        """Check the methods that ran, since a `forward` may build one that loading cannot see."""
        revisions = get_revisions(*methods)
        if outdated := tuple(list_changed_revisions(self.subject.revisions, revisions)):
            logger.warning("%s", replace(self.calibration, outdated=outdated))
        return bool(outdated)

    def _has_other_adapter(self) -> bool:
        """This only warns, since `dspy.Refine` replaces the adapter for its later attempts."""
        expected = self.subject.adapter
        actual = expected and _get_adapter_name(self.program)
        if actual != expected:
            logger.warning(
                "The program was calibrated with %s and now runs with %s, so it accepts nothing. "
                "Configure that adapter, or calibrate it again.",
                expected,
                actual,
            )
        return actual != expected

    def validate_unchanged(self) -> None:
        """Raise `ConfigError` if the program or its models differ from the calibrated ones."""
        actual, expected = ProgramFingerprint.from_program(self.program), self.subject
        # An outdated calibration accepts nothing, and the release may have changed the digest.
        if actual.program != expected.program and not self.calibration.outdated:
            raise ConfigError(
                f"The prompts, demos or settings of {type(self.program).__name__} have changed "
                "since it was calibrated, so its confidence no longer holds. Calibrate its "
                "`.program` again."
            )
        if actual.models != expected.models:
            raise ConfigError(
                f"The program was calibrated on {_format_models(expected.models)}, and now runs on "
                f"{_format_models(actual.models)}. Configure that model, or calibrate its "
                "`.program` again."
            )

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        """Return the content of a saved file. It is JSON-compatible whatever `json_mode` is."""
        fit = replace(self.calibration, outdated=())  # Each release decides that on loading.
        # A release that reads only version 1 would ignore what distinguishes these bounds.
        version = 2 if self._is_by_field or fit.guarantee != DEFAULT_GUARANTEE else 1
        return dump_program(self.program, {"fit": fit, "subject": self.subject}, version)

    def load_state(
        self,
        state: dict[str, Any],
        *,
        allow_unsafe_lm_state: bool = False,
        loader: ArgumentLoader | None = None,
    ) -> None:
        """Restore the program's state and its calibration.

        Args:
            state: A result of `dump_state`.
            allow_unsafe_lm_state: As in DSPy: also restore each LM's address and class.
            loader: The classes, types and models that `thinktwice.load` was passed.
        """
        saved = SavedProgram("the calibrated program", state)
        with saved.translate_errors():
            if not saved.calibration:
                raise ConfigError("The saved state has no calibration. Use thinktwice.load(path).")
            program = saved.build_program(
                loader or ArgumentLoader(), self.program, allow_unsafe_lm_state
            )
            self._set_state(program, saved.calibration["fit"], saved.calibration["subject"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_state(self.program, self.calibration, self.subject)

    def _set_state(self, program: dspy.Module, fit: Any, subject: Any) -> None:
        """Validate `fit` and `subject`, which may be dicts, and check their revisions."""
        saved = SavedCalibration(fit=fit, subject=subject)
        fit, subject = saved.fit, saved.subject
        outdated = tuple(list_changed_revisions(subject.revisions, get_revisions(program)))
        if outdated != fit.outdated:
            fit = replace(fit, outdated=outdated)
            if outdated:
                logger.warning("%s", fit)
        self.program, self.calibration, self.subject = program, fit, subject


def list_fitted_stages(program: dspy.Module, *, is_split: bool) -> list[Stage]:
    """Return the stages that each have a calibrator: `program` itself, unless `is_split`."""
    if not is_split:
        return [Stage(program)]
    return program.list_stages() if type(program) is Auto else list_stages(program)


def track_call(program: Any) -> AbstractContextManager[BudgetTracker]:
    """Return a tracker for one call, whose `is_interrupted` ignores the budget of `program`."""
    return track_usage(program.budget if isinstance(program, Method) else None)


def compute_confidence_features(result: MethodResult) -> ConfidenceFeatures:
    """Return the calibrator's inputs for `result`. It may block, as the sandbox compares maths."""
    winner, chains = result.winner, result.chains
    if winner is None:
        return {}
    # A user's module reports its confidence as an output.
    stated_confidence = parse_confidence(winner.outputs.get("confidence"))
    features = {"confidence": stated_confidence if result.confidence is None else result.confidence}
    if grounding := winner.get_details(GroundingDetails):
        grounded_count = len(grounding.grounded_paths)
        value_count = grounded_count + len(grounding.ungrounded_paths)
        features["grounded"] = compute_laplace_confidence(grounded_count, value_count)
    if verdict := result.get_details(VerdictDetails):
        verdicts = [v.verified for chain in chains if (v := chain.get_details(VerdictDetails))]
        features["verified"] = compute_laplace_confidence(verdict.verified, 1)
        features["pass_rate"] = compute_laplace_confidence(sum(verdicts), len(verdicts))
    if len(chains) > 1:
        supporting_chains = [chain for chain in chains if same_answer(chain.answer, winner.answer)]
        features["delta"] = winner.delta
        features["solvers"] = compute_laplace_confidence(
            len({chain.solver for chain in supporting_chains}),
            len({chain.solver for chain in chains}),
        )
        for chain in chains:
            if (probability := chain.flatten_details().get("probability")) is not None:
                sign = 1 if chain in supporting_chains else -1
                features["direct"] = (1 + sign * probability) / 2
    return {name: float(value) for name, value in features.items() if value is not None}


def _get_adapter_name(program: dspy.Module) -> str | None:
    """Return the name of DSPy's configured adapter, or None if it formats no prompt here."""
    methods = [module for module in list_submodules(program) if isinstance(module, TaskMethod)]
    if len(list_predictors(program)) == len(list_predictors(*methods)):
        return None
    adapter = get_adapter()
    return type(getattr(adapter, "wrapped", adapter)).__name__


def _format_models(models: list[dict[str, Any]]) -> str:
    descriptions = (
        f"{model['model']} with {model['settings']}" if model["settings"] else model["model"]
        for model in models
    )
    return " and ".join(descriptions) or "no model"
