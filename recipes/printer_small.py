"""A narrow PRINTER on small crops, which learns in minutes on a CPU.

Three things differ from the paper besides size. Instance norm is off, because on small crops it
hides how dark a nucleus is. Block matching starts the registration. A correlation term ties the
output's structure to the H&E's, in place of the identity and VGG terms, which cost too much.
"""

extends = ["printer"]

model = dict(
    translator=dict(width=16, blocks=4, norm=False),
    style=dict(count=16, queue=128, width=8, hidden=32),
)
registration = dict(down=[16, 32, 32], up=[32, 32, 16], shrink=4, search=24, integration_steps=5)

data = dict(crop=128, flips=True)

stages = dict(
    translator=dict(
        epochs=None,
        steps=20_000,
        batch_size=1,
        optimizer=dict(lr=1e-3, betas=(0.8, 0.99), clip=1),
        schedule=dict(warmup=0.02, decay=0.6),
        ema=0.99,
        losses=dict(
            content=dict(weight=0.1, patches=128, width=64),
            structure=dict(type="local_correlation", view="content", shrinks=[1], weight=0.06),
            identity=None,
            perceptual=None,
            adversarial=dict(weight=0.02, discriminator=dict(width=16, antialias=False)),
        ),
    )
)

validation = dict(times=2, max_pairs=32)
