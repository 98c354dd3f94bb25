"""Property tests of our own parsers. They draw the same few examples every time, unless
FUZZ_EXAMPLES asks for that many fresh ones."""

import os

from hypothesis import HealthCheck, settings

fresh = int(os.environ.get("FUZZ_EXAMPLES", "0"))
settings.register_profile(
    "parsers",
    max_examples=fresh or 100,
    derandomize=not fresh,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("parsers")
