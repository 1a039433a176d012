"""The Prometheus metrics of one endpoint."""

from contextlib import AbstractContextManager
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from thinktwice.core.usage import Usage
from thinktwice.serving.request_log import RequestSummary

DURATION_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)
SAMPLE_BUCKETS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 64, 128, 256)


class EndpointMetrics:
    """The metrics, in a `registry` of their own, so that one process can run several endpoints."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="thinktwice", registry=self.registry)
        gauge = partial(Gauge, namespace="thinktwice", registry=self.registry)
        histogram = partial(Histogram, namespace="thinktwice", registry=self.registry)
        self._requests = counter("requests", "Finished requests.", ["route", "model", "status"])
        self._in_progress = gauge("requests_in_progress", "Unfinished requests.", ["route"])
        self._duration = histogram(
            "request_duration_seconds",
            "Time from a request's headers to the end of its response.",
            ["route", "model"],
            buckets=DURATION_BUCKETS,
        )
        self._samples = histogram(
            "request_samples", "Completions per request.", ["model"], buckets=SAMPLE_BUCKETS
        )
        self._usage_counters = {
            "prompt_tokens": counter("prompt_tokens", "Input tokens.", ["model"]),
            "completion_tokens": counter("completion_tokens", "Generated tokens.", ["model"]),
            "cost": counter("cost_dollars", "Cost in US dollars.", ["model"]),
        }
        self._unknown_usage = counter(
            "unknown_usage", "Requests whose tokens or cost are unknown.", ["model", "field"]
        )
        self._calibrated = counter("calibrated_answers", "Calibrated answers.", ["model"])
        self._accepted = counter("accepted_answers", "Answers within the error bound.", ["model"])

    def track_in_progress(self, route: str) -> AbstractContextManager[None]:
        """Count a request to `route` as unfinished during a `with` block."""
        return self._in_progress.labels(route).track_inprogress()

    def record_request(self, summary: RequestSummary) -> None:
        """Add a finished request, whether or not it succeeded."""
        model = summary.model or ""
        self._requests.labels(summary.route, model, summary.status).inc()
        self._duration.labels(summary.route, model).observe(summary.seconds)
        if summary.usage:
            self._record_usage(model, summary.usage)
        if summary.accepted is not None:
            self._calibrated.labels(model).inc()
            self._accepted.labels(model).inc(int(summary.accepted))

    def _record_usage(self, model: str, usage: Usage) -> None:
        self._samples.labels(model).observe(usage.samples)
        for field, counter in self._usage_counters.items():
            if (amount := getattr(usage, field)) is None:
                self._unknown_usage.labels(model, field).inc()
            elif amount or usage.samples:  # Otherwise a model with no price would report 0 dollars.
                counter.labels(model).inc(amount)
