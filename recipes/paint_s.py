"""PAINT-s, the paper's light model."""

extends = ["paint"]

model = dict(
    source_tokenizer=dict(width=64),
    translator=dict(width=64),
    head=dict(width=256, depth=4, heads=4),
    target_tokenizer=dict(width=64),
)
