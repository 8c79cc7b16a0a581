"""The defects that the conformance suite finds in gloo. docs/known-defects.md lists them."""

import functools

from .known_failure import KnownFailure, in_comm_tests

_CHECKED = ("2.10", "2.13", "2.16")
_SCATTERING = "reduce_scatter reduce_scatter_single"
_defect = functools.partial(in_comm_tests, torch=_CHECKED)

DEFECTS: tuple[KnownFailure, ...] = (
    *_defect(
        "test_strided",
        "all_reduce reduce broadcast",
        "a view with gaps is taken for contiguous memory: wrong values, and writes outside it",
        192920,
    ),
    *_defect("test_strided", "scatter", "inputs with gaps are read as if contiguous", 24836),
    *_defect(
        "test_strided",
        "reduce_scatter all_to_all_single",
        "an output with gaps is filled as if contiguous: wrong values, and writes outside it",
    ),
    *_defect(
        "test_memory_order_differs_by_rank",
        "all_reduce broadcast",
        "elements are paired by their place in memory, not by their index",
    ),
    *_defect(
        "test_zero_dim_piece",
        "reduce_scatter_single",
        "an output with no dimensions is a segmentation fault",
        kind="crash",
    ),
    *_defect(
        "test_stacked",
        "all_gather_single reduce_scatter_single",
        "the stacked form that the docstring describes is refused",
        178844,
        kind="error",
    ),
    *_defect(
        "test_indivisible_length",
        "all_to_all_single",
        "3 elements over 2 ranks are split in the middle of an element",
        101380,
        torch=("2.10", "2.13"),
        fixed_in="2.16",
    ),
    *_defect(
        "test_all_reduce_sparse_complex",
        "",
        "the tensor is left as it was, with no error",
        torch=("2.13", "2.16"),
    ),
    *_defect("test_is_completed_after_wait", _SCATTERING, "its handle is never is_completed()"),
    *_defect("test_is_completed_by_polling", _SCATTERING, "its handle is never is_completed()"),
    *_defect(
        "test_is_completed_by_polling",
        "recv",
        "isend and irecv are not is_completed() until they are waited for",
        30723,
    ),
    *_defect("test_future", _SCATTERING, "its handle has no future", kind="error"),
    *_defect(
        "test_wait_twice", "reduce_scatter_single", "each wait() writes the output over again"
    ),
    *_defect("test_wait_twice", "recv", "a second wait() waits for a second message", kind="error"),
    *_defect(
        "test_members_agree_on_the_sequence_number",
        "send recv",
        "each send and receive raises the group's number, on its own rank alone",
        148976,
        torch=("2.13", "2.16"),
    ),
    *_defect(
        "test_nn_functional_in_subgroup",
        "all_gather all_to_all",
        "on gloo, torch.distributed.nn.functional scatters with group ranks for global ones",
        kind="error",
    ),
    # Gloo gained the next two features somewhere between two releases that were checked.
    # On the releases in between, either outcome is accepted.
    *_defect(
        "test_*",
        "all_to_all all_to_all-*",
        "all_to_all is missing in torch 2.10 and present in 2.13",
        kind="error",
        torch=("2.10",),
        fixed_in="2.13",
    ),
    *_defect(
        "test_dtype",
        "broadcast-float8_*",
        "broadcast of float8 is missing in torch 2.13 and present in 2.16",
        kind="error",
        torch=("2.13",),
        fixed_in="2.16",
    ),
    KnownFailure(
        "AbstractTimeoutTest::test_wait_timeout[*-reduce_scatter]",
        "the Work of reduce_scatter and reduce_scatter_single ignores the timeout given to wait",
        kind="hang",
        torch=_CHECKED,
    ),
    KnownFailure(
        "AbstractTimeoutTest::test_monitored_barrier_names_the_absent_rank",
        "with libuv, gloo's transport on Windows and macOS, only rank 0 gives up: the others do "
        "not notice, and wait on",
        kind="hang",
        torch="2.13",
        platforms=("win32", "darwin"),
    ),
)
