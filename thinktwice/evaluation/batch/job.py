"""`Job`: answer chosen inputs with the program or the oracle, and look up the stored answers.

All data that grows with the rows is in a temporary SQLite database, so memory use is constant.
"""

import json
import math
import sqlite3
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import dspy

from thinktwice.backends import get_limiter, override_lm
from thinktwice.core.context import update_run_context
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import CancelScope, run_on_background_loop
from thinktwice.core.usage import Usage
from thinktwice.evaluation.batch.admission import Admission, CostEstimator
from thinktwice.evaluation.batch.answers import AnswerCodec
from thinktwice.evaluation.batch.inputs import InputTable, ReadOptions
from thinktwice.evaluation.batch.programs import JobProgram
from thinktwice.evaluation.batch.records import (
    Answer,
    DistinctInput,
    ExternalOracle,
    Progress,
    Role,
    StopReason,
)
from thinktwice.evaluation.batch.store import JobStore
from thinktwice.evaluation.batch.variables import Digests, compute_variable_digests
from thinktwice.evaluation.calls import classify_error, run_concurrently
from thinktwice.evaluation.cost_estimate import fill_in_cost
from thinktwice.evaluation.datasets.loading import Fields, Source
from thinktwice.evaluation.directory import encode_line
from thinktwice.evaluation.records import StoredUsage
from thinktwice.evaluation.totals import Total, count_tokens
from thinktwice.programs import track_call
from thinktwice.reasoning import call_module

CONCURRENCY_WITHOUT_MODEL = 32
_VARIABLES_STATE_NAME = "variables"
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16384;
CREATE TABLE answers (
    role TEXT, key TEXT, status TEXT, confidence REAL, is_new INTEGER, line BLOB,
    PRIMARY KEY (role, key)
);
CREATE TABLE calls (role TEXT, cost REAL, prompt_tokens, completion_tokens, estimated INTEGER);
CREATE TABLE queue (position INTEGER PRIMARY KEY, key TEXT UNIQUE);
"""
_FROM_QUEUE = """
FROM queue CROSS JOIN inputs USING (key)
LEFT JOIN answers ON answers.role = ? AND answers.key = queue.key
"""
_IS_OPEN = "status IS NULL OR (status = 'failed' AND NOT is_new)"


@dataclass(slots=True)
class _Call:
    """One call of a program. It has neither `prediction` nor `error` if it was cancelled."""

    key: str
    input_size: int
    is_retry: bool
    reserved_cost: float
    prediction: Any = None
    error: Exception | None = None
    is_cancelled: bool = True
    reached_deadline: bool = False
    spent: Usage | None = None


class Job:
    """The rows of a batch job, and their answers. Use it from one thread at a time.

    Attributes:
        database: Temporary. `inputs` has a row for each distinct input, and `answers` the latest
            answer for each role and key.
        detail_names: The keys that the `details` of any stored answer has.
        stopped: Why some inputs were not answered, or None.
    """

    def __init__(
        self,
        source: Source,
        fields: Fields,
        read_options: ReadOptions,
        programs: Mapping[Role, JobProgram],
        *,
        external_oracle: ExternalOracle | None,
        directory: str | Path | None,
        max_cost: float | None,
        concurrency: int | None,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self.database.close)
        self.database.executescript(_SCHEMA)
        self.table = table = InputTable(source, fields, read_options, self.database)
        self.input_columns, self.row_count = table.columns, table.row_count
        self.invalid_row_count, self.distinct_count = table.invalid_row_count, table.distinct_count
        self.iterate_inputs, self.get_inputs = table.iterate_inputs, table.get_inputs
        self.directory = None if directory is None else Path(directory)
        self.has_oracle = bool(external_oracle or "oracle" in programs)
        self.stopped: StopReason | None = None
        self._fields, self._programs, self._external_oracle = fields, programs, external_oracle
        self._max_cost, self._concurrency, self._on_progress = max_cost, concurrency, on_progress
        self._store = JobStore(self.directory) if self.directory else None
        self._codec = AnswerCodec(fields, programs["program"])
        self._secrets = [text for item in programs.values() for text in item.list_secrets()]
        self._estimators = {"program": CostEstimator(), "oracle": CostEstimator()}
        self._append_line: Callable[[bytes], None] = lambda line: None
        self._state: dict[str, Any] = {}
        self.detail_names: set[str] = set()
        self._known_cost, self._has_unknown_cost = 0.0, False
        self._token_count = 0

    @property
    def output_types(self) -> dict[str, Any]:
        """The type of each output. With no signature, it is complete only after the answers."""
        return self._codec.output_types

    @property
    def signature(self) -> type[dspy.Signature] | None:
        """The signature, or None for a user's module that was given none."""
        return self._fields.signature

    @property
    def cost(self) -> float | None:
        """The US dollars of all stored calls, or None if any has an unknown cost."""
        return None if self._has_unknown_cost else self._known_cost

    @contextmanager
    def open_directory(self) -> Iterator[None]:
        """Lock the directory, if there is one, and load its answers."""
        if not self._store:
            yield
            return
        entries = {role: program.to_entry() for role, program in self._programs.items()}
        if self._external_oracle:
            entries["oracle"] = {"program": {}, "lm": {"model": "person", "settings": {}}}
        with self._store.open_writer(entries) as self._append_line:
            self._state = self._store.read_state()
            for line, data in self._store.read_lines():
                program = self._programs.get(data["role"])
                if self._max_cost is not None and program and program.lms:
                    data["spent"] = fill_in_cost(data["spent"], program.lms[0])
                self._index_answer(line, data, input_size=0, is_new=False)
            self._validate_variables()
            yield

    def _validate_variables(self) -> None:
        """Store the digests of the programs' variables. Raise `ConfigError` if one was edited."""
        stored: dict[Role, Digests] = self.read_state(_VARIABLES_STATE_NAME) or {}
        for role, program in self._programs.items():
            digests = compute_variable_digests(program.variables)
            for name, stored_digest in stored.get(role, {}).items():
                if stored_digest is None:
                    digests[name] = None
                elif (
                    digests.get(name, stored_digest) != stored_digest
                    and self._estimators[role].call_count
                ):
                    raise ConfigError(
                        f"{self.directory} has results for another value of the {role}'s variable "
                        f"{name}. Choose another {JobStore.OPTION}, or restore the value. If it "
                        f"does not affect the answers, set {name!r} to null in job.json."
                    )
            stored[role] = digests
        self.write_state(_VARIABLES_STATE_NAME, stored)

    def _exclude_modified_variables(self) -> None:
        """Replace with None the digest of each variable that has changed during this run."""
        if not (stored := self.read_state(_VARIABLES_STATE_NAME)):
            return
        for role, program in self._programs.items():
            variables = (item for item in program.variables if stored[role][item.name])
            for name, digest in compute_variable_digests(variables).items():
                if digest != stored[role][name]:
                    stored[role][name] = None
                    self.write_state(_VARIABLES_STATE_NAME, stored)

    def read_state(self, name: str) -> Any:
        """Return the JSON data that `write_state` stored under `name`, or None."""
        return self._state.get(name)

    def write_state(self, name: str, value: Any) -> None:
        """Store the JSON data `value` in job.json, atomically."""
        self._state[name] = json.loads(json.dumps(value))
        if self._store:
            self._store.write_state(self._state)

    def get_answer(self, role: Role, key: str) -> Answer | None:
        """Return the latest answer of `role` for the input `key`, which may be a failure."""
        query = "SELECT line FROM answers WHERE role = ? AND key = ?"
        match = self.database.execute(query, (role, key)).fetchone()
        return match and self.decode_answer(match[0])

    def iterate_answers(self, role: Role) -> Iterator[tuple[DistinctInput, Answer | None]]:
        """Yield each distinct input with `get_answer` for it, in the order of their first rows."""
        query = """
            SELECT inputs.key, row_count, first_row_index, line FROM inputs
            LEFT JOIN answers ON role = ? AND answers.key = inputs.key ORDER BY first_row_index
        """
        for *values, line in self.database.execute(query, [role]):
            yield DistinctInput(*values), self.decode_answer(line)

    def decode_answer(self, line: bytes | None) -> Answer | None:
        """Return the answer for a value of the database's `answers.line`."""
        return self._codec.decode_answer(json.loads(line)) if line else None

    def add_answer(self, role: Role, key: str, answer: Answer, input_size: int = 0) -> None:
        """Store `answer`, which replaces any earlier one of `role` for the input `key`."""
        data = {"role": role, "key": key, **self._codec.encode_answer(answer)}
        line = encode_line(data, self._secrets if answer.error else [])
        self._append_line(line)
        self._index_answer(line, data, input_size, is_new=True)

    def get_total(self, role: Role) -> Total:
        """Return the usage of every stored call of `role`, including those of earlier runs."""
        names = ("cost", "prompt_tokens", "completion_tokens", "estimated")
        rows = self.database.execute(f"SELECT {', '.join(names)} FROM calls WHERE role = ?", [role])
        usages = (cast(StoredUsage, dict(zip(names, row, strict=True))) for row in rows)
        total = Total.from_usages((usage, 1) for usage in usages)
        return replace(total, estimated=bool(total.estimated))

    def answer_inputs(self, role: Role, keys: Iterable[str] | None = None) -> bool:
        """Let `role` answer those of `keys` that have no final answer, starting in that order.

        Args:
            role: The program or the oracle.
            keys: The default is every input. One that failed in an earlier run is retried once.

        Returns:
            False if `max_cost` was reached, or an external oracle has not answered all of them.
        """
        self.database.execute("DELETE FROM queue")
        insert = "INSERT OR IGNORE INTO queue (key)"
        if keys is None:
            self.database.execute(f"{insert} SELECT key FROM inputs ORDER BY first_row_index")
        else:
            self.database.executemany(f"{insert} VALUES (?)", ([key] for key in keys))
        query = f"SELECT queue.key, cells, status {_FROM_QUEUE} WHERE {_IS_OPEN} ORDER BY position"
        with closing(self.database.execute(query, [role])) as open_inputs:
            if role == "oracle" and self._external_oracle:
                open_keys = (key for key, _, _ in open_inputs)
                if not (is_complete := self._external_oracle.answer_inputs(self, open_keys)):
                    self.stopped = "review"
            elif not (is_complete := self._run_calls(role, open_inputs)):
                self.stopped = "max_cost"
        return is_complete

    def _index_answer(
        self, line: bytes, data: dict[str, Any], input_size: int, *, is_new: bool
    ) -> None:
        role, usage = data["role"], data["spent"]
        self._codec.register_outputs(data)
        self.detail_names.update(data.get("details", ()))
        self.database.execute(
            "INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?)",
            (role, data["key"], data["status"], data.get("confidence"), is_new, line),
        )
        self.database.execute(
            "INSERT INTO calls VALUES "
            "(:role, :cost, :prompt_tokens, :completion_tokens, :estimated)",
            {"role": role, **usage},
        )
        self._known_cost += usage["cost"] or 0
        self._has_unknown_cost |= usage["cost"] is None
        self._token_count += count_tokens(usage) or 0
        if data["status"] != "failed":
            self._estimators[role].add_call(usage["cost"] or 0, input_size)

    def _run_calls(self, role: Role, open_inputs: Iterable[tuple[str, str, str | None]]) -> bool:
        program, max_cost = self._programs[role], self._max_cost
        admission = Admission(self._estimators[role], has_cost_limit=max_cost is not None)
        query = f"SELECT count(*), count(*) FILTER (WHERE {_IS_OPEN}) {_FROM_QUEUE}"
        total_count, open_count = self.database.execute(query, [role]).fetchone()
        start_time, new_count, failed_count, uncached_count = time.monotonic(), 0, 0, 0
        ended_calls: deque[_Call] = deque()

        def iterate_calls() -> Iterator[Coroutine[Any, Any, None] | None]:
            for key, cells, status in open_inputs:
                limit = math.inf if max_cost is None else max_cost
                while not admission.can_start(len(cells), limit - self._known_cost):
                    if not admission.in_flight_count:
                        return
                    yield None
                inputs = self.table.decode_inputs(cells)
                call = _Call(key, len(cells), bool(status), admission.start_call(len(cells)))
                yield _run_call(program, inputs, call, ended_calls)

        def store_next_call() -> None:
            nonlocal start_time, new_count, failed_count, uncached_count
            call = ended_calls.popleft()
            if (new_count + 1).bit_count() == 1:  # At powers of two, as kill -9 skips `finally`.
                self._exclude_modified_variables()
            answer = self._interpret_call(call, program, admission)
            if answer.spent.requests or answer.spent.cancelled or not call.is_cancelled:
                self.add_answer(role, call.key, answer, call.input_size)
            new_count += 1
            failed_count += answer.status == "failed"
            uncached_count += not 0 < answer.spent.samples <= answer.spent.cached
            if not uncached_count:  # Cached replies say nothing of the server's speed.
                start_time = time.monotonic()

        def report_progress() -> None:
            if self._on_progress:
                remaining_count, seconds = open_count - new_count, time.monotonic() - start_time
                remaining_seconds = (
                    seconds / uncached_count * remaining_count if uncached_count else None
                )
                counts = total_count - remaining_count, total_count, failed_count
                usage = self.cost, self._token_count
                self._on_progress(Progress(role, *counts, *usage, remaining_seconds))

        report_progress()
        concurrency = self._concurrency or run_on_background_loop(_select_concurrency(program))
        scope = CancelScope(CancelScope.get_current().depth)
        try:
            with (
                dspy.context(lm=program.lm, disable_history=True, trace=None),
                override_lm(program.lm) if program.overrides_lm else nullcontext(),
                update_run_context(cancel_scope=scope),
                closing(run_concurrently(iterate_calls(), concurrency)) as results,
            ):
                for _ in results:
                    store_next_call()
                    report_progress()
        finally:  # After Ctrl-C, keep the answers that have arrived, and the cost of the others.
            run_on_background_loop(scope.cancel())
            while ended_calls:
                store_next_call()
            self._exclude_modified_variables()
        admission.raise_if_failed()
        return new_count == open_count

    def _interpret_call(self, call: _Call, program: JobProgram, admission: Admission) -> Answer:
        spent, error = call.spent or Usage(), call.error
        admission.finish_call(call.reserved_cost, spent)
        model = program.get_model_name()
        if call.is_cancelled:
            return Answer("failed", model=model, error="The job was interrupted.", spent=spent)
        if error is None:
            try:
                answer = self._codec.convert_prediction(call.prediction, program)
            except Exception as conversion_error:
                error = conversion_error
            else:
                admission.record_success()
                return replace(answer, spent=spent)
        status, message, _, fatal_error = classify_error(error)
        admission.fatal_error = admission.fatal_error or fatal_error
        if call.reached_deadline:  # It may have expired in the server's queue.
            status = "failed"
        if status != "failed":
            admission.record_success()
        elif not call.is_retry:
            admission.record_failure(error, message)
        return Answer(status, model=model, error=message, spent=spent)


async def _run_call(
    program: JobProgram, inputs: dict[str, Any], call: _Call, ended_calls: deque[_Call]
) -> None:
    """Set the outcome of `call`, and append it to `ended_calls`, even if it is cancelled."""
    arguments = {program.input_names[name]: value for name, value in inputs.items()}
    with track_call(program.module) as tracker:
        try:
            call.prediction = await call_module(program.module, arguments)
            call.is_cancelled = False
        except Exception as error:
            call.error, call.is_cancelled = error, False
        finally:
            call.spent, call.reached_deadline = tracker.spent, "seconds" in tracker.reached_limits
            ended_calls.append(call)


async def _select_concurrency(program: JobProgram) -> int:
    """Return the request limit of its servers, plus enough calls to refill a slot at once."""
    limiters = {get_limiter(lm).parent for lm in program.lms}
    limit = sum(limiter.max_concurrent for limiter in limiters if limiter)
    return limit + math.ceil(limit / 4) or CONCURRENCY_WITHOUT_MODEL
