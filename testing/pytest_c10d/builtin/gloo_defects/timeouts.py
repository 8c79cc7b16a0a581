"""Known failures of gloo."""

from ...known_failure import KnownFailure

DEFECTS: tuple[KnownFailure, ...] = (
    KnownFailure(
        "AbstractTimeoutTest::test_wait_timeout[*-reduce_scatter]",
        "the Work of reduce_scatter and reduce_scatter_single ignores the timeout given to wait",
        torch=("2.10", "2.13", "2.16"),
    ),
)
