"""Small layers and models that the tests share."""

from noetic_otel import step
from noetic_otel.agent import call_model
from noetic_otel.agent.context import Layer, with_context
from noetic_otel.models import Reply, ScriptedModel


def agreeable(**reply):
    return ScriptedModel(lambda _: Reply("ok", **reply))


def calling(*calls):
    return ScriptedModel([*(Reply(calls=[call]) for call in calls), "done"])


def saying(id, *texts, **options):
    """A layer that gives the next text at each recall, and then the last."""
    left = list(texts)

    async def recall(_):
        return left.pop(0) if len(left) > 1 else left[0]

    return Layer(id, recall=recall, **options)


def counter(id, scope="execution", **options):
    """Counts the replies that it has heard."""

    async def store(context, _):
        context.state = (context.state or 0) + 1

    async def recall(context):
        return f"{id}={context.state or 0}"

    return Layer(id, scope=scope, store=store, recall=recall, **options)


def conversation(model, layers, turns=1, instructions=None, **options):
    ask = call_model("ask", model, instructions=instructions)

    @step
    async def talk(_=None):
        return [await ask(f"question {n}") for n in range(turns)]

    return with_context("layered", talk, layers, **options)


def texts(request):
    return [message.text for message in request.messages]


def shown(model, index=-1):
    return "\n".join(texts(model.requests[index]))


def on_chats(harness, name, **which):
    spans = harness.spans("chat", **which)
    return [span.attributes.get(f"noetic.context.{name}") for span in spans]
