"""Spares a nested run's fork servers the import of torch, which is half of what such a run costs.

As a program, this imports torch and listens at an address. `ask` runs in a server's place. It has
this program fork the real server, with its own files and variables, and ends as that does.
"""

import json
import os
import select
import signal
import socket
import sys

AHEAD = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "pytest_c10d.rank.startup.boot",
    "pytest_c10d.run_ranks.bodies",
    "pytest_c10d.tracing.sampler",
)


def ask(address, channel):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\0"], [1, 2, channel])
        os.close(channel)
        server.sendall(json.dumps([dict(os.environ), os.getcwd()]).encode() + b"\n")
        status = int(server.makefile().readline())
    os._exit(status) if status >= 0 else os.kill(os.getpid(), -status)


def accept(address):
    """Returns a client's socket, in a process forked for it. Ends when stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            # Not before, since few runs need the later seats.
            for name in AHEAD:
                __import__(name)
            __import__("gc").freeze()
            client = listener.accept()[0]
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
            client.close()
    os._exit(0)


def look_after(pid, client):
    from pytest_c10d.launch.keeper import kill_tree

    # Not every build of Python has os.pidfd_open.
    while not select.select([client], [], [], 0.02)[0]:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
            os._exit(0)
    kill_tree(pid)
    os._exit(0)


def serve(address):
    client = accept(address)
    stdout, stderr, channel = socket.recv_fds(client, 1, 3)[1]
    env, folder = json.loads(client.makefile().readline())
    if pid := os.fork():
        os.close(channel)
        look_after(pid, client)
    client.close()
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["tempfile"].tempdir, sys.argv[1:] = None, ["server", str(channel)]
    from pytest_c10d.rank.startup.boot import main

    main()


def use(addresses):
    """In a controller. A server with other seeds or variables still starts as usual."""
    from pytest_c10d.launch import process

    start, boot = process.Interpreter.__init__, process._BOOT
    asking = f"import runpy, sys; runpy.run_path({__file__!r})['ask']({{!r}}, int(sys.argv[2]))"

    def start_warm(self, workspace, role, seed, env):
        address = addresses.get(str(seed))
        is_warm = address and role == "server" and not env
        process._BOOT = asking.format(address) if is_warm else boot
        start(self, workspace, role, seed, env)

    process.Interpreter.__init__ = start_warm


if __name__ == "__main__":
    serve(sys.argv[1])
