"""The parts that the communication tests share: calls as data, and code to make and check them.

A test describes a `Call`, and gives it to a `Party`, which stands for the ranks of one group. The
party has `plans.py` fill in an `Exchange`, which makes the call on this rank and checks the
buffers.
"""
