"""Backends with flaws, for the commands to meet. Each function is a setup hook."""

import os
import time

import torch
import torch.distributed as dist
from c10d_reference import ReferenceGroup, describe

MARKUP = "<script>document.title='run'</script> [bold]x[/bold] `|` @you \x1b[2J"


class Flawed(ReferenceGroup):
    """Refuses gather, and fails broadcast in another way for each of four dtypes."""

    def gather(self, *arguments):
        raise NotImplementedError("no gather")

    def broadcast(self, tensors, options):
        dtype = tensors[0].dtype
        if dtype == torch.int8 and self.rank() == 1:
            raise RuntimeError(MARKUP)
        if dtype == torch.int16:
            time.sleep(600)
        if dtype == torch.int32:
            os._exit(3)
        return super().broadcast(tensors, options)

    def write(self, output, value):
        super().write(output, ~value if value.dtype == torch.bool else value)


FLAWED = describe("flawed", Flawed)


def register():
    Flawed.register("flawed")


def raises():
    raise RuntimeError("no licence for this device")


def hangs_at_init():
    dist.Backend.register_backend("flawed", lambda *_: time.sleep(600), devices=["cpu"])


def crashes_at_init():
    dist.Backend.register_backend("flawed", lambda *_: os._exit(3), devices=["cpu"])
