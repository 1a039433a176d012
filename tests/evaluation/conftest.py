import re

import pytest


@pytest.fixture
def addition_rows():
    return [{"question": f"What is {n} plus 100?", "answer": n + 100} for n in range(30)]


@pytest.fixture
def addition_server(server):
    """The scripted server, which answers every one of `addition_rows` correctly."""

    def reply_with_sum(request):
        numbers = re.findall(r"What is (\d+) plus", request.text)
        return f"The answer is {int(numbers[-1]) + 100}." if numbers else "No idea."

    server.script = server.reply_with_sum = reply_with_sum
    return server
