"""A narrow PAINT on 64 px windows, which learns in half an hour on a CPU."""

extends = ["paint"]

_tokenizer = dict(
    width=16,
    multipliers=[1, 2, 2],
    blocks=1,
    channels=16,
    vocabulary=512,
    scales=[8, 12, 16],
    norm=False,
    attention=False,
)
model = dict(
    source_tokenizer=_tokenizer,
    translator=dict(width=48, downs=1, dropout=0.1),
    head=dict(width=96, depth=2, heads=3, decode="free"),
    target_tokenizer=_tokenizer,
)

data = dict(resize=512, crop=64)

_quick = dict(
    epochs=None,
    steps=20_000,
    batch_size=4,
    optimizer=dict(lr=2e-3, betas=(0.9, 0.95), clip=2),
    schedule=dict(warmup=0.03, decay=0.6),
)
_critic = dict(weight=0.01, discriminator=dict(width=16, layers=2))

stages = dict(
    he_tokenizer=dict(_quick, losses=dict(perceptual=None, adversarial=None)),
    ihc_tokenizer=dict(_quick, losses=dict(perceptual=None, adversarial=_critic)),
    translator=dict(_quick, time_share=1.5),
    head=dict(_quick, train=dict(decoder=0.2), losses=dict(adversarial=_critic), time_share=3),
)

validation = dict(times=2, max_pairs=16)
