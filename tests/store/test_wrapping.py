"""PrefixStore, and what C++ asks of a store that is written in Python."""

from datetime import timedelta

import pytest
import torch.distributed as dist


class RecordingStore(dist.Store):
    """Has only the basic methods."""

    def __init__(self):
        super().__init__()
        self.values = {}
        self.calls = []

    def set(self, key, value):
        self.calls.append(("set", key, value))
        self.values[key] = value

    def get(self, key):
        self.calls.append(("get", key))
        return self.values[key]

    def wait(self, keys, timeout=None):
        self.calls.append(("wait", keys, timeout))

    def compare_set(self, key, expected, desired):
        if self.values.get(key, b"") == expected:
            self.values[key] = desired
        return self.values.get(key, expected)


class ExtendedStore(RecordingStore):
    def has_extended_api(self):
        return True

    def append(self, key, value):
        self.calls.append(("append", key, value))

    def multi_set(self, keys, values):
        self.calls.append(("multi_set", keys, values))

    def multi_get(self, keys):
        return [key.encode() for key in keys]


def test_prefix_store_gives_what_it_wraps(tmp_path):
    innermost = dist.FileStore(str(tmp_path / "store"))
    inner = dist.PrefixStore("inner", innermost)
    outer = dist.PrefixStore("outer", inner)
    assert outer.underlying_store is inner
    assert outer._underlying_non_prefix_store is innermost
    outer.set("key", "value")
    assert innermost.check(["inner/outer/key"])


def test_prefixes_keep_keys_apart(tmp_path):
    shared = dist.FileStore(str(tmp_path / "store"))
    short, long = dist.PrefixStore("1", shared), dist.PrefixStore("11", shared)
    short.set("1key", "short")
    long.set("key", "long")
    assert (short.get("1key"), long.get("key")) == (b"short", b"long")
    assert not short.check(["key"])


@pytest.mark.xfail(
    reason="PrefixStore.list_keys matches the prefix without its slash", raises=AssertionError
)
def test_prefix_store_lists_only_its_own_keys(tmp_path):
    shared = dist.FileStore(str(tmp_path / "store"))
    short, long = dist.PrefixStore("1", shared), dist.PrefixStore("11", shared)
    short.set("mine", "")
    long.set("theirs", "")
    assert short.list_keys() == ["mine"]


def test_prefix_store_refuses_none():
    with pytest.raises(ValueError, match="None"):
        dist.PrefixStore("prefix", None)


def test_python_store_gets_prefixed_keys_and_bytes():
    store = RecordingStore()
    wrapped = dist.PrefixStore("prefix", store)
    wrapped.set("key", "text")
    assert wrapped.get("key") == b"text"
    wrapped.wait(["key"], timedelta(seconds=3))
    assert store.calls == [
        ("set", "prefix/key", b"text"),
        ("get", "prefix/key"),
        ("wait", ["prefix/key"], timedelta(seconds=3)),
    ]


def test_python_stores_error_reaches_the_caller():
    store = RecordingStore()
    with pytest.raises(KeyError, match="prefix/missing"):
        dist.PrefixStore("prefix", store).get("missing")


def test_extended_calls_fall_back_to_basic_ones():
    store = RecordingStore()
    wrapped = dist.PrefixStore("prefix", store)
    assert not wrapped.has_extended_api()
    wrapped.multi_set(["a", "b"], ["1", "2"])
    wrapped.append("a", "3")
    assert wrapped.multi_get(["b", "a"]) == [b"2", b"13"]
    assert store.values == {"prefix/a": b"13", "prefix/b": b"2"}


def test_extended_calls_reach_a_store_that_has_them():
    store = ExtendedStore()
    wrapped = dist.PrefixStore("prefix", store)
    assert wrapped.has_extended_api()
    wrapped.append("a", "1")
    wrapped.multi_set(["b"], ["2"])
    assert wrapped.multi_get(["c", "d"]) == [b"prefix/c", b"prefix/d"]
    assert store.calls == [("append", "prefix/a", b"1"), ("multi_set", ["prefix/b"], [b"2"])]


def test_calls_without_a_fallback_raise():
    store = RecordingStore()
    wrapped = dist.PrefixStore("prefix", store)
    with pytest.raises(NotImplementedError):
        wrapped.queue_push("queue", "1")
    with pytest.raises(RuntimeError, match="add"):
        wrapped.add("counter", 1)
