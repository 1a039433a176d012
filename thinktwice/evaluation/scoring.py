"""Run one configuration on one question, and grade its answer into a row."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, cast

import dspy

from thinktwice.core.result import get_result
from thinktwice.core.threads import run_in_thread
from thinktwice.core.values import format_answer
from thinktwice.evaluation.calls import (
    classify_error,
    convert_outputs,
    select_outputs,
    validate_prediction,
)
from thinktwice.evaluation.configurations import Configuration
from thinktwice.evaluation.datasets.loading import Question, unwrap_single_output
from thinktwice.evaluation.records import GradedAnswer, Row, StoredUsage
from thinktwice.evaluation.vote_replay import find_replayable_vote, forbid_model_calls, replay_vote
from thinktwice.metrics import grade_answers
from thinktwice.metrics.grading import parse_score
from thinktwice.programs import (
    compute_confidence_features,
    observe_prediction_fields,
    parse_confidence,
    track_call,
)
from thinktwice.reasoning import call_module

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowGrader:
    """Produces the rows of a run.

    Args:
        output_types: The type of each output field.
        metric: The user's DSPy metric, or None to compare answers with the golds.
        per_field: Whether rows store what a calibration by field is fitted on.
    """

    output_types: dict[str, Any]
    metric: Callable[..., Any] | None
    per_field: bool = False

    async def run_question(
        self, configuration: Configuration, question: Question
    ) -> tuple[Row, Exception | None]:
        """Return the row, and the call's error if it would fail every other question too."""
        row, fatal_error = self._make_unanswered_row(configuration, question), None
        program = configuration.program
        with dspy.context(lm=configuration.lm, disable_history=True, trace=None):
            try:
                with track_call(program) as tracker:
                    prediction = await call_module(program, configuration.get_inputs(question))
                row = await run_in_thread(
                    self._grade_prediction, row, prediction, question, configuration
                )
                await self._grade_by_sample_count(row, configuration, prediction, question)
            except Exception as error:
                row["outcome"], row["error"], chains, fatal_error = classify_error(error)
                if chains is not None:
                    row["evidence"] = {"chains": [chain.to_json() for chain in chains]}
        if tracker.is_interrupted:
            row["interrupted"] = True
        return {**row, "spent": cast(StoredUsage, asdict(tracker.spent))}, fatal_error

    async def _grade_by_sample_count(
        self, row: GradedAnswer, configuration: Configuration, prediction: Any, question: Question
    ) -> None:
        """Add the grades of a `stop="never"` vote after each of its chains to `row`."""
        vote, result = find_replayable_vote(configuration.program), get_result(prediction)
        if not (vote and result and (self.metric or question.golds)):
            return
        unanswered_row = self._make_unanswered_row(configuration, question)

        def get_key(item: dspy.Prediction) -> tuple[str, str]:
            outputs = select_outputs(item, self.output_types)
            return format_answer(outputs), str(item.get("reasoning"))

        def grade_prefixes(predictions: list[Any]) -> list[GradedAnswer]:
            keys = [None if item is None else get_key(item) for item in predictions]
            if keys[-1] != get_key(prediction):
                raise RuntimeError("The program's answer is not the winner of its chains.")
            rows = {None: unanswered_row, keys[-1]: row}
            with forbid_model_calls():
                for key, item in zip(keys, predictions, strict=True):
                    if key not in rows:
                        rows[key] = self._grade_prediction(unanswered_row, item, question)
            return [rows[key] for key in keys]

        try:
            predictions = await replay_vote(vote, configuration.get_inputs(question), result.chains)
            prefix_rows = await run_in_thread(grade_prefixes, predictions)
        except Exception as error:  # The row is still valid, and the report explains the omission.
            logger.info("No accuracy by samples for question %d: %s", question.id, error)
            return
        row["correct_by_samples"] = [item["outcome"] == "correct" for item in prefix_rows]
        if "f1" in row:
            row["f1_by_samples"] = [item.get("f1", 0.0) for item in prefix_rows]

    def _make_unanswered_row(
        self, configuration: Configuration, question: Question
    ) -> GradedAnswer:
        row = GradedAnswer(
            id=question.id,
            method=configuration.method,
            model=configuration.model,
            question=question.text,
            gold=format_answer(question.gold) if question.golds else None,
            answer=None,
            outcome="no_answer",
            confidence=None,
            error=None,
            evidence={},
        )
        if self.per_field:
            row["field_observations"] = []
        if other_golds := [gold for golds in question.golds.values() for gold in golds[1:]]:
            row["other_golds"] = [format_answer(gold) for gold in other_golds]
        if self.metric:
            row["score"] = 0.0
        elif question.golds:
            # Grading no outputs shows which partial scores apply to these golds.
            empty_grade = grade_answers({}, question.golds, self.output_types)
            f1 = None if empty_grade.f1 is None else 0.0
            _set_partial_scores(row, f1, dict.fromkeys(empty_grade.fields, False))
        return row

    def _grade_prediction(
        self,
        unanswered_row: GradedAnswer,
        prediction: Any,
        question: Question,
        configuration: Configuration | None = None,
    ) -> GradedAnswer:
        """Return the graded row. Its fields are observed only if `configuration` is passed."""
        row = unanswered_row.copy()
        _set_evidence(row, prediction)
        outputs = select_outputs(prediction, self.output_types)
        answers, row["error"] = convert_outputs(outputs, self.output_types)
        has_answer = not row["error"] or any(answer is not None for answer in answers.values())
        metric_result = None
        if self.metric and has_answer:
            metric_result = self.metric(question.to_example(), prediction)
        if self.per_field and configuration:
            program, inputs = configuration.program, configuration.get_inputs(question)
            fields = observe_prediction_fields(
                program, inputs, prediction, question.golds, metric_result
            )
            row["field_observations"] = [field._asdict() for field in fields]
        if not has_answer:
            return row
        row["answer"] = format_answer(unwrap_single_output(answers))
        if self.metric:
            row["score"] = parse_score(metric_result)
            row["outcome"] = "correct" if row["score"] == 1 else "wrong"
        elif question.golds:
            answer_grade = grade_answers(answers, question.golds, self.output_types)
            _set_partial_scores(row, answer_grade.f1, answer_grade.fields)
            row["outcome"] = "correct" if answer_grade.exact and not row["error"] else "wrong"
        else:
            row["outcome"] = "answered"
        return row


def _set_partial_scores(row: GradedAnswer, f1: float | None, fields: dict[str, bool]) -> None:
    if f1 is not None:
        row["f1"] = f1
    if fields:
        row["fields"] = fields


def _set_evidence(row: GradedAnswer, prediction: Any) -> None:
    validate_prediction(prediction)
    if not (result := get_result(prediction)):
        row["evidence"] = {"reasoning": str(prediction.get("reasoning") or "")}
        row["confidence"] = parse_confidence(prediction.get("confidence"))
        return
    row["evidence"] = result.to_json()
    del row["evidence"]["spent"], row["evidence"]["confidence"]
    row["signals"] = compute_confidence_features(result)
    row["confidence"] = row["signals"].get("confidence")
    if (accepted := result.flatten_details().get("accepted")) is not None:
        row["accepted"] = accepted
