"""The tile maths (`maths`), and the back ends that run it: `xla`, `cpu`, `gpu` and `tpu`.

Importing this package, `backends` or a `plan` module imports neither Pallas nor llvmlite.
"""
