"""Many calls at once: one event loop, and a time limit that counts only a call's own time."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from playing import Stage, call, replies

from upweight.runtime import event_loop, user_calls
from upweight.runtime.user_calls import CallThread, call_all

LIMIT, STEP, MANY = 0.5, 0.02, 50
"""Each call takes a step, so that all in a row take twice the limit."""


def late(tool, count=MANY, limit=LIMIT):
    """The numbers of the calls that timed out. The others must have returned their own."""
    results = call_all([(CallThread(), partial(tool, number)) for number in range(count)], limit)
    assert all(one.timed_out or one.value == number for number, one in enumerate(results))
    return [number for number, one in enumerate(results) if one.timed_out]


def spin():
    while True:
        time.sleep(0.01)


def test_the_first_calls_already_share_one_loop(monkeypatch):
    def slowly(make=asyncio.new_event_loop):
        time.sleep(0.05)
        return make()

    async def where() -> int:
        return id(asyncio.get_running_loop())

    event_loop._started.cache_clear()
    monkeypatch.setattr(asyncio, "new_event_loop", slowly)
    episodes = Stage(tools=where).run(call("where"), "ok", samples=16)
    assert {replies(one)[0] for one in episodes} == {str(id(event_loop.event_loop()))}


def behind_async(guard, hangs):
    async def tool(number):
        async with guard:
            await asyncio.sleep(1000 if number in hangs else STEP)
        return number

    return tool


def behind_sync(guard, hangs):
    def tool(number):
        with guard:
            spin() if number in hangs else time.sleep(STEP)
        return number

    return tool


def blocking(_, hangs):
    async def tool(number):
        await asyncio.sleep(0)
        spin() if number in hangs else time.sleep(STEP)
        await asyncio.sleep(0)
        return number

    return tool


@pytest.mark.parametrize(
    ("behind", "guard"),
    [
        (behind_async, asyncio.Semaphore),
        (behind_sync, threading.Semaphore),
        (behind_sync, threading.Lock),
        (blocking, object),
    ],
)
def test_only_the_call_that_hangs_times_out_and_not_those_behind_it(behind, guard):
    loop = event_loop.event_loop()
    assert late(behind(guard(), hangs={3})) == [3]
    assert event_loop.event_loop() is loop


def test_a_queue_that_cannot_be_seen_is_waited_for_while_it_moves():
    with ThreadPoolExecutor(1) as server:

        async def tool(number):
            await asyncio.wrap_future(server.submit(time.sleep, STEP))
            await asyncio.sleep(1000 * (number == 3))
            return number

        assert late(tool) == [3]


def test_threads_that_compute_are_not_charged_for_each_other():
    together = threading.Barrier(12)

    def tool(number):
        together.wait()
        while time.thread_time() < 0.1:
            pass
        return number

    assert late(tool, count=12) == []


def test_nor_are_subprocesses_that_share_the_cores(monkeypatch):
    monkeypatch.setattr(user_calls, "subprocesses_per_core", lambda: 8.0)
    assert late(lambda number: time.sleep(2 * LIMIT) or number, count=8) == []


def test_calls_that_wait_for_ever_end():
    assert late(behind_async(asyncio.Semaphore(0), ()), count=3, limit=0.1) == [0, 1, 2]


def test_a_long_queue_of_calls_that_all_hang_is_given_up():
    begun, guard = [], asyncio.Semaphore()

    async def tool(number):
        async with guard:
            begun.append(number)
            await asyncio.sleep(1000)

    assert len(late(tool, count=200, limit=0.05)) == 200 and len(begun) < 200


def test_a_loop_that_is_blocked_in_c_is_replaced_for_the_calls_that_have_not_begun(monkeypatch):
    monkeypatch.setattr(event_loop, "_PATIENTLY", 0.1)
    blocked, released = threading.Event(), threading.Event()

    async def answer(number):
        if not number:
            blocked.set()
            released.wait(60)
        return number

    def tool(number):
        blocked.wait(60 * number)
        return answer(number)

    assert late(tool, count=3) == [0]
    released.set()


def test_an_exit_in_a_task_of_the_tools_own_leaves_the_loop_running():
    async def leave():
        sys.exit(1)

    async def tool():
        await asyncio.gather(leave())

    [result] = call_all([(CallThread(), tool)], 60)
    assert result.error == "SystemExit: 1"
