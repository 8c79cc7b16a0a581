"""The `KnownFailure` class, which records a defect that a backend or a store is known to have."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

Kind = Literal["wrong", "error", "hang", "crash"]


@dataclass(frozen=True)
class KnownFailure:
    """A record of tests that are expected to fail, with the reason and the way in which they fail.

    List it in the `known_failures` of a `Backend` or of a test class. A test that it covers still
    runs, and is reported as xfailed with the reason. An entry that matches no test is an error.

    ```python
    KnownFailure("test_large_values", "drops the connection", kind="error")
    ```

    Every field after `reason` is given by keyword.
    """

    test: str
    """The name of the tests that fail, in which `*` stands for any text.

    A name without `[...]` covers every parameter. A prefix such as `AbstractCommTest::` or
    `test_mine.py::` narrows the name to a class (with its subclasses) or to a file. An id that
    `c10d-test check` has printed also covers your own subclass of that base.
    """
    reason: str
    """A description of the defect, which reports show as the reason for the xfail."""
    _: KW_ONLY
    link: str = ""
    """The address at which the defect is tracked. Reports show it after the reason."""
    kind: Kind | tuple[Kind, ...] = "wrong"
    """The way in which the test fails, or a tuple of ways. Failing in another way fails the test.

    - `"wrong"`: an assertion fails.
    - `"error"`: another exception is raised.
    - `"hang"`: the ranks hang, or a call stays blocked. A hang costs the test's whole deadline.
    - `"crash"`: a rank's process crashes or exits.
    """
    torch: str | tuple[str, ...] = ()
    """The torch releases on which the failure was seen, such as `("2.10", "2.13")`.

    On those releases a pass is reported as fixed, and fails the run until you remove the entry. On
    other releases either outcome is accepted. With no releases listed, a pass fails on every
    release.
    """
    fixed_in: str | None = None
    """The first torch release to which the entry no longer applies, such as `"2.16"`."""
    platforms: str | tuple[str, ...] = ()
    """The values of `sys.platform` to which the entry applies. By default it applies to all."""
    strict: bool = True
    """Whether a pass can fail the run.

    `False` accepts either outcome on every release. Use it for a failure that was only read from
    the source, and that nobody has seen yet.
    """

    def __post_init__(self) -> None:
        for name in ("test", "reason"):
            value = getattr(self, name)
            if not isinstance(value, str) or not value.strip():
                raise ValueError(f"KnownFailure needs a {name}, as text; got {value!r}")
        if not self.kinds or not self.kinds <= set(get_args(Kind)):
            raise ValueError(
                f"KnownFailure({self.test!r}): kind is {self.kind!r}; "
                f"choose from {', '.join(get_args(Kind))}"
            )
        for version in _several(self.torch) + _several(self.fixed_in or ()):
            release_of(version)

    @property
    def kinds(self) -> frozenset[str]:
        """The ways of failing that `kind` names, as a set."""
        return frozenset(_several(self.kind))

    def describe(self) -> str:
        """Returns the reason, followed by the link in parentheses if there is a link."""
        return self.reason + (f" ({self.link})" if self.link else "")

    def applies(self, torch_version: str, platform: str) -> bool:
        """Tells whether the entry applies to this version of torch and this `sys.platform`."""
        if self.platforms and platform not in _several(self.platforms):
            return False
        return self.fixed_in is None or release_of(torch_version) < release_of(self.fixed_in)

    def is_strict(self, torch_version: str) -> bool:
        """Tells whether a pass fails the run on this version of torch."""
        seen_here = release_of(torch_version) in map(release_of, _several(self.torch))
        return self.strict and (not self.torch or seen_here)


def in_comm_tests(
    test: str,
    cases: str,
    reason: str,
    issue: int | None = None,
    make: type[KnownFailure] = KnownFailure,
    **more: Any,
) -> list[KnownFailure]:
    """Returns known failures for a test of `AbstractCommTest`, one for each word of `cases`.

    A word is the part of the test's id that follows the world size. With no words, one entry covers
    the whole test. `issue` is a number in torch's tracker, and `make` is the class of the entries.
    """
    link = f"https://github.com/pytorch/pytorch/issues/{issue}" if issue else ""
    names = [f"{test}[*-{case}]" for case in cases.split()] or [test]
    return [make(f"AbstractCommTest::{name}", reason, link=link, **more) for name in names]


def _several(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, (tuple, list, set, frozenset)) else (value,)


def release_of(version: str) -> tuple[int, int]:
    """Returns the major and minor numbers of a torch version, such as (2, 13) for "2.13.1"."""
    found = re.match(r"(\d+)\.(\d+)", version) if isinstance(version, str) else None
    if not found:
        raise ValueError(f"{version!r} is not a torch release; write it as text, like '2.13'")
    return int(found[1]), int(found[2])
