"""The step that runs a document, and puts what it declares into the trace."""

from __future__ import annotations

import os
from typing import Any

from noetic_otel._agent.agent import one_input
from noetic_otel._conventions import workflow as names
from noetic_otel._conventions.span import MAX_STRING_BYTES, Attributes
from noetic_otel._core import AsyncStep, Call, Frame, Hooks, current_frame, publish
from noetic_otel._models.schema import to_json
from noetic_otel._runtime.targets import DOCUMENTS
from noetic_otel._steps.definition import Definition, settings_fingerprint
from noetic_otel._steps.signature import arguments_of
from noetic_otel._workflow.building import build
from noetic_otel._workflow.faults import DocumentError
from noetic_otel._workflow.graph import MAX_DEPTH, UNKNOWN_WORKFLOW, expand
from noetic_otel._workflow.passing import as_text
from noetic_otel._workflow.reading import Document, DocumentSource, read_document
from noetic_otel._workflow.registry import Registry
from noetic_otel._workflow.schema import VERSION
from noetic_otel.errors import UsageError

DEFAULT_DEPTH = 5


def workflow(
    document: DocumentSource,
    registry: Registry | None = None,
    *,
    id: str = "workflow",
    allow_code: bool = False,
    max_depth: int = DEFAULT_DEPTH,
) -> AsyncStep:
    """A step that runs a document on its input, and gives text.

    Every fault is raised here, before anything runs. Only a ``ref`` that is not registered yet
    has until the step is first called.

    Args:
        document: A mapping, JSON text, or the ``Path`` of a file.
        registry: What the document's names stand for.
        allow_code: Let ``run_code`` nodes run, with all the rights of this process.
        max_depth: How deep nodes may nest. A document of one node has depth 0.
    """
    read, known = read_document(document), checked_options(registry, max_depth)
    program: Program | None = None
    try:
        program = Program(read, known, allow_code, max_depth)
    except DocumentError as error:
        if any(fault.code != UNKNOWN_WORKFLOW for fault in error.faults):
            raise
    children = (program.root,) if program else ()
    definition = Definition(id, names.WORKFLOW, one_input(str, ""), children=children)
    if isinstance(document, os.PathLike):
        DOCUMENTS[definition] = os.path.abspath(document)

    async def run(input: Any = None) -> str:
        nonlocal program
        parent = current_frame(f"The workflow {id!r}")
        program = ready = program or Program(read, known, allow_code, max_depth)
        text = "" if input is None else as_text(input, id)
        call = Call(definition, arguments_of({"input": text}), hooks=ready)
        call.settings = ready.fingerprint
        result: str = await parent.dispatch(call, lambda _: ready.root(text))
        return result

    return publish(run, definition)


def checked_options(registry: object, max_depth: object) -> Registry:
    if type(max_depth) is not int or not 0 <= max_depth <= MAX_DEPTH:
        hint = f"Give a whole number from 0 to {MAX_DEPTH}."
        raise UsageError("INVALID_LIMIT", f"max_depth is {max_depth!r}.", hint)
    if not isinstance(registry, Registry | None):
        message = f"The registry is a {type(registry).__name__}."
        raise UsageError("INVALID_REGISTRY", message, "Give a Registry(tools=[...], model=...).")
    return registry or Registry()


class Program(Hooks):
    """A document with every name resolved."""

    def __init__(
        self, document: Document, registry: Registry, allow_code: bool, max_depth: int
    ) -> None:
        top = expand(document, registry.workflows, max_depth)
        self.root = build(top, registry, allow_code=allow_code)
        self.fingerprint = settings_fingerprint(None, (self.root,))
        self.nodes = nodes = list(top.walk())
        self._document = document
        edges = [{"from": n.id, "to": child.id} for n in nodes for child in n.children.values()]
        self._graph = {
            names.NODES: to_json([{"id": node.id, "kind": node.kind} for node in nodes]),
            names.EDGES: to_json(edges),
        }

    def on_start(self, frame: Frame) -> None:
        """With the step's first commit, so that a run killed at once still shows its plan."""
        texts, content = dict(self._graph), frame.span.content
        if content.capture and (kept := content.scrub(names.DOCUMENT, to_json(self._document))):
            texts[names.DOCUMENT] = kept
        flat: Attributes = {names.VERSION: VERSION, names.NODE_COUNT: len(self.nodes)}
        for name, text in texts.items():
            if len(data := text.encode()) <= MAX_STRING_BYTES:
                flat[name] = text
            else:
                frame.staging.add_chunks(frame.span, name, data)
        frame.span.record.attributes |= flat
        if frame.parent is (top := frame.top):
            top.span.record.attributes |= flat
            frame.staging.save_span(top.span)
