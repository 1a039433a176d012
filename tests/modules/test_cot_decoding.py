import math
from typing import Literal

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, reply_with_correct_answer
from tests.scripted_server import Reply, split_tokens


def make_path_reply(text, margin):
    return Reply(
        text, [(t, {t: (1 + margin) / 2, "?": (1 - margin) / 2}) for t in split_tokens(text)]
    )


def make_branching_script(paths, probabilities=None, extension=None):
    """Return a script whose first tokens are the keys of `paths`, continued by the values."""
    probabilities = probabilities or {token: 0.5 ** (rank + 1) for rank, token in enumerate(paths)}

    def make_reply(request):
        prefill = request.prefill or request.text.rpartition("A:")[2] * ("prompt" in request.body)
        if prefill.endswith("So the answer is"):
            return extension
        return (
            paths[prefill]
            if prefill
            else Reply(next(iter(probabilities)), [(next(iter(probabilities)), probabilities)])
        )

    return make_reply


def make_raw_response(tokens, text):
    """Return a response body with token encodings that the scripted server cannot generate."""
    content = [
        {
            **(token if isinstance(token, dict) else {"token": token}),
            "logprob": -0.1,
            "top_logprobs": [
                {"token": "a", "logprob": math.log(top_probabilities[0])},
                {"token": "b", "logprob": math.log(top_probabilities[1])},
            ],
        }
        for token, *top_probabilities in (
            t if isinstance(t, tuple) else (t, 0.5, 0.5) for t in tokens
        )
    ]
    choice = {"message": {"content": text}, "logprobs": {"content": content}}
    return {"model": "m", "choices": [{**choice, "finish_reason": "stop"}]}


TOKEN_1, TOKEN_8 = ("1", 0.6, 0.3), ("8", 0.9, 0.05)
HANGUL_BYTE_TOKENS = [{"token": "", "bytes": [0xED, 0x95]}, {"token": "", "bytes": [0x9C]}]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (
            [" 18", " is", " not", " 9", ",", " so", " ", TOKEN_1, TOKEN_8, "."],
            " 18 is not 9, so 18.",
        ),
        (
            ["<think>", " it", " is", " 18", "</think>", " it", " is", " ", TOKEN_1, TOKEN_8],
            " it is 18",
        ),
        (["Hm", " is", " 18", "?", " is", " ", TOKEN_1, TOKEN_8], " is 18"),
        ([" is", " ", TOKEN_1, TOKEN_8, "\nQ", ":", " 18", ""], " is 18"),
        (["Ġit", "Ġis", "Ċ", TOKEN_1, TOKEN_8], " it is\n18"),
        (["▁it", "▁is", "▁", TOKEN_1, TOKEN_8], "it is 18"),
        ([" ", *HANGUL_BYTE_TOKENS, " ", TOKEN_1, TOKEN_8], " 한 18"),
        ([" \ufffd", "\ufffd", TOKEN_1, TOKEN_8, "\ufffd", "\ufffd"], " 한18개"),
        (["", "", "한", " ", TOKEN_1, TOKEN_8], "한 18"),
        (["<0xED>", "<0x95>", "<0x9C>", "▁", TOKEN_1, TOKEN_8], "한 18"),
        (["Ġ3", "ĠÃĹ", "Ġ6", "Ġ=", "Ġ", TOKEN_1, TOKEN_8], " 3 × 6 = 18"),
        ([" is", " ", TOKEN_1, TOKEN_8, ""], "It is 18"),
        ([" is", "", ("\n\n1", 0.6, 0.3), TOKEN_8], " is\n\n18"),  # buffered by llama.cpp
        ([" x", " â\x89", "\x88", " ", TOKEN_1, TOKEN_8], " x ≈ 18"),  # SGLang's Latin-1
    ],
)
def test_delta_is_exact_for_any_token_encoding(server, tokens, text):
    server.script = make_branching_script(
        {"It": make_raw_response(tokens, text)}, {"It": 0.6, "So": 0.3}
    )
    (chain,) = tt.CoTDecoding(NUMBER, k=1)(question=QUESTION).chains
    assert chain.text[slice(*chain.span)] == "18"
    assert chain.delta == pytest.approx(0.575)


@pytest.mark.parametrize("echo", [False, True])
def test_delta_includes_forced_token_if_answer_starts_with_it(server, echo):
    server.echoes_prefill = echo
    continuation = Reply("1.", [("1", {"1": 0.9, "2": 0.05}), (".", {".": 0.5, ",": 0.5})])
    server.script = make_branching_script({"1": continuation}, {"1": 0.6, "2": 0.3})
    p = tt.CoTDecoding(NUMBER, k=1)(question=QUESTION)
    assert (p.answer, p.chains[0].delta) == (11, pytest.approx(0.575))


@pytest.mark.parametrize("is_base_model", [False, True])
@pytest.mark.parametrize("logprobs_format", ["chat", "arrays"])
def test_paper_example_gives_published_scores(server, is_base_model, logprobs_format):
    margins = [(14, 0.095), (18, 0.994), (14, 0.064), (16, 0.162), (18, 0.911)]
    margins += [(18, 0.584), (18, 0.999), (14, 0.083), (20, 0.561), (10, 0.424)]
    paths = {f"w{'x' * n}": make_path_reply(f" gives {a}.", d) for n, (a, d) in enumerate(margins)}
    server.script, server.logprobs = make_branching_script(paths), logprobs_format
    with dspy.context(lm=server.lm(model_type="text" if is_base_model else "chat")):
        sum_prediction = tt.CoTDecoding(NUMBER, stop_early=False)(question=QUESTION)
        max_prediction = tt.CoTDecoding(NUMBER, aggregate="max")(question=QUESTION)
    assert (sum_prediction.answer, sum_prediction.votes[18]) == (18, pytest.approx(3.488))
    assert (max_prediction.answer, max_prediction.votes[18]) == (18, pytest.approx(0.999))
    assert {request.body["temperature"] for request in server.requests} == {0}


def test_paths_that_cannot_change_winner_are_skipped(server):
    server.script = make_branching_script(
        {f"w{'x' * n}": make_path_reply(" gives 18.", 0.9) for n in range(10)}
    )
    p = tt.CoTDecoding(NUMBER)(question=QUESTION)
    assert (len(p.chains), p.stopped, len(server.requests)) == (6, "settled", 7)


def test_truncated_empty_and_question_paths_are_discarded(server):
    truncated_reply = Reply(" gives 1 and", truncated=True)
    paths = {
        "So": truncated_reply,
        "Is": make_path_reply(" it 2?", 0.99),
        " ": "",
        "It": make_path_reply(" is 18.", 0.1),
    }
    server.script = make_branching_script(paths)
    assert list(tt.CoTDecoding(NUMBER, k=4)(question=QUESTION).votes) == [18]


def test_extension_scores_answer_inside_path(server):
    tokens = [(" 18", {" 18": 0.7, " 9": 0.2}), (" in", {" in": 0.9, "?": 0.1})]
    paths = {"So": Reply(" 18 in 6", [*tokens, (" 6", {" 6": 0.9, "?": 0.01})]), "No": " clue."}
    server.script = make_branching_script(paths, extension=make_path_reply(" 18.", 0.99))
    p = tt.CoTDecoding(NUMBER, k=2, span="extension")(question=QUESTION)
    assert p.votes == {18: pytest.approx(0.5)}


def test_extension_scores_boolean_by_probability_mass(server):
    probabilities = {" yes": 0.5, " Yes": 0.2, " no": 0.1, " True": 0.1, " False": 0.05}
    reply = Reply(" yes", [(" yes", probabilities)])
    server.script = make_branching_script({"It": " floats."}, {"It": 0.6, "So": 0.3}, reply)
    p = tt.CoTDecoding("question -> answer: bool", k=1, span="extension")(question="Float?")
    assert p.votes == {True: pytest.approx(0.65)}


def test_trigger_and_branch_at_set_shared_prefix(server):
    def make_reply(request):
        if request.prefill == "Think.":
            return Reply(
                " We add", [(" We", {" We": 0.9, "?": 0.1}), (" add", {" add": 0.5, " see": 0.4})]
            )
        return " 18."

    server.script = make_reply
    tt.CoTDecoding(NUMBER, k=2, trigger="Think.", branch_at=1)(question=QUESTION)
    assert {request.prefill for request in server.requests[1:]} == {
        "Think. We add",
        "Think. We see",
    }


def test_server_top_logprobs_limit_is_reported_in_k(server):
    server.script, server.max_top_logprobs = reply_with_correct_answer, 3
    p = tt.CoTDecoding(NUMBER)(question=QUESTION)
    assert (p.k, p.k_asked) == (3, 10)


@pytest.mark.parametrize("logprobs_format", ["none", "placeholders", "single"])
def test_missing_logprobs_raise_unsupported_backend_error(server, logprobs_format):
    server.script, server.logprobs = reply_with_correct_answer, logprobs_format
    with pytest.raises(tt.UnsupportedBackendError, match=r"logprobs.*SelfConsistency"):
        tt.CoTDecoding(NUMBER)(question=QUESTION)


def test_ignored_prefill_raises_unsupported_backend_error(server):
    probabilities = {"So": 0.5, "It": 0.3, "We": 0.1}
    continuation = make_path_reply(" the answer is 18.", 0.9)
    server.script = Reply("So" + continuation.text, [("So", probabilities), *continuation.tokens])
    server.ignores_prefill = True
    with pytest.raises(tt.UnsupportedBackendError, match="prefill"):
        tt.CoTDecoding(NUMBER)(question=QUESTION)
    assert len(server.requests) <= 4


def test_prefill_closed_as_separate_turn_raises_unsupported_backend_error(server):
    server.script = make_branching_script(
        {"To": "To find 18.", "Ann": "To see 18.", "If": "Ann has 18."}
    )
    with pytest.raises(tt.UnsupportedBackendError, match="prefill"):
        tt.CoTDecoding(NUMBER, k=3)(question=QUESTION)


def test_trimmed_space_does_not_join_two_numbers(server):
    server.script = make_branching_script(
        {"1": make_raw_response([" 8", "."], "8.")}, {"1": 0.6, "2": 0.3}
    )
    assert tt.CoTDecoding(NUMBER, k=1)(question=QUESTION).chains[0].text == "1 8."


def test_choice_type_is_supported_and_list_type_is_rejected(server):
    server.script = make_branching_script(
        {"It": make_path_reply(" is not odd, so even.", 0.5)}, {"It": 0.6, "So": 0.3}
    )
    parity = dspy.Signature("question -> answer").with_updated_fields(
        "answer", Literal["even", "odd"]
    )
    assert tt.CoTDecoding(parity, k=1)(question="1990?").answer == "even"
    with pytest.raises(tt.ConfigError, match="SelfConsistency"):
        tt.CoTDecoding("question -> answer: list[int]")


def test_duplicate_paths_from_trimmed_prefill_count_once(server):
    def make_reply(request):
        if not request.prefill:
            return Reply("It", [("It", {"It": 0.4, " It": 0.3, "So": 0.2})])
        return " is 7." if request.prefill.strip() == "It" else " it is 18."

    server.script = make_reply
    p = tt.CoTDecoding(NUMBER, k=3, stop_early=False)(question=QUESTION)
    assert p.votes == pytest.approx({7: 0.85, 18: 0.85})


def test_base_model_path_stops_before_next_option(server):
    def make_reply(request):
        is_probe = request.body["max_tokens"] == 1
        return (
            Reply(" It", [(" It", {" It": 0.6, " So": 0.3})])
            if is_probe
            else " is 18\nB: 13\nC: 14"
        )

    server.script = make_reply
    with dspy.context(lm=server.lm(model_type="text")):
        assert tt.CoTDecoding(NUMBER, k=1)(question=QUESTION).answer == 18


def test_path_ending_on_number_from_question_is_extended(server):
    paths = {
        "She": make_path_reply(" packs them in 6 bags.", 0.99),
        "It": make_path_reply(" is 3 + 3 = 6", 0.2),
    }
    server.script = make_branching_script(paths, extension=" 18.")
    with dspy.context(lm=server.lm()):
        p = tt.CoTDecoding(NUMBER, k=2)(question="There are 6 bags of 3 pears. How many?")
    assert [chain.error for chain in p.chains] == [
        "The extension's answer does not occur in the path.",
        None,
    ]
    assert p.votes == {6: pytest.approx(0.2)}


def test_confidence_depends_on_delta_not_path_count(server):
    def get_confidence(*margins):
        server.script = make_branching_script(
            {["So", "Well", "Then"][n]: make_path_reply(" 18.", m) for n, m in enumerate(margins)}
        )
        with dspy.context(lm=server.lm(cache=False)):
            return tt.CoTDecoding(NUMBER, k=3, stop_early=False)(question=QUESTION).confidence

    assert get_confidence(0.1, 0.1, 0.1) == pytest.approx(0.1 * 1.3 / 2.3)
    assert get_confidence(0.9, 0.1) == pytest.approx(0.9 * 2 / 3)


@pytest.mark.parametrize("delayed_token", ["The", " The"])
def test_more_probable_duplicate_path_counts_regardless_of_arrival_order(server, delayed_token):
    def make_reply(request):
        if not request.prefill:
            return Reply("The", [("The", {"The": 0.6, " The": 0.3})])
        return Reply(" answer is 18.", delay=0.1 * (request.prefill == delayed_token))

    server.script = make_reply
    p = tt.CoTDecoding(NUMBER, k=2)(question=QUESTION)
    assert [chain.answer for chain in p.chains] == [18, None]
