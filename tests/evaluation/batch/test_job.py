"""`run_batch`: programs, failures, resuming, cost limits and concurrency."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from enum import Enum
from types import ModuleType
from typing import Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import ROOT, block_until_request_count
from tests.scripted_server import Failure, wait_until

SIGNATURE = "question -> answer: int"
PRICE = {"input": 1000, "output": 1000}


class Color(Enum):
    RED = "red"


class Invoice(pydantic.BaseModel):
    number: str
    total: Decimal
    due: date


def make_rows(numbers):
    return [{"id": f"{number:03}", "question": f"What is {number} plus 100?"} for number in numbers]


def get_number(request):
    return int(re.findall(r"What is (\d+) plus", request.text)[-1])


def get_answers(result):
    return [prediction.answer for prediction in result.predictions]


@pytest.fixture
def run_job(addition_server, tmp_path):
    """Runs a job in one directory. DSPy's cache is off, so that every call is a request."""

    def run_numbers(numbers, program=None, **options):
        options = {"model": addition_server.lm(cache=False), **options}
        program = program or tt.ZeroShotCoT(SIGNATURE)
        return tt.run_batch(program, make_rows(numbers), output_directory=tmp_path, **options)

    return run_numbers


@pytest.fixture
def priced_lm(server):
    return tt.load_lm("hosted_vllm/scripted", api_base=server.url, price=PRICE, cache=False)


def test_predictions_are_in_input_order_and_equal_inputs_are_paid_once(run_job, server):
    result = run_job([3, 3, 1, 2, 1, 3])
    assert get_answers(result) == [103, 103, 101, 102, 101, 103]
    assert (len(server.requests), result.distinct_count, result.stopped) == (3, 3, None)
    assert result.predictions[-1].model == "hosted_vllm/scripted"
    assert [prediction.answer for prediction in result.predictions[2:4]] == [101, 102]


def test_program_may_be_a_name_a_saved_file_or_a_users_file(addition_server, tmp_path):
    tt.SelfConsistency(SIGNATURE).save(tmp_path / "saved.json")
    (tmp_path / "own.py").write_text(
        "import dspy\nimport thinktwice as tt\n"
        "class Own(dspy.Module):\n"
        "    def __init__(self):\n"
        f"        self.solve = tt.ZeroShotCoT({SIGNATURE!r})\n"
        "    def forward(self, question):\n"
        "        return self.solve(question=question)\n"
    )
    for program in (str(tmp_path / "saved.json"), f"{tmp_path / 'own.py'}:Own"):
        assert get_answers(tt.run_batch(program, make_rows([1]))) == [101]
    [prediction] = tt.run_batch("self-consistency", make_rows([1]), signature=SIGNATURE).predictions
    assert (prediction.answer, prediction.confidence > 0.5) == (101, True)


def test_model_is_that_of_the_cascade_stage_that_answered(addition_server, other_server):
    cascade = tt.Cascade(tt.ZeroShotCoT(SIGNATURE), other_server.lm("hosted_vllm/large"))
    [prediction] = tt.run_batch(cascade, make_rows([1])).predictions
    assert (prediction.answer, prediction.model) == (18, "hosted_vllm/large")


def test_calibrated_program_reports_acceptance(addition_server, addition_rows):
    examples = [dspy.Example(**row).with_inputs("question") for row in addition_rows]
    calibrate = tt.Calibrate(lambda gold, actual: gold.answer == actual.answer, max_error=0.3)
    program = calibrate.compile(tt.SelfConsistency(SIGNATURE), trainset=examples)
    [prediction] = tt.run_batch(program, make_rows([77])).predictions
    assert (prediction.answer, prediction.accepted) == (177, True)


def test_resume_pays_only_for_new_rows(run_job, server):
    run_job([1, 2, 3])
    assert get_answers(run_job([4, 3, 1])) == [104, 103, 101]
    assert get_answers(run_job([2, 1])) == [102, 101]
    assert len(server.requests) == 4


def test_failed_rows_are_marked_and_retried_on_resume(run_job, server):
    server.script = lambda r: Failure() if get_number(r) % 2 else server.reply_with_sum(r)
    result = run_job(range(8))
    assert get_answers(result) == [100, None, 102, None, 104, None, 106, None]
    assert "Something broke" in result.predictions[1].error
    assert result.status_counts == {"answered": 4, "failed": 4}
    server.script, request_count = server.reply_with_sum, len(server.requests)
    assert get_answers(run_job(range(8))) == list(range(100, 108))
    assert len(server.requests) == request_count + 4


def test_consecutive_errors_of_the_program_do_not_stop_the_job():
    def invert_number(number):
        return dspy.Prediction(answer=1 / max(number, 0))

    rows = [{"number": number} for number in [1, *range(-150, 0), 2]]
    result = tt.run_batch(invert_number, rows, concurrency=1)
    assert result.status_counts == {"answered": 2, "failed": 150}
    with pytest.raises(tt.ThinkTwiceError, match="100 consecutive inputs failed"):
        tt.run_batch(invert_number, rows[1:], concurrency=1)


@pytest.mark.parametrize("failure", [Failure(401, "Incorrect API key."), Failure(503)])
def test_invalid_key_or_an_outage_stops_the_job_and_loses_nothing(run_job, server, failure):
    server.script = lambda r: failure if get_number(r) >= 5 else server.reply_with_sum(r)
    with pytest.raises((dspy.LMAuthError, tt.ThinkTwiceError)) as raised:
        run_job(range(40), concurrency=2)
    result = raised.value.result
    assert (get_answers(result)[:6], result.stopped) == ([*range(100, 105), None], "error")
    assert result.predictions[-1].status == "pending"
    server.script = server.reply_with_sum
    server.requests.clear()
    assert get_answers(run_job(range(40))) == list(range(100, 140))
    assert len(server.requests) == 35


def test_changed_program_or_model_is_refused(run_job, server):
    run_job([1])
    for change in (
        {"program": tt.ZeroShotCoT("question -> answer: float")},
        {"program": tt.SelfConsistency(SIGNATURE)},
        {"model": server.lm("hosted_vllm/other")},
        {"model": server.lm(temperature=0.3)},
    ):
        with pytest.raises(tt.ConfigError, match="other settings"):
            run_job([1], **change)
    assert get_answers(run_job([1], model=server.lm(api_key="another-key"))) == [101]
    assert len(server.requests) == 1


def test_changed_choices_are_refused(run_job):
    run_job([1], "zero-shot-cot", answer_type=Literal["101", "102"])
    with pytest.raises(tt.ConfigError, match="other settings"):
        run_job([1], "zero-shot-cot", answer_type=Literal["101", "103"])


def test_changed_code_is_refused(run_job):
    def make_module(body):
        namespace = {"dspy": dspy, "__name__": "notebook"}
        exec(f"class Own(dspy.Module):\n def forward(self, question): return {body}", namespace)
        return namespace["Own"]()

    run_job([1], make_module("dspy.Prediction(answer=1)"))
    assert get_answers(run_job([1], make_module("dspy.Prediction(answer=1)"))) == [1]
    with pytest.raises(tt.ConfigError, match="the definition changed"):
        run_job([1], make_module("dspy.Prediction(answer=2)"))


@pytest.mark.parametrize(
    "expression",
    [
        "get_answer()",
        "job_helpers.get_answer()",
        "next(get_answer() for _ in question)",
        "Helper().get_answer()",
        "get_cached_answer()",
    ],
)
def test_changed_imported_helper_is_refused(run_job, monkeypatch, expression):
    def make_program(answer):
        helpers = ModuleType("job_helpers")
        monkeypatch.setitem(sys.modules, "job_helpers", helpers)
        source = (
            f"import functools\ndef get_answer(*_): return {answer}\n"
            "get_cached_answer = functools.cache(get_answer)\nclass Helper: get_answer = get_answer"
        )
        exec(source, vars(helpers))
        namespace = {"dspy": dspy, "__name__": "notebook"}
        exec("import job_helpers\nfrom job_helpers import *", namespace)
        exec(f"def solve(question): return dspy.Prediction(answer={expression})", namespace)
        return namespace["solve"]

    for _ in range(2):
        assert get_answers(run_job([1], make_program(1))) == [1]
    with pytest.raises(tt.ConfigError, match="the definition changed"):
        run_job([1], make_program(2))


def define_program(definitions, expression):
    namespace = {"dspy": dspy, "re": re, "__name__": "notebook"}
    exec(definitions, namespace)
    exec(f"def solve(question): return dspy.Prediction(answer={expression})", namespace)
    return namespace["solve"]


@pytest.mark.parametrize(
    ("definitions", "expression", "message"),
    [
        ("LABELS = {'a': [VALUE]}", "LABELS['a'][0]", "variable LABELS"),
        ("LABELS = [VALUE]", "LABELS.copy().pop()", "variable LABELS"),
        ("LABELS = {VALUE}", "min(LABELS)", "variable LABELS"),
        ("LABELS = [dspy.Example(a=VALUE)]", "LABELS[0].a", "variable LABELS"),
        ("LABELS = [VALUE]; LABELS += [LABELS] * 9", "LABELS[0]", "variable LABELS"),
        ("DIGIT = re.compile('VALUE')", "int(DIGIT.search('12')[0])", "variable DIGIT"),
        ("class Rules: LIMIT = VALUE", "Rules().LIMIT", "variable LIMIT"),
        ("class Rules: get = staticmethod(lambda: VALUE)", "Rules.get()", "definition changed"),
        ("class Rules: limit = property(lambda _: VALUE)", "Rules().limit", "definition changed"),
    ],
)
def test_resume_refuses_edited_data_or_class_members(run_job, definitions, expression, message):
    def make_program(value):
        return define_program(definitions.replace("VALUE", value), expression)

    for _ in range(2):
        assert get_answers(run_job([1], make_program("1"))) == [1]
    with pytest.raises(tt.ConfigError, match=message):
        run_job([1], make_program("2"))


@pytest.mark.parametrize(
    ("definitions", "expression"),
    [
        ("CALLS = []", "CALLS.append(question) or 1"),
        ("CACHE = {}\ndef fill(cache, key): cache[key] = 1", "fill(CACHE, question) or 1"),
        ("LATE = set()", "'3' in question and LATE.add(question) or 1"),
        ("LOG = []\ndef add(item):\n global LOG; LOG = [*LOG, item]", "add(LOG[:0]) or 1"),
    ],
)
def test_resume_ignores_data_that_the_program_modifies(run_job, definitions, expression):
    program = define_program(definitions, expression)
    run_job([1, 2, 3], program, concurrency=1)
    assert get_answers(run_job([1, 4], program)) == [1, 1]
    assert get_answers(run_job([1, 5], define_program(definitions, expression))) == [1, 1]


def test_variable_that_caused_only_failures_can_be_corrected(run_job):
    assert run_job([1], define_program("LABELS = []", "LABELS[0]")).status_counts == {"failed": 1}
    assert get_answers(run_job([1], define_program("LABELS = [7]", "LABELS[0]"))) == [7]


def test_private_counter_does_not_prevent_a_resume(run_job):
    class Counting(dspy.Module):
        _call_count = 0

        def forward(self, question):
            self._call_count += 1
            return dspy.Prediction(answer=self._call_count)

    program = Counting()
    run_job([1], program)
    assert get_answers(run_job([1, 2], program)) == [1, 2]


class Multiplier:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, number: int):
        return dspy.Prediction(answer=number * self.factor)


def make_multiplier(factor):
    call_count = 0

    def multiply_number(number: int):
        nonlocal call_count
        call_count += 1
        return dspy.Prediction(answer=number * factor)

    return multiply_number


@pytest.mark.parametrize("make_program", [Multiplier, make_multiplier])
def test_changed_constant_of_a_callable_is_refused(make_program, tmp_path):
    program, rows = make_program(2), [{"number": "3"}]
    for _ in range(2):
        assert get_answers(tt.run_batch(program, rows, output_directory=tmp_path)) == [6]
    with pytest.raises(tt.ConfigError, match="the definition changed"):
        tt.run_batch(make_program(3), rows, output_directory=tmp_path)


def test_expired_deadline_is_a_failure(run_job, server):
    server.delay = 3600
    program = tt.ZeroShotCoT(SIGNATURE, budget=tt.Budget(seconds=0.01))
    assert run_job([1], program).predictions[0].status == "failed"


def test_model_that_only_failed_can_be_corrected(run_job, other_server):
    other_server.key = "right-key"
    with pytest.raises(dspy.LMAuthError):
        run_job([1], model=other_server.lm())
    assert get_answers(run_job([1])) == [101]


@pytest.mark.parametrize("is_declared", [True, False])
def test_outputs_keep_their_types_after_a_resume(run_job, is_declared):
    invoice = Invoice(number="007", total=Decimal("1.10"), due=date(2026, 1, 2))
    expected = {"invoice": invoice, "color": Color.RED, "code": " 01", "confidence": 0.5}
    calls = []

    class Extract(dspy.Signature):
        question: str = dspy.InputField()
        invoice: Invoice = dspy.OutputField()
        color: Color = dspy.OutputField()
        code: str = dspy.OutputField()

    def extract_invoice(question):
        calls.append(question)
        return dspy.Prediction(**expected)

    for _ in range(2):
        [actual] = run_job(
            [1], extract_invoice, signature=Extract if is_declared else None
        ).predictions
        assert {name: actual[name] for name in expected} == expected
    assert len(calls) == 1


def test_no_key_is_stored(run_job, server, tmp_path):
    def raise_error(question):
        raise RuntimeError(f"Rejected {dspy.settings.lm.kwargs}")

    lm = server.lm(api_key="sk-first-secret", extra_headers={"X-Token": "second-secret"})
    assert "Rejected" in run_job([1], raise_error, model=lm).predictions[0].error
    assert not any("-secret" in path.read_text() for path in tmp_path.glob("*.json*"))


def test_second_job_cannot_use_the_directory(run_job):
    def start_second_job(result):
        with pytest.raises(tt.ConfigError, match="Another run is writing"):
            run_job([2])

    assert get_answers(run_job([1], on_start=start_second_job)) == [101]


def test_newer_format_is_refused(run_job, tmp_path):
    (tmp_path / "job.json").write_text('{"format": 2}')
    with pytest.raises(tt.ConfigError, match="format version 2"):
        run_job([1])


def test_max_cost_is_not_exceeded_and_counts_earlier_runs(run_job, priced_lm, server):
    row_cost = run_job([10], model=priced_lm).cost
    for row_count in (7, 7, 30):
        result = run_job(range(10, 90), model=priced_lm, max_cost=row_cost * (row_count + 0.5))
        assert result.status_counts == {"answered": row_count, "pending": 80 - row_count}
        assert (result.stopped, len(server.requests)) == ("max_cost", row_count)
        assert result.cost == pytest.approx(row_count * row_cost)


def test_max_cost_allows_for_longer_rows(addition_server, priced_lm):
    long_rows = [{"question": "word " * 2000 + row["question"]} for row in make_rows(range(40))]
    program = tt.ZeroShotCoT(SIGNATURE)
    result = tt.run_batch(program, make_rows(range(40)) + long_rows, model=priced_lm, max_cost=10)
    assert (result.stopped, result.cost < 12.1) == ("max_cost", True)  # A long row costs about 2.


def test_max_cost_refuses_a_model_with_no_price(run_job, server):
    with pytest.raises(tt.ConfigError, match="needs the price"):
        run_job([1], max_cost=1)
    assert server.requests == []


def test_default_concurrency_fills_the_servers_limit(run_job, server):
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, max_concurrent=20)
    server.script = block_until_request_count(server, server.reply_with_sum, until=20)
    assert get_answers(run_job(range(30), model=lm)) == list(range(100, 130))
    assert server.peak_in_flight == 20


def test_progress_counts_earlier_answers(run_job):
    run_job([1, 2])
    updates = []
    run_job([1, 2, 3, 3], on_progress=updates.append)
    counts = [(item.finished_count, item.total_count, item.remaining_seconds) for item in updates]
    assert counts == [(2, 3, None), (3, 3, 0)]


def test_remaining_time_is_not_estimated_from_cached_replies(addition_server):
    program, updates = tt.ZeroShotCoT(SIGNATURE), []
    options = {"model": addition_server.lm(cache=True), "concurrency": 1}
    tt.run_batch(program, make_rows([1, 2]), **options)
    tt.run_batch(program, make_rows([1, 2, 3, 4]), on_progress=updates.append, **options)
    assert [item.finished_count for item in updates if item.remaining_seconds is not None] == [3, 4]


def test_ctrl_c_keeps_the_answers_and_counts_cancelled_requests(run_job, priced_lm, server):
    def reply_to_first_only(request):
        if get_number(request):
            wait_until(lambda: is_released)
        return server.reply_with_sum(request)

    def raise_interrupt(progress):
        if progress.finished_count:
            wait_until(lambda: len(server.requests) == 2)
            raise KeyboardInterrupt

    server.script, is_released = reply_to_first_only, False
    with pytest.raises(KeyboardInterrupt) as raised:
        run_job([0, 1], model=priced_lm, on_progress=raise_interrupt)
    is_released, result = True, raised.value.result
    assert get_answers(result) == [100, None]
    assert (result.totals["program"].rows, result.totals["program"].estimated) == (2, True)
    assert get_answers(run_job([0, 1], model=priced_lm)) == [100, 101]
    assert len(server.requests) == 3


def test_job_runs_inside_an_event_loop(addition_server):
    class AsyncOnly(dspy.Module):
        async def aforward(self, question):
            return await tt.ZeroShotCoT(SIGNATURE).acall(question=question)

    async def run_cell():
        threaded = await asyncio.to_thread(tt.run_batch, AsyncOnly(), make_rows([2]))
        return get_answers(tt.run_batch(AsyncOnly(), make_rows([1]))) + get_answers(threaded)

    assert asyncio.run(run_cell()) == [101, 102]


KILLED_JOB = """
import json, os, signal, sys
import dspy
import thinktwice as tt

calls = [sys.argv[2]]  # As in a cache on disk, each process starts with another value.

def square(number):
    calls.append(number)
    return dspy.Prediction(square=number**2)

def kill_after_twenty(progress):
    if progress.finished_count == 20:
        os.kill(os.getpid(), signal.SIGKILL)

rows = [{"number": number} for number in range(50)]
on_progress = kill_after_twenty if sys.argv[2] == "kill" else None
result = tt.run_batch(square, rows, output_directory=sys.argv[1], on_progress=on_progress)
print(json.dumps([len(calls) - 1, [prediction.square for prediction in result.predictions]]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_resume_after_kill_9_and_a_torn_last_line(tmp_path):
    def run_process(mode):
        command = [sys.executable, "-c", KILLED_JOB, str(tmp_path), mode]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert run_process("kill").returncode == -signal.SIGKILL
    path = tmp_path / "answers.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    assert json.loads(run_process("finish").stdout) == [31, [number**2 for number in range(50)]]
    assert len([json.loads(line) for line in path.read_bytes().splitlines()]) == 50
