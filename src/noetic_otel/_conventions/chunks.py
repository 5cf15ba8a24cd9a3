"""Long values in checksummed chunks, and the values that let a run be restored from its trace.

A value named ``N`` is deflated, written in base64 and cut into ``N.chunk.0``, ``N.chunk.1``…, which
stand on ``overflow`` spans beside ``N.chunks`` and ``N.sha256``.
"""

from noetic_otel._conventions.registry import attribute

_ON = "overflow spans"
COUNT = attribute("{value}.chunks", "int", _ON, "How many chunks a long value was cut into.")
CHECKSUM = attribute("{value}.sha256", "string", _ON, "The SHA-256 of the whole value, in hex.")
CHUNK = attribute(
    "{value}.chunk.{n}",
    "string",
    _ON,
    "One piece of the value, which was first compressed with zlib and written in base64. `n`"
    " counts from 0.",
)

VALUES = "noetic.values"
"""The chunked value that ``capture_values`` writes with every commit."""
VALUES_COMMIT = attribute(
    f"{VALUES}.commit",
    "int",
    _ON,
    "With `capture_values`, the number of the attempt's commit that the chunks of"
    " `noetic.values` hold, from 0. The chunks are content, and belong to this span rather than"
    " to its parent.",
)
