"""Spans as other frameworks write them."""

from noetic_otel.conventions.span import Span
from noetic_otel.sources import write_spans

TRACE = "ab" * 16
START = 1_800_000_000 * 10**9


def span(number, parent=None, name="work", attributes=None, *, trace=TRACE, **fields):
    parent_id = None if parent is None else f"{parent:016x}"
    start = START + number * 10**6
    return Span(
        trace, f"{number:016x}", parent_id, name, start, start + 10**6, attributes or {}, **fields
    )


def chat(number, parent, tokens_in, tokens_out, attributes=None, **fields):
    usage = {
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.input_tokens": tokens_in,
        "gen_ai.usage.output_tokens": tokens_out,
    }
    return span(number, parent, "chat m", usage | (attributes or {}), **fields)


def write_trace(path, spans):
    with open(path, "wb") as file:
        write_spans(spans, file)
    return path
