"""Pallas row kernels (`gpu`, `tpu`) and the tile maths (`maths`) that they share with XLA.

Only `gpu.kernel` and `tpu.kernel` import Pallas.
"""
