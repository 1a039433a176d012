"""`/health`, `/metrics`, and the middleware that reports each finished request."""

import time

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from thinktwice.core.result import get_result
from thinktwice.programs.calibrated import CalibrationDetails
from thinktwice.serving.endpoint import REQUEST_RECORD
from thinktwice.serving.prometheus import EndpointMetrics
from thinktwice.serving.request_log import RequestSummary, log_request

CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that disconnected before the response ended."""


def add_monitoring(app: web.Application) -> None:
    """Add `/health`, which needs no authorization, `/metrics`, which does, and the request log."""
    metrics = EndpointMetrics()

    @web.middleware
    async def monitor_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.handler is _get_health:
            return await _get_health(request)  # `handler` would authorize the request
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        start_time, status = time.monotonic(), CLIENT_CLOSED_REQUEST
        try:
            with metrics.track_in_progress(route):
                response = await handler(request)
            status = response.status
            return response
        finally:
            summary = _summarize_request(request, route, status, time.monotonic() - start_time)
            metrics.record_request(summary)
            log_request(summary)

    app.middlewares.insert(0, monitor_request)
    app.router.add_get("/health", _get_health)
    app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))


async def _get_health(request: web.Request) -> web.Response:
    """Return a constant, since any client may call this: no model request, name or version."""
    return web.json_response({"status": "ok"})


def _summarize_request(
    request: web.Request, route: str, status: int, seconds: float
) -> RequestSummary:
    record = request[REQUEST_RECORD]
    result = None if record.prediction is None or record.error else get_result(record.prediction)
    calibration = result.get_details(CalibrationDetails) if result else None
    if record.error:
        status = record.error.status  # A stream may have sent HTTP 200 already.
    elif record.model and record.prediction is None:
        status = CLIENT_CLOSED_REQUEST  # A write to the stream failed before there was a result.
    return RequestSummary(
        client=request.remote,
        method=request.method,
        route=route,
        model=record.model,
        stream=record.stream,
        status=status,
        error=record.error.code if record.error else None,
        seconds=round(seconds, 6),
        confidence=result.confidence if result else None,
        accepted=calibration.accepted if calibration else None,
        usage=record.usage,
    )
