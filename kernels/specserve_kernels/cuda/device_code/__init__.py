"""The Triton kernels. Parameters in capitals are fixed at compile time.

They are batch-invariant by three rules. A sum over inputs or keys is a chain of `tl.dot`, whose bits do not depend on
the tile. Any other sum runs in a kernel that has one shape. The compiler may not fuse multiplies and adds by itself.
"""
