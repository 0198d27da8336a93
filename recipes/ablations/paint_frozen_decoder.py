"""Without fine-tuning the IHC decoder, which is all that the image losses train."""

extends = ["ablations/paint_no_adversarial", "ablations/paint_no_pixel"]

stages = dict(head=dict(train=dict(decoder=None)))
