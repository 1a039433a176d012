"""`/health`, `/metrics` and the request log."""

import json
import logging
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import dspy
import pytest
from prometheus_client.parser import text_string_to_metric_families

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from tests.scripted_server import Failure, Reply, wait_until
from thinktwice.serving import endpoint
from thinktwice.serving.server import run_server

CHAT_ROUTE = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": QUESTION}]
API_KEY = "sk-private-key"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}
LOGGER_NAME = "thinktwice.serving.requests"
TIMEOUT_SECONDS = 25


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def url(server, stack):
    price = {"input": 1, "output": 10}
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price=price, num_retries=0)
    return stack.enter_context(run_server(lm))


@pytest.fixture
def wait_for_log(caplog):
    caplog.set_level(logging.INFO, LOGGER_NAME)

    def list_entries():
        return [json.loads(r.getMessage()) for r in caplog.records if r.name == LOGGER_NAME]

    def wait_for_log(entry_count=1):
        wait_until(lambda: len(list_entries()) >= entry_count)
        return list_entries()

    return wait_for_log


def start_request(url, path, body=None, headers=None):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)
    connection.request(
        "GET" if body is None else "POST", path, body and json.dumps(body), headers or {}
    )
    return closing(connection)


def send_request(url, path, body=None, headers=None):
    with start_request(url, path, body, headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def make_chat(model="self-consistency", **options):
    return {"model": model, "messages": MESSAGES, **options}


def scrape_metric(url, name, *label_names):
    """Return the values of the metric `name`, by the values of `label_names`."""
    families = text_string_to_metric_families(send_request(url, "/metrics")[1])
    return {
        tuple(sample.labels[label] for label in label_names): sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"thinktwice_{name}" and sample.labels.get("route") != "/metrics"
    }


@pytest.mark.parametrize(("api_key", "expected_status"), [("", 403), (API_KEY, 401)])
def test_only_health_skips_authorization(server, stack, monkeypatch, api_key, expected_status):
    monkeypatch.setenv("THINKTWICE_SERVE_KEY", api_key)
    url, headers = stack.enter_context(run_server(server.lm())), {"Host": "pod.example:8000"}
    assert send_request(url, "/health", headers=headers) == (200, '{"status": "ok"}')
    for path in ("/metrics", "/v1/models", "/v1/models?/health", "/health/../metrics"):
        assert send_request(url, path, headers=headers)[0] == expected_status
    assert send_request(url, "/health", make_chat(), headers)[0] == expected_status
    assert send_request(url, "/metrics", headers=AUTHORIZATION)[0] == 200
    assert server.requests == []


def test_health_and_metrics_respond_while_the_queue_is_full(server, stack):
    server.script = Reply("Soon.", delay=60)
    url = stack.enter_context(run_server(server.lm(), max_requests=1))
    stack.enter_context(start_request(url, CHAT_ROUTE, make_chat("direct")))
    wait_until(lambda: server.in_flight)
    assert send_request(url, CHAT_ROUTE, make_chat())[0] == 429
    assert send_request(url, "/health")[0] == 200
    assert scrape_metric(url, "requests_in_progress", "route") == {(CHAT_ROUTE,): 1}
    assert scrape_metric(url, "requests_total", "status") == {("429",): 1}


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_and_log_match_the_model_servers_usage(server, url, wait_for_log, stream):
    send_request(url, CHAT_ROUTE, make_chat(stream=stream))
    [entry] = wait_for_log()
    cost = pytest.approx(server.prompt_tokens * 1e-6 + server.completion_tokens * 1e-5)
    assert scrape_metric(url, "request_duration_seconds_sum") == {(): entry.pop("seconds")}
    assert entry.pop("time").endswith("+00:00")
    assert entry == {
        "client": "127.0.0.1",
        "method": "POST",
        "route": CHAT_ROUTE,
        "model": "self-consistency",
        "stream": stream,
        "status": 200,
        "error": None,
        "confidence": 0.8,
        "accepted": None,
        "samples": 3,
        "prompt_tokens": server.prompt_tokens,
        "completion_tokens": server.completion_tokens,
        "cost": cost,
        "estimated": False,
    }
    for name, expected in {
        "requests_total": 1,
        "request_samples_sum": 3,
        "prompt_tokens_total": server.prompt_tokens,
        "completion_tokens_total": server.completion_tokens,
        "cost_dollars_total": cost,
    }.items():
        assert scrape_metric(url, name, "model") == {("self-consistency",): expected}
    assert scrape_metric(url, "unknown_usage_total") == {}
    assert scrape_metric(url, "calibrated_answers_total") == {}


@pytest.mark.parametrize(
    ("reports_usage", "unknown_fields"),
    [(True, ["cost"]), (False, ["cost", "prompt_tokens", "completion_tokens"])],
)
def test_unknown_usage_is_not_zero(server, stack, wait_for_log, reports_usage, unknown_fields):
    server.reports_usage = reports_usage
    server.script = lambda request: Failure(404, "Not found.") if request.number else "18"
    url = stack.enter_context(run_server(server.lm()))
    statuses = [send_request(url, CHAT_ROUTE, make_chat("direct"))[0] for _ in range(2)]
    assert statuses == [200, 502]
    assert {wait_for_log(2)[0][field] for field in unknown_fields} == {None}
    assert scrape_metric(url, "cost_dollars_total") == {}
    expected = {(field,): 1 for field in unknown_fields}
    assert scrape_metric(url, "unknown_usage_total", "field") == expected


@pytest.mark.parametrize(("stream", "http_status"), [(False, 422), (True, 200)])
def test_failed_request_reports_its_status_and_usage(
    server, url, wait_for_log, monkeypatch, stream, http_status
):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.001)
    server.script = Reply("This is not JSON.", delay=0.1)
    body = make_chat("direct", stream=stream, response_format={"type": "json_object"})
    assert send_request(url, CHAT_ROUTE, body)[0] == http_status
    [entry] = wait_for_log()
    assert (entry["status"], entry["error"]) == (422, "no_answer")
    assert scrape_metric(url, "requests_total", "status") == {("422",): 1}
    assert scrape_metric(url, "completion_tokens_total") == {(): server.completion_tokens}


@pytest.mark.parametrize("stream", [False, True])
def test_disconnected_request_reports_its_usage(server, url, wait_for_log, stream):
    server.script, server.token_delay = " word" * 2000, 0.02
    with start_request(url, CHAT_ROUTE, make_chat(stream=stream)):
        wait_until(lambda: server.in_flight == 3 and server.completion_tokens > 30)
    [entry] = wait_for_log()
    assert (entry["status"], entry["estimated"]) == (499, True)
    assert entry["cost"] > 0
    assert scrape_metric(url, "cost_dollars_total") == {(): entry["cost"]}
    assert scrape_metric(url, "requests_in_progress") == {(): 0}


def test_disconnect_during_the_upload_is_not_a_server_error(url, wait_for_log):
    with start_request(url, CHAT_ROUTE, make_chat(), {"Content-Length": "9999"}):
        wait_until(lambda: scrape_metric(url, "requests_in_progress") == {(): 1})
    wait_until(lambda: scrape_metric(url, "requests_total"))
    assert scrape_metric(url, "requests_total", "status") == {("499",): 1}


def test_accepted_share_counts_only_calibrated_answers(server, stack, tmp_path):
    rows = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]
    calibrated = tt.Calibrate(max_error=0.5).compile(tt.SelfConsistency(NUMBER), trainset=rows)
    calibrated.save(tmp_path / "pears.json")
    url = stack.enter_context(run_server(server.lm(), [tmp_path / "pears.json"]))
    send_request(url, CHAT_ROUTE, make_chat("pears", thinktwice={"samples": 1}))
    assert scrape_metric(url, "accepted_answers_total", "model") == {("pears",): 0}
    for model in ("pears", "direct"):
        send_request(url, CHAT_ROUTE, make_chat(model))
    assert scrape_metric(url, "accepted_answers_total", "model") == {("pears",): 1}
    assert scrape_metric(url, "calibrated_answers_total", "model") == {("pears",): 2}


def test_client_text_is_in_no_label_or_log_line(url, wait_for_log, caplog):
    for index in range(3):
        send_request(url, f"/private-{index}%0A?key={API_KEY}")
        send_request(url, CHAT_ROUTE, make_chat(f"private-{index}\n\x1b[2J"), AUTHORIZATION)
        send_request(url, CHAT_ROUTE, make_chat(**{f"private-{index}": 1}))
    assert len(wait_for_log(9)) == 9
    assert scrape_metric(url, "requests_total", "route", "model", "status") == {
        ("unknown", "", "404"): 3,
        (CHAT_ROUTE, "", "404"): 3,
        (CHAT_ROUTE, "", "400"): 3,
    }
    assert "private" not in caplog.text + send_request(url, "/metrics")[1]


@pytest.mark.parametrize(
    "malformed_part",
    [f"Authorization : Bearer {API_KEY}\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nprivate\r\n"],
)
def test_malformed_http_is_logged_without_its_bytes(url, caplog, malformed_part):
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), TIMEOUT_SECONDS) as connection:
        headers = f"POST {CHAT_ROUTE} HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall((headers + malformed_part).encode())
        assert b" 400 " in connection.recv(4096)
    assert "127.0.0.1" in caplog.text
    assert "private" not in caplog.text


def test_each_endpoint_in_a_process_has_its_own_metrics(server, stack, url):
    other_url = stack.enter_context(run_server(server.lm()))
    send_request(url, CHAT_ROUTE, make_chat())
    assert scrape_metric(url, "requests_total") == {(): 1}
    assert scrape_metric(other_url, "requests_total") == {}


def test_undecodable_body_is_400_without_a_traceback(url, wait_for_log, caplog):
    with start_request(
        url, CHAT_ROUTE, "", {"Content-Encoding": "gzip", "Content-Length": "8"}
    ) as connection:
        wait_until(lambda: scrape_metric(url, "requests_in_progress") == {(): 1})
        connection.send(b"not gzip")
        assert connection.getresponse().status == 400
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("options", "expected_statuses"), [([], [200, 401]), (["--no-request-log"], [])]
)
def test_serve_command_logs_one_line_for_each_request(
    server, stack, monkeypatch, options, expected_statuses
):
    monkeypatch.setenv("THINKTWICE_SERVE_KEY", API_KEY)
    command = [
        sys.executable,
        "-m",
        "thinktwice",
        "serve",
        "--port=0",
        "--model=m",
        f"--api-base={server.url}",
        *options,
    ]
    process = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    url = process.stdout.readline().split()[-1]
    send_request(url, "/health")
    for headers in (AUTHORIZATION, {"Authorization": "Bearer sk-private-typo"}):
        send_request(url, CHAT_ROUTE, make_chat(), headers)
    process.terminate()
    log = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert [json.loads(line)["status"] for line in log.splitlines()] == expected_statuses
    assert "private" not in log and QUESTION not in log


MODULE_SOURCE = """
import dspy

class Pipeline(dspy.Module):
    def forward(self, question):
        return dspy.Prediction(answer=dspy.settings.lm(question)[0], accepted="yes")

pipeline = Pipeline()
"""


def test_custom_module_reports_its_usage_after_a_disconnect(server, stack, wait_for_log, tmp_path):
    (tmp_path / "app.py").write_text(MODULE_SOURCE)
    url = stack.enter_context(run_server(server.lm(), [tmp_path / "app.py:pipeline"]))
    send_request(url, CHAT_ROUTE, make_chat("pipeline"))
    server.script, server.token_delay = " word" * 2000, 0.02
    with start_request(url, "/v1/responses", {"model": "pipeline", "input": QUESTION}):
        wait_until(lambda: server.completion_tokens > 30)
    completed, disconnected = wait_for_log(2)
    assert (completed["status"], completed["samples"], completed["accepted"]) == (200, 1, None)
    assert (disconnected["route"], disconnected["status"]) == ("/v1/responses", 499)
    assert disconnected["estimated"] and disconnected["prompt_tokens"] > 0
