"""Saving a program as JSON, and loading it."""

import json
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, StrEnum
from typing import Literal
from uuid import UUID

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    ROOT,
    call_with_lm,
    make_signature,
    needs_gepa,
    reply_with_correct_answer,
)
from thinktwice.metrics import AnswerMatch, answer_match
from thinktwice.programs import METHODS, Auto, Cascade, build_method


class Paid(Enum):
    CASH = "cash"
    CARD = "card"


class Invoice(pydantic.BaseModel):
    """A bill."""

    total: float = pydantic.Field(ge=0, description="with tax")
    due: date | None = None
    paid: Paid = Paid.CASH
    tags: list[Literal["a", "b"]] = []


class ValidatedRecord(pydantic.BaseModel):
    total: float

    @pydantic.field_validator("total")
    @classmethod
    def make_positive(cls, total):
        return abs(total)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.json"


@pytest.mark.parametrize("name", METHODS)
def test_loaded_method_sends_the_same_requests(server, path, name):
    server.script = reply_with_correct_answer
    signature = "question -> answer" if name == "execution-vote" else NUMBER
    program = build_method(name, signature, max_tokens=99, seconds=60)
    for predictor in program.predictors():
        predictor.demos = [dspy.Example(question="1 + 1?", reasoning="Two.", answer=2)]
        predictor.signature = predictor.signature.with_instructions(
            f"{predictor.signature.instructions} Go."
        )
    original = call_with_lm(server.lm(), program)
    program.save(path)
    reloaded = call_with_lm(server.lm(), tt.load(path))
    assert (reloaded.answer, reloaded.spent.cached) == (original.answer, reloaded.spent.samples)


def test_load_restores_compiled_calibrated_program_with_record_output(server, path):
    server.script = '{"answer": {"total": 5, "due": "2026-01-02"}}'
    rows = [
        dspy.Example(question=f"{n}?", answer=Invoice(total=5, due="2026-01-02")) for n in range(4)
    ]
    rows = [row.with_inputs("question") for row in rows]
    with dspy.context(lm=server.lm()):
        optimized = dspy.LabeledFewShot(1).compile(
            Auto(make_signature(Invoice), stop=2), trainset=rows
        )
        optimized._compiled = True
        fitted = tt.Calibrate(max_error=0.6).compile(optimized, trainset=rows)
        fitted.save(path)
        original, reloaded = fitted(question=QUESTION), tt.load(path)(question=QUESTION)
        assert (reloaded.confidence, reloaded.accepted) == (original.confidence, True)
        assert (
            reloaded.answer.due == date(2026, 1, 2)
            and reloaded.spent.cached == reloaded.spent.samples
        )
        assert tt.load(path, types=[Invoice])(question=QUESTION).answer == original.answer


@pytest.mark.parametrize(
    ("make_program", "expected_reason"),
    [
        (lambda: tt.SelfConsistency(NUMBER, stop=lambda *counts: True), "is your own code"),
        (lambda: tt.Direct(NUMBER, api_key="hush-hush"), "api_key is not known to be safe"),
    ],
)
def test_save_omits_code_and_keys_and_load_requires_program(path, make_program, expected_reason):
    make_program().save(path)
    assert "hush" not in path.read_text()
    with pytest.raises(tt.ConfigError, match=expected_reason):
        tt.load(path)
    assert type(tt.load(path, make_program())) is type(make_program())


def test_load_raises_for_validator_or_modified_setting(path):
    vote = tt.SelfConsistency(make_signature(ValidatedRecord))
    vote.save(path)
    with pytest.raises(tt.ConfigError, match=r"types=\[ValidatedRecord\]"):
        tt.load(path)
    vote.samples = 3
    vote.save(path)
    with pytest.raises(tt.ConfigError, match="changed after it was built"):
        tt.load(path, types=[ValidatedRecord])


def test_save_stores_model_name_of_stage_without_address(server, path):
    stage_lm = server.lm(api_key="hush-hush")
    Cascade(tt.Direct(NUMBER), tt.load_lm("groq/large", max_tokens=7), stage_lm).save(path)
    assert "hush" not in path.read_text() and server.url not in path.read_text()
    with pytest.raises(tt.ConfigError, match="models="):
        tt.load(path)
    _, large, last = tt.load(path, models={stage_lm.model: stage_lm}).models
    assert (large.model, large.kwargs["max_tokens"], last.model) == (
        "groq/large",
        7,
        stage_lm.model,
    )


def test_load_rejects_api_base_in_file(server, path):
    tt.Direct(NUMBER).save(path)
    saved = json.loads(path.read_text())
    saved["predict"]["config"] = saved["thinktwice"]["program"]["settings"] = {
        "api_base": server.url
    }
    path.write_text(json.dumps(saved))
    with pytest.raises(tt.ConfigError, match="api_base is not known to be safe"):
        tt.load(path)
    assert tt.load(path, tt.Direct(NUMBER)).predict.config == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [("[", "damaged"), ("[]", "damaged"), ('{"thinktwice": {"format": 9}}', "newer thinktwice")],
)
def test_load_rejects_invalid_file(path, text, message):
    path.write_text(text)
    with pytest.raises(tt.ConfigError, match=message):
        tt.load(path)


def test_load_requires_program_for_file_of_0_1_0():
    old_path = ROOT / "tests/saved_programs/auto.json"
    with pytest.raises(tt.ConfigError, match="only prompts and demos"):
        tt.load(old_path)
    assert any(predictor.demos for predictor in tt.load(old_path, Auto(NUMBER)).predictors())


def test_save_omits_secrets_of_predictor_lm(path):
    direct = tt.Direct(NUMBER)
    direct.set_lm(
        dspy.LM("hosted_vllm/m", api_base="http://u:hush@gpu/v1", extra_body={"pin": "hush"})
    )
    direct.save(path)
    assert "hush" not in path.read_text()


def test_calibration_stays_valid_with_non_json_demo_values(server, path):
    extra_fields = {
        "tags": {"a", "b"},
        "price": Decimal("1.50"),
        "at": datetime(2026, 1, 1, tzinfo=UTC),
    }
    vote = tt.SelfConsistency(
        tt.ZeroShotCoT(NUMBER, demos=[dspy.Example(question="?", answer=1, **extra_fields)])
    )
    rows = [dspy.Example(question=QUESTION, answer=18).with_inputs("question")]
    with dspy.context(lm=server.lm()):
        fitted = tt.Calibrate().compile(vote, trainset=rows)
    fitted.save(path)
    assert call_with_lm(server.lm(), tt.load(path)).answer == 18


@pytest.mark.parametrize(
    "name", ["BootstrapFewShotWithRandomSearch", "MIPROv2", pytest.param("GEPA", marks=needs_gepa)]
)
def test_optimized_program_is_accepted_after_save_and_load(server, path, name):
    def make_reply(request):
        if "proposed_instruction" in request.text:
            return '{"proposed_instruction": "Count."}'
        return reply_with_correct_answer(request)

    server.script = make_reply
    rows = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(9)]
    with dspy.context(lm=server.lm()):
        settings, options = {
            "BootstrapFewShotWithRandomSearch": ({"num_candidate_programs": 1}, {}),
            "MIPROv2": (
                {"auto": None, "num_candidates": 2},
                {
                    "num_trials": 1,
                    "minibatch": False,
                    "program_aware_proposer": False,
                    "data_aware_proposer": False,
                },
            ),
            "GEPA": ({"max_metric_calls": 6, "reflection_lm": server.lm()}, {}),
        }[name]
        optimizer = getattr(dspy, name)(metric=tt.metrics.answer_match, **settings)
        optimized = optimizer.compile(Auto(NUMBER), trainset=rows[:4], **options)
        tt.Calibrate(max_error=0.5).compile(optimized, trainset=rows[4:]).save(path)
        assert tt.load(path)(question=QUESTION).accepted


@pytest.mark.parametrize("make_lm", [tt.load_lm, dspy.LM])
def test_load_resolves_model_at_default_ollama_address(tmp_path, make_lm):
    program = tt.ZeroShotCoT("question -> answer")
    program.set_lm(make_lm("ollama_chat/qwen"))
    program.save(tmp_path / "saved.json")
    assert tt.load(tmp_path / "saved.json").predict.lm.model == "ollama_chat/qwen"


def test_unpickled_replica_engine_reads_key_from_environment(monkeypatch):
    monkeypatch.setenv("LM_STUDIO_API_KEY", "for-the-replicas")
    lm = tt.load_lm("lm_studio/m", api_base=["http://one.test", "http://two.test"])
    assert pickle.loads(pickle.dumps(lm.engine)).api_key == "for-the-replicas"


def test_loaded_record_matches_instance_of_original_class(server, tmp_path):
    class Order(pydantic.BaseModel):
        item: str = pydantic.Field(alias="Item", title="Goods", examples=["pear"])
        key: UUID | None = None
        tags: list[str] = pydantic.Field(default_factory=list)

    server.script = '"answer": {"Item": "pear"}}'
    tt.Direct(make_signature(Order)).save(tmp_path / "saved.json")
    prediction = tt.load(tmp_path / "saved.json")(question="?")
    for metric in (answer_match, AnswerMatch(make_signature(Order))):
        assert metric(dspy.Example(answer=Order(Item="pear")), prediction) == 1
        assert metric(dspy.Example(answer=Order(Item="plum")), prediction) == 0


class Queue(StrEnum):
    CASH = "cash"
    CARD = "card"


@pytest.mark.parametrize("enum", [Paid, Queue])
def test_loaded_enum_member_equals_original_member(server, path, enum):
    server.script = " card."
    tt.Direct(make_signature(enum)).save(path)
    answer = tt.load(path)(question="?").answer
    assert (answer == enum.CARD, answer != enum.CASH, answer in {enum.CARD}) == (True, True, True)
    assert (answer == "card") is (enum is Queue)
