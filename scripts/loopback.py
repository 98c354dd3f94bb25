#!/usr/bin/env python3
"""Run a command in a new network namespace, which has only loopback. It needs Linux's `unshare`."""

import fcntl
import os
import socket
import struct
import sys

INSIDE = "AFFIDAVIT_LOOPBACK_ONLY"
SET_INTERFACE_FLAGS, UP = 0x8914, 0x1

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] != "--inside":
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        again = [sys.executable, __file__, "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--net", *as_root, *again])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    os.execvpe(sys.argv[2], sys.argv[2:], {**direct, INSIDE: "1"})
