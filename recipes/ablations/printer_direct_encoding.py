"""Direct Encoding: the style comes from a real IHC image, so stain with a reference."""

extends = ["printer"]

model = dict(style=dict(type="direct"))
