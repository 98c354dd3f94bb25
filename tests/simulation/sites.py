"""All that the simulated code asks of the engine's insides: where it is running."""

from affidavit.actors.executors.call_site import current_site


def call_in_progress():
    return current_site.get().call


def step_in_progress():
    return current_site.get().step_pass.token.step


def run_in_progress():
    return current_site.get().step_pass.token.key[1]
