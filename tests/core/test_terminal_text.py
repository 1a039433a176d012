from thinktwice.core.terminal_text import sanitize_terminal_text


def test_sanitize_terminal_text_replaces_lone_surrogate():
    assert sanitize_terminal_text("18 \ud83d").encode() == "18 \ufffd".encode()
