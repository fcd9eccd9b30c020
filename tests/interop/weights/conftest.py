import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable(exact_products):
    torch.manual_seed(0)
