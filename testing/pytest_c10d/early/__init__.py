"""Code that runs as an interpreter starts, before the user's program.

It imports only built-in modules. Any other would hide a namesake that lies beside a script, and
the script would then pass here and fail under torchrun.
"""
