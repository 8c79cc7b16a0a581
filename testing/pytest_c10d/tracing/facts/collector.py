"""Installs the hooks for facts, once in a process, and passes what they see to the collector."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..._compat import patches
from ...early import writes
from ...early.import_hooks import when_imported
from ...protocol.trace import STORE
from .. import lines
from ..accounts import Listener, Wait
from ..tracer import Tracer
from ..training import optimizers
from .passes import Passes
from .saving import Saving
from .steps import Steps

# torch makes calls with these purposes for itself, so they do not show that a score was shared.
_NO_EXCHANGE = ("fsdp", "buffers", "evaluation", "gradients", "buckets", "wrapping")
_present: list["Collector"] = []


class Collector(Listener):
    """The recorders of facts for one test or one script. Only one collector is active at a time."""

    def __init__(self, tracer: Tracer) -> None:
        _install()
        self._tracer = tracer
        self.steps = Steps(tracer)
        self.passes = Passes(tracer)
        self.saving = Saving(tracer)
        tracer.listeners.append(self)
        optimizers.install().observe("facts", self.steps)
        _present[:] = [self]

    def close(self) -> None:
        self.passes.end()
        self._tracer.listeners.remove(self)
        optimizers.install().observe("facts", None)
        _present.clear()

    def end_phase(self) -> None:
        self.passes.end()
        self.steps.end()

    def began(self, wait: Wait) -> None:
        call = wait.call
        is_own = call.purpose not in _NO_EXCHANGE and "barrier" not in call.op
        if is_own and (wait.issuing or call.op == STORE):
            self.passes.note_exchange(call.op)
            self.steps.note_exchange(call)


@functools.cache
def _install() -> None:
    patches.around_model_calls(_around_a_call)
    for sampler in (torch.utils.data.DistributedSampler, torch.utils.data.RandomSampler):
        patches.replace(sampler, "__iter__", _following_the_pass)
    for name in ("allreduce", "reduce"):
        patches.wrap_method(dist.ProcessGroup, name, _noting_sums)
    writes.hear_of(_note_file)
    when_imported("torch.distributed.checkpoint.state_dict_saver", _follow_checkpoints)


@contextlib.contextmanager
def _around_a_call(model: torch.nn.Module, arguments: object) -> Iterator[None]:
    # A loss or a transform is a module too, so only a module with parameters counts as a model.
    if _present and next(model.parameters(), None) is not None:
        is_training = torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())
        _present[0].passes.note_call(model, is_training)
        _present[0].steps.note_call(model, arguments, is_training)
    yield


def _following_the_pass(iterate: Any) -> Any:
    """Wraps a sampler's `__iter__`, so that each pass over the sampler is followed."""

    @functools.wraps(iterate)
    def __iter__(sampler: Any) -> Any:
        indices = iterate(sampler)
        if not _present:
            return indices
        return _present[0].passes.follow(sampler, indices, sys._getframe(1))

    return __iter__


def _noting_sums(reduce: Any) -> Any:
    """Wraps a group's `allreduce` or `reduce`, so that the values which it is given are noted."""

    def noted(group: dist.ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _present:
            _present[0].passes.note_sum(tensors)
        return reduce(group, tensors, *args, **kwargs)

    return noted


def _note_file(kind: str, path: object) -> None:
    is_a_write = kind in ("replace", "change", "log", "make")
    # The code that opens the file is two frames up, above the audit hook.
    if _present and is_a_write and not lines.is_the_tracers(sys._getframe(2)):
        _present[0].saving.note_file(kind, path, _present[0].passes.note_exchange)


def _follow_checkpoints(module: Any) -> None:
    def note(state: Any, path: str) -> None:
        if _present:
            _present[0].saving.note_save(state, path)

    patches.watch_checkpoints(module, note)
