"""Programs that earlier releases saved. Those releases wrote the files in saved_programs/."""

import pickle
import sys

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, ROOT, reply_with_correct_answer
from thinktwice.reasoning import ChainStatus
from thinktwice.serialization.migrations import MOVED_NAMES

SAVED_DIRECTORY = ROOT / "tests/saved_programs"


def test_load_restores_demos_of_0_1_0(server):
    server.script, program = reply_with_correct_answer, tt.programs.Auto(NUMBER)
    program.load(SAVED_DIRECTORY / "auto.json")
    assert program(question=QUESTION).answer == 18
    assert any("tins of" in request.text for request in server.requests)


@pytest.mark.parametrize(
    ("name", "engine"),
    [("server", "str"), ("replicas", "ReplicaEngine"), ("embedded", "EmbeddedEngine")],
)
def test_load_restores_lm_of_0_1_0(name, engine):
    program = tt.ZeroShotCoT(NUMBER)
    program.load(SAVED_DIRECTORY / f"{name}.json", allow_unsafe_lm_state=True)
    assert type(program.predict.lm.engine).__name__ == engine


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in MOVED_NAMES.items() for name in names]
)
def test_pickle_resolves_moved_name(module, name):
    assert callable(pickle.loads(f"cthinktwice.{module}\n{name}\n.".encode()))


requires_python_3_14 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 14), reason="The pickle holds the bytecode of Python 3.14."
)


@requires_python_3_14
def test_pickled_user_module_finds_the_public_names_that_it_uses(server):
    program = dspy.load(SAVED_DIRECTORY / "0.2.0/user_module", allow_pickle=True)
    assert program(question=QUESTION) == 18
    server.script = " I cannot say."
    assert program(question="Another?") is None


@requires_python_3_14
def test_pickled_replica_lm_loads_and_can_be_pickled_again():
    program = dspy.load(SAVED_DIRECTORY / "0.2.0/replicas", allow_pickle=True)
    engine = pickle.loads(pickle.dumps(program.predict.lm.engine))
    assert engine.identity == "http://127.0.0.1:1/v1 http://127.0.0.1:2/v1"


def test_saved_none_for_a_boolean_option_loads(server):
    assert tt.load(SAVED_DIRECTORY / "0.2.0/none_for_false.json")(question=QUESTION).answer == 18


def unpickle_state(module, name, /, **state):
    """Load a pickle of an instance of the class `name` in `module`, with the attributes `state`."""
    state_opcodes = pickle.dumps(state, protocol=2)[2:-1]  # without PROTO and STOP
    class_opcodes = f"cthinktwice.{module}\n{name}\n".encode()
    instance_opcodes = class_opcodes + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return pickle.loads(instance_opcodes + state_opcodes + pickle.BUILD + pickle.STOP)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"answer": 18}, ChainStatus.ANSWERED),
        ({"says_none": True}, ChainStatus.ANSWERED),
        ({"says_none": False, "cut_short": False}, ChainStatus.UNANSWERED),
        ({"cut_short": True}, ChainStatus.BUDGET_EXCEEDED),
        ({"failure": TimeoutError()}, ChainStatus.FAILED),
    ],
)
def test_chain_from_earlier_release_loads_with_status_and_details(state, expected):
    findings = {"code": "a", "truncated": True}
    chain = unpickle_state(
        "modules.core.chain", "Chain", text="x", findings=findings, generated=7, **state
    )
    assert (chain.status, chain.completion_tokens) == (expected, 7)
    assert (chain.code, chain.truncated) == ("a", True)
    assert findings.items() <= chain.to_json().items()
    assert pickle.loads(pickle.dumps(chain)).to_json() == chain.to_json()


def test_result_from_earlier_release_loads_with_details():
    state = {"winner": None, "chains": [], "votes": {}, "spent": None}
    result = unpickle_state(
        "modules.core.evidence", "Evidence", findings={"verified": True}, **state
    )
    assert result.to_json()["verified"] is True
