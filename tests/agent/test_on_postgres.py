"""On PostgreSQL the kernel's hooks run in threads, so the concurrent cases are run there too."""

import pytest

from tests.agent.harness import Harness
from tests.agent.test_steps import (  # noqa: F401
    test_the_conversation_replays_and_is_part_of_a_calls_identity,
)
from tests.agent.test_tools import (  # noqa: F401
    pay,
    ran,
    test_an_abort_closes_an_open_request,
    test_four_shared_calls_overlap_and_an_exclusive_one_runs_alone,
    test_later_calls_wait_behind_one_request,
)
from tests.agent.test_turns import (  # noqa: F401
    test_agents_nest_in_paths_and_in_each_other,
    test_an_abort_from_a_thread_ends_a_stream_or_a_wait,
    test_cancellation_from_above_and_the_next_attempt,
)
from tests.support.postgres import postgres, postgres_url  # noqa: F401

pytestmark = pytest.mark.postgres


@pytest.fixture
def harness(postgres_url):  # noqa: F811
    with Harness(postgres_url) as made:
        yield made
