import json
from functools import partial
from types import SimpleNamespace

import dspy
import pytest
from filelock import FileLock

import thinktwice as tt
from tests.scripted_server import Failure, Reply
from thinktwice.evaluation import Run, load_data

COT = "zero-shot-cot"
PROGRAMS = """
from typing import TYPE_CHECKING
import dspy

if TYPE_CHECKING:
    from numbers import Number

class Fixed(dspy.Module):
    def __init__(self, answer: Number = 100):
        super().__init__()
        self.answer = answer

    def forward(self, question: str | Number):
        return dspy.Prediction(answer=self.answer, confidence=0.5)

instance = Fixed()

def build_predict(signature):
    return dspy.Predict(signature)
"""


class PartialSolver(dspy.Module):
    """Correct and confident on the first `correct_count` of `addition_rows`, and on no others."""

    def __init__(self, correct_count):
        super().__init__()
        self.correct_count = correct_count

    def forward(self, question):
        number = int(question.split()[2])
        is_correct = number < self.correct_count
        return dspy.Prediction(
            answer=number + 100 * is_correct, confidence=0.9 if is_correct else 0.4
        )


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def evaluate(addition_server, addition_rows, output_directory):
    return partial(
        tt.evaluation.evaluate,
        data=addition_rows,
        models=addition_server.lm(cache=False),
        out=output_directory,
    )


def test_summary_counts_wrong_no_answer_and_failed_separately(addition_server, evaluate):
    def generate_reply(request):
        special_replies = {"is 1 ": "The answer is 5.", "is 2 ": "No idea.", "is 3 ": Failure(500)}
        return next(
            (special_replies[marker] for marker in special_replies if marker in request.text),
            addition_server.reply_with_sum(request),
        )

    addition_server.script = generate_reply
    [summary] = evaluate(methods=COT).summaries
    assert (summary.correct, summary.wrong, summary.no_answer, summary.failed) == (27, 1, 1, 1)
    assert (summary.examples, summary.accuracy) == (29, 27 / 30)
    assert summary.completion_tokens * 29 == pytest.approx(addition_server.completion_tokens)

    addition_server.script, request_count = (
        addition_server.reply_with_sum,
        len(addition_server.requests),
    )
    [summary] = evaluate(methods=COT).summaries
    assert (summary.correct, summary.failed, len(addition_server.requests)) == (
        28,
        0,
        request_count + 1,
    )


def test_every_method_is_stored_and_reported(addition_server, evaluate, output_directory):
    addition_server.script = lambda request: (
        "So. " * (request.number % 3) + addition_server.reply_with_sum(request)
    )
    methods = [*tt.programs.METHODS.keys() - {"execution-vote", "rstar"}, "rstar:rollouts=1"]
    run = evaluate(methods=methods, limit=1, concurrency=1)
    assert [row["error"] for row in run.rows() if row["outcome"] == "failed"] == []
    assert all(row["evidence"]["chains"] for row in run.rows())
    run.save_html(output_directory / "report.html")
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "<mark" in page and "Search tree" in page
    assert "Sums of Δ" in page and '<li class="chosen">' in page and "chain chosen" in page


def test_requests_never_contain_the_gold_answer(addition_server, evaluate):
    evaluate(data=[{"question": "What is 1 plus 100?", "answer": 987654}], methods=COT)
    assert addition_server.requests
    assert not any("987654" in request.text for request in addition_server.requests)


def test_resume_adds_methods_and_models_without_repeating_requests(
    addition_server, other_server, evaluate
):
    evaluate(methods=COT, limit=5)
    evaluate(methods=[COT, "direct"], limit=8)
    assert len(addition_server.requests) == 16
    run = evaluate(methods=COT, models={"other": other_server.lm()}, limit=8)
    assert (len(addition_server.requests), len(other_server.requests)) == (16, 8)
    assert [(summary.label, summary.correct) for summary in run.summaries] == [
        (f"{COT} on hosted_vllm/scripted", 8),
        ("direct on hosted_vllm/scripted", 8),
        (f"{COT} on other", 0),
    ]


def test_resume_rejects_changed_settings_or_data(
    addition_server, evaluate, addition_rows, output_directory
):
    evaluate(methods={"mine": PartialSolver(3)}, limit=2)
    stored = [file.read_bytes() for file in sorted(output_directory.glob("*.json*"))]
    for change, message in [
        ({"data": [*addition_rows[1:], addition_rows[0]]}, "In the data, the content changed"),
        ({"data": load_data(addition_rows, seed=1)}, "seed was 0 and is 1"),
        ({"models": addition_server.lm(max_tokens=50)}, "max_tokens was None and is 50"),
        ({"methods": {"mine": PartialSolver(4)}}, "In mine on .*the content changed"),
    ]:
        with pytest.raises(tt.ConfigError, match=message):
            evaluate(**{"methods": {"mine": PartialSolver(3)}, **change})
    assert stored == [file.read_bytes() for file in sorted(output_directory.glob("*.json*"))]


def test_resume_accepts_a_module_that_has_been_called(addition_server, evaluate):
    program = tt.SelfConsistency("question -> answer: float", samples=3)
    evaluate(methods=program, limit=1)
    program(question="What is 1 plus 100?")
    assert evaluate(methods=program.deepcopy(), limit=2).summaries[0].correct == 2


def test_resume_repeats_the_question_of_a_truncated_line(
    addition_server, evaluate, output_directory
):
    evaluate(methods=COT, limit=3)
    results = output_directory / "results.jsonl"
    results.write_bytes(results.read_bytes()[:-20])
    assert Run(output_directory).summaries[0].pending == 1
    assert (evaluate(methods=COT, limit=3).summaries[0].correct, len(addition_server.requests)) == (
        3,
        4,
    )


def test_invalid_key_stops_the_run_and_is_not_stored(addition_server, evaluate, output_directory):
    addition_server.script = Failure(401, "Incorrect API key: test-key")
    with pytest.raises(dspy.LMAuthError):
        evaluate(methods=COT, concurrency=1)
    assert len(addition_server.requests) == 1
    assert not any(b"test-key" in file.read_bytes() for file in output_directory.iterdir())

    addition_server.script = addition_server.reply_with_sum
    [summary] = evaluate(
        methods=COT, models=addition_server.lm("hosted_vllm/other"), limit=2
    ).summaries
    assert (summary.model, summary.correct) == ("hosted_vllm/other", 2)


def test_provider_credentials_are_neither_stored_nor_compared(
    addition_server, evaluate, output_directory
):
    names = ("aws_secret_access_key", "aws_access_key_id", "azure_ad_token", "vertex_credentials")
    for secret in ("s3cr3t-1", "s3cr3t-2"):
        lm = addition_server.lm(max_tokens=50, **dict.fromkeys(names, secret))
        run = evaluate(methods=PartialSolver(1), models=lm, limit=1)
    assert run.settings["methods"][0]["lm"]["settings"] == {"max_tokens": 50}
    assert not any(b"s3cr3t" in file.read_bytes() for file in output_directory.iterdir())


def test_directory_with_only_failures_accepts_other_data(addition_server, evaluate, addition_rows):
    addition_server.script = Failure(500)
    assert evaluate(methods=COT, limit=5).summaries[0].failed == 5
    addition_server.script = addition_server.reply_with_sum
    [summary] = evaluate(data=addition_rows[:2], methods=COT).summaries
    assert (summary.correct, summary.failed) == (2, 0)


def test_text_answer_is_stored_verbatim(evaluate):
    def predict_text(question):
        return dspy.Prediction(answer="No. 5")

    [row] = evaluate(data=[{"question": "Which?", "answer": "No. 5"}], methods=predict_text).rows()
    assert (row["gold"], row["answer"], row["outcome"]) == ("No. 5", "No. 5", "correct")


def test_consecutive_failures_stop_the_run_unless_they_are_retries(addition_server, evaluate):
    addition_server.script = Failure(503)
    with pytest.raises(tt.ThinkTwiceError, match="10 consecutive questions"):
        evaluate(methods=COT, concurrency=1)
    assert len(addition_server.requests) == 10

    addition_server.script = lambda request: (
        Failure(503) if request.number < 20 else addition_server.reply_with_sum(request)
    )
    [summary] = evaluate(methods=COT, concurrency=1).summaries
    assert (summary.failed, summary.correct) == (10, 20)


def test_unsupported_method_does_not_stop_other_methods(
    addition_server, evaluate, output_directory
):
    addition_server.logprobs = "none"
    with pytest.raises(tt.UnsupportedBackendError):
        evaluate(methods=["cot-decoding", COT], limit=5, concurrency=1)
    assert [(summary.failed, summary.correct) for summary in Run(output_directory).summaries] == [
        (1, 0),
        (0, 5),
    ]


def test_max_total_tokens_includes_stored_rows(addition_server, evaluate):
    [first] = evaluate(methods=COT, limit=1).summaries
    for _ in range(2):
        [summary] = evaluate(
            methods=COT, concurrency=1, max_total_tokens=first.tokens * 4
        ).summaries
        assert (summary.examples, summary.pending, len(addition_server.requests)) == (4, 26, 4)


def test_max_cost_raises_if_cost_is_unknown(addition_server, evaluate):
    with pytest.raises(tt.ConfigError, match="cannot be measured"):
        evaluate(methods=COT, concurrency=1, max_cost=1)
    assert len(addition_server.requests) == 1


def test_cached_replies_count_toward_tokens_but_not_seconds(addition_server, evaluate, tmp_path):
    fresh, cached = (
        evaluate(methods=COT, models=addition_server.lm(), limit=3, out=tmp_path / name).summaries[
            0
        ]
        for name in ("fresh", "cached")
    )
    assert (len(addition_server.requests), cached.cached) == (3, 3)
    assert cached.tokens == fresh.tokens > 0
    assert cached.seconds is None and fresh.seconds > 0


def test_concurrency_limits_requests_in_flight(addition_server, evaluate):
    addition_server.delay, progress = 0.05, []
    evaluate(
        methods=COT, limit=9, concurrency=3, on_progress=lambda *counts: progress.append(counts)
    )
    assert 1 < addition_server.peak_in_flight <= 3
    assert progress == [(count, 9) for count in range(10)]


def test_locked_directory_is_rejected(evaluate, output_directory):
    with (
        FileLock(output_directory / "run.lock"),
        pytest.raises(tt.ConfigError, match="Another run"),
    ):
        evaluate(methods=COT)


def test_programs_from_a_file_run_and_must_be_unchanged_on_resume(
    addition_server, evaluate, addition_rows, tmp_path
):
    file = tmp_path / "mine.py"
    file.write_text(PROGRAMS)
    addition_server.script = "<answer>101</answer>"
    methods = [f"{file}:{name}" for name in ("instance", "Fixed:answer=102", "build_predict")]
    run = evaluate(data=addition_rows[:1], methods=methods)
    assert [row["answer"] for row in run.rows()] == ["100", "102", "101"]
    assert [summary.completion_tokens for summary in run.summaries] == [
        0,
        0,
        addition_server.completion_tokens,
    ]

    file.write_text(f"{PROGRAMS}\nLIMIT = 3")
    with pytest.raises(tt.ConfigError, match="content changed"):
        evaluate(data=addition_rows[:1], methods=methods)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("magic", "must be one of"),
        ("self-consistency:sample=3", "no setting 'sample'"),
        ("self-consistency:3", "key=value"),
        ("absent.py:solve", "absent.py must exist"),
        ([COT, COT], "only once"),
        (dspy.Predict("question, hint -> answer"), "no column 'hint'"),
        ("predict:samples=3", "A setting of predict"),
    ],
)
def test_invalid_method_is_rejected_before_anything_is_written(
    evaluate, output_directory, methods, message
):
    with pytest.raises(tt.ConfigError, match=message):
        evaluate(methods=methods)
    assert not output_directory.exists()


def test_recommendation_names_a_significantly_better_method(evaluate):
    run = evaluate(methods={"weak": PartialSolver(10), "strong": PartialSolver(25)})
    [comparison] = run.comparisons
    assert (comparison.first, comparison.value, comparison.clear) == ("strong", 0.5, True)
    assert run.recommendation.startswith("Use strong. It is more accurate than weak by 50.0 points")
    weak, strong = json.loads(json.dumps(Run(run.folder, 0.9).to_json()))["methods"]
    assert (weak["threshold"], strong["threshold"]["threshold"]) == (None, 0.9)
    assert 66 <= weak["labels_needed"] <= 110


def test_recommendation_states_the_token_ratio(addition_server, evaluate):
    addition_server.script = lambda request: (
        addition_server.reply_with_sum(request) if request.number < 30 else "The answer is 1."
    )
    evaluate(methods=COT)
    run = evaluate(methods="self-consistency:samples=4,stop=never")
    assert run.recommendation.endswith("for 25% of the tokens.")


def test_recommendation_excludes_a_method_with_few_results(evaluate):
    evaluate(methods={"lucky": PartialSolver(30)}, limit=2)
    recommendation = evaluate(
        methods={"weak": PartialSolver(10), "strong": PartialSolver(25)}
    ).recommendation
    assert recommendation.startswith("Use strong.") and recommendation.endswith(
        "Too few results to judge: lucky."
    )


def test_recommendation_estimates_questions_needed_for_significance(evaluate):
    recommendation = evaluate(
        methods={"weak": PartialSolver(5), "cheap": PartialSolver(28), COT: COT}
    ).recommendation
    assert recommendation.startswith(f"Use {COT} for now. It leads cheap by 6.7 points")
    assert recommendation.endswith("about 86 more questions would settle it.")


def test_recommendation_prefers_a_cheaper_method_with_a_small_loss(evaluate):
    addition_rows = [{"question": f"What is {n} plus 100?", "answer": n + 100} for n in range(150)]
    recommendation = evaluate(
        data=addition_rows, methods={COT: COT, "cheap": PartialSolver(149)}
    ).recommendation
    assert recommendation.startswith("Use cheap. It is at most 2.9 points less accurate")


def test_run_of_another_release_resumes_unless_revisions_differ(
    addition_server, evaluate, output_directory
):
    evaluate(methods=COT, limit=2)
    settings = json.loads((output_directory / "run.json").read_text())
    program = settings["methods"][0]["program"]
    program["thinktwice"] = "0.0.9"
    program["prompts"] = 1
    (output_directory / "run.json").write_text(json.dumps(settings))
    assert (evaluate(methods=COT, limit=3).summaries[0].correct, len(addition_server.requests)) == (
        3,
        3,
    )
    program["revisions"] = {}
    (output_directory / "run.json").write_text(json.dumps(settings))
    with pytest.raises(tt.ConfigError, match="other prompts or algorithms"):
        evaluate(methods=COT)


def test_model_keeps_its_stored_label(evaluate, tmp_path, monkeypatch):
    (tmp_path / "models.toml").write_text('[profiles.mine]\nmodel = "groq/m"')
    monkeypatch.setenv("THINKTWICE_CONFIG", str(tmp_path / "models.toml"))
    for model in ("mine", tt.load_lm("mine")):
        run = evaluate(methods=PartialSolver(3), models=model, limit=2)
    assert [summary.model for summary in run.summaries] == ["mine"]


def make_embedded_lm(name, weights_hash):
    """An LM with the identity of an embedded model. `PartialSolver` never calls it."""
    engine = SimpleNamespace(identity=weights_hash, complete=pytest.fail, stream=pytest.fail)
    return dspy.LM(f"local/{name}", engine=engine)


def test_run_labelled_local_resumes_with_its_model_named_explicitly(evaluate):
    lm = make_embedded_lm("example/earlier-default", "sha256:1")
    evaluate(methods=PartialSolver(3), models={"local": lm}, limit=2)
    run = evaluate(methods=PartialSolver(3), models=lm, limit=4)
    assert [(summary.model, summary.examples) for summary in run.summaries] == [("local", 4)]


def test_run_labelled_local_does_not_resume_on_other_weights(evaluate):
    evaluate = partial(evaluate, methods=PartialSolver(3), limit=2)
    evaluate(models={"local": make_embedded_lm("example/earlier-default", "sha256:1")})
    other_lm = make_embedded_lm("example/new-default", "sha256:2")
    with pytest.raises(tt.ConfigError, match="has results for other settings"):
        evaluate(models={"local": other_lm})
    assert [summary.model for summary in evaluate(models=other_lm).summaries] == [
        "local",
        other_lm.model,
    ]


def test_summary_counts_truncated_and_failed_chains(addition_server, evaluate):
    addition_server.script = [
        Failure(500),
        Reply("The answer is 5. So", truncated=True),
        "The answer is 5.",
    ]
    [summary] = evaluate(methods="self-consistency:samples=3", limit=1).summaries
    assert (summary.cut_off_chains, summary.lost_chains) == (1, 1)
