"""Keeps the files that one launch writes apart from the next launch's, and from the user's own.

`early.writes` reports each write before it is made. No write is imitated or redirected: the file
system is prepared first, and the program then goes on.
"""
