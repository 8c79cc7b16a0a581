"""Which threads stand in the way of a proof, on real threads."""

import concurrent.futures
import logging.handlers
import multiprocessing.pool
import queue
import sys
import threading

import pytest
import tqdm

from pytest_c10d.tracing import threads


@pytest.fixture
def roles():
    """Of the threads started since, once `expected` or after a generous while."""
    # Not their ids: an earlier test's thread may still be ending, and its id is then reused.
    before = set(threading.enumerate())

    def settled(expected):
        for _ in range(2000):
            frames = sys._current_frames()
            started = {thread.ident for thread in set(threading.enumerate()) - before}
            found = {threads.role_of(frames[ident]) for ident in frames.keys() & started}
            if found == expected:
                break
            threading.Event().wait(0.005)
        return found

    return settled


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def test_an_executor_is_idle_only_with_no_work(roles, gate):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(gate.wait, 60)
        assert roles({"busy"}) == {"busy"}
        gate.set()
        assert roles({"idle"}) == {"idle"}


def test_a_pool_is_idle_only_with_no_work(roles, gate):
    with multiprocessing.pool.ThreadPool(1) as pool:
        assert roles({"idle"}) == {"idle"}
        pool.apply_async(gate.wait, [60])
        assert roles({"idle", "busy"}) == {"idle", "busy"}


def test_a_listener_is_busy_in_the_users_handler(roles, gate):
    class Handler(logging.Handler):
        def emit(self, record):
            gate.wait(60)

    listener = logging.handlers.QueueListener(queue.Queue(), Handler())
    listener.start()
    assert roles({"idle"}) == {"idle"}
    listener.queue.put(logging.makeLogRecord({}))
    assert roles({"busy"}) == {"busy"}
    gate.set()
    listener.stop()


def test_a_thread_that_is_inside_a_progress_bar_is_busy(roles, gate, monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
    thread = threading.Thread(target=lambda: list(tqdm.tqdm(iter(gate.wait, True))))
    thread.start()
    assert roles({"busy"}) == {"busy"}
    gate.set()
    thread.join()
