"""Capabilities that concern collectives, point-to-point calls and groups."""

OPERATIONS = (
    "all_gather",
    "all_gather_coalesced",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "gather",
    "monitored_barrier",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "scatter",
    "send",
)
DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("int8", "uint8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "bool"),
    *("float8_e4m3fn", "float8_e5m2"),
)
REDUCE_OPS = ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR", "PREMUL_SUM")
FEATURES = {
    "any_source": "recv without naming the sender",
    "float16_avg_range": "AVG of float16 stays finite where the sum would not",
    "functional": "functional collectives, which reach the backend from C++",
    "futures": "Work.get_future",
    "min_max_keep_nan": "MIN and MAX give NaN if any rank holds NaN",
    "objects": "the collectives and transfers of Python objects",
    "reduce_keeps_inputs": "reduce leaves the tensors of the other ranks as they were",
    "sparse": "sparse COO tensors",
    "subgroups": "new_group",
    "tags": "a receive takes only a message that was sent with its tag",
    "uneven": "pieces of different lengths in one call",
}
SYNONYMS = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
    "isend": "send",
    "irecv": "recv",
}
