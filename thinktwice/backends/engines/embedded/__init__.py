"""The embedded model: a llama.cpp server in a subprocess, which is called over HTTP."""

from thinktwice.backends.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
