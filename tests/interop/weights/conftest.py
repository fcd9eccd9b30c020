import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable(exact_products, quick_compiles):
    torch.manual_seed(0)
