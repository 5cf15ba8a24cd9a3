"""Every step that a user makes says where, in the standard `code.*` attributes."""

import linecache

from noetic_otel import conditional, loop, parallel, spawn, step, until
from noetic_otel.agent import Agent
from noetic_otel.models import ScriptedModel
from tests.support.lab import die


@step
def leaf(value):
    return value


looped = loop("looped", leaf, until=until.max_steps(1))


def test_an_agent_and_each_combinator_name_the_line_that_built_them(lab):
    clerk = Agent("clerk", ScriptedModel(["Hello."]))
    fan = parallel("fan", [leaf])
    choice = conditional("choice", lambda value: leaf, branches=[leaf])
    child = spawn("child", leaf)

    @step
    async def main():
        for each in (clerk, fan, choice, child, looped):
            await each("Hi.")
        die(lab.doomed)

    lab.kill(main)
    lab.run(main)
    here = f"{__name__}.test_an_agent_and_each_combinator_name_the_line_that_built_them"
    for name in ("clerk", "fan", "choice", "child", "looped"):
        ran, replayed = (
            span.attributes
            for span in lab.spans()
            if span.attributes.get("noetic.step.path") == f"/main#0/{name}#0"
        )
        for found in (ran, replayed):
            line = linecache.getline(found["code.file.path"], found["code.line.number"])
            assert line.strip().startswith(f"{name} = ")
            assert found["code.function.name"] == (__name__ if name == "looped" else here)
    assert not any("code.file.path" in span.attributes for span in lab.spans("chat"))
