"""All that the simulated code asks of the engine's insides: where it is running."""

try:
    from affidavit.actors.executors.site import current_site
except ImportError:
    from affidavit.actors.executors.attempt import current_place as current_site


def call_in_progress():
    return current_site.get().call


def step_in_progress():
    site = current_site.get()
    return (getattr(site, "step_pass", None) or site.attempt).token.step
