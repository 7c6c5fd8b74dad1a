"""A few smooth parameters: Newton steps, optax, and implicit derivatives."""
