"""Code that runs as an interpreter starts, before the user's program.

This package imports only built-in modules. Any other import would hide a module of the same name
that lies beside a script, and the script would then pass here and fail under torchrun.
"""
