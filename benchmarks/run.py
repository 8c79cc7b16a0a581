"""Measures this runner against torch's harnesses, in one go, and prints a Markdown table."""

import argparse
import contextlib
import functools
import os
import platform
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from importlib import metadata

from harness import NEUTRAL, WORKLOADS, ours, python, timed, torchs

MIB = 2**20
ROOT = WORKLOADS.parent.parent
LAST_RELEASE = "25ababb"
FRESH = "--c10d-isolation=process"
TORCHS_SUITE = "../../tests/framework/scenarios/torchs_suite.py"
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
NO_DNS = "attempts:0"
"""torchrun's store asks DNS for loopback's name, and a wait for that is not its fault."""


@functools.cache
def torchs_each_further(body):
    return torchs("torchs_fresh.py", TESTS=7, BODY=body).each_further()


def against_fresh(title, body, *args, count=201):
    peer = torchs_each_further(body)
    own = ours("ours.py", *args, TESTS=count, BODY=body).each_further()
    yield title, f"{peer:.2f} s", f"{own * 1000:.0f} ms", f"{peer / own:.0f}x faster"


def against_shared(title, count, *args):
    pairs = [
        (
            torchs("torchs_shared.py", TESTS=count).seconds,
            ours("ours.py", *args, TESTS=count).seconds,
        )
        for _ in range(3)
    ]
    peer, own = map(statistics.median, zip(*pairs, strict=True))
    yield title, f"{peer:.1f} s", f"{own:.1f} s", f"{own / peer:.2f} of its time"


def all_reduce():
    yield from against_fresh("Each further all_reduce test", "all_reduce")


def ddp():
    yield from against_fresh("Each further DDP and optimizer test", "ddp")


def fresh():
    yield from against_fresh(
        "Each further all_reduce test, on fresh ranks", "all_reduce", FRESH, count=41
    )
    peer = torchs_each_further("all_reduce")
    own = ours("ours.py", FRESH, TESTS=41, ALL_PLUGINS=1).each_further()
    title = "The same with five more plugins, which each fresh rank loads"
    yield title, f"{peer:.2f} s", f"{own * 1000:.0f} ms", f"{peer / own:.0f}x faster"
    title = "Each further DDP test, on fresh ranks that preload `torch._dynamo`"
    yield from against_fresh(title, "ddp", FRESH, "--c10d-preload=torch._dynamo", count=41)

    def in_a_file_of(count):
        first = [f"test[gloo-2-{number}]" for number in range(30)]
        return ours("ours.py", FRESH, only=first, TESTS=count).each_further() * 1000

    pairs = [(in_a_file_of(100), in_a_file_of(1000)) for _ in range(3)]
    small, large = map(statistics.median, zip(*pairs, strict=True))
    title = "Each further test on fresh ranks, in a file of 100 tests and of 1,000"
    yield title, "", f"{small:.0f} and {large:.0f} ms", f"{large / small:.2f}x"


@contextlib.contextmanager
def releases():
    """Gives the variables that pick the last release, and today's code. It needs git's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/release.zip"
        subprocess.run(
            ["git", "archive", "-o", archive, LAST_RELEASE, "testing"], cwd=ROOT, check=True
        )
        shutil.unpack_archive(archive, folder)
        then = {"PYTHONPATH": f"{folder}/testing"}
        ours("ours.py", **then)
        yield then, {}


def release():
    with releases() as both:
        for body in ("all_reduce", "ddp"):
            pairs = [
                [ours("ours.py", TESTS=151, BODY=body, **one).each_further(first=1) for one in both]
                for _ in range(3)
            ]
            then, now = (statistics.median(each) * 1000 for each in zip(*pairs, strict=True))
            title = f"Each further {body} test, at {LAST_RELEASE} and now"
            yield title, "", f"{then:.0f} and {now:.0f} ms", f"{now / then:.2f}x"


def hundred():
    yield from against_shared("Whole run of 100 tests, each with a new group", 100)


def thousand():
    yield from against_shared(
        "Whole run of 1,000 tests, no isolation", 1000, "--c10d-isolation=none"
    )


def conformance():
    with releases() as both:
        then, now = (timed("-m", "pytest_c10d", "check", "gloo", **one).seconds for one in both)
    title = f"`c10d-test check gloo`, at {LAST_RELEASE} and now"
    yield title, "", f"{then:.0f} and {now:.0f} s", f"{now / then:.2f}x"


def adopt():
    suite = {"BACKEND": "gloo", "WORLD_SIZE": 3}
    preload = "--c10d-preload=torch.testing._internal.distributed.distributed_test"
    listed = python("-m", "pytest", "--co", "-q", *NEUTRAL, TORCHS_SUITE, folder=WORKLOADS, **suite)
    # torch's harness would take half an hour for all of them.
    sample = [line.partition("::")[2] for line in listed.splitlines() if "::" in line][::6]
    preloaded = ours(TORCHS_SUITE, "--c10d-adopt", preload, only=sample, **suite)
    passed = preloaded.with_outcome("passed")
    names = [name.partition("::")[2] for name in passed]
    runs = (
        torchs(TORCHS_SUITE, only=names, **suite),
        preloaded,
        ours(TORCHS_SUITE, "--c10d-adopt", only=names, **suite),
    )
    peer, *own = (statistics.mean(run.tests[name]["seconds"] for name in passed) for run in runs)
    titles = (
        f"Each of {len(passed)} passing tests of torch's suite, adopted and preloaded",
        "The same with nothing preloaded",
    )
    for title, mine in zip(titles, own, strict=True):
        yield title, f"{peer:.2f} s", f"{mine:.2f} s", f"{peer / mine:.1f}x faster"


def spawn():
    peer = torchs("spawned.py", TESTS=7).each_further()
    own = ours("spawned.py", "--c10d-adopt", TESTS=21).each_further()
    title = "Each further `mp.spawn` test, adopted"
    yield title, f"{peer:.2f} s", f"{own:.2f} s", f"{peer / own:.1f}x faster"


def script():
    def launched():
        with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = f"--master-port={probe.getsockname()[1]}"
            probe.close()
            begun = time.perf_counter()
            python(*TORCHRUN, port, WORKLOADS / "script.py", folder=folder, RES_OPTIONS=NO_DNS)
            return time.perf_counter() - begun

    peer = statistics.median(launched() for _ in range(3))
    own = ours("scripts.py", TESTS=7).each_further()
    title = "Each further `run_ranks.script`, against `torchrun`"
    yield title, f"{peer:.2f} s", f"{own:.2f} s", f"{peer / own:.1f}x faster"


def imports():
    preload = "--c10d-preload=transformers.models.gpt2.configuration_gpt2"
    plain, preloaded = (
        ours("heavy_import.py", *args, TESTS=7).each_further() for args in ([], [preload])
    )
    title = "Each further fresh test that imports `transformers`, without and with preloading"
    yield title, "", f"{plain:.2f} and {preloaded:.2f} s", f"{plain / preloaded:.0f}x faster"


def memory():
    forked, spawned = (
        max(ours("probes.py", "-k", "private", f"--c10d-start={start}").recorded("private")) / MIB
        for start in ("fork", "spawn")
    )
    yield "Private memory of a rank", "", f"{forked:.0f} MiB", f"{spawned:.0f} MiB if spawned"


def scale():
    seconds = ours("ours.py", TESTS=3, RANKS=64).each_further()
    yield "Each further 64-rank all_reduce test", "", f"{seconds:.1f} s", ""
    run = ours("ours.py", TESTS=2000)
    early, whole = run.each_further(0, 200) * 1000, run.each_further() * 1000
    yield "Each test, of the first 200 and of 2,000", "", f"{early:.0f} and {whole:.0f} ms", ""
    descriptors, processes = (
        "{} and {}".format(*pair) for pair in zip(*run.resources, strict=True)
    )
    yield "Descriptors at test 200 and 2,000", "", descriptors, ""
    yield "Processes at test 200 and 2,000", "", processes, ""


def plain_and_traced(ranks):
    run = ours("probes.py", "-k", "loop", "--c10d-diagnose=off", RANKS=ranks)
    return (statistics.median(run.recorded(kind)) * 1e6 for kind in ("plain", "traced"))


def tracing():
    plain, traced = plain_and_traced(ranks=2)
    title = "A small all_reduce, without and with the trace"
    yield title, "", f"{plain:.0f} and {traced:.0f} µs", f"{traced / plain - 1:+.0%}"
    # With no peer to wait for, the trace's cost stands out from the noise.
    plain, traced = plain_and_traced(ranks=1)
    title = "The same on one rank"
    yield title, "", f"{plain:.0f} and {traced:.0f} µs", f"{traced - plain:+.0f} µs a call"


def rules():
    for body, name in (("ddp", "DDP"), ("fsdp", "FSDP2")):
        pairs = [
            [
                ours("ours.py", f"--c10d-rules={rules}", TESTS=41, BODY=body).each_further(first=1)
                for rules in ("off", "nccl")
            ]
            for _ in range(3)
        ]
        plain, held = (statistics.median(each) * 1000 for each in zip(*pairs, strict=True))
        title = f"Each further {name} test, without and with NCCL's rules"
        yield title, "", f"{plain:.0f} and {held:.0f} ms", f"{held / plain:.2f}x"


def recording():
    def each_further(workload, *args, **variables):
        return ours(workload, *args, TESTS=41, BODY="ddp", **variables).each_further(first=1)

    runs = [
        [
            each_further("ours.py"),
            each_further("ours.py", "--c10d-rules=replicas"),
            each_further("recorded.py", "-k", "test_ddp", HOW="__call__"),
            each_further("recorded.py", "-k", "test_ddp", HOW="record"),
        ]
        for _ in range(3)
    ]
    times = [statistics.median(each) * 1000 for each in zip(*runs, strict=True)]
    for title, (plain, more) in (
        ("Each further DDP test, without and with the rule `replicas`", times[:2]),
        ("Each further DDP function, with `run_ranks` and with `record`", times[2:]),
    ):
        yield title, "", f"{plain:.0f} and {more:.0f} ms", f"{more / plain:.2f}x"


def transformers_step(title, option):
    def step(*args):
        return statistics.median(ours("transformer.py", *args).recorded("step")) * 1000

    pairs = [(step(), step(option)) for _ in range(3)]
    plain, other = map(statistics.median, zip(*pairs, strict=True))
    title = f"A DDP step of a small transformer, {title}"
    return title, "", f"{plain:.0f} and {other:.0f} ms", f"{other / plain:.2f}x"


def pretend():
    yield transformers_step("on the CPU and on pretend GPUs", "--c10d-pretend-gpus")


def training():
    yield transformers_step("without and with the rules of training", "--c10d-rules=training")
    run = ours("transformer.py", "--c10d-rules=training", LAYERS=1, STEPS=1000)
    early, late = (size / MIB for size in run.recorded("resident"))
    title = "Memory of a rank and the controller under those rules, after 100 and 1,000 steps"
    yield title, "", f"{early:.0f} and {late:.0f} MiB", f"{late - early:+.0f} MiB"


def growth_of_memory(title, workload, tests):
    few, many = (ours(workload, only=[test]).peak_memory / MIB for test in tests)
    return title, "", f"{few:.0f} and {many:.0f} MiB", f"{many - few:+.0f} MiB"


def recording_memory():
    title = "Peak memory of the controller, comparing 3 and 30 steps of 10 million parameters"
    tests = [f"test_ten_million[{steps}]" for steps in (3, 30)]
    yield growth_of_memory(title, "recorded.py", tests)
    peak = ours("recorded.py", only=["test_hundred_megabytes"]).peak_memory / MIB
    yield "The same for one parameter of 100 MB, under Adam", "", f"{peak:.0f} MiB", ""


def shake():
    def each_further(steps, *args):
        run = ours("ours.py", *args, TESTS=7, BODY="steps", STEPS=steps)
        return run.each_further(first=1) * 1000

    for steps in (20, 200):
        pairs = [(each_further(steps), each_further(steps, "--c10d-shake")) for _ in range(3)]
        plain, shaken = map(statistics.median, zip(*pairs, strict=True))
        title = f"Each further DDP test of {steps} steps, plain and shaken"
        yield title, "", f"{plain:.0f} and {shaken:.0f} ms", f"{shaken / plain:.1f}x"


def long_run():
    before, after = (size / MIB for size in ours("probes.py", "-k", "long").recorded("resident"))
    title = "Memory of a rank and the controller after 100,000 and 1,000,000 calls"
    yield title, "", f"{before:.1f} and {after:.1f} MiB", ""


def analysis():
    for size in (1024, 4096):
        output = python(WORKLOADS / "analysis.py", size, folder=WORKLOADS)
        matched, stuck = map(float, output.split())
        title = f"Analysing one collective of {size:,} ranks, matched and deadlocked"
        yield title, "", f"{matched:.1f} and {stuck:.1f} ms", ""


def rules_memory():
    title = "Peak memory of the controller under NCCL's rules, for 10,000 and 100,000 calls"
    tests = [f"test_under_the_rules[gloo-2-{calls}]" for calls in (10_000, 100_000)]
    yield growth_of_memory(title, "probes.py", tests)


MEASURES = {
    measure.__name__: measure
    for measure in (
        *(all_reduce, ddp, fresh, release, hundred, thousand, conformance, adopt, spawn, script),
        *(imports, memory, scale, tracing, rules, long_run, analysis, rules_memory),
        *(recording, recording_memory, shake, pretend, training),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"some of {', '.join(MEASURES)}; default all")
    chosen = parser.parse_args().measures or MEASURES
    if unknown := set(chosen) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()!r}; choose from {', '.join(MEASURES)}")
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "pytest"))
    print(
        f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        *versions,
        sep=", ",
    )
    print("\n| Work | torch's harness | pytest-c10d | Result |\n|---|---|---|---|")
    # Fills the bytecode and file caches for both sides.
    ours("ours.py")
    torchs("torchs_fresh.py")
    for name in chosen:
        for row in MEASURES[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
