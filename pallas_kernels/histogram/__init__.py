"""Exact int32 histograms of ranges of rows.

    accumulate(histograms, words, values, order, row_ranges, packing, packed_levels=None) -> histograms
    store(histograms, sums, slots) -> histograms

histograms: int32[members, slots, pairs, 256, windows, 2]. The slots to be filled must hold zeros. There is one
    (gradient, Hessian) pair, or one for each output of a vector leaf and each limb of exact precision.
words: int32[rows, words], laid out by `packing`.
values: int32[members, pairs, rows, 2], such as a gradient and a Hessian. No sum may leave int32.
order: int32[members, rows], lists of rows. A negative entry is skipped.
row_ranges: int32[members, nodes, 3], each node's (begin, size) in `order` and its slot. One of size 0 is skipped.
packed_levels: A promise that first values lie within +-n / 2 and second ones in [0, n], for this n of at most 126.
    A kernel can then add both in one word.

`store` writes `sums`, which has nodes in place of slots, to `slots`, int32[members, nodes]. A negative one is skipped.

Integer addition is associative, so the result is deterministic in whatever order rows are added.
Windows that only pad the layout may hold anything afterwards.
"""
