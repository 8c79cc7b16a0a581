"""When the ranks of a marked test may skip a wait, because no code could tell that they did."""

import pytest

from .._compat import pytest_api, python_api
from ..marks import bare, marker
from ..marks.body import MarkedTest


def may_begin_early(item: pytest.Function) -> bool:
    """Whether the ranks may begin a phase while pytest still reports the one before."""
    hooks = ("runtest_setup", "runtest_call", "runtest_teardown", "runtest_makereport")
    is_due = not any(item.config.getoption(name, False) for name in ("setuponly", "usepdb"))
    return is_due and not _has_users_hook(item, *hooks)


def may_meet_early(item: pytest.Function, case: marker.Case) -> bool:
    """Only if none of the user's code could run before or while the group is made."""
    backend = case.backend
    is_plain = backend.torch_backends == ("gloo",) and backend.device == "cpu" and case.init
    has_own = (backend.setup, backend.init, backend.options, case.env, case.torchrun_env)
    return is_plain and not any(has_own) and not _has_users_hook(item, "runtest_protocol")


def is_only_a_call(item: pytest.Function, following: pytest.Item | None, body: MarkedTest) -> bool:
    """Whether its setup and teardown would run only pytest's code, and cannot refuse it."""
    # The last test of a class or a file also tears down what the earlier ones have set up.
    is_last = following is None or following.parent is not item.parent
    is_sent = not body.wanted or len(body.wanted.pickled) == len(body.wanted.fingerprint.digests)
    return is_sent and not is_last and bare.is_bare(item)


def _has_users_hook(item: pytest.Item, *names: str) -> bool:
    return pytest_api.has_hook_outside(python_api.NOT_THE_USERS, item, *names)
