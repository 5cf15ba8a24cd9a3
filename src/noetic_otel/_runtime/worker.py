"""``Worker``: takes runs from a store, for as long as its process lives."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, cast

import anyio
from anyio.abc import TaskGroup
from opentelemetry import context

from noetic_otel._core.attempt import Attempt
from noetic_otel._core.wait_book import Service, Suspended
from noetic_otel._runtime import roots
from noetic_otel._runtime.cron import Calendar, Cron, split_schedules
from noetic_otel._runtime.driving import signals
from noetic_otel._runtime.driving.driver import drive
from noetic_otel._runtime.driving.recovery import recover_abandoned
from noetic_otel._runtime.driving.shutdown import wind_down
from noetic_otel._runtime.engine import Engine
from noetic_otel._runtime.failure_site import site_of
from noetic_otel._runtime.launch import launched
from noetic_otel._runtime.operating.control import call_of
from noetic_otel._runtime.operating.submission import require_timers
from noetic_otel._runtime.roster import Listing
from noetic_otel._runtime.runtime import Runtime
from noetic_otel._runtime.sleepers import Sleepers
from noetic_otel._runtime.targets import is_same_code, offered_steps
from noetic_otel._steps.checks import require_amount, require_count
from noetic_otel._steps.concurrency import Shield, Signal, current_task
from noetic_otel._steps.definition import Step, definition_of
from noetic_otel._steps.policy import Budget
from noetic_otel._store.records import Run
from noetic_otel._store.sql import SqlStore
from noetic_otel._telemetry.gauges import Gauges
from noetic_otel.errors import NoeticError, RunFailure, RunPaused, StoreError, UsageError

log = logging.getLogger("noetic_otel.worker")

_SWEEP_SECONDS = 15.0
_IN_OUR_OWN_WORDS = ("budget_exceeded", "interrupted", "lease_lost", "parked")
_REFUSED_SECONDS = 60.0
"""How long it leaves alone a run that its code cannot make. Another worker's may."""
_HEAD_START_SECONDS = 5.0
"""A run that was not submitted is queued for an instant, before its own caller takes it."""
_SUSPECT_CRASHES = 2
_CHILDREN_PER_PLACE = 8
"""Parents that wait hold no place, so their children's threads need a bound of their own."""


class Worker:
    """Runs what is submitted, and resumes runs that were answered, interrupted or killed.

    Args:
        runtime: Its store is the queue, and its settings apply to every run. It may serve other
            callers too: a worker that stops interrupts only the runs that it took.
        steps: The only steps that it will run as roots: a module's, or those listed. With an agent
            it also runs that agent's sessions' turns. It keeps the ``cron`` schedules among them.
        concurrency: The most runs at once. One that only waits does not count.
        limits: By root step or its id, the most runs at once over all the workers on the store.
        drain: Seconds that runs get to finish once it is told to stop.
        poll: Seconds between looks at the store while there is nothing to take.
        budget: Limits for each run.
    """

    def __init__(
        self,
        runtime: Runtime,
        steps: ModuleType | Iterable[Step | Cron],
        *,
        concurrency: int = 8,
        limits: Mapping[Any, int] | None = None,
        drain: float = 20.0,
        poll: float = 0.25,
        budget: Budget | None = None,
    ) -> None:
        require_count("concurrency", concurrency)
        require_amount("drain", drain)
        require_amount("poll", poll)
        self._engine = Engine.of(runtime)
        steps, schedules = split_schedules(steps)
        self._steps = offered_steps(steps)
        self._calendar = Calendar(self._engine, schedules)
        self._limits = _limits_by_id(self._engine, limits or {}, self._steps)
        self._sleepers, self._drain_ends = Sleepers(self._engine), cast(float | None, None)
        self._service = Service(
            self._steps, self._limits, self._sleepers.note, lambda: self._drain_ends,
            wakes=isinstance(self._engine.store, SqlStore),
        )  # fmt: skip
        self._makers = [make(self._engine, list(self._steps.values())) for make in roots.MAKERS]
        made = {id: name for maker in self._makers for id, name in maker.names.items()}
        self._names = sorted({*self._steps, *made.values()})
        self._limits |= {made[id]: most for id, most in self._limits.items() if id in made}
        self._listing = Listing(self._engine.store)
        self._concurrency, self._drain, self._budget = concurrency, drain, budget
        self._poll = max(poll, 0.001)
        self._active: dict[str, Run] = {}
        self._not_before: dict[str, float] = {}
        self._refused: set[str] = set()
        self._store_down = False
        self._sweep_at = 0.0
        self._stops = 0
        self._interrupting = False
        self._drained = threading.Event()
        self._hurry = threading.Event()
        self._over = threading.Event()
        self._wake: Signal | None = None

    def stop(self) -> None:
        """Take no more runs, and interrupt those that outlast ``drain``. This does not wait.

        A second call ends the drain, and a third the wait for side effects. Any thread or signal
        handler may call it.
        """
        self._stops += 1
        if self._stops == 1:
            self._drain_ends = time.monotonic() + self._drain
            threading.Thread(target=self._see_out, name="noetic-drain", daemon=True).start()
        else:
            (self._drained if self._stops == 2 else self._hurry).set()
        if self._wake is not None:
            self._wake.set_soon()

    def run_sync(self, *, until_idle: bool = False) -> None:
        """``run``, on an asyncio loop in a thread of its own. SIGTERM and Ctrl-C call ``stop``.

        So it returns within its bounds even if a step blocks that loop or never ends.
        """
        failures: list[BaseException] = []

        def serve() -> None:
            try:
                anyio.run(lambda: self.run(until_idle=until_idle))
            except BaseException as error:
                failures.append(error)
            finally:
                self._over.set()

        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(serve,), name="noetic-worker", daemon=True
        )
        with self._stopped_by_signals():
            thread.start()
            while not self._over.wait(0.1):
                pass
        thread.join(1)
        if failures:
            raise failures[0]

    async def run(self, *, until_idle: bool = False) -> None:
        """Work on this event loop until ``stop``, or with ``until_idle`` until nothing is left.

        Cancelling it interrupts its runs, which another worker then resumes.
        """
        engine, shield = self._engine, Shield()
        names = ", ".join(sorted(self._steps))
        log.info(
            "Taking runs from %s, %d at once: %s", engine.store.location, self._concurrency, names
        )
        gauges = await shield.in_thread(Gauges, engine.store, engine.settings.endpoint)
        # Each def root holds a thread for as long as it runs.
        threads = anyio.to_thread.current_default_thread_limiter()
        threads.total_tokens += self._concurrency
        # A run hangs under whoever submitted it, never under a span of the worker's.
        token = context.attach(context.Context())
        try:
            async with anyio.create_task_group() as group:
                try:
                    await self._take_runs(group, shield, until_idle)
                except BaseException:
                    self._interrupt()
                    raise
        except* StoreError as lasting:
            raise lasting.exceptions[0] from None
        finally:
            context.detach(token)
            threads.total_tokens -= self._concurrency
            self._drained.set()
            await shield.in_thread(self._listing.remove)
            await shield.in_thread(gauges.close)

    async def _take_runs(self, group: TaskGroup, shield: Shield, until_idle: bool) -> None:
        self._wake = wake = Signal()
        sleepers, sleepers.until_idle = self._sleepers, until_idle
        while not self._stops and not self._engine.closed:
            busy, run = len(self._active), None
            expects_more = sleepers.may_wake_soon
            if self._calendar.is_due:
                await shield.in_thread(self._start_slots)
            working = sum(not child.waits.open for child in sleepers.children())
            if busy < self._concurrency and working < self._concurrency * _CHILDREN_PER_PLACE:
                run = await shield.in_thread(self._claim)
            if run is not None:
                self._active[run.run_id] = run
                sleepers.forget(run.run_id)
                group.start_soon(self._work_on, run)
            shield.release()
            if run is None and until_idle and not (busy or expects_more or self._store_down):
                return
            with anyio.move_on_after(self._poll if run is None else 0):
                await wake.wait()
        # A child's parent may hold no place, but its work gets the drain all the same.
        while has_runs(self) and self._stops and not self._interrupting:
            await anyio.sleep(0.02)

    def _start_slots(self) -> None:
        try:
            self._calendar.start_due()
        except StoreError as error:
            log.debug("The cron schedules could not be kept: %s", error)

    def _claim(self) -> Run | None:
        store, now = self._engine.store, time.monotonic()
        claim = store.claim
        if self._limits:
            claim = functools.partial(cast(SqlStore, store).claim, limits=self._limits)
        if signals.is_interrupting(self._engine):
            return None
        for run_id, moment in list(self._not_before.items()):
            if moment <= now:
                del self._not_before[run_id]
        try:
            if now >= self._sweep_at:
                # Also for runs that this worker cannot make: their spans should not wait for that.
                self._sweep_at = now + _SWEEP_SECONDS
                recover_abandoned(store, self._engine.export.committed)
                self._listing.renew(self._names)
                self._engine.publishing.remove_expired()
                for maker in self._makers:
                    maker.sweep()
            while run := claim(self._names, [*list(self._active), *self._not_before]):
                delay = self._delay_for(run)
                if not delay:
                    break
                self._not_before[run.run_id] = now + delay
                store.unclaim(run.run_id)
        except StoreError as error:
            if error.code in ("STORE_CLOSED", "STORE_SCHEMA_MISMATCH") and not self._stops:
                raise
            if not self._store_down:
                log.warning("%s The worker keeps trying.", error.message)
            self._store_down = True
            return None
        if self._store_down:
            log.warning("The store answers again.")
        self._store_down = False
        return run

    def _delay_for(self, run: Run) -> float:
        if self._stops:
            return _REFUSED_SECONDS
        if not run.attempt and not run.submitted:
            return min(max(0.0, run.created_at + _HEAD_START_SECONDS - time.time()), 1.0)
        # A run that kills its process takes its neighbours with it. Kept apart, only it is parked.
        suspects = (other.crashes >= _SUSPECT_CRASHES for other in list(self._active.values()))
        return 1.0 if run.crashes >= _SUSPECT_CRASHES and any(suspects) else 0.0

    async def _work_on(self, run: Run) -> None:
        # No worker takes a cancelled run, so its own cancellation reaches this as an interrupt.
        with anyio.CancelScope(shield=True):
            self._engine.worked.add(run.run_id)
            try:
                await self._attempt(run)
            finally:
                self._engine.worked.discard(run.run_id)
                await Shield().in_thread(self._engine.store.unclaim, run.run_id)
                del self._active[run.run_id]
                assert self._wake is not None
                self._wake.set()

    async def _attempt(self, run: Run) -> None:
        engine, run_id = self._engine, run.run_id
        try:
            job = await self._job_for(run)
        except UsageError as error:
            await self._refuse(run_id, error)
            return
        try:
            if job is not None:
                await job(self._drive)
                log.info("Run %r completed.", run_id)
        except Suspended:
            log.info("Run %r waits, and has given up its place.", run_id)
        except RunPaused as pause:
            log.info("Run %r waits for an answer to %s.", run_id, ", ".join(pause.request_ids))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not isinstance(error, Exception) and _is_unwinding(engine):
                raise
            # A step that calls sys.exit leaves its run interrupted, and so for the taking again.
            delay = _REFUSED_SECONDS if isinstance(error, SystemExit) else 1.0
            if isinstance(error, StoreError):
                # So does a store that fails it, perhaps every time.
                delay = min(2.0 ** min(run.attempt, 6), _REFUSED_SECONDS)
            self._not_before[run_id] = time.monotonic() + delay
            site = f" ({site})" if (site := site_of(error)) else ""
            log.warning("Run %r did not complete: %s%s", run_id, _without_content(error), site)
            log.debug("The traceback of run %r:", run_id, exc_info=True)

    async def _drive(
        self, step: Step, args: tuple[Any, ...], run: Run, budget: Budget | None
    ) -> Any:
        budget = budget or self._budget
        return await drive(
            self._engine, step, args, run, budget,
            unwanted=lambda: self._interrupting, service=self._service,
        )  # fmt: skip

    async def _job_for(self, run: Run) -> roots.Job | None:
        if (step := self._steps.get(run.name)) is None:
            maker = next(maker for maker in self._makers if run.name in maker.names.values())
            return await Shield().in_thread(maker.prepare, run)
        if not is_same_code(run, definition_of(step)):
            raise UsageError(
                "UNKNOWN_STEP",
                f"It is a run of {run.target or run.module}, not of this worker's {run.name!r}.",
                "Give the two steps different ids.",
            )
        step, args, run = call_of(self._engine, run, step)
        shield = Shield(run.parent_run is not None)
        root = await shield.call(launched, self._engine.store, run, step)
        return lambda drive: drive(root, args, run, None)

    async def _refuse(self, run_id: str, error: UsageError) -> None:
        passing = isinstance(error, StoreError) and error.code != "STORE_CORRUPT"
        self._not_before[run_id] = time.monotonic() + (1.0 if passing else _REFUSED_SECONDS)
        await Shield().in_thread(self._listing.refuse, run_id, error)
        if run_id not in self._refused:
            self._refused.add(run_id)
            log.warning("Run %r is left for another process. %s", run_id, error)

    def _see_out(self) -> None:
        log.info("Stopping. Runs under way: %d; they get %g s.", len(self._active), self._drain)
        try:
            self._drained.wait(min(self._drain, threading.TIMEOUT_MAX))
            self._interrupt()
            if has_runs(self):
                wind_down([self._engine], self._hurry, among=self._is_own)
        finally:
            self._over.set()

    def _interrupt(self) -> None:
        self._interrupting = self._engine.interrupted = True
        # Once the worker has no run, the runtime may be at other work already.
        for attempt in self._engine.live_attempts() if has_runs(self) else ():
            if self._is_own(attempt):
                attempt.interrupt()

    def _is_own(self, attempt: Attempt) -> bool:
        """A detached child counts, unless some caller's run is still there to wait for it."""
        run, live = attempt.run, self._engine.live
        if run.run_id in self._active or run.parent_run is None:
            return run.run_id in self._active
        return (parent := live.get(run.parent_run)) is None or self._is_own(parent)

    @contextlib.contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        def on_signal(number: int, _: object) -> None:
            # Wrappers such as `timeout` send SIGTERM twice, so only Ctrl-C hastens a stop.
            if number == signal.SIGINT or not self._stops:
                self.stop()

        with contextlib.ExitStack() as restoring:
            for number in (signal.SIGTERM, signal.SIGINT):
                handler = signal.getsignal(number)
                ours = self._engine.settings.signals and signals.on_main_thread()
                if ours and signals.is_default(handler):
                    signal.signal(number, on_signal)
                    restoring.callback(signal.signal, number, handler)
            yield


def _limits_by_id(
    engine: Engine, limits: Mapping[Any, int], steps: Mapping[str, Step]
) -> dict[str, int]:
    found = {}
    for key, most in limits.items():
        require_timers(engine, "A limit on concurrent runs")
        step_id = key if isinstance(key, str) else definition_of(key, "UNKNOWN_STEP").id
        if step_id not in steps:
            raise UsageError(
                "UNKNOWN_STEP",
                f"A limit names {step_id!r}, which is none of the worker's steps.",
                f"They are: {', '.join(sorted(steps))}.",
            )
        require_count(f"The limit of {step_id!r}", most)
        found[step_id] = most
    return found


def has_runs(worker: Worker) -> bool:
    """A function, so that users do not see it among the worker's members."""
    return bool(worker._active or worker._sleepers.children())  # noqa: SLF001


def _without_content(error: BaseException) -> str:
    """What a step, a model or a person said is content, which a log may ship."""
    if isinstance(error, RunFailure) and error.kind not in _IN_OUR_OWN_WORDS:
        return error.kind + (f" in step {error.step_id!r}" if error.step_id else "")
    return str(error) if isinstance(error, NoeticError) else type(error).__qualname__


def _is_unwinding(engine: Engine) -> bool:
    """Whether an exit or a cancellation comes from outside, rather than from a step."""
    task = current_task()
    cancelled = isinstance(task, asyncio.Task) and task.cancelling() > 0
    return cancelled or (engine.interrupted and signals.on_main_thread())
