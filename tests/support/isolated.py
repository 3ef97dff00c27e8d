"""Runs commands in namespaces with no route out. Ray probes clouds' metadata addresses, so it starts nowhere else.

One command, on a machine that has only loopback:

    subprocess.run(isolated([PROGRAM, "train", ...]))

Or several, on two machines with a cable between them:

    with network(machines=2) as (first, second):
        subprocess.run(first.command(["ray", "start", "--head", f"--node-ip-address={first.address}"]))

The file system is shared. When the command or the `with` block ends, so does every process in the namespaces. Process
ids differ inside, so signal one that a command reported with `first.command(["kill", pid])`. In a shell:

    python -m tests.support.isolated COMMAND...

It needs util-linux and iproute2. A user other than root is root in a user namespace.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin") or "ip"
IS_ISOLATED = "TESTS_ARE_ISOLATED" in os.environ
SERVER = """
import select, socket
servers = [socket.create_server(("", port)) for port in (80, 8000)]
print(flush=True)
while True:
    for server in select.select(servers, [], [])[0]:
        with server.accept()[0] as client:
            client.sendall(b"hello")
"""
"""A script that says hello on two ports of every address, and prints a line once it listens."""

_IS_ROOT = os.geteuid() == 0
_UNSHARE = [
    *("setpriv", "--pdeathsig", "KILL", "unshare"),
    *([] if _IS_ROOT else ["--user", "--map-root-user"]),
    *("--net", "--pid", "--mount-proc", "--kill-child"),
]
# By default Ray's workers have a low priority, and other tests would starve them.
_VARIABLES = ["HF_HUB_OFFLINE=1", "RAY_USAGE_STATS_ENABLED=0", "RAY_worker_niceness=0", "TESTS_ARE_ISOLATED=1"]
# Ray and torch look up the machine's own name, and would wait for a name server that is out of reach.
_NO_NAME_SERVER = "[ ! -f /etc/resolv.conf ] || mount --no-mtab --bind /dev/null /etc/resolv.conf"
# The `exit` keeps the shell, which reaps orphans, from replacing itself with the command.
_SHELL = ["bash", "-c", f'{_NO_NAME_SERVER}; {IP} link set lo up && "$@"; exit $?', "-"]


def isolated(command):
    """The arguments that run `command` in new namespaces."""
    return [*_UNSHARE, "env", *_VARIABLES, *_SHELL, *map(str, command)]


@dataclass(frozen=True)
class Machine:
    address: str
    _entry: tuple[str, ...]

    def command(self, command, cwd=None):
        """The arguments that run `command` here. Entering the namespaces would lose a `cwd` given to subprocess."""
        return [*self._entry, "env", f"--chdir={cwd or Path.cwd()}", *_VARIABLES, *map(str, command)]


@contextmanager
def network(machines=2):
    """One machine or two, at addresses that are reserved for documentation. They share their process ids."""
    assert machines in (1, 2)
    with _holding(_UNSHARE) as (outer, _):
        user = () if _IS_ROOT else ("--user", "--preserve-credentials")
        entry = ("nsenter", f"--target={outer}", *user, "--net", "--mount", f"--pid=/proc/{outer}/ns/pid_for_children")
        with _cabled(entry) as pair:
            yield pair[:machines]


def network_here():
    """For a process that is isolated already: two machines, of which the first is its own."""
    assert IS_ISOLATED
    return _cabled(())


@contextmanager
def _cabled(entry):
    with _holding([*entry, "unshare", "--net"]) as (_, peer):
        pair = Machine("192.0.2.1", entry), Machine("192.0.2.2", (*entry, "nsenter", f"--target={peer}", "--net"))
        _ip(pair[0], f"link add cable type veth peer name cable netns {peer}")
        for machine in pair:
            _ip(machine, f"address add {machine.address}/24 dev cable")
            _ip(machine, "link set cable up")
            # Ray takes the address of the default route for its own. The route ends at the other end of the cable.
            _ip(machine, "route add default dev cable")
        yield pair


@contextmanager
def _holding(prefix):
    """Keeps namespaces alive until its input closes. Gives the process id out here, and the holder's inside."""
    command = [*prefix, *_SHELL, "sh", "-c", "echo $$ && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        inner = holder.stdout.readline()
        assert inner, "cannot make namespaces: this needs root or user namespaces, util-linux and iproute2"
        yield holder.pid, int(inner)


def _ip(machine, arguments):
    subprocess.run(machine.command([IP, *arguments.split()]), check=True)


if __name__ == "__main__":
    sys.exit(subprocess.run(isolated(sys.argv[1:])).returncode)
