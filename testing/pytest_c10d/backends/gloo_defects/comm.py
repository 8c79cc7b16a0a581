"""Known failures of gloo in collectives, point-to-point calls and groups."""

from ..known_failure import Kind, KnownFailure

_CHECKED = ("2.10", "2.13", "2.16")


def _defect(
    test: str,
    cases: str,
    reason: str,
    issue: int | None = None,
    *,
    kind: Kind | tuple[Kind, ...] = "wrong",
    torch: tuple[str, ...] = _CHECKED,
    fixed_in: str | None = None,
) -> list[KnownFailure]:
    """One entry for each word of `cases`, which is what the test's id has after the world size."""
    link = f"https://github.com/pytorch/pytorch/issues/{issue}" if issue else ""
    names = [f"AbstractCommTest::{test}[*-{case}]" for case in cases.split()]
    return [
        KnownFailure(name, reason, link=link, kind=kind, torch=torch, fixed_in=fixed_in)
        for name in names or [f"AbstractCommTest::{test}"]
    ]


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
    *_defect(
        "test_is_completed_after_wait",
        "reduce_scatter reduce_scatter_single",
        "its handle is never is_completed()",
    ),
    *_defect(
        "test_is_completed_by_polling",
        "reduce_scatter reduce_scatter_single",
        "its handle is never is_completed()",
    ),
    *_defect(
        "test_is_completed_by_polling",
        "recv",
        "isend and irecv are not is_completed() until they are waited for",
        30723,
    ),
    *_defect(
        "test_future",
        "reduce_scatter reduce_scatter_single",
        "its handle has no future",
        kind="error",
    ),
    *_defect(
        "test_wait_twice", "reduce_scatter_single", "each wait() writes the output over again"
    ),
    *_defect("test_wait_twice", "recv", "a second wait() waits for a second message", kind="error"),
    *_defect(
        "test_nn_functional_in_subgroup",
        "all_gather all_to_all",
        "on gloo, torch.distributed.nn.functional scatters with group ranks for global ones",
        kind="error",
    ),
    # Gloo gained these somewhere between two checked releases. In between, either outcome will do.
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
)
