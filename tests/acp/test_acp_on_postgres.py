from concurrent.futures import ThreadPoolExecutor

import pytest

from noetic_otel.workflow import Registry, workflow
from tests.acp.test_acp import in_process, script
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.processes import wait_until


@pytest.mark.postgres
def test_a_document_whose_agent_asks_a_person(lab, postgres_url):  # noqa: F811
    lab.store = postgres_url
    lab.runtime().close()
    document = {"version": 1, "root": {"kind": "acp_agent", "id": "a", "agent": "puppet"}}
    flow = workflow(document, Registry(acp_agents=[in_process(default_permission="ask")]))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(lab.run, flow, script(["ask", "edit"]))
        [request] = wait_until(lambda: running.done() or lab.pending())
        lab.answer("approve", request)
        assert running.result() == "allow_once;"
    assert lab.findings() == []
