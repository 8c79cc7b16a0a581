"""Removes from a rank's program what would make it train differently on another world size."""

import collections
import contextlib
import functools
import inspect
import random
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils import data

from .._compat import patches
from ..early import generators
from .records import Change, Terms
from .steady import Steady

LOSS_SCALE = 256.0
"""The largest scale that a `GradScaler` starts at.

Gradients then do not overflow. If they did, it would be at different steps for each world size.
"""


class Fairness:
    """The changes to one rank's program, which last until its process ends.

    It applies the `Terms`, and calls `tell` once for each kind of change that has taken effect.
    """

    def __init__(
        self, terms: Terms, seed: int, orders_to: Path | None, tell: Callable[[Change], None]
    ) -> None:
        self._terms = terms
        self._orders_to = orders_to
        self._tell = tell = functools.cache(tell)
        self.steady = Steady(tell)
        self._shuffles = collections.Counter[int]()
        self._rates: list[tuple[dict[str, Any], Any]] = []
        if terms.shares_seeds:
            generators.seed(seed)
            patches.watch_fetching(_SeededSamples)
        self._first_seed = torch.initial_seed()
        if terms.batch_factor != 1:
            patches.replace(data.DataLoader, "__init__", self._with_a_scaled_batch)
            patches.replace(data.BatchSampler, "__init__", self._with_a_scaled_batch)
        patches.replace(data.RandomSampler, "__iter__", self._with_a_repeated_order)
        patches.replace(data.DistributedSampler, "__iter__", self._with_a_noted_order)
        patches.limit_loss_scales(LOSS_SCALE, lambda: tell("loss scale"))
        # On one rank a SyncBatchNorm acts as a plain BatchNorm, whose batch statistics `Steady`
        # turns off. It must do the same on several.
        patches.replace(torch.nn.SyncBatchNorm, "forward", lambda _: torch.nn.BatchNorm1d.forward)

    def begin_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Scales the learning rates for one step, and reports a program that has set no seed."""
        if torch.initial_seed() == self._first_seed:
            self._tell("no seed")
        if self._terms.rate_factor != 1:
            self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in self._rates:
            group["lr"] = rate * self._terms.rate_factor

    def end_step(self) -> None:
        """Restores the learning rates, so that a scheduler finds the rates that it has set."""
        for group, rate in self._rates:
            group["lr"] = rate

    def _with_a_scaled_batch(self, init: Callable[..., None]) -> Callable[..., None]:
        """Wraps the `__init__` of a loader or a batch sampler, to scale its batch size."""
        signature = inspect.signature(init)

        @functools.wraps(init)
        def scaled(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs)
            size = given.arguments.get("batch_size", 1)
            if type(size) is int and given.arguments.get("batch_sampler") is None:
                given.arguments["batch_size"] = _Scaled(
                    max(int(size * self._terms.batch_factor), 1)
                )
            init(*given.args, **given.kwargs)

        return scaled

    def _with_a_repeated_order(self, iterate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps `RandomSampler.__iter__`, so that the reference repeats the run's shuffles.

        Many scripts shuffle with a RandomSampler on one rank, and in another way on several.
        """

        def repeated(sampler: Any) -> Iterator[int]:
            if sampler.replacement or len(sampler) != len(sampler.data_source):
                yield from iterate(sampler)
                return
            own = list(iterate(sampler))
            name = self._note_order(own)
            if (folder := self._terms.orders_from) and Path(folder, name).exists():
                order = numpy.load(Path(folder, name)).tolist()
                if order != own:
                    self._tell("order")
                own = order
            yield from own

        return repeated

    def _with_a_noted_order(self, iterate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps `DistributedSampler.__iter__`, to note its shuffle of the whole dataset."""

        def noted(sampler: Any) -> Any:
            if sampler.shuffle:
                whole = data.DistributedSampler[Any](sampler.dataset, 1, 0, seed=sampler.seed)
                whole.set_epoch(sampler.epoch)
                self._note_order(list(iterate(whole)))
            return iterate(sampler)

        return noted

    def _note_order(self, order: list[int]) -> str:
        """Counts a shuffle, and returns the file name by which another launch finds it.

        Only a rank that has a folder in `orders_to` writes the file.
        """
        self._shuffles[len(order)] += 1
        name = f"order-{len(order)}-{self._shuffles[len(order)]}.npy"
        if self._orders_to:
            numpy.save(self._orders_to / name, order)
        return name


class _Scaled(int):
    """A batch size that must not be scaled again, when a library makes a loader from another."""


class _SeededSamples:
    """A wrapper of a dataset, which seeds each sample's random transforms by the sample's index."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: object) -> Any:
        seed = zlib.crc32(repr(index).encode())
        with contextlib.ExitStack() as restoring:
            restoring.callback(torch.set_rng_state, torch.get_rng_state())
            restoring.callback(random.setstate, random.getstate())
            restoring.callback(numpy.random.set_state, numpy.random.get_state())
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            numpy.random.seed(seed)
            return self._dataset[index]
