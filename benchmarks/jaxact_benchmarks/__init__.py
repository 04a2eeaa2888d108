"""Benchmarks of jaxact beside its peers. Start with `python -m jaxact_benchmarks --help`."""
