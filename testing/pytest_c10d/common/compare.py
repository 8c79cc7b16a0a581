"""Compares a tensor with the values that it should hold, and says exactly where it differs."""

import torch
import torch.distributed as dist


def assert_values(
    got: torch.Tensor,
    wanted: torch.Tensor,
    operation: str,
    *,
    rank: int | None = None,
    rtol: float = 0.0,
    atol: float | torch.Tensor = 0.0,
) -> None:
    """Asserts that the tensor `got` holds the values of `wanted`.

    A failure names the operation, the rank, the dtype, the shape, the first wrong index and both
    values there. `rank` defaults to this process's rank in the default group.

    With no tolerance, the dtypes and the bits must match, except that any NaN equals any other.
    With a tolerance, `wanted` may be more precise than `got`, and `atol` may differ by element.
    """
    __tracebackhide__ = True
    exact = not isinstance(atol, torch.Tensor) and not (rtol or atol)
    got = _plain(got)
    wanted = _plain(wanted)
    if got.shape != wanted.shape or (exact and got.dtype != wanted.dtype):
        problem = f"wanted {dtype_name(wanted.dtype)}, shape {tuple(wanted.shape)}"
        raise AssertionError(f"{_subject(got, operation, rank)}: {problem}")
    if exact and (as_bytes(got).numpy() == as_bytes(wanted).numpy()).all():
        return
    right = _same(got, wanted) if exact else _close(got, wanted, rtol, atol)
    if right.numpy().all():
        return
    wrong = (~right).nonzero()
    index = tuple(wrong[0].tolist())
    raise AssertionError(
        f"{_subject(got, operation, rank)}: first wrong index {list(index)}: "
        f"got {got[index].item()!r}, wanted {wanted[index].item()!r} "
        f"({len(wrong)} of {got.numel()} elements are wrong)"
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's bytes as a flat tensor, which can be copied and compared for any dtype."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's values as a dense tensor on the CPU."""
    tensor = tensor.detach().cpu()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).resolve_conj().resolve_neg()
    # Any byte but 0 counts as True, since gloo leaves a 2 where it has added True to True.
    return tensor.view(torch.uint8) != 0 if tensor.dtype == torch.bool else tensor


def _subject(got: torch.Tensor, operation: str, rank: int | None) -> str:
    if rank is None and dist.is_initialized():
        rank = dist.get_rank()
    where = "" if rank is None else f" on rank {rank}"
    return f"{operation}{where}: {dtype_name(got.dtype)}, shape {tuple(got.shape)}"


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _same(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Returns a mask of the elements that have the same bits, or are NaN in both tensors."""
    same = (as_bytes(got) == as_bytes(wanted)).view(*got.shape, got.element_size()).all(-1)
    return same | (_wide(got).isnan() & _wide(wanted).isnan())


def _close(
    got: torch.Tensor, wanted: torch.Tensor, rtol: float, atol: float | torch.Tensor
) -> torch.Tensor:
    """Returns a mask of the elements that are within the tolerance, or are NaN in both tensors."""
    got = _wide(got)
    wanted = _wide(wanted)
    allowed = atol + rtol * wanted.abs() if rtol else atol
    # Subtracting keeps an infinite error from being close: infinity minus infinity is NaN.
    close = (got - wanted).abs().sub_(allowed) <= 0
    if close.numpy().all():
        return close
    return close | (got == wanted) | (got.isnan() & wanted.isnan())
