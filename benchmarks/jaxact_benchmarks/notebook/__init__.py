"""What `benchmarks/colab.ipynb` runs: `driver` and `summary` in its kernel, the rest in workers."""
