"""Raising errors in a tool, and looking at their copies."""

import pytest


def raising(error):
    def fail():
        raise error

    return fail


def raised_by(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def not_kept(name):
    return pytest.raises(AttributeError, match=f"{name} was not kept")
