"""Every part and loss of PRINTER that needs no download, as small as it goes."""

extends = ["printer"]

model = dict(translator=dict(width=4, blocks=1), style=dict(count=4, queue=8, width=2))
registration = dict(down=[4, 4], up=[4, 4], shrink=2, search=8, integration_steps=2)
data = dict(crop=32, flips=True, val_fraction=0.4)

_nce = dict(patches=8, width=8)
stages = dict(
    translator=dict(
        steps=1000,
        batch_size=2,
        schedule=dict(decay=1),
        ema=0.9,
        losses=dict(
            content=_nce,
            identity=_nce,
            perceptual=None,
            adversarial=dict(discriminator=dict(width=4, layers=2)),
        ),
    )
)
validation = dict(metrics=["psnr"])
device = "cpu"
log_every = 1
