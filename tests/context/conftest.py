from tests.agent.conftest import either_loop, harness  # noqa: F401
