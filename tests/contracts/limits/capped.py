"""A Python process that the system ends if it takes too much memory or processor time."""

import resource
import subprocess
import sys


def capped(*arguments, megabytes=1024, cpu_seconds=30, **options):
    """Run `python ARGUMENTS`. `options` go to `subprocess.run`."""
    # The child sets its own caps, since `preexec_fn` isn't safe beside threads.
    launcher = (
        "import os, resource, sys\n"
        f"resource.setrlimit({resource.RLIMIT_DATA}, ({megabytes} << 20,) * 2)\n"
        f"resource.setrlimit({resource.RLIMIT_CPU}, ({cpu_seconds},) * 2)\n"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    command = [sys.executable, "-c", launcher, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
