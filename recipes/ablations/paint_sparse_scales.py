"""The scales 1, 2, 4, 8 and 16."""

extends = ["paint"]

_scales = dict(scales=[1, 2, 4, 8, 16])
model = dict(source_tokenizer=_scales, target_tokenizer=_scales)
