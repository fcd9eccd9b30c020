"""A transformers `config.json` as a built-in model's. Anything else is refused by name."""
