"""Exact int32 histograms of runs of rows.

    accumulate(store, words, values, order, runs, packing, levels=None) -> store

store: int32[members, slots, pairs, 256, windows, 2]. The slots to be filled must hold zeros.
words: int32[rows, words], laid out by `packing`.
values: int32[members, pairs, rows, 2], such as a gradient and a Hessian. No sum may leave int32.
order: int32[members, rows], lists of rows. A negative entry is skipped.
runs: int32[members, nodes, 3], each node's (begin, size) in `order` and its slot. One of size 0 is skipped.
levels: A promise that first values lie within +-levels / 2 and second ones in [0, levels], at most 126. A kernel
    can then add both in one word.

Windows that only pad the layout may hold anything afterwards.
"""
