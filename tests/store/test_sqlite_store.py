"""A store in Python that has every feature and no known failure, so every test can be passed."""

import contextlib
import sqlite3
import threading
import time

import pytest
import torch.distributed as dist
from filelock import FileLock

from pytest_c10d.common import AbstractStoreTest


def as_bytes(value):
    return value.encode() if isinstance(value, str) else bytes(value)


class SqliteStore(dist.Store):
    """A key is a row, and a queue is several rows of one key."""

    def __init__(self, path):
        super().__init__()
        self._path = path
        # SQLite's own waiter backs off, starves among busy writers, and gives up.
        self._lock = FileLock(f"{path}.lock", thread_local=False, poll_interval=0.001)
        self._own_threads = threading.Lock()
        self._clones = []
        self._db = sqlite3.connect(path, timeout=20, isolation_level=None, check_same_thread=False)
        self._db.execute("PRAGMA synchronous = OFF")
        self._db.execute("PRAGMA journal_mode = MEMORY")
        with self._transaction():
            self._db.execute("CREATE TABLE IF NOT EXISTS items (key BLOB, value BLOB)")
            self._db.execute("CREATE INDEX IF NOT EXISTS by_key ON items (key)")

    def close(self):
        for clone in self._clones:
            clone.close()
        self._db.close()

    @contextlib.contextmanager
    def _transaction(self):
        with self._own_threads, self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _rows(self, key):
        query = "SELECT rowid, value FROM items WHERE key = ? ORDER BY rowid"
        return self._db.execute(query, [key.encode()]).fetchall()

    def _read(self, key):
        return next((value for _, value in self._rows(key)), None)

    def _insert(self, key, value):
        self._db.execute("INSERT INTO items VALUES (?, ?)", [key.encode(), as_bytes(value)])

    def _delete(self, key):
        return self._db.execute("DELETE FROM items WHERE key = ?", [key.encode()]).rowcount > 0

    def _write(self, key, value):
        self._delete(key)
        self._insert(key, value)

    def _poll(self, attempt, timeout=None):
        end = time.monotonic() + (timeout or self.timeout).total_seconds()
        while True:
            with self._transaction():
                if (found := attempt()) is not None:
                    return found
            if time.monotonic() > end:
                raise dist.DistStoreError(f"timed out after {timeout or self.timeout}")
            time.sleep(0.005)

    def _read_all(self, keys):
        values = [self._read(key) for key in keys]
        return None if None in values else values

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_set(self, keys, values):
        with self._transaction():
            for key, value in zip(keys, values, strict=True):
                self._write(key, value)

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        return self._poll(lambda: self._read_all(keys))

    def wait(self, keys, timeout=None):
        self._poll(lambda: self._read_all(keys), timeout)

    def check(self, keys):
        with self._transaction():
            return self._read_all(keys) is not None

    def add(self, key, amount):
        with self._transaction():
            total = int(self._read(key) or 0) + amount
            self._write(key, str(total))
            return total

    def append(self, key, value):
        with self._transaction():
            self._write(key, (self._read(key) or b"") + as_bytes(value))

    def compare_set(self, key, expected, desired):
        with self._transaction():
            held = self._read(key)
            if (held or b"") != as_bytes(expected):
                return as_bytes(expected) if held is None else held
            self._write(key, desired)
            return as_bytes(desired)

    def delete_key(self, key):
        with self._transaction():
            return self._delete(key)

    def list_keys(self):
        with self._transaction():
            return [key.decode() for (key,) in self._db.execute("SELECT DISTINCT key FROM items")]

    def num_keys(self):
        return len(self.list_keys())

    def queue_push(self, key, value):
        with self._transaction():
            self._insert(key, value)

    def queue_pop(self, key, block=True):
        def take():
            for row, value in self._rows(key):
                self._db.execute("DELETE FROM items WHERE rowid = ?", [row])
                return value
            if not block:
                raise dist.QueueEmptyError(f"{key} is empty")

        return self._poll(take)

    def queue_len(self, key):
        with self._transaction():
            return len(self._rows(key))

    def clone(self):
        clone = SqliteStore(self._path)
        clone.set_timeout(self.timeout)
        # C++ holds on to only its own half of a store that is written in Python.
        self._clones.append(clone)
        return clone

    # The names under which C++ looks for these two.
    deleteKey = delete_key
    getNumKeys = num_keys


class TestSqliteStore(AbstractStoreTest):
    @pytest.fixture
    def store(self, world):
        with contextlib.closing(SqliteStore(world.shared_dir / "store.db")) as store:
            yield store
