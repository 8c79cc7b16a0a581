"""Runs ranks on several machines, under the processes that torchrun has launched.

Rank 0's launched process is the leader, and runs the tests. Each of the others is a follower, which
starts and watches ranks for the leader. See docs/ci.md.
"""
