"""LangGraph, untraced, through both of its APIs.

``durability="sync"`` stores each checkpoint before the next step starts. Its synchronous saver is
used throughout, since the async one adds a thread hop to every statement.
"""

import operator
import os
import sqlite3
import time
from typing import Annotated, TypedDict

from benchmarks.compare.trial import WARM_UP, check


class Count(TypedDict):
    number: int
    steps: int


class Fan(TypedDict):
    paths: int
    found: Annotated[list[int], operator.add]


def _saver(trial):
    from langgraph.checkpoint.sqlite import SqliteSaver

    connection = sqlite3.connect(trial.database, check_same_thread=False)
    saver = SqliteSaver(connection)
    saver.setup()
    connection.execute(f"PRAGMA synchronous = {trial.sync}")
    return saver


def _invoke(program, input, thread):
    config = {"configurable": {"thread_id": thread}, "recursion_limit": 10**9}
    return program.invoke(input, config, durability="sync")


def _task_chain(trial):
    from langgraph.func import entrypoint, task

    @task
    def work(number):
        return trial.work(number)

    @entrypoint(checkpointer=_saver(trial))
    def main(steps):
        number = 0
        for _ in range(steps):
            number = work(number).result()
        if trial.doomed:
            # A task's result is stored in the background, and a kill now could lose the last few.
            time.sleep(0.2)
        trial.die_if_doomed(number)
        return number

    return lambda steps, thread: _invoke(main, steps, thread)


def _graph_chain(trial):
    from langgraph.graph import START, StateGraph

    def finish(state):
        trial.die_if_doomed(state["number"])

    graph = StateGraph(Count)
    graph.add_node("work", lambda state: {"number": trial.work(state["number"])})
    graph.add_node("finish", finish)
    graph.add_edge(START, "work")
    graph.add_conditional_edges("work", lambda s: "work" if s["number"] < s["steps"] else "finish")
    program = graph.compile(checkpointer=_saver(trial))

    def run(steps, thread):
        return _invoke(program, steps and {"number": 0, "steps": steps}, thread)["number"]

    return run


def _time(trial, run, expected):
    run(WARM_UP, "warm-up")
    with trial.timed():
        found = run(trial.size, "timed")
    check(found, expected)


def task_chain(trial):
    _time(trial, _task_chain(trial), trial.size)


def graph_chain(trial):
    _time(trial, _graph_chain(trial), trial.size)


def task_fan_out(trial):
    from langgraph.func import entrypoint, task

    @task
    def work(number):
        return trial.work(number)

    @entrypoint(checkpointer=_saver(trial))
    def fan(paths):
        return [future.result() for future in [work(number) for number in range(paths)]]

    _time(trial, lambda paths, thread: _invoke(fan, paths, thread), list(range(1, trial.size + 1)))


def graph_fan_out(trial):
    from langgraph.graph import START, StateGraph
    from langgraph.types import Send

    graph = StateGraph(Fan)
    graph.add_node("work", lambda number: {"found": [trial.work(number)]})
    graph.add_conditional_edges(START, lambda s: [Send("work", n) for n in range(s["paths"])])
    program = graph.compile(checkpointer=_saver(trial))

    def run(paths, thread):
        return _invoke(program, {"paths": paths}, thread)["found"]

    _time(trial, run, list(range(1, trial.size + 1)))


def _resume(trial, run):
    run(WARM_UP, f"warm-up-{os.getpid()}")
    with trial.timed(executions=0):
        check(run(trial.size if trial.doomed else None, "timed"), trial.size)


def task_resume(trial):
    _resume(trial, _task_chain(trial))


def graph_resume(trial):
    _resume(trial, _graph_chain(trial))


def first_step(trial):
    with trial.timed(from_start=True):
        check(_graph_chain(trial)(1, f"run-{os.getpid()}"), 1)
