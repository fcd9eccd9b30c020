import pytest


@pytest.fixture(autouse=True)
def _settings(exact_products):
    pass
