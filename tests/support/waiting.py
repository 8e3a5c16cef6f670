"""Waiting on a condition, with a deadline."""

import time


def wait_until(condition, what, seconds=30, *, despite=()):
    """Return the first truthy result of `condition()`; errors in `despite` mean "not yet"."""
    start = time.monotonic()
    while True:
        try:
            if last := condition():
                return last
        except despite as error:
            last = error
        waited = time.monotonic() - start
        if waited > seconds:
            raise AssertionError(f"Waited {seconds} s for {what}; last saw {last!r}")
        # Quick at first, then sparing: in the guest, polling slows what it waits for.
        time.sleep(min(0.01 + waited / 5, 1))


def wait_for_value(read, wanted, seconds=30, *, despite=()):
    """Wait until `read()` equals `wanted`, and on failure show how they differ."""
    seen = []

    def matches():
        seen[:] = [read()]
        return seen[0] == wanted

    try:
        wait_until(matches, repr(wanted), seconds, despite=despite)
    except AssertionError:
        if not seen:
            raise
        raise AssertionError(f"Waited {seconds} s for {wanted!r}; last saw {seen[0]!r}") from None
