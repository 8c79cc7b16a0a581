"""Lists torch's interface to a backend, and notes which parts of it a process uses.

A part is a function (`reduce`), an argument (`reduce(op)`), a method or property (`Work.wait`),
or a field of options (`ReduceOptions.rootRank`). docs/coverage.md describes the method.
"""

import functools
import inspect
import os
import sys
import types
from pathlib import Path

import torch.distributed as dist
from torch._C import _distributed_c10d as bindings

CLASSES = (bindings.ProcessGroup, bindings.Backend, bindings.Work)
OPTIONS = [
    kind for name, kind in vars(bindings).items() if name.endswith("Options") and name[0] != "_"
]
_seen = set()


def functions():
    return {
        name: function
        for name, function in vars(dist).items()
        if name[0] != "_" and type(function) is types.FunctionType
    }


def members(kind):
    """Gives a class's own methods and properties, without its constants and nested classes."""
    return {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith(("__", "_pybind11"))
        and (isinstance(member, property) or inspect.isroutine(getattr(kind, name)))
    }


def parts():
    names = {f"{kind.__name__}.{name}" for kind in (*CLASSES, *OPTIONS) for name in members(kind)}
    for name, function in functions().items():
        names |= {name, *(f"{name}({one})" for one in inspect.signature(function).parameters)}
    return names


def watch():
    """Makes this rank write each part that it uses to a file in the folder USED_PARTS."""
    users = ("torch.distributed", "pytest_c10d.common")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(users)]
    for name, function in functions().items():
        watched = _watched_function(name, function)
        for module in modules:
            if vars(module).get(name) is function:
                setattr(module, name, watched)
    for kind in CLASSES:
        for name, member in members(kind).items():
            part = f"{kind.__name__}.{name}"
            if isinstance(member, property):
                setattr(kind, name, property(_watched_method(part, member.fget), member.fset))
            elif not isinstance(member, staticmethod):
                setattr(kind, name, _watched_method(part, getattr(kind, name)))


def _watched_function(name, function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def watched(*args, **keywords):
        _note(name)
        for argument, value in signature.bind_partial(*args, **keywords).arguments.items():
            if _differs(value, signature.parameters[argument].default):
                _note(f"{name}({argument})")
        return function(*args, **keywords)

    return watched


def _watched_method(part, method):
    def watched(*args, **keywords):
        _note(part)
        if part.startswith("ProcessGroup."):
            # C++ hands the call on to the backend's method of the same name.
            _note(part.replace("ProcessGroup", "Backend"))
        for options in (*args, *keywords.values()):
            for field in members(kind) if (kind := type(options)) in OPTIONS else ():
                if _differs(getattr(options, field), getattr(kind(), field)):
                    _note(f"{kind.__name__}.{field}")
        return method(*args, **keywords)

    return watched


def _differs(value, default):
    if default is None or default is inspect.Parameter.empty:
        return value is not default
    return bool(value != default)


def _note(part):
    if part not in _seen:
        _seen.add(part)
        with Path(os.environ["USED_PARTS"], f"{os.getpid()}.parts").open("a") as file:
            print(part, file=file)
