"""A jaxpr as a flat, editable graph. Differences between jax releases end here."""
