"""The XLA back end: row programs in plain JAX operations, and spellings for its CPU compiler."""
