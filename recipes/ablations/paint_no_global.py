"""Without the global AdaLN condition."""

extends = ["paint"]

model = dict(head=dict(global_context=False))
