import time

import pytest

DAY_SECONDS = 86_400


@pytest.fixture(autouse=True)
def within_one_day():
    """At midnight in UTC the service, which has the real clock, renews every allowance."""
    if (left := DAY_SECONDS - time.time() % DAY_SECONDS) < 300:
        time.sleep(left)
