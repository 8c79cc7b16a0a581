"""Makes sure that a `pytest_sessionfinish` hook never acts on the state of only a part of the run.

Such a hook may judge the run, or delete files, based on state that tests and fixtures have filled.
A ranked test fills its ranks' copies of that state, and nothing says how those copies should be
merged. So nothing is copied. Instead each rank reports which state has changed (`sender`), and the
controller then refuses to call the hook (`receiver`). A plugin that hands its state over itself, as
it would under xdist, is left alone.
"""
