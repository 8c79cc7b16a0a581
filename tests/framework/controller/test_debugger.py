"""The debugger, on a real pseudo-terminal."""

import sys

import pytest

pexpect = pytest.importorskip("pexpect")
pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal"),
    # pexpect forks only to start a program, but an xdist worker has threads.
    pytest.mark.filterwarnings("ignore:.*use of forkpty"),
]

# Earlier releases of pdb stop at the line after it.
STOPS_AT_THE_CALL = sys.version_info >= (3, 13)
SUITE = """
    import time, pytest, torch, torch.distributed as dist

    @pytest.mark.ranks(2, timeout=3)
    def test_turns(world):
        tensor = torch.tensor([world.rank + 1])
        breakpoint()
        dist.all_reduce(tensor)
        assert tensor.item() == 20

    @pytest.mark.ranks(2)
    def test_torchs(world):
        mine = f"of {world.rank}"
        dist.breakpoint(1)
        mine += " and later"
        assert mine

    @pytest.mark.ranks(2)
    def test_fails(world):
        secret = 100 + world.rank
        assert world.rank == 0
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_hangs(world):
        secret = 200 + world.rank
        if world.rank:
            dist.barrier()

    def test_called(run_ranks):
        def function(world, secret):
            dist.all_reduce(secret)
        run_ranks(1, function, 300)

    @pytest.mark.ranks(2)
    def test_quits():
        breakpoint()

    def test_never_reached():
        pass
"""


class Terminal:
    def __init__(self, project, *args):
        project.write("test_it.py", SUITE)
        self.child = pexpect.spawn(
            sys.executable,
            ["-m", "pytest", "-p", "no:randomly", "--color=no", *args],
            cwd=project.folder,
            env=project.environment({"TERM": "dumb"}),
            encoding="utf-8",
            timeout=120,
        )

    def prompt(self):
        """The rank that asks, and what came before."""
        self.child.expect(r"\[rank (\d)\] \(Pdb\) ")
        return int(self.child.match[1]), self.child.before

    def answer(self, line):
        self.child.sendline(line)
        return self.prompt()

    def end(self, line):
        self.child.sendline(line)
        self.child.expect(pexpect.EOF)
        self.child.close()
        return self.child.before


@pytest.fixture
def open_terminal(project):
    opened = []
    yield lambda *args: opened.append(Terminal(project, *args)) or opened[-1]
    for terminal in opened:
        terminal.child.close(force=True)


def test_a_whole_run(open_terminal, start):
    terminal = open_terminal(start, "--pdb")
    first, shown = terminal.prompt()
    if STOPS_AT_THE_CALL:
        assert "-> breakpoint()" in shown
        shown = terminal.answer("next")[1]
    assert "-> dist.all_reduce(tensor)" in shown
    # Longer than the deadline, with the other rank waiting for its turn.
    rank, shown = terminal.answer("time.sleep(4); tensor.fill_(10).item() + 1")
    assert (rank, "\n11\r" in shown) == (first, True)
    # This step needs the other rank, which gets the terminal meanwhile.
    assert terminal.answer("next")[0] == 1 - first
    terminal.answer("!tensor.fill_(10)")
    rank, shown = terminal.answer("continue")
    assert (rank, "-> assert tensor.item() == 20" in shown) == (first, True)

    assert terminal.answer("continue")[0] == 1
    assert "'of 1'" in terminal.answer("p mine")[1]
    assert '-> mine += " and later"' in terminal.answer("next")[1]

    rank, shown = terminal.answer("continue")
    assert (rank, ">       assert world.rank == 0" in shown) == (1, True), shown
    assert "101" in terminal.answer("p secret")[1]

    rank, shown = terminal.answer("continue")
    assert (rank, "deadlock: rank 1 waits in barrier" in shown) == (1, True)
    assert "201" in terminal.answer("p secret")[1]

    terminal.answer("continue")
    assert "301" in terminal.answer("p secret + 1")[1]

    terminal.answer("continue")
    ending = terminal.end("quit")
    assert "Interrupted: the debugger was quit" in ending
    assert "4 failed, 2 passed" in ending


@pytest.mark.exhaustive
def test_trace_stops_at_the_first_line(open_terminal):
    terminal = open_terminal("--trace", "-k", "fails")
    first, shown = terminal.prompt()
    assert "-> secret = 100 + world.rank" in shown
    assert terminal.answer("continue")[0] == 1 - first
    assert "1 failed" in terminal.end("continue")


@pytest.mark.parametrize(
    ("args", "why"),
    [
        (["--pdb", "--trace"], "there is no terminal"),
        pytest.param(["-n", "1"], "xdist", marks=pytest.mark.exhaustive),
    ],
)
def test_with_no_terminal_it_says_so(project, args, why):
    project.write("test_it.py", SUITE)
    run = project.run(*args, "-k", "turns or torchs or fails")
    for name in ("test_turns", "test_torchs"):
        assert f"the debugger cannot stop in a rank: {why}" in run[name].text
    assert "assert 1 == 0" in run["test_fails"].text
    assert ("--pdb and --trace cannot stop in a rank" in run.output) == ("--pdb" in args)
