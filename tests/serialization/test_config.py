"""Validating and recording the arguments of a constructor."""

import re
from typing import Literal

import cloudpickle
import pytest

import thinktwice as tt
from tests.helpers import NUMBER
from thinktwice.reasoning import PositiveInt, TaskMethod, validate_config
from thinktwice.serialization.config import get_construction
from thinktwice.serialization.identity import compute_program_digest


@pytest.mark.parametrize(
    ("module_class", "name", "value", "expected_fix"),
    [
        (tt.SelfConsistency, "stop", "laed", "'lead', 'quick', 'beta' or 'never'"),
        (tt.SelfConsistency, "samples", 0, "greater than or equal to 1"),
        (tt.Auto, "samples", True, "a valid integer"),
        (tt.Auto, "temperature", float("nan"), "a finite number"),
        (tt.CoTDecoding, "k", "3", "a valid integer"),
        (tt.Direct, "budget", {"tokens": 9}, "an instance of Budget"),
    ],
)
def test_invalid_option_error_names_parameter_value_and_fix(
    module_class, name, value, expected_fix
):
    pattern = f"{module_class.__name__}: {name} must be {expected_fix}.*{re.escape(repr(value))}"
    with pytest.raises(tt.ConfigError, match=pattern):
        module_class(NUMBER, **{name: value})


def test_positional_option_is_validated():
    with pytest.raises(tt.ConfigError, match="rollouts=0"):
        tt.RStar(NUMBER, 0)


def test_validation_does_not_convert_or_consume_arguments():
    assert type(tt.SelfConsistency(NUMBER, temperature=1).temperature) is int
    demos = ({"question": "?", "answer": answer} for answer in range(2))
    assert len(tt.ZeroShotCoT(NUMBER, demos=demos).predict.demos) == 2


def test_user_method_is_validated_only_if_decorated():
    class Planner(TaskMethod):
        def __init__(self, signature, steps: PositiveInt = 1, style: Literal["a", "b"] = "a"):
            super().__init__(signature)

    Planner(NUMBER, steps=0)
    with pytest.raises(tt.ConfigError, match="Planner: style must be 'a' or 'b'"):
        validate_config(Planner)(NUMBER, style="c")


def test_digest_covers_attributes_that_a_mixin_constructor_sets():
    class StyleMixin:
        def __init__(self, style):
            super().__init__(NUMBER)
            self.style = style

    class Styled(StyleMixin, tt.Direct):
        pass

    assert get_construction(Styled("terse")).arguments == ("terse",)
    assert compute_program_digest(Styled("terse")) != compute_program_digest(Styled("verbose"))


def test_subclass_pickled_by_value_still_records_its_arguments():
    class Short(tt.Direct):
        def __init__(self, limit):
            super().__init__(NUMBER, max_tokens=limit)

    loaded_class = cloudpickle.loads(cloudpickle.dumps(Short))
    assert get_construction(loaded_class(9)).arguments == (9,)
