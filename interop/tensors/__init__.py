"""Live torch tensors and modules. Everything in here imports torch."""
