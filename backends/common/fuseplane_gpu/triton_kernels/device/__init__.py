"""Triton code. Arithmetic is float32, and is rounded to the activations' type wherever the op's reference rounds.

Names in capitals are fixed at build time. Offsets of rows, blocks and experts are 64-bit.
A shape with a form's field in it goes to `tl.full`, for Triton 3.6 cannot pass it to `tl.zeros`.
"""
