"""Intents that the store withholds, in the commit that holds them.

Such an intent is followed in that commit by the one event of a chain of the store's own. So the
run's next owner, and the store's next holder, know that the call was never sent.
"""

WITHHELD_CHAIN = "~withheld:"


def withheld_chain(run_id: str, seq: int) -> str:
    """`seq` is the intent's."""
    return f"{WITHHELD_CHAIN}{run_id}:{seq}"
