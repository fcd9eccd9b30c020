"""A torch module as a pure JAX function, by way of `torch.export`."""
