"""The name of a place, as it may be shown and recorded."""

import re

# A password can hold a slash, and a bucket's name can't hold a colon.
_CREDENTIALS = re.compile(r"(?<=://)([^/]*@|[^/]*:.*?@)")


def without_credentials(location: str) -> str:
    """A URL without its user, password, query and fragment, none of which obstore reads."""
    if "://" not in location:
        return location
    return re.split("[?#]", _CREDENTIALS.sub("", location, count=1))[0]
