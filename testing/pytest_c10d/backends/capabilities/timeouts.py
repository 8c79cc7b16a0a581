"""Capabilities that concern timeouts and lost peers."""

FEATURES = {
    "call_timeout": "the timeout in one call's options, such as AllreduceOptions, bounds that call",
    "group_timeout": "the timeout given to init_process_group or new_group bounds a call",
    "timeout_errors": "a timeout or a lost peer raises; without this a watchdog ends the process",
    "wait_timeout": "Work.wait(timeout) gives up",
}
