"""Telemetry from the stock SDK, as another framework would send it."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode


def make_spans(service, *calls):
    """One trace with a span for each ``(name, attributes)``. An ``error.type`` makes it fail."""
    memory = InMemorySpanExporter()
    provider = TracerProvider(
        resource=Resource.create({"service.name": service}), shutdown_on_exit=False
    )
    provider.add_span_processor(SimpleSpanProcessor(memory))
    tracer = provider.get_tracer("another-framework")
    with tracer.start_as_current_span("request"):
        for name, attributes in calls:
            with tracer.start_as_current_span(name, attributes=attributes) as span:
                if "error.type" in attributes:
                    span.set_status(StatusCode.ERROR)
    return memory.get_finished_spans()


def chat(model, input_tokens=None, output_tokens=None, more=()):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
        **dict(more),
    }
    return f"chat {model}", {key: value for key, value in attributes.items() if value is not None}


def tool(name, more=()):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return f"execute_tool {name}", attributes | dict(more)


def send(stack, spans):
    exporter = OTLPSpanExporter(f"{stack.url('OTLP_HTTP')}/v1/traces", timeout=60)
    assert exporter.export(spans) == SpanExportResult.SUCCESS
    exporter.shutdown()
