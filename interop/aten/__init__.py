"""torch's ATen operators in JAX, by kind. Importing this registers them all."""

from interop.aten import (  # noqa: F401
    creation,
    guarded,
    indexing,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    shapes,
)
