import time


def wait_until(condition, timeout=30):
    """The condition's first true value. It is asked less often as time passes, to leave the cores to the workers."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still not true after {timeout} s"
        time.sleep(min(max(waited / 10, 0.01), 0.05))
    return value
