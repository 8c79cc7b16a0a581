"""The ways to start NCCL, its options and its environment."""

import dataclasses
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_nccl, requires_nccl_version

pytestmark = requires_nccl


def ranks(*sizes, backend=NCCL, **env):
    # NCCL reads its environment once in a process.
    return pytest.mark.ranks(*sizes, backend=backend, init=False, isolation="process", env=env)


def init(world, **arguments):
    dist.init_process_group(
        "nccl", store=world.store, rank=world.rank, world_size=world.size, **arguments
    )


@ranks(1, 2)
def test_init_without_a_device(world, check_all_reduce):
    init(world)
    check_all_reduce()


@ranks(2, TORCH_NCCL_USE_COMM_NONBLOCKING="1")
@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_non_blocking_init(world, check_all_reduce, eager):
    init(world, device_id=world.device if eager else None)
    check_all_reduce()
    check_all_reduce(dist.new_group())


@requires_nccl_version((2, 23), "for several roots")
@ranks(2, TORCH_NCCL_RANKS_PER_ROOT="1")
def test_init_with_several_roots(world, check_all_reduce):
    init(world, device_id=world.device)
    check_all_reduce()


@ranks(2, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ENV")
@pytest.mark.filterwarnings("ignore:backend_options._timeout was specified")
def test_options_take_effect(world, check_all_reduce, tmp_path, monkeypatch):
    log = tmp_path / "nccl.log"
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(log))
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.min_ctas, options.config.max_ctas = 2, 4
    init(world, pg_options=options, timeout=timedelta(minutes=3))
    check_all_reduce()
    assert dist.group.WORLD._get_backend(world.device).options.is_high_priority_stream
    assert "Min CTAs set to 2" in log.read_text()
    assert "Max CTAs set to 4" in log.read_text()


# One rank: a second would wait in the store for the id that rank 0 fails to make.
@ranks(1, NCCL_SOCKET_IFNAME="=no-such-nic")
def test_unknown_interface_is_an_error(world, check_all_reduce, nccl_error):
    with pytest.raises(nccl_error, match="NCCL"):
        init(world)
        check_all_reduce()


@ranks(1, TORCH_NCCL_BLOCKING_WAIT="perhaps")
def test_junk_in_the_blocking_wait_variable_is_refused(world):
    with pytest.raises(RuntimeError, match="TORCH_NCCL_BLOCKING_WAIT"):
        init(world)


@ranks(
    2,
    backend=dataclasses.replace(NCCL, device_index=lambda rank: 0),
    # Both undo what --c10d-share-gpu sets.
    NCCL_MULTI_RANK_GPU_ENABLE="0",
    NCCL_HOSTID="one-host",
)
def test_two_ranks_on_one_gpu_are_refused(world, nccl_error):
    with pytest.raises(nccl_error, match=r"Duplicate GPU|invalid usage"):
        init(world, device_id=world.device)
        dist.all_reduce(torch.ones(1, device=world.device))


def test_debug_output_reaches_the_report(pytester, monkeypatch):
    # Named, since the outer run may have had to do without installed plugins.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_c10d.plugin")
    pytester.makepyfile("""
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(1, backend="nccl", env={"NCCL_DEBUG": "INFO"})
        def test_fails(world):
            dist.all_reduce(torch.ones(1, device=world.device))
            assert False
    """)
    result = pytester.runpytest_subprocess(timeout=300)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*NCCL INFO*"])
