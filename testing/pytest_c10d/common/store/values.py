"""Tests of a store's keys and values."""

import random
from functools import partial
from typing import Any

import torch.distributed as dist

from ..blocking import BackgroundCall
from . import features
from .base import StoreTests, check_usable, check_value

ODD_VALUES = (
    b"",
    b"\0",
    b"\0a\0",
    bytes(range(256)),
    b"\xff\xfe",
    b" a \r\n",
    b"007",
    b"1.0",
    b"None",
    "\xe9\u65e5".encode(),
)
_ODD_KEYS = (
    "key",
    "KEY",
    "key ",
    " key",
    "ke",
    "key/",
    "key/a",
    "key//a",
    "-key",
    "key\n",
    "key\0a",
    "k_y",
    "k%",
    "k*",
    "k'\"\\",
    "1",
    "01",
    "1.0",
    "\xe9",
    "e\u0301",
    "\u65e5",
    "\u672c",
    "k" * 4000 + "a",
    "k" * 4000 + "b",
)


class ValueTests(StoreTests):
    """Tests in which a single user writes to the store and reads from it."""

    def test_set_get(self, store: Any) -> None:
        """`get` returns the bytes that were last set, whatever they are, each time it is called."""
        for value in (*ODD_VALUES, *reversed(ODD_VALUES)):
            store.set("key", value)
            assert store.check(["key"]), f"the key holds {value!r}"
            assert [store.get("key"), store.get("key")] == [value, value]
        store.set("key", "\xe9 text")
        assert store.get("key") == "\xe9 text".encode()

    def test_large_values(self, store: Any) -> None:
        """A value stays whole when its length outgrows a byte, two bytes, a page or a buffer."""
        for length in (255, 256, 4097, 2**16 - 1, 2**16 + 1, 2**20 + 3, 3):
            value = random.Random(length).randbytes(length)
            store.set("key", value)
            check_value(f"a value of {length} bytes", store.get("key"), value)

    def test_huge_value(self, store: Any) -> None:
        """A value of over 8 MiB is kept or refused, and either way the store goes on working."""
        value = random.Random(0).randbytes(9 * 2**20)
        try:
            store.set("key", value)
        except Exception:
            assert not store.check(["key"]), "a refused value must not be stored"
        else:
            check_value("the value", store.get("key"), value)
        check_usable(store)

    def test_odd_keys(self, store: Any) -> None:
        """Keys that differ in any way are different keys."""
        for index, key in enumerate(_ODD_KEYS):
            assert not store.check([key]), f"{key[:20]!r} is there before it was set"
            store.set(key, str(index))
        for index, key in enumerate(_ODD_KEYS):
            check_value(f"key {key[:20]!r}", store.get(key), str(index).encode())

    def test_many_keys(self, store: Any) -> None:
        """Old keys keep their values while over a thousand keys are added."""
        keys = [f"key{index}" for index in range(1100)]
        for key in keys:
            store.set(key, key[::-1])
        assert store.check(keys)
        assert not store.check([*keys, "missing"])
        for key in keys:
            check_value(key, store.get(key), key[::-1].encode())

    def test_check(self, store: Any) -> None:
        """`check` tells at once whether all the keys exist, and creates no key."""
        store.set("a", "1")
        store.add("b", 0)
        for keys in ([], ["a"], ["b", "a"], ["a", "a"], ["c"], ["a", "c"], ["c", "a"], ["c"]):
            found = BackgroundCall(f"check({keys})", partial(store.check, keys)).result()
            assert found is ("c" not in keys), f"check({keys})"

    def test_add(self, store: Any) -> None:
        """A counter starts at 0, has 64 signed bits, and reads as decimal text."""
        total = 0
        for amount in (0, 5, 995, -1001, 2**31, 2**53, 2, -(2**62), 0):
            total += amount
            assert store.add("counter", amount) == total
            assert store.get("counter") == str(total).encode()
        assert store.add("other", -3) == -3

    def test_add_to_text(self, store: Any) -> None:
        """`add` to a value that is no number raises, and harms neither the value nor the store."""
        store.set("key", "text")
        BackgroundCall("add to a text value", lambda: store.add("key", 1)).error()
        assert store.get("key") == b"text"
        check_usable(store)

    def test_compare_set(self, store: Any) -> None:
        """`compare_set` swaps only on an exact match, and returns what the key then holds."""
        store.set("key", b"old\0a")
        for wrong in (b"", b"old", b"old\0b", b"OLD\0a", b"old\0a ", b"new"):
            assert store.compare_set("key", wrong, b"new") == b"old\0a", f"expecting {wrong!r}"
            assert store.get("key") == b"old\0a"
        held = b"old\0a"
        for value in ODD_VALUES:
            assert store.compare_set("key", held, value) == value, f"expecting {held!r}"
            assert store.get("key") == value
            held = value

    def test_compare_set_of_a_missing_key(self, store: Any) -> None:
        """`compare_set` creates a missing key only if the expected value is empty.

        Otherwise it returns the expected value, and changes nothing.
        """
        assert store.compare_set("key", "expected", "new") == b"expected"
        assert not store.check(["key"])
        assert store.compare_set("key", "", "new") == b"new"
        assert store.get("key") == b"new"

    def test_append(self, store: Any) -> None:
        """`append` creates a key, or extends the key's value."""
        self._need("append")
        whole = b""
        for piece in (b"start", *ODD_VALUES):
            store.append("key", piece)
            whole += piece
            check_value(f"after appending {piece!r:.30}", store.get("key"), whole)
        store.set("key", "a")
        store.append("key", "b")
        assert store.get("key") == b"ab"

    def test_append_of_the_same_value(self, store: Any) -> None:
        """A value that equals what the key holds is appended like any other."""
        self._need("append")
        store.append("key", "a")
        store.append("key", "a")
        assert store.get("key") == b"aa"

    def test_multi_set(self, store: Any) -> None:
        """`multi_set` gives each key the value at the same position."""
        self._need("multi_set")
        keys = [f"key{-index}" for index in range(len(ODD_VALUES))]
        store.set(keys[1], "old")
        store.multi_set(keys, list(ODD_VALUES))
        assert [store.get(key) for key in keys] == list(ODD_VALUES)

    def test_multi_get(self, store: Any) -> None:
        """`multi_get` returns the values in the order of the keys, repeats included."""
        self._need("multi_get")
        for index, value in enumerate(ODD_VALUES):
            store.set(f"key{index}", value)
        order = [3, 0, 9, 1, 3, 4, 2]
        assert store.multi_get([f"key{i}" for i in order]) == [ODD_VALUES[i] for i in order]

    def test_delete_key(self, store: Any) -> None:
        """`delete_key` removes only the given key, which starts afresh when it is used again."""
        self._need("delete_key")
        others = ["ke", "key/a", "key2"]
        for key in ("key", *others):
            store.add(key, 5)
        assert store.delete_key("key") is True
        assert not store.check(["key"])
        assert store.check(others)
        assert store.add("key", 1) == 1
        store.set("empty", "")
        assert store.delete_key("empty") is True

    def test_delete_key_that_is_missing(self, store: Any) -> None:
        """`delete_key` returns False for a key that does not exist."""
        self._need("delete_key")
        assert store.delete_key("key") is False
        store.set("key", "1")
        store.delete_key("key")
        assert store.delete_key("key") is False

    def test_num_keys(self, store: Any) -> None:
        """`num_keys` counts keys and not writes. The count may include the store's own keys."""
        self._need("num_keys")
        store.set("first", "1")
        before = store.num_keys()
        assert before >= 1
        for _ in range(2):
            store.set("a", "")
            store.add("b", 1)
            store.compare_set("c", "", "1")
            store.check(["missing"])
            assert store.num_keys() == before + 3
        if self._has("delete_key"):
            store.delete_key("a")
            assert store.num_keys() == before + 2

    def test_list_keys(self, store: Any) -> None:
        """`list_keys` follows writes and deletes, and spells each key as it was given."""
        self._need("list_keys")
        before = store.list_keys()
        for key in ("a", "b/c", "\xe9", "a"):
            store.set(key, "1")
        store.add("counter", 1)
        assert sorted(store.list_keys()) == sorted([*before, "a", "b/c", "\xe9", "counter"])
        if self._has("delete_key"):
            store.delete_key("a")
            assert sorted(store.list_keys()) == sorted([*before, "b/c", "\xe9", "counter"])

    def test_list_keys_shows_only_real_keys(self, store: Any) -> None:
        """`list_keys` lists only keys that `check` can find."""
        self._need("list_keys")
        store.set("key", "1")
        assert [key for key in store.list_keys() if not store.check([key])] == []

    def test_behind_a_prefix_store(self, store: Any) -> None:
        """A store gives the same results when torch calls it from C++, through a `PrefixStore`."""
        wrapped: Any = dist.PrefixStore("prefix", store)
        wrapped.set("key", b"\xff\0")
        assert wrapped.get("key") == store.get("prefix/key") == b"\xff\0"
        assert wrapped.compare_set("key", b"\xff\0", b"\xfe") == b"\xfe"
        assert wrapped.add("counter", 2**40) == 2**40
        assert wrapped.check(["key", "counter"])
        assert not wrapped.check(["missing"])
        BackgroundCall("wait for present keys", lambda: wrapped.wait(["key", "counter"])).result()
        if self._has("num_keys"):
            assert wrapped.num_keys() == store.num_keys()
        if self._has("delete_key"):
            assert wrapped.delete_key("key")
            assert not store.check(["prefix/key"])

    def test_unsupported_features_are_refused(self, store: Any) -> None:
        """A method that is declared unsupported raises, and leaves the store working."""
        for feature, probe in features.PROBES.items():
            if not self._has(feature):
                store.set("probe", "1")
                what = f"{feature}, which is declared unsupported,"
                BackgroundCall(what, partial(probe, store)).error()
        check_usable(store)
