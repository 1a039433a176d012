import pytest

from thinktwice.metrics import grade_answers


def grade_value(actual, expected, annotation=str):
    return grade_answers({"answer": actual}, {"answer": [expected]}, {"answer": annotation})


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("北京大学", "北京大学图书馆"),
        ("東京タワー", "東京"),
        ("กรุงเทพ", "กรุงเทพมหานคร"),
        ("in Paris", "Paris"),
        ("€5", "$5"),
        ("-5 degrees", "5 degrees"),
        ("if a:\n    f()\ng()", "if a:\n    f()\n    g()"),
        ("select a from t order by a", "select a from t order by a desc"),
    ],
)
def test_partly_equal_text_gets_partial_credit(actual, expected):
    result = grade_value(actual, expected)
    assert not result.exact and 0 < result.f1 < 1


@pytest.mark.parametrize(
    ("actual", "expected"), [("aBcD", "AbCd"), ("3.1", "3.10"), ("किला", "कला")]
)
def test_different_word_gets_no_credit(actual, expected):
    assert grade_value(actual, expected).f1 == 0


def test_list_f1_pairs_each_item_once():
    assert grade_value(["Ann", "ann", "the Who"], ["ANN", "Who"], list[str]).f1 == 0.8
