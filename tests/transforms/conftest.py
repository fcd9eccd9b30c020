import pytest


@pytest.fixture(autouse=True)
def _settings(quick_compiles, exact_products):
    pass
