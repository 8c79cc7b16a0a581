"""Sees to it that a `pytest_sessionfinish` hook never goes by a part of the run.

Such a hook may judge the run, or delete files, by state that tests and fixtures have filled. A
ranked test fills its ranks' copies of that state, and nothing says how those should add up. So
nothing is copied. Each rank tells which of the state has changed (`sender`), and the controller
then refuses the hook (`receiver`). A plugin that hands its state over itself, as it would under
xdist, is left alone.
"""
