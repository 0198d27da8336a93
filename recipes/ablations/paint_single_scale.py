"""Without multi-scale quantisation: one 16 x 16 token map."""

extends = ["paint"]

_scales = dict(scales=[16])
model = dict(source_tokenizer=_scales, target_tokenizer=_scales)
