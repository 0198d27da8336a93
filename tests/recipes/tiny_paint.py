"""Every stage of PAINT, with the losses that need no download, as small as it goes."""

extends = ["paint"]

_tokenizer = dict(
    width=4, multipliers=[1, 1, 2, 2], blocks=1, channels=4, vocabulary=16, scales=[2, 4, 8]
)
model = dict(
    source_tokenizer=_tokenizer,
    translator=dict(width=4, downs=1),
    head=dict(width=8, depth=1, heads=2),
    target_tokenizer=_tokenizer,
)
data = dict(crop=64, val_fraction=0.25)

_critic = dict(discriminator=dict(width=4, layers=2))
_tokenizer_stage = dict(batch_size=2, losses=dict(perceptual=None, adversarial=_critic))
stages = dict(
    he_tokenizer=_tokenizer_stage,
    ihc_tokenizer=_tokenizer_stage,
    translator=dict(batch_size=2),
    head=dict(batch_size=2, losses=dict(adversarial=_critic)),
)
validation = dict(metrics=["psnr"])
device = "cpu"
log_every = 1
