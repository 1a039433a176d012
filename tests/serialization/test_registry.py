"""A method that a user registers in one file is found by `eval`, `solve`, `serve` and `load`."""

import json
import subprocess
import sys

import dspy
import openai
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from thinktwice.evaluation import evaluate
from thinktwice.programs import METHODS, build_method, import_file
from thinktwice.reasoning import register_method
from thinktwice.serving.server import run_server

SOURCE = """
from thinktwice.reasoning import (
    BoundPredictor,
    CompletionOptions,
    MethodResult,
    TaskMethod,
    generate_chain,
    register_method,
)


@register_method("hinted")
class Hinted(TaskMethod):
    def __init__(self, signature, hint="Count.", api_key=None, budget=None):
        super().__init__(signature, budget)
        self.predict = self.task.make_predictor("reasoning", hint)

    async def solve(self, inputs):
        predictor = BoundPredictor(self.predict, inputs)
        return MethodResult.from_chain(
            await generate_chain(self.task, predictor, CompletionOptions())
        )
"""
ROWS = [{"question": f"{index}?", "answer": 18} for index in range(2)]


@pytest.fixture(autouse=True)
def restore_registry():
    original_methods = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(original_methods)


@pytest.fixture
def method_file(tmp_path):
    path = tmp_path / "hinted.py"
    path.write_text(SOURCE)
    import_file(path)
    return path


def test_registered_method_is_listed_after_the_built_in_ones(method_file):
    assert [*list(METHODS)[:7], list(METHODS)[-1]] == [
        *("direct", "zero-shot-cot", "self-consistency", "cot-decoding", "mathprompter"),
        *("rstar", "auto", "hinted"),
    ]


def test_build_method_accepts_only_the_constructors_settings(method_file):
    assert build_method("hinted", NUMBER, tokens=99).budget == tt.Budget(tokens=99)
    with pytest.raises(tt.ConfigError, match="hinted has no setting 'max_tokens'"):
        build_method("hinted", NUMBER, max_tokens=9)


def test_evaluate_runs_registered_method_until_its_file_changes(server, method_file, tmp_path):
    options = {"out": tmp_path / "run"}
    assert evaluate(ROWS, "hinted:hint=Add.", **options).summaries[0].correct == 2
    assert all("Add." in request.text for request in server.requests)
    method_file.write_text(SOURCE.replace("Count.", "Multiply."))
    import_file(method_file)
    with pytest.raises(tt.ConfigError, match="hinted"):
        evaluate(ROWS, "hinted:hint=Add.", **options)


def test_endpoint_serves_registered_method(server, method_file):
    with run_server(server.lm()) as url, openai.OpenAI(base_url=url, api_key="k") as client:
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.chat.completions.create(model="hinted", messages=messages)
    assert "18" in reply.choices[0].message.content
    assert "Count." in server.requests[0].text


def test_load_rebuilds_registered_method_only_after_its_import(server, method_file, tmp_path):
    path = tmp_path / "vote.json"
    tt.SelfConsistency(build_method("hinted", NUMBER, hint="Add.")).save(path)
    assert tt.load(path)(question=QUESTION).answer == 18
    assert "Add." in server.requests[0].text
    del METHODS["hinted"]
    with pytest.raises(tt.ConfigError, match=r"no method 'hinted'.*import the file"):
        tt.load(path)


def test_cli_finds_method_and_saved_program_through_import_option(server, method_file, tmp_path):
    saved_path, data_path = tmp_path / "saved.json", tmp_path / "rows.jsonl"
    build_method("hinted", NUMBER, hint="Add.").save(saved_path)
    data_path.write_text("\n".join(map(json.dumps, ROWS)))
    command = [sys.executable, "-m", "thinktwice", "eval", data_path, "--import", method_file]
    command += ["--method", "hinted", "--method", saved_path, "--out", tmp_path / "run"]
    command += ["--model", "m", "--api-base", server.url]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert sorted("Add." in request.text for request in server.requests) == [0, 0, 1, 1]


@pytest.mark.parametrize(("args", "kwargs"), [(("Add.", "hush"), {}), ((), {"api_key": "hush"})])
def test_save_omits_credential_of_registered_method(method_file, tmp_path, args, kwargs):
    path = tmp_path / "saved.json"
    METHODS["hinted"](NUMBER, *args, **kwargs).save(path)
    assert "hush" not in path.read_text()
    with pytest.raises(tt.ConfigError, match="api_key is not known to be safe"):
        tt.load(path)


def test_subclass_of_registered_method_is_not_saved_as_its_base(method_file, tmp_path):
    class Variant(METHODS["hinted"]):
        pass

    Variant(NUMBER).save(tmp_path / "saved.json")
    with pytest.raises(tt.ConfigError, match="Variant is your own code"):
        tt.load(tmp_path / "saved.json")


@pytest.mark.parametrize("name", ["auto", "direct", "predict", "hinted", "Direct", "a:b", ""])
def test_register_method_rejects_used_or_invalid_name(method_file, name):
    class Other(dspy.Module):
        pass

    with pytest.raises(tt.ConfigError, match=f"name={name!r}"):
        register_method(name)(Other)


def test_import_file_rejects_missing_file(tmp_path):
    with pytest.raises(tt.ConfigError, match=r"missing\.py"):
        import_file(tmp_path / "missing.py")
