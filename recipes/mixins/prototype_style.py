"""PRINTER's style prototypes for any method's translator."""

model = dict(style=dict(type="sinkhorn", count=32, queue=256, width=16, hidden=32))

stages = dict(translator=dict(train=dict(style=1)))
