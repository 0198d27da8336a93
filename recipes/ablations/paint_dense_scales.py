"""Every scale from 1 to 16."""

extends = ["paint"]

_scales = dict(scales=list(range(1, 17)))
model = dict(source_tokenizer=_scales, target_tokenizer=_scales)
