"""Whether a call is answered from the record, sent, held or a divergence. There is no clock here.

A *body* is one execution of a step's or a tool's own code, with its map items. Each has a
`Matcher`, which is given a `Policy` and the body's `History`, and is told of every call.
"""
