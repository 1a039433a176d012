"""Each history message and demo is either sent or rejected."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, reply_with_correct_answer

SIGNATURE = "history: dspy.History, question -> answer: int"
GREETING = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]


def get_sent_messages(server, module, **inputs):
    module(**inputs)
    request = server.requests[0]
    messages = request.messages[:-1] if request.prefill else request.messages
    return [(message["role"], message["content"]) for message in messages]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"question": "I am Ann."}], [("user", f"I am Ann.\n\n{QUESTION}")]),
        (GREETING, [("user", "Hello."), ("assistant", "Hi."), ("user", QUESTION)]),
        (GREETING[::-1], [("assistant", "Hi."), ("user", f"Hello.\n\n{QUESTION}")]),
        (
            [{"question": "2 and 2?"}, {"answer": 4}, GREETING[1]],
            [("user", "2 and 2?"), ("assistant", "The answer is 4.\n\nHi."), ("user", QUESTION)],
        ),
        (
            [{"question": "2 and 2?", "response": "Four"}],
            [("user", "2 and 2?"), ("assistant", '{"response": "Four"}'), ("user", QUESTION)],
        ),
        (
            [{"question": "2 and 2?", "answer": 4, "confidence": 0.8}],
            [("user", "2 and 2?"), ("assistant", "The answer is 4."), ("user", QUESTION)],
        ),
    ],
)
@pytest.mark.parametrize("wrap", [lambda messages: dspy.History(messages=messages), list])
def test_history_is_sent_with_alternating_roles(server, messages, expected, wrap):
    module = tt.ZeroShotCoT(SIGNATURE)
    assert get_sent_messages(server, module, history=wrap(messages), question=QUESTION) == expected


def test_roles_are_preserved_when_an_input_is_named_content(server):
    module = tt.ZeroShotCoT("history: dspy.History, content -> answer: int")
    sent_messages = get_sent_messages(
        server, module, history=dspy.History(messages=GREETING), content=QUESTION
    )
    assert sent_messages == [("user", "Hello."), ("assistant", "Hi."), ("user", QUESTION)]


def test_last_user_message_is_the_question_when_history_is_the_only_input(server):
    module = tt.ZeroShotCoT("history: dspy.History -> answer: int")
    history = dspy.History(messages=[*GREETING, {"role": "user", "content": QUESTION}])
    expected = [("user", "Hello."), ("assistant", "Hi."), ("user", QUESTION)]
    assert get_sent_messages(server, module, history=history) == expected


@pytest.mark.parametrize(
    "history",
    [
        [{"role": "system", "content": "Be brief."}],
        [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}],
        [{"prompt": "2 and 2?", "answer": 4}],
        "Ann said hello.",
    ],
)
def test_unsupported_history_is_rejected_before_any_request(server, history):
    with pytest.raises(tt.ConfigError, match="history"):
        tt.SelfConsistency(SIGNATURE)(history=history, question=QUESTION)
    assert not server.requests


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_demo_is_sent_with_its_history(server, tmp_path, is_reloaded):
    history = dspy.History(messages=[{"question": "2 and 2?", "answer": 4}])
    demo = dspy.Example(history=history, question="Twice that?", answer=8)
    module = tt.ZeroShotCoT(SIGNATURE, demos=[demo])
    if is_reloaded:
        module.save(tmp_path / "module.json")
        module = tt.ZeroShotCoT(SIGNATURE)
        module.load(tmp_path / "module.json")
    sent_messages = get_sent_messages(
        server, module, history=dspy.History(messages=[]), question=QUESTION
    )
    expected = ["2 and 2?", "The answer is 4.", "Twice that?", "The answer is 8.", QUESTION]
    assert [content for _, content in sent_messages] == expected


@pytest.mark.parametrize("module_class", [tt.RStar, tt.ProgramOfThought, tt.CoTDecoding])
@pytest.mark.parametrize("model_type", ["chat", "text"])
def test_history_reaches_every_prompt(server, module_class, model_type):
    server.script = reply_with_correct_answer
    with dspy.context(lm=server.lm(model_type=model_type)):
        module_class(SIGNATURE)(history=dspy.History(messages=GREETING), question=QUESTION)
    assert all("Hello." in request.text and "Hi." in request.text for request in server.requests)


@pytest.mark.parametrize("demo", [{"q": "2 and 2?", "answer": 4}, {"question": "2 and 2?"}, "4"])
def test_demo_that_cannot_be_sent_is_rejected(demo):
    with pytest.raises(tt.ConfigError, match=r"demos\[0\].*question.*answer"):
        tt.ZeroShotCoT(NUMBER, demos=[demo])
