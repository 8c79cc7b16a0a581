"""Keeps the files that one launch writes from the next, and from the user's own.

`early.writes` tells of each write before it is made. No write is imitated or sent elsewhere: the
file system is put in order first, and the program then goes on.
"""
