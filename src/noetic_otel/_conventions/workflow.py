"""The spans and attributes of workflow documents."""

from noetic_otel._conventions.registry import attribute, span

WORKFLOW = span("workflow", "id", "A call of the step that runs a workflow document.")
SEQUENCE = span(
    "sequence", "id", "A document's `sequence` node, which runs its steps one after another."
)
SUBFLOW = span(
    "subflow", "id", "A document's `subflow` node, which runs another document inside it."
)
WRITE_WORKFLOW = span(
    "write_workflow", "id", "A call of a `write_workflow` step, in which a model writes a document."
)

_ON = "the step that runs a document, and its attempt if that step is the root"
_LONG = "If it is over 2,048 bytes, it is written in chunks and only on the step."
VERSION = attribute("noetic.workflow.version", "int", _ON, "The document's schema version.")
NODE_COUNT = attribute(
    "noetic.workflow.node_count",
    "int",
    _ON,
    "How many nodes the document declares, whether or not they ran.",
)
NODES = attribute(
    "noetic.workflow.nodes", "json", _ON, f"A list with `{{id, kind}}` for each node. {_LONG}"
)
EDGES = attribute(
    "noetic.workflow.edges",
    "json",
    _ON,
    f"A list with `{{from, to}}` for each parent and child. {_LONG}",
)
DOCUMENT = attribute(
    "noetic.workflow.document", "json", _ON, f"The whole document. This is content. {_LONG}"
)
REVISIONS = attribute(
    "noetic.workflow.revisions",
    "int",
    "`write_workflow`",
    "How many times the model was shown its document's faults and asked to mend them.",
)
