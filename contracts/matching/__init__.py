"""Whether a call is answered from the record, sent, held or a divergence. There is no clock here.

Each execution of a step's or a tool's code, with its map items, has one `Matcher`. That is given
the code's `History` and a `MatchPolicy`, and is then told of every `IncomingCall`.

A *turn* is one moment in the order of the calls: the code asks for a call, gets its answer, or
gives up on it. A *lane* is the number that turns give to the task which asked. A *binding* call is
a recorded write or model call, which a later pass must ask for again. A *branch* is a map or a
child flow, which is matched like a call but has a path in place of an id.
"""
