"""Runs a shop through kills, an edit and its pauses, and judges it by what the bank wrote down."""

import importlib
import itertools
import os
import random
import select
import signal
import sys
import time
import traceback
import types
import warnings
from collections import Counter, defaultdict
from unittest import mock

import anyio

from noetic_otel import Retry, RunPaused, Runtime
from tests.shop.bank import Bank, Books, deed_of, read
from tests.shop.writer import write_shop

MOST_LIVES = 60
HUNG_SECONDS = 100
ABOUT_ITSELF = ("interrupted", "failed", "repeated")
"""The causes of questions about one call whose outcome is unknown."""


class Trial:
    def __init__(self, seed, folder, *, large=True):
        self.shop = write_shop(seed, large=large)
        self.faults = []
        self.counts = Counter(programs=1, steady_programs=int(self.shop.steady))
        self._rng = random.Random(f"trial {seed}")
        self._folder = folder
        self._world, self._result = folder / "world.jsonl", folder / "result.txt"
        self._waved_through = ""
        """The questions to which the operator said to go ahead."""
        self._settled = set()
        folder.mkdir()
        self._world.touch()

    def run(self):
        shop, rng, sources = self.shop, self._rng, []
        kills, edit_at = rng.choice([0, 1, 1, 2, 2, 3, 4]), rng.choice([1, 1, 2])
        for life in range(MOST_LIVES):
            source = shop.edited if shop.edited and life >= edit_at else shop.source
            sources.append(source)
            (self._folder / "shop.py").write_text(source)
            fuse = None
            if self.counts["kills"] < kills and rng.random() < 0.85:
                delay = rng.choice([0, rng.uniform(0, 0.003), rng.uniform(0, 0.02)])
                fuse = rng.randrange(shop.moments), delay
            began = time.monotonic()
            ending = self.live(life, fuse)
            self._log(f"life {life}: {ending} after {time.monotonic() - began:.1f} s")
            if ending == "completed":
                # A run that had completed before the edit gives its stored result.
                last = max(event["life"] for event in read(self._world) if event["is"] == "began")
                self.judge(sources[last])
                break
            if ending == "killed":
                self.counts["kills"] += 1
            elif ending == "paused":
                self._answer_all()
            elif ending != "outage":
                self.faults.append(f"{ending}: see log.txt")
                break
        else:
            self.faults.append("never ends: see log.txt")
        return self

    def _log(self, line):
        with (self._folder / "log.txt").open("a") as file:
            print(line, file=file)

    def live(self, life, fuse):
        """One process. Its fuse names a moment, and how long after it the kill comes."""
        reader, writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Other tests leave idle threads.
            child = os.fork()
        if child == 0:
            moments = itertools.count()

            def moment():
                if fuse is not None and next(moments) == fuse[0]:
                    os.write(writer, b"!") if fuse[1] else os.kill(os.getpid(), signal.SIGKILL)

            status = 1
            try:
                status = self._attempt(Bank(self._world, life, self.shop.troubles, moment))
            except BaseException:
                self._log(traceback.format_exc())
            finally:
                os._exit(status)
        os.close(writer)
        hung = not select.select([reader], [], [], HUNG_SECONDS)[0]
        if hung or os.read(reader, 1):
            time.sleep(0 if hung else fuse[1])
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.close(reader)
        endings = {0: "completed", 2: "paused", 3: "outage", -signal.SIGKILL: "killed"}
        return "hung" if hung else endings.get(code, "raised")

    def _attempt(self, bank):
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(self._folder))
        sys.modules["bank"] = _module("bank", bank)
        main, status = importlib.import_module("shop").main, 0
        with Runtime(self._folder / "store.db") as runtime:
            try:
                if self.shop.backend is None:
                    result = runtime.run_sync(main, run_id="r")
                else:
                    backend = self.shop.backend
                    result = anyio.run(lambda: runtime.run(main, run_id="r"), backend=backend)
                self._result.write_text(repr(result))
            except* RunPaused:
                status = 2
            except* ConnectionError:
                status = status or 3
        return status

    def _answer_all(self):
        events = read(self._world)
        with Runtime(self._folder / "store.db") as runtime:
            for request in runtime.pending():
                verdict, answer = self._consider(request, events)
                self._log(f"  {verdict} {answer} {request.arguments} {request.question[:600]}")
                runtime.resolve(request.id, **answer)
                self.counts["pauses"] += 1
                self.counts[f"{verdict}: {request.cause}"] += 1
                self.counts["needless_pauses"] += verdict == "needless"
                if self.shop.steady and verdict != "cut short":
                    self.faults.append(f"a steady program paused: {request.cause}")

    def _consider(self, request, events):
        """What an operator who reads the bank's file answers, and whether the pause was needed."""
        done = [event for event in events if event["is"] == "done"]
        seen = {event["receipt"] for event in events if event["is"] == "seen"}
        deed = deed_of(request.step_id.partition("_")[0]), request.arguments.get("order")
        made = [event for event in done if _deed(event) == deed]
        if request.cause in ABOUT_ITSELF and request.idempotency_key:
            about = [event for event in events if event.get("key") == request.idempotency_key]
            own = [event["receipt"] for event in about if event["is"] == "done"]
            declined = bool(about) and about[-1]["is"] == "declined"
            # A kill can come between a marker and the call, which leaves the bank nothing to show.
            doubt = request.idempotency_key, len(about), self.counts["kills"]
            unknown = doubt not in self._settled and (about or self.counts["kills"])
            self._settled.add(doubt)
            is_known = own[0] in seen if own else declined and request.cause != "interrupted"
            verdict = "cut short" if unknown and not is_known else "needless"
            if own:
                return verdict, {"result": own[0]}
            if request.cause == "failed" and (made or declined):
                return "saved a repeat" if made else verdict, {"abandon": True}
            # Its fallback's receipt would keep a steady program from coming to that fallback again.
            is_paid = made and not self.shop.steady
            return verdict, {"result": made[0]["receipt"]} if is_paid else {"rerun": True}
        if made:
            return "saved a repeat", {"result": made[0]["receipt"]}
        self._waved_through += request.question
        return "needless", {"rerun": True}

    def judge(self, source):
        events, result = read(self._world), self._result.read_text()
        deeds, by_key = defaultdict(list), defaultdict(set)
        for event in events:
            if event["is"] == "done":
                deeds[_deed(event)].append(event)
                by_key[event["key"]].add(_deed(event))
        self.counts["side_effects"] += sum(map(len, deeds.values()))
        self.faults += [f"one key for several: {each}" for each in by_key.values() if len(each) > 1]
        receipts = {}
        for deed, made in deeds.items():
            named = [event["receipt"] for event in made if event["receipt"] in result]
            receipts[deed] = named[0] if named else made[0]["receipt"]
            if any(event["key"] not in self._waved_through for event in made[:-1]):
                self.faults.append(f"made twice: {deed}")
            elif len(made) > 1:
                self.counts["repeats_after_a_question"] += 1
                self._log(f"repeated after a question: {deed}")
        expected = _without_runtime(source, self.shop.backend, books := Books(receipts))
        self.faults += [f"never made: {deed}" for deed in books.wanted - set(deeds)]
        if result != repr(expected):
            self.faults.append("wrong result: see log.txt")
            self._log(f"expected {expected!r}\nreturned {result}")


def try_shop(seed, folder):
    trial = Trial(seed, folder).run()
    return trial.faults, trial.counts


def _deed(event):
    return deed_of(event["service"]), event["order"]


def _module(name, source):
    module = types.ModuleType(name)
    vars(module).update({n: getattr(source, n) for n in dir(source) if not n.startswith("_")})
    return module


def _without_runtime(source, backend, books):
    """What the source returns as plain Python, where ``step`` does nothing."""
    run = types.SimpleNamespace(state={}, idempotency_key="")
    plain = types.SimpleNamespace(
        step=lambda function=None, **_: function or (lambda function: function),
        current_run=lambda: run,
        Retry=Retry,
    )
    shop = types.ModuleType("shop")
    with mock.patch.dict(sys.modules, bank=books, noetic_otel=plain, shop=shop):
        exec(source, vars(shop))
    shop.PATIENCE = 60
    with shop.POOL:
        return anyio.run(shop.main, backend=backend) if backend else shop.main()
