"""Known failures of gloo."""

from ..known_failure import KnownFailure

DEFECTS: tuple[KnownFailure, ...] = (
    KnownFailure(
        "AbstractTimeoutTest::test_wait_timeout[*-reduce_scatter]",
        "the Work of reduce_scatter and reduce_scatter_single ignores the timeout given to wait",
        torch=("2.10", "2.13", "2.16"),
    ),
    KnownFailure(
        "AbstractTimeoutTest::test_monitored_barrier_names_the_absent_rank",
        "with libuv, gloo's transport on Windows and macOS, only rank 0 gives up: the others do "
        "not notice, and wait on",
        torch="2.13",
        platforms=("win32", "darwin"),
    ),
)
