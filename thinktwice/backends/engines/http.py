"""Send JSON to an OpenAI-compatible server, and raise its errors as DSPy's classes.

This uses aiohttp directly. The `openai` client and DSPy's engine each take at least twice as much
CPU time per request, and all requests share one event loop.
"""

import atexit
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from dspy import lm15

from thinktwice.backends.dspy_internals import parse_retry_after
from thinktwice.backends.engines.base import StreamProgress
from thinktwice.backends.engines.streaming import ChunkAssembler, StreamValidator
from thinktwice.backends.fairness import iterate_cooperatively, run_in_thread_if_large
from thinktwice.core.event_loop import submit_to_background_loop
from thinktwice.core.process_state import cache_per_process

CONNECT_TIMEOUT_SECONDS = 10
KEEPALIVE_SECONDS = 4  # vLLM and llama.cpp close an idle connection after 5 s.
MAX_LINE_BYTES = 2**24


class HttpClient:
    """A client for the routes under one base URL."""

    def __init__(self, url: str, api_key: str, *, timeout: float, use_proxy: bool = True) -> None:
        base, separator, query = url.partition("?")
        self._url, self._query = base.rstrip("/"), separator + query
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        self._timeout, self._use_proxy = timeout, use_proxy

    async def fetch_json(self, route: str) -> Any:
        """Return the JSON body, or None if `route` does not exist or times out."""
        url = f"{self._url}/{route}{self._query}"
        try:
            async with _get_session().get(
                url,
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(total=CONNECT_TIMEOUT_SECONDS),
                proxy=_get_proxy(url) if self._use_proxy else None,
                allow_redirects=False,
            ) as response:
                return await response.json() if response.status == 200 else None
        except aiohttp.ClientConnectorError as error:
            raise lm15.TransportError(f"Failed to connect to {_get_host(url)}: {error}") from None
        except aiohttp.ClientError, TimeoutError, ValueError:
            return None

    async def send_json(
        self, route: str, body: dict[str, Any], progress: StreamProgress | None = None
    ) -> dict[str, Any]:
        if progress:
            body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        url, data = f"{self._url}/{route}{self._query}", json.dumps(body)
        return await post_json(
            url, self._headers, data.encode(), progress, self._timeout, use_proxy=self._use_proxy
        )


async def post_json(
    url: str,
    headers: Mapping[str, str],
    data: bytes,
    progress: StreamProgress | None,
    timeout: float,
    *,
    use_proxy: bool = True,
) -> dict[str, Any]:
    """Post `data`, and return the JSON body. A stream is assembled into the same format."""
    try:
        async with _get_session().post(
            url,
            data=data,
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=timeout),
            proxy=_get_proxy(url) if use_proxy else None,
            allow_redirects=False,
        ) as response:
            if response.status >= 300:
                raise await _parse_error(response)
            if progress and response.content_type == "text/event-stream":
                return await _read_stream(response, progress)
            body = await response.read()
            # A hook written in Python lets the parser release the GIL between objects.
            return await run_in_thread_if_large(
                len(body), json.loads, body, object_hook=lambda fields: fields
            )
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise lm15.TransportError(f"Failed to connect to {_get_host(url)}: {error}") from None
    except aiohttp.SocketTimeoutError:
        raise lm15.TransportError(f"{_get_host(url)} timed out after {timeout:g} s.") from None
    except aiohttp.ClientError as error:
        raise lm15.TransportError(f"The connection to {_get_host(url)} failed: {error}") from None
    except json.JSONDecodeError:
        raise lm15.ProviderError(f"{_get_host(url)} sent no JSON. Check api_base.") from None


async def _read_stream(
    response: aiohttp.ClientResponse, progress: StreamProgress
) -> dict[str, Any]:
    assembler, validator = ChunkAssembler(progress), StreamValidator()
    async for line in iterate_cooperatively(response.content):
        if event := validator.parse_line(line):
            assembler.add_chunk(event)
    validator.validate_end()
    return assembler.build_body()


async def _parse_error(response: aiohttp.ClientResponse) -> Exception:
    text = await response.text(errors="replace")
    with suppress(ValueError, AttributeError):
        if (body := json.loads(text)).get("object") == "error":  # SGLang's is not nested
            text = json.dumps({"error": body})
    error = lm15.OpenAIChatLM(api_key="unused").normalize_error(response.status, text)
    error.retry_after = parse_retry_after(response.headers.get("Retry-After"))
    return error


@cache_per_process
def _get_session() -> aiohttp.ClientSession:
    """Return the shared session. It has no connection limit, because the limiters set that."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=MAX_LINE_BYTES,
    )
    atexit.register(_close_session, session, os.getpid())
    return session


def _close_session(session: aiohttp.ClientSession, owner_pid: int) -> None:
    """Close `session` at exit, since aiohttp warns about an open one during shutdown."""
    if os.getpid() == owner_pid:
        with suppress(TimeoutError):
            submit_to_background_loop(session.close()).result(timeout=1)


@lru_cache(maxsize=256)
def _get_proxy(url: str) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    return None if not proxy or proxy_bypass(_get_host(url)) else proxy


def _get_host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
