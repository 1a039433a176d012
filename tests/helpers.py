"""Scripts and recorded votes that several test files share."""

import itertools
import re
import sys
from pathlib import Path

import dspy
import pytest

import thinktwice as tt
from tests.scripted_server import Reply, wait_until
from thinktwice.core.context import get_sample_context

ROOT = Path(__file__).parent.parent
NUMBER = "question -> answer: float"
QUESTION = "Ann has 6 bags of 3 pears. How many pears?"
FIRST_TOKENS = {"So": 0.4, "Well": 0.3, "Now": 0.2, "Then": 0.05}
needs_gepa = pytest.mark.skipif(sys.version_info >= (3, 15), reason="GEPA has no release for 3.15")


def make_signature(answer_type):
    return dspy.Signature("question -> answer").with_updated_fields("answer", answer_type)


def extract_python_blocks(page):
    """The Python blocks of a Markdown file."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def call_with_lm(lm, module=None, **inputs):
    with dspy.context(lm=lm):
        return (module or tt.ZeroShotCoT(NUMBER))(**inputs or {"question": QUESTION})


def reply_with_correct_answer(request):
    """Answer 18 in the format that the request asks for."""
    if request.body.get(
        "max_tokens", request.body.get("max_completion_tokens")
    ) == 1 and request.body.get("logprobs"):
        return Reply("So", [("So", FIRST_TOKENS)])
    if "JSON object" in request.text:
        return '{"answer": 18, "confidence": 0.25}'
    if "algebraic expression" in request.text:
        return " A * B" if request.text.endswith("=") else "Answer = A * B"
    if "assert statements" in request.text:
        return " solve() == 18" if request.text.endswith("assert") else "assert solve() == 18"
    for instruction, code in {
        "top-level Python function": "def solve():\n    return 18",
        "question's variables": "def f(A, B):\n    return A * B",
        "Reason in comments": "answer = 6 * 3",
    }.items():
        if instruction in request.text:
            return (
                f"\n{code}\n```" if request.text.endswith("python") else f"```python\n{code}\n```"
            )
    if request.text.endswith("numerals) is"):
        return " 18."
    return " Six bags hold three each.\nThat is 6 * 3.\nThe answer is 18."


def make_reply(*tokens):
    """Each token is a text, or a dict of probabilities whose first key is the generated text."""
    tops = [token if isinstance(token, dict) else {token: 1.0} for token in tokens]
    pairs = [(next(iter(top)), {**top, "?": 1e-12} if len(top) == 1 else top) for top in tops]
    return Reply("".join(token for token, _ in pairs), pairs)


def cycle_answers(*values):
    """Return a script that states each of `values` in turn, cyclically."""
    turns = itertools.cycle(values)
    return lambda request: f" The answer is {next(turns)}."


def block_until_request_count(server, script, until, but_first=0):
    """Block each reply until `until` requests have arrived, so that those requests overlap."""

    def reply_when_unblocked(request):
        if request.number >= but_first:
            wait_until(lambda: len(server.requests) >= until)
        return script(request)

    return reply_when_unblocked


class Recorded(dspy.Module):
    """A user's module whose nth sample gives the nth answer, with no model."""

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, **inputs):
        output = self.outputs[get_sample_context().path[-1]]
        if isinstance(output, Exception):
            raise output
        return dspy.Prediction(**(output if isinstance(output, dict) else {"answer": output}))


def run_recorded_vote(*outputs, stop="never", **options):
    return tt.SelfConsistency(Recorded(*outputs), len(outputs), stop=stop, **options)(question="?")
