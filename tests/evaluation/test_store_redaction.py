import hashlib
import json

import dspy
import pytest

import thinktwice as tt
from tests.scripted_server import Failure
from thinktwice.backends import get_model_identity
from thinktwice.core import redaction
from thinktwice.evaluation import Run
from thinktwice.serialization import identity

COT = "zero-shot-cot"
THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def evaluate(addition_server, addition_rows, output_directory):
    def evaluate(methods=COT, limit=1, **settings):
        lm = addition_server.lm(cache=False, **settings)
        return tt.evaluation.evaluate(addition_rows, methods, lm, out=output_directory, limit=limit)

    return evaluate


def render_page(output_directory):
    Run(output_directory).save_html(output_directory / "report.html")
    return (output_directory / "report.html").read_text("utf-8")


def read_all_files(output_directory):
    return render_page(output_directory) + "".join(
        file.read_text("utf-8") for file in output_directory.iterdir()
    )


def rewrite_entry(output_directory, change):
    stored = json.loads((output_directory / "run.json").read_text())
    change(stored["methods"][0])
    (output_directory / "run.json").write_text(json.dumps(stored))


@pytest.mark.parametrize(
    "name", ["api-key", "apiKey", "Authorization", "X-API-KEY", "APIKey", "accessToken", "auth"]
)
def test_credential_is_not_stored_and_can_be_rotated(
    addition_server, evaluate, output_directory, name
):
    for limit, secret in enumerate(("s3cr3t-1", "s3cr3t-2"), 1):
        run = evaluate(limit=limit, extra_body={name: secret, "via": [{name: secret, "id": 1}]})
    assert (run.summaries[0].correct, len(addition_server.requests)) == (2, 2)
    assert "s3cr3t" not in read_all_files(output_directory)


def test_run_resumes_after_a_credential_is_added(evaluate):
    evaluate()
    assert evaluate(limit=2, extra_body={"apiKey": "s3cr3t-1"}).summaries[0].correct == 2


def test_safe_settings_are_stored_as_plain_values(evaluate):
    settings = {"max_tokens": 50, "stop": ["END"], "extra_body": {"top_k": 5, **THINKING}}
    assert evaluate(**settings).settings["methods"][0]["lm"]["settings"] == settings
    settings["extra_body"]["chat_template_kwargs"] = {"enable_thinking": True}
    with pytest.raises(tt.ConfigError, match="enable_thinking was False and is True"):
        evaluate(**settings)


@pytest.mark.parametrize(
    "body",
    [
        lambda value: {"tenant": value},
        lambda value: {"tenants": {value: True}},
        lambda value: {"chat_template_kwargs": {"tenant": value}},
        lambda value: {"chat_template_kwargs": value},
        lambda value: {"top_k": [{"tenant": value}]},
    ],
)
def test_unknown_setting_is_compared_by_fingerprint(evaluate, output_directory, body):
    evaluate(extra_body=body("s3cr3t-1"))
    assert evaluate(limit=2, extra_body=body("s3cr3t-1")).summaries[0].correct == 2
    for changed in (body("s3cr3t-2"), None):
        with pytest.raises(tt.ConfigError, match="changed") as error:
            evaluate(extra_body=changed)
        assert "s3cr3t" not in str(error.value)
    assert "s3cr3t" not in read_all_files(output_directory)


def test_run_resumes_after_the_allow_list_grows(evaluate, monkeypatch):
    evaluate(extra_body={"mirostat": 2})
    monkeypatch.setitem(redaction._ALLOWED_REQUEST_FIELDS, "mirostat", None)
    assert evaluate(limit=2, extra_body={"mirostat": 2}).summaries[0].correct == 2


def test_second_model_of_a_method_is_redacted(
    addition_server, evaluate, output_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for secret in ("s3cr3t-1", "s3cr3t-2"):
        (tmp_path / "thinktwice.toml").write_text(
            f'[profiles.judge]\nmodel = "m"\napi_base = "{addition_server.url}"\n'
            f'extra_body = {{apiKey = "{secret}", tenant = "s3cr3t-3"}}'
        )
        run = evaluate("rstar:rollouts=1,discriminator=judge")
    assert run.summaries[0].examples == 1 and run.settings["methods"][0]["program"]["lms"]
    assert "s3cr3t" not in read_all_files(output_directory)


def make_program_with_credential(addition_server, secret):
    program = dspy.Predict("question -> answer", extra_body={"apiKey": secret})
    program.set_lm(addition_server.lm(extra_body={"api-key": secret}))
    return program


def test_credential_inside_a_program_can_be_rotated(addition_server, evaluate):
    addition_server.script = "<answer>101</answer>"
    evaluate(make_program_with_credential(addition_server, "s3cr3t-1"))
    assert (
        evaluate(make_program_with_credential(addition_server, "s3cr3t-2"), limit=2)
        .summaries[0]
        .examples
        == 2
    )


def test_run_resumes_from_a_legacy_digest_with_credentials(
    addition_server, evaluate, output_directory, monkeypatch
):
    addition_server.script, program = (
        "<answer>101</answer>",
        make_program_with_credential(addition_server, "s3cr3t-1"),
    )
    evaluate(program)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "compute_digest", lambda value: json.dumps(value, sort_keys=True))
        description = identity.compute_run_digest(program, include_credentials=True)
    assert "s3cr3t-1" in description
    legacy_digest = hashlib.sha256(description.encode()).hexdigest()
    assert legacy_digest != Run(output_directory).settings["methods"][0]["program"]["content"]
    rewrite_entry(output_directory, lambda entry: entry["program"].update(content=legacy_digest))
    assert evaluate(program, limit=2).summaries[0].examples == 2
    assert legacy_digest not in read_all_files(output_directory)


@pytest.mark.parametrize("method", [COT, "self-consistency:samples=2"])
def test_stored_error_omits_secrets_quoted_by_the_server(
    addition_server, evaluate, output_directory, method
):
    addition_server.script = Failure(500, "Cannot route s3cr3t-1 for s3cr3t-2")
    run = evaluate(method, extra_body={"Authorization": "Bearer s3cr3t-1", "tenant": "s3cr3t-2"})
    assert "Cannot route [key] for [hidden]" in json.dumps(list(run.rows()))
    assert "s3cr3t" not in read_all_files(output_directory)


def test_run_stored_with_plain_values_opens_and_resumes(
    addition_server, evaluate, output_directory
):
    body = {"api-key": "s3cr3t-1", "tenant": "s3cr3t-2", **THINKING}
    addition_server.script = lambda request: (
        addition_server.reply_with_sum(request) if request.number else Failure(500, "s3cr3t-1")
    )
    evaluate(limit=2)
    unredacted_identity = get_model_identity(addition_server.lm(extra_body=body))
    rewrite_entry(output_directory, lambda entry: entry.update(lm=unredacted_identity))
    assert "s3cr3t-1" in (output_directory / "results.jsonl").read_text()

    page = render_page(output_directory)
    assert "enable_thinking" in page and "s3cr3t" not in page
    with pytest.raises(tt.ConfigError, match="the tenant changed"):
        evaluate(limit=3, extra_body=body | {"tenant": "s3cr3t-3"})
    assert evaluate(limit=3, extra_body=body | {"api-key": "s3cr3t-4"}).summaries[0].correct == 3
    assert len(addition_server.requests) == 4
    assert "s3cr3t" not in read_all_files(output_directory)
