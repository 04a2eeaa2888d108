"""Row kernels for CPUs: the tile maths as LLVM vector code, run on XLA's threads through its FFI.

`kernel` is the way in. `plan` chooses how to walk the arrays, `steps` turns the program into a
`graph` of elementwise operations, `panel` and `handler` write the code, and `compiler` loads it.
"""
