"""Gen-Registration: the registration net sees the generated image, not the H&E."""

extends = ["printer"]

registration = dict(moving="output")
