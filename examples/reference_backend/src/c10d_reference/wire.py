"""A message's form as bytes: a line of JSON, then the tensors' elements in row-major order."""

import io
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Message(NamedTuple):
    """The tensors that one rank sends in one call."""

    call: str
    """What the sender was doing, in words. Each receiver compares this with its own call."""
    tensors: Sequence[Tensor]


def encode(message: Message) -> bytes:
    layouts = [(str(t.dtype).removeprefix("torch."), t.shape) for t in message.tensors]
    header = json.dumps([message.call, layouts]).encode()
    return b"".join([header, b"\n", *map(_elements, message.tensors)])


def decode(data: bytes) -> Message:
    stream = io.BytesIO(data)
    call, layouts = json.loads(stream.readline())
    return Message(call, [_read(stream, getattr(torch, name), shape) for name, shape in layouts])


def _elements(tensor: Tensor) -> bytes:
    # The tensor is copied, because `contiguous` keeps lazy conjugation and the strides of short
    # dimensions.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


def _read(stream: io.BytesIO, dtype: torch.dtype, shape: list[int]) -> Tensor:
    flat = torch.empty(math.prod(shape), dtype=dtype)
    stream.readinto(flat.view(torch.uint8).numpy().data)
    return flat.view(shape)
