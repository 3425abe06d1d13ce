"""Cuts a block's `forward` into pieces that can be compiled, around the statements that cannot.

A piece is a run of statements, made into a small block of its own, so it is traced, built and stored like any other.
The statements between pieces run as plain Python on the live block, with whatever shapes and state they have.
"""
