from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, make_signature
from tests.scripted_server import Failure, Reply
from thinktwice.signatures import Math

IMAGE_URL = "data:image/png;base64,iVBORw0KGgo="


class Mood(Enum):
    GLAD = "glad"
    SAD = "sad"


class Order(pydantic.BaseModel):
    item: str
    count: int


def test_two_requests_match_paper_prompts(server):
    server.script = [" 6 times 3 makes 18 in 6 bags.", " 18, since 6 * 3 is not 9."]
    p = tt.ZeroShotCoT(NUMBER)(question=QUESTION)
    first, second = server.requests
    assert (first.question, first.prefill) == (QUESTION, "Let's think step by step.")
    assert second.prefill == p.reasoning + "\nTherefore, the answer (arabic numerals) is"
    assert (first.body["temperature"], first.body["max_tokens"]) == (0, 1024)
    assert second.body["max_tokens"] == 32
    assert (p.answer, p.confidence) == (18, None)


def test_explicit_answer_skips_second_request(server):
    assert tt.ZeroShotCoT(NUMBER, trigger="First,")(question=QUESTION).answer == 18
    assert [request.prefill for request in server.requests] == ["First,"]


@pytest.mark.parametrize(
    ("answer_type", "trigger", "reply", "answer"),
    [
        (int, "(arabic numerals) is", " $1,250.", 1250),
        (Fraction, "(arabic numerals) is", " 3/4", Fraction(3, 4)),
        (Decimal, "(arabic numerals) is", " 0.10", Decimal("0.10")),
        (bool, "(Yes or No) is", " No.", False),
        (Literal["A", "B", "C"], "among A through C, the answer is", " (B).", "B"),
        (Mood, "among glad, sad, the answer is", " sad.", Mood.SAD),
        (str, "Final answer:", ' "Lisbon".', "Lisbon"),
        (Math, "the answer is", r" $\boxed{2\pi}$.", r"2\pi"),
    ],
)
def test_trigger_and_answer_match_answer_type(server, answer_type, trigger, reply, answer):
    server.script = [" Let me see.", reply]
    p = tt.ZeroShotCoT(make_signature(answer_type))(question=QUESTION)
    assert server.requests[1].prefill.endswith(trigger)
    assert p.answer == answer and isinstance(
        p.answer, type(answer) if answer_type is not Math else Math
    )


@pytest.mark.parametrize(
    ("answer_type", "reply", "answer"),
    [
        (list[int], '"answer": [1, "2,000"]}', [1, 2000]),
        (Order, '{"answer": {"item": "pear", "count": 18}}', Order(item="pear", count=18)),
    ],
)
def test_structured_output_is_requested_after_reasoning(server, answer_type, reply, answer):
    server.script = [" Let me see.", reply]
    assert tt.ZeroShotCoT(make_signature(answer_type))(question=QUESTION).answer == answer
    assert "JSON" not in server.requests[0].text


def test_multiple_inputs_and_outputs_are_supported(server):
    server.script = [" Let me see.", '"city": "Porto", "coastal": true}']
    p = tt.ZeroShotCoT("hints: list[str], year: int -> reasoning, city, coastal: bool")(
        hints=["wine"], year=1990
    )
    assert (p.city, p.coastal) == ("Porto", True)
    assert p.reasoning.endswith("Let me see.")
    assert server.requests[0].question == 'Hints: ["wine"]\nYear: 1990'


def test_answer_of_wrong_type_raises_no_answer_error(server):
    server.script = [" Half of 5.", " 2.5"]
    with pytest.raises(tt.NoAnswerError) as raised:
        tt.ZeroShotCoT("question -> answer: int")(question=QUESTION)
    assert "Half of 5." in raised.value.chains[0].text


def test_reasoning_truncated_mid_expression_raises_no_answer_error(server):
    server.script = Reply("First we work out the sum of the bags, 6 + 6 +", truncated=True)
    with pytest.raises(tt.NoAnswerError):
        tt.ZeroShotCoT(NUMBER)(question=QUESTION)


@pytest.mark.parametrize("dialect", ["echoes_prefill", "ignores_prefill"])
def test_echoed_or_ignored_prefill_appears_once_in_reasoning(server, dialect):
    def make_reply(request):
        has_answer_trigger = "Therefore" in request.prefill + request.question
        return "18." if has_answer_trigger else "To begin, 6 bags of 3 make 18 pears in 6 bags."

    setattr(server, dialect, True)
    server.script = make_reply
    p = tt.ZeroShotCoT(NUMBER)(question=QUESTION)
    assert p.answer == 18
    assert p.reasoning.count("step by step") == 1


def test_failed_second_request_uses_reasoning_conclusion(server):
    server.script = [" That makes 18 pears.", Failure(429, "Slow down.")]
    assert tt.ZeroShotCoT(NUMBER)(question=QUESTION).answer == 18


def test_demos_are_sent_as_earlier_turns(server):
    demo = dspy.Example(question="2 and 2?", reasoning="2 + 2 = 4.", answer=4)
    tt.ZeroShotCoT(NUMBER, demos=[demo])(question=QUESTION)
    contents = [message["content"] for message in server.requests[0].messages]
    assert contents[:3] == ["2 and 2?", "2 + 2 = 4.\nThe answer is 4.", QUESTION]


def test_base_model_receives_paper_raw_prompt(server):
    with dspy.context(lm=server.lm(model_type="text")):
        tt.ZeroShotCoT(NUMBER)(question=QUESTION)
    (request,) = server.requests
    assert request.path == "/v1/completions"
    assert request.body["prompt"] == f"Q: {QUESTION}\nA: Let's think step by step."
    assert request.body["stop"] == ["\nQ:"]


def test_direct_sends_one_request_with_answer_trigger(server):
    server.script = " 9."
    assert tt.Direct(NUMBER)(question=QUESTION).answer == 9
    assert [request.prefill for request in server.requests] == ["The answer (arabic numerals) is"]


def test_lm_max_tokens_overrides_default(server):
    with dspy.context(lm=server.lm(max_tokens=3000)):
        tt.ZeroShotCoT(NUMBER)(question=QUESTION)
    assert server.requests[0].body["max_tokens"] == 3000


def test_image_is_sent_to_chat_model_and_rejected_for_base_model(server):
    module = tt.ZeroShotCoT("photo: dspy.Image, question -> answer: int")
    module(photo=dspy.Image(IMAGE_URL), question=QUESTION)
    assert {"type": "image_url", "image_url": {"url": IMAGE_URL}} in server.requests[0].question
    with dspy.context(lm=server.lm(model_type="text")):  # noqa: SIM117
        with pytest.raises(tt.UnsupportedBackendError, match="'photo'"):
            module(photo=dspy.Image(IMAGE_URL), question=QUESTION)


def test_history_is_sent_as_earlier_turns(server):
    history = dspy.History(messages=[{"question": "2 and 2?", "answer": 4}])
    tt.ZeroShotCoT("history: dspy.History, question -> answer: int")(
        history=history, question=QUESTION
    )
    turns = [(message["role"], message["content"]) for message in server.requests[0].messages]
    assert turns[:3] == [
        ("user", "2 and 2?"),
        ("assistant", "The answer is 4."),
        ("user", QUESTION),
    ]


def test_reserved_input_name_raises_config_error():
    with pytest.raises(tt.ConfigError, match="'config'"):
        tt.ZeroShotCoT("config -> answer")


def test_empty_reply_to_prefill_is_retried_without_prefill(server):
    server.script = lambda request: "" if request.prefill else "Six threes. The answer is 18."
    p = tt.ZeroShotCoT("question -> answer: int")(question="6 times 3?")
    assert (p.answer, p.reasoning, p.spent.samples) == (18, "Six threes. The answer is 18.", 2)
    server.script = ""
    with pytest.raises(dspy.LMProviderError, match="reply was empty"):
        tt.ZeroShotCoT("question -> answer: int")(question="7 times 3?")


def test_truncated_chain_is_flagged_and_traces_only_complete_lines(server):
    server.script = [Reply(" Six threes.\nNow let us", truncated=True), " 18."]
    with dspy.context(trace=(trace := [])):
        p = tt.ZeroShotCoT("question -> answer: int")(question="6 times 3?")
    assert (p.answer, p.chains[0].truncated) == (18, True)
    assert trace[0][2].reasoning == "Let's think step by step. Six threes."


def test_positional_inputs_raise_config_error():
    with pytest.raises(tt.ConfigError, match="ZeroShotCoT's inputs by name"):
        tt.ZeroShotCoT("question -> answer: int")("6 times 3?")
