"""Constructor keywords: a misspelt option is rejected, and a provider's setting is sent."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, reply_with_correct_answer
from thinktwice.programs import Auto, Cascade

SIGNATURE_MODULES = [
    *(tt.Direct, tt.ZeroShotCoT, tt.SelfConsistency, tt.CoTDecoding, tt.ProgramOfThought),
    *(tt.MathPrompter, tt.RStar, Auto),
]


@pytest.mark.parametrize(
    ("module_class", "name", "expected_advice"),
    [
        (tt.RStar, "rolouts", "'rollouts'"),
        (tt.RStar, "max_depth", "'depth'"),
        (tt.RStar, "samples", "SelfConsistency"),
        (tt.MathPrompter, "round", "'rounds'"),
        (tt.CoTDecoding, "agregate", "'aggregate'"),
        (tt.CoTDecoding, "K", "'k'"),
        (tt.Discriminator, "sead", "'seed'"),
        (tt.ZeroShotCoT, "triger", "'trigger'"),
        (tt.ZeroShotCoT, "samples", "SelfConsistency"),
        (tt.ZeroShotCoT, "model", "set_lm"),
        (tt.Direct, "temprature", "'temperature'"),
        (tt.ProgramOfThought, "max_token", "'max_tokens'"),
        (tt.SelfConsistency, "num_samples", "'samples'"),
        (tt.SelfConsistency, "n", "'samples'"),
        (tt.SelfConsistency, "reasoning_efort", "'reasoning_effort'"),
        (Auto, "seconds", "Budget"),
        (Auto, "buget", "'budget'"),
    ],
)
def test_misspelt_option_is_rejected_with_advice(module_class, name, expected_advice):
    pattern = f"{module_class.__name__} has no option '{name}'.*{expected_advice}"
    with pytest.raises(tt.ConfigError, match=pattern):
        module_class(NUMBER, **{name: 2})


@pytest.mark.parametrize("module_class", [tt.MultiChainVote, tt.SelfConsistency, Cascade])
@pytest.mark.parametrize(
    ("name", "expected_advice"),
    [("buget", "'budget'"), ("max_tokens", "each module"), ("colour", "Its options are")],
)
def test_composition_rejects_unknown_options(module_class, name, expected_advice):
    with pytest.raises(tt.ConfigError, match=f"no option '{name}'.*{expected_advice}"):
        module_class(dspy.Predict(NUMBER), **{name: 2})


def test_subclass_keywords_are_validated_only_when_forwarded():
    class Search(tt.RStar):
        def __init__(self, **kwargs):
            self.rollout = kwargs.pop("rollout", None)
            super().__init__(NUMBER, **kwargs)

    assert Search(rollout="blue").rollout == "blue"
    with pytest.raises(tt.ConfigError, match="'rollouts'"):
        Search(rolouts=2)


@pytest.mark.parametrize("module_class", SIGNATURE_MODULES)
def test_provider_settings_reach_the_server(server, module_class):
    server.script = reply_with_correct_answer
    settings = {"presence_penalty": 0.5, "min_p": 0.1, "samplers": ["top_k"], "mirostat_tau": 5}
    module = module_class(NUMBER, **settings, extra_body={"priority": 1})
    assert module(question=QUESTION).answer == 18
    for request in server.requests:
        assert request.body.items() >= {**settings, "priority": 1}.items()


@pytest.mark.parametrize("module_class", [tt.SelfConsistency, Auto])
def test_vote_sends_and_saves_reasoning_effort(server, module_class, tmp_path):
    server.script = reply_with_correct_answer
    module_class(NUMBER, reasoning_effort="low").save(tmp_path / "vote.json")
    assert tt.load(tmp_path / "vote.json")(question=QUESTION).answer == 18
    assert {request.body["reasoning_effort"] for request in server.requests} == {"low"}


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (tt.RStar, {"seed": None}),
        (tt.MathPrompter, {"seed": None}),
        (tt.SelfConsistency, {"fields": {"answer"}}),
    ],
)
def test_none_seed_and_set_of_fields_are_accepted(server, module_class, options):
    server.script = reply_with_correct_answer
    assert module_class(NUMBER, **options)(question=QUESTION).answer == 18
