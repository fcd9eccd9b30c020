import gc
import threading

import pytest


@pytest.fixture(autouse=True)
def no_thread_stays(small_budgets):
    before = set(threading.enumerate())
    yield
    if set(threading.enumerate()) - before:
        gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(timeout=30)
        assert not thread.is_alive()
    assert gc.isenabled()
