"""Living beside an SDK provider, and other libraries' spans."""

import contextvars

import msgspec
import pytest
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util._once import Once

from noetic_otel import Runtime, UsageError, configure, step
from noetic_otel._conventions import attrs
from noetic_otel.rebuild import audit_run, rebuild_run
from tests.store import program
from tests.support.command import command
from tests.support.otlp import Receiver
from tests.support.stored import ids

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def no_global_provider(monkeypatch):
    """OpenTelemetry lets a process set it once, and has no public way back."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())


def application_provider(**options):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(resource=Resource({"service.name": "shop"}), **options)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def exported_ids(exporter):
    return [f"{span.context.span_id:016x}" for span in exporter.get_finished_spans()]


@step
def main() -> None:
    tracer = trace.get_tracer("library")
    with tracer.start_as_current_span("outer"):
        known = {"http.request.method": "GET", "gen_ai.usage.input_tokens": 5}
        private = {"url.full": f"/?key={SECRET}", "messages": [SECRET], "gen_ai.usage.x": SECRET}
        with (
            pytest.raises(ValueError),
            tracer.start_as_current_span("inner", attributes=known | private) as span,
        ):
            span.set_attribute(attrs.SPAN_SEQ, 99)
            span.add_event(f"said {SECRET}", {"text": SECRET})
            span.add_link(span.get_span_context(), {"why": SECRET})
            raise ValueError(SECRET)


def by_name(spans):
    return {span.name: span for span in spans}


def test_a_runtime_sets_no_global_provider(store):
    with Runtime(store) as runtime:
        runtime.run_sync(main)
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@pytest.mark.parametrize("late", [False, True])
def test_the_applications_provider_gets_each_span_once(store, receiver, late):
    exporter = None if late else application_provider()
    with Runtime(store) as runtime:
        exporter = exporter or application_provider()
        with trace.get_tracer("app").start_as_current_span("request"):
            runtime.run_sync(main, run_id="job")
    stored = list(store.spans("job"))
    assert exported_ids(exporter)[:-1] == ids(stored)
    spans = by_name(exporter.get_finished_spans())
    for child, parent in [("outer", "step main"), ("invoke_workflow main", "request")]:
        assert spans[child].parent.span_id == spans[parent].context.span_id
    assert {span.resource["service.name"] for span in stored} == {"shop"}
    assert (receiver.bodies, store.counts().unsent) == ([], 0)


def test_an_explicit_endpoint_is_served_as_well(store):
    exporter = application_provider()
    with Receiver() as receiver, Runtime(store, endpoint=receiver.url) as runtime:
        runtime.run_sync(main, run_id="job")
    assert sorted(ids(receiver.spans)) == sorted(exported_ids(exporter))


def test_the_applications_sampler_decides(store):
    exporter = application_provider(sampler=sampling.ALWAYS_OFF)
    with Runtime(store) as runtime:
        runtime.run_sync(main, run_id="job")
    assert exported_ids(exporter) == []
    assert audit_run(rebuild_run(store.spans("job"))).verdict == "clean"


@pytest.mark.parametrize("recovered_by_command", [False, True])
@pytest.mark.slow
def test_the_provider_gets_what_a_killed_process_lost(store, recovered_by_command):
    program.run_until_killed(store.location)
    if recovered_by_command:
        command("runs", "--store", store.location)
    exporter = application_provider()
    program.run(store)
    assert sorted(exported_ids(exporter)) == sorted(ids(store.spans("job")))


def test_other_libraries_spans_are_stored_without_their_content(store):
    application_provider()
    with Runtime(store) as runtime, Runtime(":memory:"):
        runtime.run_sync(main, run_id="job")
    spans = list(store.spans("job"))
    assert SECRET.encode() not in msgspec.json.encode(spans)
    (inner,) = (span for span in spans if span.name == "inner")
    assert inner.attributes == {"http.request.method": "GET", "gen_ai.usage.input_tokens": 5}
    assert (inner.status, inner.scope, inner.parent_id) == (2, "library", spans[2].span_id)
    assert [event.attributes["exception.type"] for event in inner.events] == ["ValueError"]


def test_with_capture_on_their_text_passes_through_the_hook(store):
    def redact(key, text):
        if key == "url.full":
            raise KeyError(text)
        return text.replace(SECRET, "***")

    application_provider()
    with Runtime(store, capture_content=True, redact=redact) as runtime:
        runtime.run_sync(main, run_id="job")
    spans = list(store.spans("job"))
    assert SECRET.encode() not in msgspec.json.encode(spans)
    inner = by_name(spans)["inner"]
    assert (inner.attributes["messages"], inner.status_message) == ('["***"]', "ValueError: ***")
    assert not {"url.full", attrs.SPAN_SEQ} & set(inner.attributes)


def test_a_span_whose_foreign_parent_has_ended_still_belongs_to_the_run(store):
    @step
    def background() -> None:
        tracer = trace.get_tracer("library")
        with tracer.start_as_current_span("parent"):
            context = contextvars.copy_context()
        context.run(lambda: tracer.start_span("child").end())

    application_provider()
    with Runtime(store) as runtime:
        runtime.run_sync(background, run_id="job")
    assert "child" in by_name(store.spans("job"))


def test_configure_sends_every_span_once_and_no_content(store):
    unfinished = []

    @step
    def leaves_one_open() -> None:
        main()
        unfinished.append(trace.get_tracer("library").start_span("outlives"))

    with Receiver() as receiver:
        provider = configure(service_name="shop", endpoint=receiver.url)
        tracer = trace.get_tracer("app")
        with Runtime(store) as runtime, tracer.start_as_current_span("request") as request:
            request.set_attribute("url.full", SECRET)
            runtime.run_sync(leaves_one_open, run_id="job")
        unfinished[0].end()
        provider.shutdown()
    names = [span.name for span in store.spans("job")]
    assert "inner" in names
    assert sorted(span.name for span in receiver.spans) == sorted([*names, "request", "outlives"])
    assert {span.resource["service.name"] for span in receiver.spans} == {"shop"}
    assert SECRET.encode() not in b"".join(receiver.bodies)


def test_configure_never_replaces_a_provider():
    application_provider()
    with pytest.raises(UsageError, match="PROVIDER_ALREADY_SET"):
        configure()
