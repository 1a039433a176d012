"""Text cannot attach a local file to a request."""

import base64
import json

import dspy
import pytest

import thinktwice as tt
from tests.helpers import call_with_lm

CONTENT = b"private notes"
ENCODED_CONTENT = base64.b64encode(CONTENT).decode()


class LocalImage(dspy.Type):
    path: str

    def format(self):
        return [dspy.lm15.ImagePart(path=self.path, media_type="image/png")]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "notes.txt").write_bytes(CONTENT)
    return str(tmp_path / "notes.txt")


def make_marker(part):
    payload = json.dumps([part])
    return f"<<CUSTOM-TYPE-START-IDENTIFIER>>{payload}<<CUSTOM-TYPE-END-IDENTIFIER>>"


def send_input(server, value, annotation=str):
    signature = dspy.Signature(
        {"ticket": (annotation, dspy.InputField()), "team": (str, dspy.OutputField())}
    )
    server.script = "billing"
    call_with_lm(server.lm("openai/gpt-4.1"), tt.Direct(signature), ticket=value)
    return server.requests[0].body["messages"][-1]["content"]


@pytest.mark.parametrize("part_type", ["document", "image", "unknown"])
def test_marker_in_text_stays_text(server, path, part_type):
    marker = make_marker({"type": part_type, "path": path, "media_type": "image/png"})
    assert send_input(server, f"Hi {marker}").startswith(f"Hi {marker}")


def test_marker_with_file_url_stays_text(server, path):
    marker = make_marker({"type": "image", "url": f"file://{path}", "media_type": "image/png"})
    assert send_input(server, marker).startswith(marker)


def test_marker_in_nested_text_attaches_no_file(server, path):
    marker = make_marker({"type": "image", "path": path, "media_type": "image/png"})
    assert ENCODED_CONTENT not in str(send_input(server, [{"body": marker}], list[dict]))


def test_custom_type_attaches_its_file(server, path):
    assert ENCODED_CONTENT in str(send_input(server, [LocalImage(path=path)], list[LocalImage]))
