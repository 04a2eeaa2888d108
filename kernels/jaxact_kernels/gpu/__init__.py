"""Row kernels for NVIDIA GPUs, in Pallas Mosaic GPU."""
