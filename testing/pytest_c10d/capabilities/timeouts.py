"""Capabilities that concern timeouts and lost peers."""

FEATURES = {
    "group_timeout": "the timeout given to init_process_group or new_group bounds a call",
    "wait_timeout": "Work.wait(timeout) gives up",
}
