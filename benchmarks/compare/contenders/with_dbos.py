"""DBOS, untraced. Its SQLite is put in WAL mode, which is faster than its default journal."""

import asyncio

from benchmarks.compare.trial import WARM_UP, check


def _configure(trial, **more):
    import sqlalchemy
    from dbos import DBOS

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
    def tune(connection, _):
        if not trial.url:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA synchronous = {trial.sync}")

    url = trial.url or f"sqlite:///{trial.database}"
    settings = {"system_database_url": url, "log_level": "ERROR", "enable_otlp": False}
    DBOS(config={"name": "bench", "application_version": "1", **settings, **more})
    return DBOS


def _chain(DBOS, trial):
    @DBOS.step()
    def work(number):
        return trial.work(number)

    def steps_in_turn(steps):
        number = 0
        for _ in range(steps):
            number = work(number)
        return number

    return steps_in_turn


def _async_work(DBOS, trial):
    @DBOS.step()
    async def work(number):
        return trial.work(number)

    return work


def _launch_chain(trial):
    DBOS = _configure(trial)
    main = DBOS.workflow()(_chain(DBOS, trial))
    DBOS.launch()
    return DBOS, main


def chain(trial):
    from dbos import SetWorkflowID

    DBOS, main = _launch_chain(trial)
    main(WARM_UP)
    with SetWorkflowID("timed"), trial.timed():
        check(main(trial.size), trial.size)
    check(len(DBOS.list_workflow_steps("timed")), trial.size)


def fan_out(trial):
    """Concurrent steps of one workflow, which cost far less than a queue or child workflows."""
    DBOS = _configure(trial)
    work = _async_work(DBOS, trial)

    @DBOS.workflow()
    async def fan(paths):
        return await asyncio.gather(*map(work, range(paths)))

    async def run():
        await fan(WARM_UP)
        with trial.timed():
            check(await fan(trial.size), list(range(1, trial.size + 1)))

    DBOS.launch()
    asyncio.run(run())


def resume(trial):
    """DBOS recovers as it launches. Only the workflow's own body is timed, which favours it."""
    from dbos import SetWorkflowID

    DBOS = _configure(trial)
    steps_in_turn = _chain(DBOS, trial)

    @DBOS.workflow()
    def main(steps):
        with trial.timed(executions=0):
            number = steps_in_turn(steps)
            trial.die_if_doomed(number)
        return number

    DBOS.launch()
    if trial.doomed:
        with SetWorkflowID("timed"):
            main(trial.size)
    check(DBOS.retrieve_workflow("timed").get_result(polling_interval_sec=0.5), trial.size)


def first_step(trial):
    with trial.timed(from_start=True):
        check(_launch_chain(trial)[1](1), 1)


def many_runs(trial):
    trial.in_threads(_launch_chain(trial)[1])


def many_async_runs(trial):
    DBOS = _configure(trial)
    work, share = _async_work(DBOS, trial), trial.size // trial.runs

    @DBOS.workflow()
    async def main(steps):
        number = 0
        for _ in range(steps):
            number = await work(number)
        return number

    async def run_all():
        await asyncio.gather(*(main(WARM_UP) for _ in range(trial.runs)))
        with trial.timed():
            found = await asyncio.gather(*(main(share) for _ in range(trial.runs)))
        check(found, [share] * trial.runs)

    DBOS.launch()
    asyncio.run(run_all())


def queued_runs(trial):
    from benchmarks.compare.workers import AT_ONCE, POLL_SECONDS, among_workers

    def start_worker(number, returning):
        DBOS = _configure(trial, executor_id=f"worker-{number}")
        steps_in_turn = _chain(DBOS, trial)

        @DBOS.workflow()
        def main(steps):
            number = steps_in_turn(steps)
            returning()
            return number

        DBOS.launch()
        queue = DBOS.register_queue(
            "runs", worker_concurrency=AT_ONCE, polling_interval_sec=POLL_SECONDS
        )
        return lambda steps: queue.enqueue(main, steps).get_result

    among_workers(trial, start_worker)
