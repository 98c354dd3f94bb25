"""Hosts in network namespaces of their own, each joined to the tests' namespace by a veth pair.

The tests' namespace is the one that scripts/loopback.py made, so nothing has a route out. A host's
has no name, and goes when its last process ends.
"""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.postgres.servers import system_program

NEAR_MAC, FAR_MAC, NOBODYS_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:ff"


def ip(*commands, inside=(), check=True):
    done = subprocess.run(
        [*inside, system_program("ip"), "-batch", "-"],
        input="\n".join(commands) + "\n",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


class Network(ExitStack):
    """Hosts reach the tests' namespace at `address`, and can't reach each other."""

    def __enter__(self):
        if "AFFIDAVIT_LOOPBACK_ONLY" not in os.environ:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("it needs network namespaces: run `scripts/dev.py postgres` on Linux")
        assert not ip("route show default").stdout, "there is a route out"
        # An address can be added only once, so tests that run at the same time get different ones.
        for self._number in range(256):
            self.address = f"10.{self._number}.0.1"
            added = ip(f"address add {self.address}/32 dev lo", check=False)
            if added.returncode == 0:
                break
        assert added.returncode == 0, added.stderr
        self.callback(ip, f"address delete {self.address}/32 dev lo")
        self._hosts = 0
        return self

    def host(self):
        self._hosts += 1
        holder = self.enter_context(empty_namespace())
        link = f"host{self._number}-{self._hosts}"
        ip(
            f"link add name {link} address {NEAR_MAC} type veth"
            f" peer name eth0 address {FAR_MAC} netns {holder}"
        )
        self.callback(ip, f"link delete dev {link}")
        return Host(holder, link, f"10.{self._number}.1.{self._hosts}", self.address)


class Host:
    """The tests reach it at `address`. It has its own loopback, and shares the machine's files."""

    def __init__(self, holder, link, address, server):
        self.address, self._link, self._server = address, link, server
        self._inside = ["nsenter", f"--net=/proc/{holder}/ns/net"]
        ip(f"address add {server} peer {address} dev {link}", f"link set dev {link} up")
        up = ("link set dev lo up", "link set dev eth0 up")
        ip(f"address add {address} peer {server} dev eth0", *up, inside=self._inside)
        self.mend()

    @contextmanager
    def popen(self, command, **options):
        """Gives the command's own process. On leaving, ends it and any process that it started."""
        command = [*self._inside, *map(str, command)]
        with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def cut(self):
        """Loses every packet to and from the host, and tells neither end.

        Each end sends to a hardware address that nobody has. A link that is down, or a queue that
        drops, would give the sender's TCP an error.
        """
        self._send_to(NOBODYS_MAC, NOBODYS_MAC)

    def mend(self):
        self._send_to(NEAR_MAC, FAR_MAC)

    def _send_to(self, near, far):
        ip(f"neighbour replace {self.address} lladdr {far} dev {self._link} nud permanent")
        outward = f"neighbour replace {self._server} lladdr {near} dev eth0 nud permanent"
        ip(outward, inside=self._inside)


@contextmanager
def empty_namespace():
    """Gives the id of a process in it, which ends with its input, even if the tests are killed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes) as holder:
        try:
            assert holder.stdout.readline(), "can't make a network namespace"
            yield holder.pid
        finally:
            holder.kill()
