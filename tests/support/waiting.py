import time


def wait_until(condition, timeout=30):
    """The condition's first true value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still not true after {timeout} s"
        time.sleep(0.01)
    return value
