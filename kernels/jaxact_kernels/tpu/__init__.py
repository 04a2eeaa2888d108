"""Row kernels for TPUs, in Pallas Mosaic."""
