"""MLflow and OpenInference record each request inside a method. Spans stay in memory."""

import asyncio
import json
import re
import threading
from dataclasses import dataclass

import dspy
import pytest
from dspy.utils import DummyLM
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, block_until_request_count, cycle_answers
from tests.scripted_server import Failure, Reply, wait_until

API_KEY = "sk-secret-0123456789"
UNTIL_CANCELLED = Reply("The answer is 18.", delay=600)


class StartCounter(SpanProcessor):
    start_count = 0

    def __init__(self):
        self._lock = threading.Lock()

    def on_start(self, span, parent_context=None):
        with self._lock:
            self.start_count += 1


@dataclass
class Recording:
    exporter: InMemorySpanExporter
    counter: StartCounter
    processor: SpanProcessor

    def list_spans(self):
        self.processor.force_flush()
        return self.exporter.get_finished_spans()

    def list_requests(self):
        return [span for span in self.list_spans() if re.match(r"\w*LM\.", span.name)]

    def list_ancestors(self, span):
        """Return the class names of the spans that enclose `span`, outermost first."""
        spans = {other.context.span_id: other for other in self.list_spans()}
        names = []
        while span.parent:
            parent = spans[span.parent.span_id]
            assert span.end_time <= parent.end_time
            span = parent
            names.insert(0, re.match(r"\w+", span.name)[0])
        return list(dict.fromkeys(names))

    def sum_tokens(self, name):
        outputs = (
            span.attributes.get("output.value") or span.attributes["mlflow.spanOutputs"]
            for span in self.list_requests()
        )
        return sum(int(re.search(rf"\b{name}\W+(\d+)", output)[1]) for output in outputs)

    def assert_no_open_span(self):
        assert self.counter.start_count == len(self.list_spans()) > 0


@pytest.fixture
def mlflow_recording(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")  # It would download prices.
    import mlflow
    from mlflow.tracing.processor.otel import OtelSpanProcessor

    exporter, counter = InMemorySpanExporter(), StartCounter()
    processor = OtelSpanProcessor(exporter, export_metrics=False)
    monkeypatch.setattr(
        "mlflow.tracing.provider._get_span_processors",
        lambda disabled: [] if disabled else [processor, counter],
    )
    mlflow.tracing.reset()
    mlflow.dspy.autolog()
    yield Recording(exporter, counter, processor)
    mlflow.dspy.autolog(disable=True)
    dspy.configure(track_usage=False)
    processor.shutdown()


@pytest.fixture
def openinference_recording():
    package = pytest.importorskip("openinference.instrumentation.dspy")  # It has no 3.15 release.
    exporter, counter, provider = InMemorySpanExporter(), StartCounter(), TracerProvider()
    processor = SimpleSpanProcessor(exporter)
    provider.add_span_processor(processor)
    provider.add_span_processor(counter)
    classes = (dspy.LM, DummyLM, dspy.Module, dspy.Predict, dspy.Adapter, dspy.Tool, dspy.ColBERTv2)
    originals = {cls: dict(vars(cls)) for cls in (*classes, dspy.Retrieve)}
    instrumentor = package.DSPyInstrumentor()
    instrumentor.instrument(tracer_provider=provider)
    yield Recording(exporter, counter, processor)
    # `uninstrument` also removes DSPy's own decorators, which later tests need.
    instrumentor.uninstrument()
    for cls, attributes in originals.items():
        for name in vars(cls).keys() & {"__call__", "acall", "forward", "aforward"}:
            if name in attributes:
                setattr(cls, name, attributes[name])
            else:
                delattr(cls, name)


@pytest.fixture(params=["mlflow", "openinference"])
def recording(request):
    """List it before `server`, whose `dspy.context` would hide MLflow's `dspy.configure`."""
    return request.getfixturevalue(f"{request.param}_recording")


def make_vote(solver=NUMBER, **options):
    return tt.SelfConsistency(solver, 4, **{"stop": "never", **options})


class UserModule(dspy.Module):
    def __init__(self):
        super().__init__()
        self.solve = tt.ZeroShotCoT(NUMBER)

    def forward(self, question):
        return self.solve(question=question)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("make_solver", "reply", "expected_ancestors"),
    [
        (lambda: NUMBER, " The answer is 18.", ["ZeroShotCoT", "Predict"]),
        (lambda: dspy.Predict(NUMBER), "<answer>18</answer>", ["Predict"]),
        (UserModule, " The answer is 18.", ["UserModule", "ZeroShotCoT", "Predict"]),
    ],
    ids=["method", "predict", "user_module"],
)
def test_each_request_has_one_nested_span_with_its_tokens(
    recording, server, make_solver, reply, expected_ancestors, is_async
):
    server.script = block_until_request_count(server, lambda request: reply, 4)
    vote = make_vote(make_solver())
    if is_async:
        asyncio.run(vote.acall(question=QUESTION))
    else:
        vote(question=QUESTION)
    requests = recording.list_requests()
    assert len(requests) == len(server.requests) == 4
    assert len({span.parent.span_id for span in requests}) == 4
    for span in requests:
        ancestors = [name for name in recording.list_ancestors(span) if "Adapter" not in name]
        assert ancestors == ["SelfConsistency", *expected_ancestors]
    assert recording.sum_tokens("input_tokens") == server.prompt_tokens
    assert recording.sum_tokens("output_tokens") == server.completion_tokens
    recording.assert_no_open_span()


def test_concurrent_calls_have_separate_traces(recording, server):
    server.script = block_until_request_count(server, cycle_answers(18), 8)

    async def run_votes():
        await asyncio.gather(*(make_vote().acall(question=f"Shop {index}?") for index in range(2)))

    asyncio.run(run_votes())
    traced_questions = [
        (span.context.trace_id, re.search(r"Shop \d", span.to_json())[0])
        for span in recording.list_requests()
    ]
    assert len(traced_questions) == 8
    assert len(set(traced_questions)) == len(dict(traced_questions)) == 2


def test_request_with_n_counts_its_tokens_once(recording, server, monkeypatch):
    monkeypatch.setattr("thinktwice.backends.batching.BATCH_WINDOW_SECONDS", 1)
    lm = tt.load_lm("openai/m", api_base=server.url, api_key=API_KEY, capabilities={"n": True})
    make_vote()(question=QUESTION, lm=lm)
    assert sum(request.body.get("n", 1) for request in server.requests) == 4 > len(server.requests)
    assert len(recording.list_requests()) == 4
    assert recording.sum_tokens("input_tokens") == server.prompt_tokens
    assert recording.sum_tokens("output_tokens") == server.completion_tokens


def test_cache_hit_has_a_span(recording, server):
    for _ in range(2):
        make_vote()(question=QUESTION)
    assert (len(server.requests), len(recording.list_requests())) == (4, 8)
    recording.assert_no_open_span()


def test_mlflow_trace_totals_exclude_cache_hits(mlflow_recording, server):
    for _ in range(2):
        make_vote()(question=QUESTION)
    (usage,) = (
        json.loads(span.attributes["mlflow.chat.tokenUsage"])
        for span in mlflow_recording.list_spans()
        if "mlflow.chat.tokenUsage" in span.attributes
    )
    assert usage["input_tokens"] == server.prompt_tokens
    assert usage["output_tokens"] == server.completion_tokens


def test_failed_request_has_an_error_span_without_the_key(recording, server):
    server.script = Failure(401, f"Incorrect API key: {API_KEY}.")
    with pytest.raises(dspy.LMError):
        tt.ZeroShotCoT(NUMBER)(question=QUESTION, lm=server.lm(api_key=API_KEY))
    (span,) = recording.list_requests()
    assert not span.status.is_ok and "Incorrect API key" in span.to_json()
    assert not any(API_KEY in span.to_json() for span in recording.list_spans())
    recording.assert_no_open_span()


def test_key_of_the_lm_or_of_a_predictor_is_in_no_span(recording, server):
    solver = tt.ZeroShotCoT(NUMBER)
    for predictor in solver.predictors():
        predictor.update_config(api_key=f"{API_KEY}-predictor")
    make_vote(solver)(question=QUESTION, lm=server.lm(api_key=API_KEY))
    assert {request.key for request in server.requests} == {f"{API_KEY}-predictor"}
    assert len(recording.list_requests()) == 4
    assert not any(API_KEY in span.to_json() for span in recording.list_spans())


def test_cancelled_call_ends_every_span_before_its_parent(recording, server):
    server.script = UNTIL_CANCELLED

    async def cancel_vote():
        task = asyncio.create_task(make_vote().acall(question=QUESTION))
        await asyncio.to_thread(wait_until, lambda: len(server.requests) == 4)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_vote())
    recording.assert_no_open_span()
    ancestors = [recording.list_ancestors(span) for span in recording.list_requests()]
    assert ancestors == 4 * [["SelfConsistency", "ZeroShotCoT", "Predict"]]


def test_fatal_error_ends_the_spans_of_the_cancelled_samples(recording, server):
    server.script = block_until_request_count(
        server, lambda request: UNTIL_CANCELLED if request.number else Failure(401), 4
    )
    with pytest.raises(dspy.LMError):
        make_vote()(question=QUESTION)
    assert len(recording.list_requests()) == 4
    recording.assert_no_open_span()


class OverridingLM(dspy.LM):
    def __call__(self, prompt=None, **options):
        return super().__call__(prompt, **options)


@pytest.mark.parametrize("kind", ["loaded", "subclass", "dummy"])
def test_request_has_one_span_for_each_kind_of_lm(recording, server, kind):
    settings = {"api_base": server.url, "api_key": API_KEY}
    lm = {
        "loaded": lambda: tt.load_lm("hosted_vllm/m", **settings),
        "subclass": lambda: OverridingLM("hosted_vllm/m", **settings),
        "dummy": lambda: DummyLM(4 * [{"answer": 18}]),
    }[kind]()
    server.script = "<answer>18</answer>"
    assert make_vote(dspy.Predict(NUMBER))(question=QUESTION, lm=lm).answer == 18
    assert len(recording.list_requests()) == 4
    assert not any(API_KEY in span.to_json() for span in recording.list_spans())
