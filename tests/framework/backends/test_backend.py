"""A `Backend`: what it accepts, and that each part of it takes effect in the ranks."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import GLOO, NCCL, Backend, requires_gloo
from pytest_c10d.common.compare import assert_values
from pytest_c10d.common.guarded import Guarded, poison
from pytest_c10d.common.seeded import Wanted, reduced, reducible, seeded


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"unsupported": ["allreduce"]}, "did you mean 'all_reduce'"),
        ({"unsupported": ["gather+avg"]}, "did you mean 'AVG'"),
        ({"unsupported": ["xyzzy"]}, "choose from all_gather, "),
        ({"unsupported": None}, "unsupported must be a list of names"),
        ({"tolerances": {"flaot32": 0.1}}, "unknown dtype 'flaot32'; did you mean 'float32'"),
        ({"tolerances": {"gather": 0.1}}, "unknown dtype 'gather'"),
        ({"tolerances": {"float32": -1}}, "tolerances must be like"),
        ({"tolerances": {"float32": math.nan}}, "tolerances must be like"),
        ({"tolerances": 0.1}, "tolerances must be like"),
        ({"options": object()}, "options must be a function, not its result"),
        ({"device": "cuda:0"}, "device must be a device type"),
        ({"backend": "cpu:gloo,"}, "backend must be text such as"),
        ({"env": {"THREADS": 1}}, "env must be a mapping of text to text"),
        ({"world_sizes": [0]}, "world_sizes must be"),
        ({"known_failures": ["test_x"]}, "known_failures must be a list of KnownFailure"),
    ],
)
def test_a_bad_description_says_what_is_wrong(fields, message):
    with pytest.raises(ValueError, match=message):
        Backend("mine", **fields)


def test_a_combination_rules_out_only_itself():
    mine = Backend("mine", unsupported=["gather+complex64", torch.int16, "all_gather_into_tensor"])
    assert mine.supports("gather", "float32")
    assert mine.supports("scatter", "complex64")
    assert not mine.supports(torch.complex64, "gather", dist.ReduceOp.SUM)
    assert not mine.supports("broadcast", "int16")
    assert not mine.supports("all_gather_single")
    with pytest.raises(ValueError, match="did you mean 'subgroups'"):
        mine.supports("subgroup")


def test_a_variant_keeps_the_rest_and_nothing_can_be_changed():
    variant = dataclasses.replace(GLOO, tolerances={torch.float16: 0.01})
    assert variant.unsupported == GLOO.unsupported
    assert (variant.tolerance("float16"), variant.tolerance(torch.float32)) == (0.01, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        NCCL.device = "cpu"
    with pytest.raises(TypeError):
        variant.tolerances["float32"] = 1


@pytest.mark.parametrize(
    ("got", "wanted", "tolerance", "message"),
    [
        (
            [[1, 2], [3, 4]],
            [[1, 2], [5, 6]],
            {},
            "all_reduce on rank 3: int64, shape (2, 2): first wrong index [1, 0]: "
            "got 3, wanted 5 (2 of 4 elements are wrong)",
        ),
        ([2**62], [2**62 + 1], {}, f"got {2**62}, wanted {2**62 + 1}"),
        ([0.0], [-0.0], {}, "got 0.0, wanted -0.0"),
        ([1.0], [1], {}, "float32, shape (1,): wanted int64, shape (1,)"),
        ([1, 1], [1], {}, "shape (2,): wanted int64, shape (1,)"),
        ([1.0, 2.5], [1.0, 2.0], {"rtol": 0.1}, "first wrong index [1]: got 2.5, wanted 2.0"),
        ([math.nan], [1.0], {"atol": 1e9}, "got nan, wanted 1.0"),
        ([1.0], [math.inf], {"rtol": 0.1}, "got 1.0, wanted inf"),
    ],
)
def test_a_wrong_value_is_located(got, wanted, tolerance, message):
    with pytest.raises(AssertionError) as raised:
        assert_values(torch.tensor(got), torch.tensor(wanted), "all_reduce", rank=3, **tolerance)
    assert message in str(raised.value)


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-9}])
def test_nan_and_infinity_equal_themselves(tolerance):
    values = torch.tensor([math.nan, math.inf, -math.inf, 1.0])
    assert_values(values, -(-values.double()).float(), "broadcast", **tolerance)


@pytest.mark.parametrize(("layout", "place"), [("aligned", -1), ("unaligned", 6), ("gaps", 3)])
def test_a_write_outside_the_tensor_is_located(layout, place):
    values = seeded(torch.int16, (2, 3), "values")
    buffer = Guarded(poison(values), torch.device("cpu"), layout)
    buffer.tensor.copy_(values)
    buffer.check(Wanted(values), "scatter", 0)
    buffer.tensor.as_strided([1], [1], buffer.tensor.storage_offset() + place).zero_()
    with pytest.raises(AssertionError, match=f"wrote outside .* {place} elements from its start"):
        buffer.check(Wanted(values), "scatter", 0)


@pytest.mark.parametrize("ranks", [2, 7])
@pytest.mark.parametrize(("op", "fold"), [("SUM", sum), ("PRODUCT", math.prod), ("MAX", max)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, torch.uint64])
def test_wanted_integers_agree_with_python(dtype, op, fold, ranks):
    inputs = reducible(dtype, op, (ranks, 500), "integers")
    assert reduced(inputs, op).values.tolist() == [fold(column) for column in inputs.T.tolist()]


SUITE = """
import dataclasses, os
import pytest, torch, torch.distributed as dist
from pytest_c10d import GLOO, Backend
from pytest_c10d.common import AbstractCommTest

calls = []

def setup():
    calls.append(("setup", os.environ["FLAVOUR"], dist.is_initialized()))

def init(world, store, timeout):
    calls.append("init")
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)

def new_group(ranks, **arguments):
    calls.append((ranks, arguments))
    return dist.new_group(ranks)

def teardown(world):
    calls.append(("teardown", dist.is_initialized()))

HOOKED = Backend(
    "hooked", env={"FLAVOUR": "plain"}, setup=setup, init=init, new_group=new_group,
    teardown=teardown, options=lambda: "options",
)

@pytest.mark.ranks(2, backend=HOOKED, isolation="process")
def test_hooks(world):
    world.new_group((0, 1), group_desc="both")
    # On gloo a rank that destroys a new group at once can fail a peer that is still connecting.
    dist.barrier()
    world.destroy_group()
    assert calls == [
        ("setup", "plain", False),
        "init",
        ([0, 1], {"group_desc": "both", "pg_options": "options"}),
        ("teardown", True),
    ]

def register():
    def create(group, options):
        calls.append(options)
        return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size)
    dist.Backend.register_backend("optioned", create, extended_api=True, devices=["cpu"])

def options():
    made = dist.ProcessGroupGloo._Options()
    made._threads = 5
    return made

@pytest.mark.ranks(1, backend=Backend("optioned", setup=register, options=options))
def test_options(world):
    world.new_group()
    assert [made._threads for made in calls[-2:]] == [5, 5]

@pytest.mark.ranks(2, backend=Backend("composite", backend="cpu:gloo"))
def test_composite(world):
    assert dist.get_backend_config() == "cpu:gloo"

@pytest.mark.ranks(1, 2, backend=Backend("pairs", backend="gloo", world_sizes=[2]))
def test_sizes(world):
    assert world.size == 2

def lossy():
    exact = dist.all_reduce
    def all_reduce(tensor, *arguments, **keywords):
        return exact(tensor.mul_(1.0001), *arguments, **keywords)
    dist.all_reduce = all_reduce

def variant(name, **fields):
    return dataclasses.replace(GLOO, name=name, backend="gloo", known_failures=(), **fields)

@pytest.mark.ranks(2, isolation="process", backend=[
    variant("honest", unsupported=["all_reduce+int16"]),
    variant("modest", unsupported=["all_reduce+float32"]),
    variant("silent", unsupported=[]),
    variant("lossy", setup=lossy),
    variant("tolerant", setup=lossy, tolerances={"float32": 2e-4}),
])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_cell(world, dtype):
    AbstractCommTest().test_dtype(world, "all_reduce", dtype)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_described.py", SUITE)
    return project.run("-k", "not int16 or honest or silent")


@requires_gloo
@pytest.mark.parametrize("test", ["test_hooks", "test_options", "test_composite"])
def test_the_description_takes_effect(run, test):
    assert run[test].outcome == "passed", run.output


@requires_gloo
@pytest.mark.parametrize(
    ("test", "outcome", "said"),
    [
        ("test_sizes[pairs-1]", "skipped", "unsupported: pairs does not run at world size 1"),
        ("test_sizes[pairs-2]", "passed", ""),
        ("test_cell[honest-2-float32]", "passed", ""),
        ("test_cell[honest-2-int16]", "skipped", "unsupported: honest has no all_reduce+int16"),
        ("test_cell[modest-2-float32]", "failed", "declares unsupported, must raise"),
        ("test_cell[silent-2-int16]", "failed", "Invalid scalar type"),
        ("test_cell[lossy-2-float32]", "failed", "float32, shape (1031,): first wrong index [0]"),
        ("test_cell[tolerant-2-float32]", "passed", ""),
    ],
)
def test_declarations_are_held_to(run, test, outcome, said):
    assert run[test].outcome == outcome, run.output
    assert said in run[test].text + run[test].reason
