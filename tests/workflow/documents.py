"""Short ways to write nodes, and a registry whose tools say what ran."""

from typing import Any

from noetic_otel.agent import tool
from noetic_otel.models import ScriptedModel
from noetic_otel.workflow import Registry


def doc(root):
    return {"version": 1, "root": root}


def node(kind, id, **fields):
    return {"kind": kind, "id": id, **fields}


def say(id, text=None):
    """Gives its instructions, and then its input in brackets."""
    return node("call_model", id, instructions=text or id)


def use(id, name, **args):
    return node("invoke_tool", id, tool_name=name, args=args)


def seq(id, *steps):
    return node("sequence", id, steps=list(steps))


def registry_of(lab, **more):
    def answer(request):
        lab.note(request.system_prompt)
        return f"{request.system_prompt}({request.messages[-1].text})"

    @tool(idempotent=True)
    def echo(value: Any = None):
        lab.note(value)
        return value

    @tool(idempotent=True)
    def boom():
        raise ValueError("boom")

    @tool(idempotent=True)
    def die():
        lab.die()
        return "survived"

    @tool
    def charge(amount: int):
        lab.note(f"charged {amount}")
        return {"charged": amount}

    @tool
    def refund(amount: int):
        lab.note(f"refunded {amount}")
        return {"refunded": amount}

    tools = [echo, boom, die, charge, refund]
    return Registry(**{"model": ScriptedModel(answer), "tools": tools, **more})


EVERY_KIND = doc(
    seq(
        "all",
        node("call_model", "m", instructions="i", tools=["echo"], params={"max_tokens": 9}),
        use("t", "echo", value=1),
        node("run_code", "c", execute="print(1)", retry={"max_attempts": 2}),
        node(
            "loop",
            "l",
            body=say("b"),
            until={
                "kind": "any",
                "predicates": [{"kind": "max_steps", "count": 2}, {"kind": "decide", "text": "?"}],
            },
        ),
        node("conditional", "if", routes=[{"match": "x", "target": say("x")}], default=say("y")),
        node("parallel", "p", mode="all", paths=[say("p1")], merge="concat", concurrency=2),
        node("parallel", "e", mode="settle", each=say("e1"), over="items"),
        node("spawn", "s", child=say("s1"), timeout=5, layers=[]),
        node("with_context", "w", child=say("w1"), layers=[]),
        node("schedule", "tick", step=say("tock"), interval=1, on_error="fail"),
        node("subflow", "sub", document=doc(say("m")), input="x"),
        node("subflow", "named", ref="inner"),
        node("decide", "d", questions={"q": {"kind": "score", "text": "?", "levels": ["a", "b"]}}),
        node(
            "route_switch",
            "r",
            question={"kind": "choice", "text": "?", "options": ["a"]},
            cases={"a": say("ra")},
            uncertain=say("ru"),
        ),
        node("acp_agent", "acp", agent="coder", keep_alive="run", reuse="k"),
    )
)
