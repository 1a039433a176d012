"""The status and the details of a chain."""

import copy
from dataclasses import dataclass, replace

import pytest

from thinktwice.reasoning import Chain, ChainStatus, Details, MethodResult, Prediction


@dataclass(frozen=True)
class CodeDetails(Details):
    code: str


@dataclass(frozen=True)
class ScoreDetails(Details):
    score: float


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ChainStatus.UNANSWERED),
        ({"answer": 0}, ChainStatus.ANSWERED),
        ({"failure": TimeoutError()}, ChainStatus.FAILED),
    ],
)
def test_chain_infers_status_from_arguments(arguments, expected):
    assert Chain(**arguments).status is expected


@pytest.mark.parametrize("allow_none", [False, True])
def test_set_answer_counts_none_only_if_allowed(allow_none):
    chain = Chain(answer=18)
    chain.set_answer(None, allow_none=allow_none)
    assert chain.answered is allow_none


def test_set_details_replaces_only_its_class_and_does_not_affect_the_original():
    chain = Chain(details=(CodeDetails("a"), ScoreDetails(0.5)))
    chain_copy = replace(chain)
    chain_copy.set_details(CodeDetails("b"))
    assert (chain.code, chain_copy.code, chain_copy.score) == ("a", "b", 0.5)
    assert chain_copy.get_details(ScoreDetails) == ScoreDetails(0.5)
    assert Chain().get_details(ScoreDetails) is None and not hasattr(Chain(), "score")


def test_details_appear_in_the_prediction_and_the_json():
    chain = Chain("x", 18, {"answer": 18}, details=(CodeDetails("a"),))
    result = replace(MethodResult.from_chain(chain), details=(ScoreDetails(0.5),))
    values = Prediction.from_result(result).toDict()
    assert (values["code"], values["score"], values["evidence"]["score"]) == ("a", 0.5, 0.5)
    assert values["chains"] == [
        {"answer": 18, "text": "x", "solver": "", "error": None, "code": "a"}
    ]


def test_deepcopy_keeps_status_and_details():
    chain = copy.deepcopy(Chain(status=ChainStatus.ANSWERED, details=(CodeDetails("a"),)))
    assert (chain.answered, chain.answer, chain.code) == (True, None, "a")
