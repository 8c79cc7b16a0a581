"""A defect that a backend or store is known to have, as data."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

Kind = Literal["wrong", "error", "hang", "crash"]


@dataclass(frozen=True)
class KnownFailure:
    """Tests that are expected to fail, why, and how.

    `test` is a test's name, in which `*` stands for any text. Without `[...]` it covers every
    parameter. A prefix such as `TestComm::` or `test_mine.py::` narrows it to a class (base
    classes count) or a file.

    `kind` is the way it fails, or several. Failing in another way fails the test.

    `torch` lists the releases where the failure was seen, such as `("2.10", "2.13")`. There a
    pass fails the test, so that the entry cannot go stale. On other releases either outcome is
    accepted. With no releases listed, a pass always fails. From `fixed_in` on, and on a
    `sys.platform` outside `platforms`, the entry does not apply. With `strict=False`, for a
    failure that nobody has seen yet, either outcome is accepted everywhere.
    """

    test: str
    reason: str
    _: KW_ONLY
    link: str = ""
    kind: Kind | tuple[Kind, ...] = "wrong"
    torch: str | tuple[str, ...] = ()
    fixed_in: str | None = None
    platforms: str | tuple[str, ...] = ()
    strict: bool = True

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
        return frozenset(_several(self.kind))

    def describe(self) -> str:
        return self.reason + (f" ({self.link})" if self.link else "")

    def applies(self, torch_version: str, platform: str) -> bool:
        if self.platforms and platform not in _several(self.platforms):
            return False
        return self.fixed_in is None or release_of(torch_version) < release_of(self.fixed_in)

    def is_strict(self, torch_version: str) -> bool:
        seen_here = release_of(torch_version) in map(release_of, _several(self.torch))
        return self.strict and (not self.torch or seen_here)


def in_comm_tests(
    test: str,
    cases: str,
    reason: str,
    issue: int | None = None,
    make: Any = KnownFailure,
    **more: Any,
) -> list[KnownFailure]:
    """One entry for each word of `cases`, which is what the test's id has after the world size."""
    link = f"https://github.com/pytorch/pytorch/issues/{issue}" if issue else ""
    names = [f"{test}[*-{case}]" for case in cases.split()] or [test]
    return [make(f"AbstractCommTest::{name}", reason, link=link, **more) for name in names]


def _several(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, (tuple, list, set, frozenset)) else (value,)


def release_of(version: str) -> tuple[int, int]:
    found = re.match(r"(\d+)\.(\d+)", version) if isinstance(version, str) else None
    if not found:
        raise ValueError(f"{version!r} is not a torch release; write it as text, like '2.13'")
    return int(found[1]), int(found[2])
