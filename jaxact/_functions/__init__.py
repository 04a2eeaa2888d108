"""The public functions: each with its signature, its formula and its backward pass."""
