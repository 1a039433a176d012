"""Request bodies and headers that are incomplete or too large."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest

from tests.helpers import QUESTION
from thinktwice.serving import endpoint
from thinktwice.serving import server as serving_server
from thinktwice.serving.server import run_server

MESSAGE = {"role": "user", "content": QUESTION}
PARTIAL_HEADERS = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
TIMEOUT_SECONDS = 25


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


def open_connection(stack, url):
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), TIMEOUT_SECONDS)
    return stack.enter_context(connection)


def send_partial_body(stack, url):
    """Return the connection, once the server has read its headers."""
    connection = open_connection(stack, url)
    connection.sendall(PARTIAL_HEADERS + b"Content-Length: 100\r\nExpect: 100-continue\r\n\r\n")
    assert connection.recv(4096).startswith(b"HTTP/1.1 100")
    connection.sendall(b'{"model": ')
    return connection


def request_completion(url, messages):
    with openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client:
        return client.chat.completions.create(model="direct", messages=messages)


def test_partial_bodies_do_not_fill_the_queue(server, stack):
    url = stack.enter_context(run_server(server.lm(), max_requests=5))
    for _ in range(5):
        send_partial_body(stack, url)
    assert request_completion(url, [MESSAGE]).choices[0].message.content == "18"


def test_partial_body_times_out(server, stack, monkeypatch):
    monkeypatch.setattr(endpoint, "READ_TIMEOUT_SECONDS", 0.1)
    connection = open_connection(stack, stack.enter_context(run_server(server.lm())))
    connection.sendall(PARTIAL_HEADERS + b'Content-Length: 100\r\n\r\n{"model": ')
    response = connection.recv(4096)
    assert response.startswith(b"HTTP/1.1 408") and b"Connection: close" in response


def test_partial_headers_time_out(server, stack, monkeypatch):
    monkeypatch.setattr(serving_server, "HEADER_TIMEOUT_SECONDS", 0.5)
    connection = open_connection(stack, stack.enter_context(run_server(server.lm())))
    connection.sendall(PARTIAL_HEADERS)
    assert connection.recv(4096) == b""


def test_sigterm_does_not_wait_for_partial_requests(server, stack):
    options = ["--port=0", "--model=m", f"--api-base={server.url}"]
    command = [sys.executable, "-m", "thinktwice", "serve", *options]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    url = process.stdout.readline().split()[-1]
    open_connection(stack, url).sendall(PARTIAL_HEADERS)
    send_partial_body(stack, url)
    process.send_signal(signal.SIGTERM)
    assert process.wait(TIMEOUT_SECONDS) == 0


def test_chunked_body_over_size_limit_is_413(server, stack, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 100)
    connection = open_connection(stack, stack.enter_context(run_server(server.lm())))
    chunk = json.dumps({"model": "direct", "messages": [MESSAGE] * 3}).encode()
    encoded_body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(chunk), chunk)
    connection.sendall(PARTIAL_HEADERS + b"Transfer-Encoding: chunked\r\n\r\n" + encoded_body)
    assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_body_with_too_many_objects_is_rejected(server, stack):
    url = stack.enter_context(run_server(server.lm()))
    with (
        openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client,
        pytest.raises(openai.APIStatusError, match="50,000 JSON objects"),
    ):
        body = {"model": "direct", "messages": [MESSAGE] * 50_000}
        client.post("/chat/completions", body=body, cast_to=object)
    assert request_completion(url, [MESSAGE] * 500).choices
