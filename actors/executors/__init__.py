"""The executors: run steps and tools, and answer calls from the record.

A write goes from `entry` to `calls.tools`, which binds its arguments, and `calls.open_call`, which
asks the matcher about it. `calls.dispatch` proposes it to the planner, `calls.tool_runner` runs the
tool and reports its outcome, and `outcomes` makes the step's copy from the stored bytes.
"""
