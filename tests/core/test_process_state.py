"""Which process-wide state `reset_server_state` discards."""

from thinktwice.backends import get_capabilities, get_limiter, update_capabilities
from thinktwice.core.process_state import cache_per_process, reset_server_state


def test_reset_server_state_discards_limiters_and_capabilities(server):
    lm = server.lm()
    limiter = get_limiter(lm)
    update_capabilities(lm, "this is a test", prefill=False)
    assert get_limiter(lm) is limiter and not get_capabilities(lm).prefill
    reset_server_state()
    assert get_limiter(lm) is not limiter and get_capabilities(lm).prefill


def test_reset_server_state_keeps_resources():
    get_resource = cache_per_process(lambda: object())
    resource = get_resource()
    reset_server_state()
    assert get_resource() is resource
