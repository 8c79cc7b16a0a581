"""Brings verdicts, output and the debugger to pytest and the user."""
