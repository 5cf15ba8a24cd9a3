"""Makes a step of a call that creates something at a provider, such as a file or a cache.

Made again, the thing would get another id, and so change every later request that names it.
Threads and tasks share this code: it is written as coroutines, which in a thread never suspend.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from noetic_otel._core import Call, Frame
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of

T = TypeVar("T")

UPLOAD = Definition("upload_file")
CREATE = Definition("create_resource")
GONE_AT_GOOGLE = (400, 403, 404)
"""It does not tell what has expired or is deleted from what is another's."""


async def create_once(
    parent: Frame,
    step: Definition,
    named: dict[str, Any],
    create: Callable[[], Awaitable[str]],
    is_there: Callable[[str], Awaitable[bool]],
    *,
    is_async: bool,
) -> str:
    """What ``create`` gave, in this attempt or, if the thing is still there, in an earlier one."""
    is_new = False

    async def body(_: Frame) -> str:
        nonlocal is_new
        is_new = True
        return await create()

    while True:
        call = Call(step, arguments_of(named))
        if is_async:
            made: str = await parent.dispatch(call, body)
        else:
            made = parent.dispatch_sync(call, lambda frame: in_thread(body(frame)))
        if is_new or await is_there(made):
            return made
        # An equal call would be given what the program made next, for another purpose.
        named = named | {"replaces": made}


async def result_of(outcome: Any) -> Any:
    """Of a method that a sync client and an async one both have."""
    return await outcome if inspect.isawaitable(outcome) else outcome


def in_thread(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("A sync client's call was suspended.")
