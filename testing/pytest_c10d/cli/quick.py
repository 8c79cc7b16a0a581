"""The tests that `check --quick` runs.

They are the tests that find the most bugs for their time, and at least one test of each area.
"""

import fnmatch

import pytest

_MAIN = "*-all_reduce *-all_gather *-broadcast"
# Maps a test's name to patterns for its cases, which match the part of the id after the backend.
# Most cases have two or three ranks, since starting a world of another size costs more than
# running the tests does.
_CASES = {
    # Every operation, reduce op and dtype.
    "collective": "2-* 3-* 1-*_single 1-reduce 4-all_gather",
    "dtype": "*-all_reduce-* *-reduce_scatter_single-* *-float32 *reduce*-float?? *r-int32",
    "reduce_op": "all_reduce-* MAX AVG BXOR PRODUCT",
    "reduce_op_counts_every_rank": "3-all_reduce-* 3-reduce-*",
    # Two conditions in combination.
    "pairs_with_uneven_pieces": "2-*",
    "pairs": "2-all_reduce",
    "pairs_with_layout": "*-all_gather-channels_last *-gather-transposed *_single-transposed",
    "pairs_with_coalescing": "2-broadcast-* 2-reduce-*",
    "repeated_with_one_change": "*-broadcast",
    "repeated_with_other_splits": "*",
    "generated_program": "2-0 2-1",
    # Buffers.
    "contiguous": f"{_MAIN} *-all_gather_single",
    **dict.fromkeys(["transposed", "strided", "empty", "zeros", "zero_dim"], _MAIN),
    **dict.fromkeys(["reused_tensors", "inference_mode"], _MAIN),
    **dict.fromkeys(["uneven", "in_place", "bad_root", "bad_single_size"], "*"),
    "large": "*-broadcast",
    "very_large": "*-send",
    # Special values.
    **dict.fromkeys(["all_reduce_non_finite", "same_bits_on_every_rank"], "*"),
    "meaningless_reduce_op": "*-all_reduce",
    # Order and completion.
    "late_rank": "*-all_reduce *-send",
    **dict.fromkeys(["is_completed_waits_for_peer", "future", "future_value"], _MAIN),
    "long_sequence": "*-broadcast *-all_to_all_single",
    "waits_in_any_order": "*-all_reduce",
    **dict.fromkeys(["mixed_sequence", "barrier_drains_all_reduce"], "*"),
    "barrier": "2 3",
    # Transfers.
    **dict.fromkeys(["recv_picks_its_*", "recv_from_any_source", "*_picks_its_tag"], "*"),
    **dict.fromkeys(["batch_isend_irecv_one_way", "batch_isend_irecv_tags"], "*"),
    # Other ways to call the operations.
    "objects": "*-broadcast_object_list",
    "functional": "*-all_reduce",
    "short_form": "*-all_reduce",
    # Groups and their life cycle.
    **dict.fromkeys(["destroy_process_group", "interpreter_exits_cleanly"], "*"),
    **dict.fromkeys(["reordered_split", "mesh_from_group_1d"], "*"),
    "members_agree_on_the_sequence_number": "*-send",
    "in_subgroup": f"{_MAIN} *-reduce_scatter_single",
    "avg_in_subgroup": "*-all_reduce",
    **dict.fromkeys(["send_stays_in_its_group", "barrier_in_subgroup"], "*"),
    **dict.fromkeys(["all_reduce_after_abort", "abort_frees_a_stuck_call"], "*"),
    **dict.fromkeys(["sequence_numbers", "completion_hook", "destroyed_group"], "*"),
    "calls_leak_nothing": "*-gather",
    "changing_lengths_leak_nothing": "*-all_reduce",
    "all_reduce_leaks_no_memory": "*",
    # Timeouts.
    **dict.fromkeys(["default_group_timeout", "call_timeout", "dead_peer"], "*"),
    "set_timeout_shortens_the_timeout": "*",
    # DDP has only one case, since ranks take seconds to import what it needs.
    "ddp_matches_single_process": "3",
    # Devices.
    **dict.fromkeys(["side_stream", "all_reduce_in_split_group"], "*"),
}


def has(item: pytest.Item) -> bool:
    """Tells whether `check --quick` runs the item."""
    function, _, case = item.name.removesuffix("]").partition("[")
    return includes(function, case)


def includes(function: str, case: str) -> bool:
    """Tells whether `check --quick` runs a case of a test function.

    `case` is the part of the test's id in brackets.
    """
    return any(
        fnmatch.fnmatchcase(case, f"*-{pattern}")
        for name, patterns in _CASES.items()
        if fnmatch.fnmatchcase(function, f"test_{name}")
        for pattern in patterns.split()
    )
