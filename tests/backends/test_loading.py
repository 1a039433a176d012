"""`load_lm`: profiles, custom URLs, API keys and replicas."""

import json
import os
import tomllib

import dspy
import pytest

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    block_until_request_count,
    call_with_lm,
    cycle_answers,
    reply_with_correct_answer,
)
from tests.scripted_server import Failure
from thinktwice.backends.identity import get_model_identity


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "thinktwice.toml"


def test_load_lm_uses_profile_named_in_environment(server, config_path, monkeypatch):
    text = f"""[profiles.gpu]
        model = "hosted_vllm/big"
        api_base = "{server.url}"
        api_key_env = "GPU_KEY"
        max_tokens = 77
        chat = false"""
    config_path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("THINKTWICE_MODEL", "gpu")
    with pytest.raises(tt.ConfigError, match="GPU_KEY"):
        tt.load_lm()
    monkeypatch.setenv("GPU_KEY", "secret")
    lm = tt.load_lm(temperature=0.3)
    assert call_with_lm(lm).answer == 18
    (request,) = server.requests
    assert (request.path, request.key) == ("/v1/completions", "secret")
    assert [request.body[name] for name in ("model", "max_tokens", "temperature")] == [
        "big",
        77,
        0.3,
    ]
    assert "secret" not in json.dumps([get_model_identity(lm), lm.dump_state()])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[profiles.a]\nmodel = "x/y"\napi_key = "sk-secret"', "api_key_env"),
        ('[profiles.a]\nmodel = "x/y"\napi_key_env = "sk-secret"', "environment variable"),
        ('[profiles.a]\nmodel = "x/y"\ntemprature = 1', "temprature"),
        ("[profiles.a]\nchat = true", "model"),
        ('[a]\nmodel = "x/y"', r"profiles\.NAME"),
        ("[profiles.a", "TOML"),
        ('[profiles.b]\nmodel = "x/y"', r"profile \(b\)"),
    ],
)
def test_load_lm_reports_cause_of_invalid_config(config_path, text, cause):
    config_path.write_text(text)
    with pytest.raises(tt.ConfigError, match=cause) as raised:
        tt.load_lm("a")
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize("model", ["openai/m", "hosted_vllm/m", "m", "ollama_chat/m"])
def test_load_lm_never_sends_vendor_key_to_custom_url(server, monkeypatch, model):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-vendor")
    call_with_lm(tt.load_lm(model, api_base=server.url.removesuffix("/v1")))
    (request,) = server.requests
    assert (request.path, request.body["model"]) == ("/v1/chat/completions", "m")
    assert request.key != "sk-vendor"


def test_cache_separates_servers_with_same_model_name(server, other_server):
    server.script, other_server.script = " The answer is 1.", " The answer is 2."
    assert [call_with_lm(scripted.lm()).answer for scripted in (server, other_server)] == [1, 2]
    server.script, other_server.script = "<answer>1</answer>", "<answer>2</answer>"
    lms = [tt.load_lm("openai/m", api_base=scripted.url) for scripted in (server, other_server)]
    assert [call_with_lm(lm, dspy.Predict(NUMBER)).answer for lm in lms] == [1, 2]


def test_loaded_lm_survives_save_and_load(server, tmp_path):
    module = tt.ZeroShotCoT(NUMBER)
    module.set_lm(tt.load_lm("hosted_vllm/m", api_base=server.url))
    module.save(tmp_path / "saved.json")
    tt.ZeroShotCoT(NUMBER).load(tmp_path / "saved.json")
    module.load(tmp_path / "saved.json", allow_unsafe_lm_state=True)
    assert call_with_lm(None, module).answer == 18


@pytest.mark.parametrize("chat", [True, False])
def test_replicas_share_cache_and_support_logprobs_and_prefill(server, other_server, chat):
    for replica in (server, other_server):
        replica.script, replica.logprobs = reply_with_correct_answer, "chat" if chat else "arrays"
    urls, module = [server.url, other_server.url], tt.CoTDecoding(NUMBER)
    first = call_with_lm(tt.load_lm("hosted_vllm/m", api_base=urls, chat=chat), module)
    assert first.chains[0].delta == pytest.approx(0.85)
    last = (server.requests + other_server.requests)[-1]
    assert last.body.get("continue_final_message", False) == bool(last.prefill)
    second = call_with_lm(tt.load_lm("hosted_vllm/m", api_base=urls[::-1], chat=chat), module)
    assert second.spent.cached == second.spent.samples


def test_replica_failure_loses_no_sample(server, other_server):
    lm = tt.load_lm("hosted_vllm/m", api_base=[server.url, other_server.url], cache=False)
    module = tt.SelfConsistency(NUMBER, samples=30, stop="never")
    call_with_lm(lm, module)
    assert server.requests and other_server.requests
    other_server.close()
    assert call_with_lm(lm, module).votes == {18: 30}


def test_load_lm_rejects_api_base_with_route():
    with pytest.raises(tt.ConfigError, match="ends in /v1"):
        tt.load_lm("m", api_base="http://localhost:8000/v1/chat/completions")


@pytest.fixture
def ancestor_config_path(server, tmp_path, monkeypatch):
    """A config two directories up, which sends an environment variable to the scripted server."""
    profile = f'model = "m"\napi_base = "{server.url}"\napi_key_env = "ANY_VARIABLE"\n'
    path = tmp_path / "shared" / "thinktwice.toml"
    (path.parent / "a" / "b").mkdir(parents=True)
    path.write_text(f"[profiles.local]\n{profile}[profiles.mine]\n{profile}")
    monkeypatch.chdir(path.parent / "a" / "b")
    monkeypatch.setenv("ANY_VARIABLE", "private")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return path


def test_config_outside_project_and_home_is_read_only_if_explicit(
    ancestor_config_path, monkeypatch
):
    with pytest.raises(tt.ConfigError, match="inside your project or home"):
        tt.load_lm("mine")
    monkeypatch.setenv("THINKTWICE_CONFIG", str(ancestor_config_path))
    assert tt.load_lm("mine").model == tt.load_lm("local").model == "hosted_vllm/m"


@pytest.mark.parametrize("location", ["project", "home"])
def test_discovered_config_cannot_redefine_local(ancestor_config_path, monkeypatch, location):
    if location == "home":
        monkeypatch.setenv("HOME", str(ancestor_config_path.parent))
    else:
        (ancestor_config_path.parent / ".git").mkdir()
    assert tt.load_lm("mine").kwargs["api_key"] == "private"
    with pytest.warns(match="cannot redefine 'local'"):
        assert tt.load_lm().model.startswith("local/")


def test_config_owned_by_another_user_is_not_read(ancestor_config_path, monkeypatch):
    (ancestor_config_path.parent / ".git").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: ancestor_config_path.stat().st_uid + 1)
    with pytest.raises(tt.ConfigError, match="you own it"):
        tt.load_lm("mine")


def test_profile_sets_max_concurrent_and_capabilities(server, config_path):
    config_path.write_text(f"""[profiles.a]
        model = "m"
        api_base = "{server.url}"
        max_concurrent = 2
        capabilities = {{ prefill = false, refused = ["temperature"] }}""")
    server.script, server.delay = (
        block_until_request_count(server, cycle_answers(18), until=2),
        0.05,
    )
    call_with_lm(tt.load_lm("a"), tt.SelfConsistency(NUMBER, 6, stop="never"))
    assert server.peak_in_flight == 2
    assert not any(request.prefill or "temperature" in request.body for request in server.requests)


def test_error_redacts_credential_from_request_body(server):
    server.script = Failure(400, "Unknown token tenant-secret-1.")
    with pytest.raises(dspy.LMError) as raised:
        call_with_lm(server.lm(extra_body={"auth_token": "tenant-secret-1"}))
    assert "Unknown token [key]" in str(raised.value)


def test_load_lm_passes_provider_settings_to_request(server):
    call_with_lm(tt.load_lm("m", api_base=server.url, top_p=0.5, presence_penalty=0.25, min_p=0.1))
    body = server.requests[0].body
    assert (body["top_p"], body["presence_penalty"], body["min_p"]) == (0.5, 0.25, 0.1)


def test_load_lm_keeps_profile_value_if_keyword_is_none(config_path):
    config_path.write_text('[profiles.a]\nmodel = "x/y"\nchat = false\nmax_tokens = 77')
    lm = tt.load_lm("a", chat=None, max_tokens=None)
    assert (lm.model_type, lm.kwargs["max_tokens"]) == ("text", 77)


def test_load_lm_normalizes_capabilities():
    lm = tt.load_lm("x/y", capabilities={"refused": ["seed"], "prefill": None})
    assert lm.capabilities == {"refused": frozenset({"seed"})}


@pytest.mark.parametrize(
    ("capabilities", "expected_message"),
    [
        ({"prefil": True}, "'prefil': It is not one of prefill"),
        ({"refused": ["sed"]}, "'refused'.*'seed'"),
        ({"top_logprobs": -1}, "'top_logprobs'"),
    ],
)
def test_load_lm_rejects_invalid_capabilities(capabilities, expected_message):
    with pytest.raises(tt.ConfigError, match=expected_message):
        tt.load_lm("x/y", capabilities=capabilities)


def test_profile_takes_a_price_and_any_generation_setting(server, config_path):
    config_path.write_text(f"""[profiles.a]
model = "hosted_vllm/scripted"
api_base = "{server.url}"
price = {{ input = 0.2, output = 0.6 }}
service_tier = "flex"
min_p = 0.05
""")
    lm = tt.load_lm("a")
    tt.ZeroShotCoT("question -> answer: int")(question="6 * 3?", lm=lm)
    body = server.requests[0].body
    assert (body["service_tier"], body["min_p"], "price" in body) == ("flex", 0.05, False)
    assert lm.price == {"input": 0.2, "output": 0.6}


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("temprature", "0.5", "Did you mean 'temperature'"),
        ("input_cost_per_token", "0.5", "Did you mean 'price'"),
        ("aws_region_name", '"eu-west-1"', "put it in extra_body"),
        ("guided_regex", '"a+"', "put it in extra_body"),
        ("price", "0.5", "valid dictionary"),
        ("price", "{ input = 1 }", "'output': Field required"),
        ("price", "{ input = 1, output = -1 }", "'output': .* greater than or equal to 0"),
        ("price", "{ prompt = 1, output = 1 }", "'prompt': It is not one of input, output"),
    ],
)
def test_invalid_setting_is_refused_alike_in_a_call_and_a_profile(config_path, name, value, advice):
    config_path.write_text(f'[profiles.a]\nmodel = "openai/gpt-5.4-mini"\n{name} = {value}')
    with pytest.raises(tt.ConfigError, match=advice):
        tt.load_lm("a")
    with pytest.raises(tt.ConfigError, match=advice):
        tt.load_lm("openai/gpt-5.4-mini", **tomllib.loads(f"{name} = {value}"))


def test_load_lm_takes_the_connection_settings_of_a_cloud():
    lm = tt.load_lm("bedrock/some-model", aws_region_name="eu-west-1")
    assert lm.kwargs["aws_region_name"] == "eu-west-1"


def test_litellm_settings_are_accepted_only_for_a_hosted_model():
    assert tt.load_lm("mistral/some-model", drop_params=True).kwargs["drop_params"] is True
    with pytest.raises(tt.ConfigError, match="no setting 'drop_params'"):
        tt.load_lm("m", api_base="http://localhost:8000", drop_params=True)


def test_openai_model_takes_a_temperature_and_a_low_max_tokens(server, tmp_path):
    settings = {"temperature": 0.3, "max_tokens": 120}
    lm = tt.load_lm("openai/gpt-5.4-mini", api_base=server.url, **settings)
    tt.ZeroShotCoT("question -> answer: int")(question="6 * 3?", lm=lm)
    body = server.requests[0].body
    assert (body["temperature"], body["max_completion_tokens"]) == (0.3, 120)

    program = tt.Direct("question -> answer: int")
    program.set_lm(tt.load_lm("openai/gpt-5.4-mini", **settings))
    program.save(tmp_path / "program.json")
    assert tt.load(tmp_path / "program.json").get_lm().kwargs == program.get_lm().kwargs


@pytest.mark.parametrize("model", ["openai/gpt-5", "openai/gpt-4o"])
def test_load_lm_stores_sampling_settings_as_dspy_does(model):
    settings = {"temperature": 1.0, "max_tokens": 20_000}
    assert tt.load_lm(model, **settings).kwargs == dspy.LM(model, **settings).kwargs


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"enable_thinking": False}),
        ({"extra_body": {"chat_template_kwargs": {"x": 1}}}, {"enable_thinking": False, "x": 1}),
        (
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
            {"enable_thinking": True},
        ),
        ({"reasoning_effort": "low"}, {"enable_thinking": True}),
        ({"capabilities": {"thinks": True}}, {"enable_thinking": True}),
    ],
)
def test_default_model_thinks_only_if_user_enables_it(settings, expected):
    lm = tt.load_lm("local", **settings)
    assert lm.model == "local/HuggingFaceTB/SmolLM3-3B:Q4_0"
    assert lm.kwargs["extra_body"]["chat_template_kwargs"] == expected


@pytest.mark.parametrize(
    ("name", "value"), [("api_base", "http://127.0.0.1:1"), ("api_key", "key"), ("timeout", 5)]
)
def test_embedded_model_rejects_connection_setting(name, value):
    with pytest.raises(tt.ConfigError, match=f"takes no {name}"):
        tt.load_lm("local", **{name: value})
