"""The CPU fast path: kernels that numba compiles once and keeps on disk.

Each row's sums are taken in one fixed order, so results do not depend on the batch or threads.
"""
