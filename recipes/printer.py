"""PRINTER at the paper's size, for any data set."""

method = "printer"

model = dict(
    translator=dict(type="adain_resnet", width=64, blocks=9),
    style=dict(type="sinkhorn", dim=8, count=150, temperature=0.1, momentum=0.9),
)
registration = dict(type="voxelmorph")

data = dict(resize=512, crop=512, flips=False)

_nce = dict(type="patchnce", taps=["input", "stem_conv", "stem"], focal=True)

stages = dict(
    translator=dict(
        train=dict(translator=1, style=1, registration=1),
        epochs=200,
        batch_size=1,
        optimizer=dict(lr=2e-4, betas=(0.5, 0.999)),
        losses=dict(
            # Content, eq. 7
            content=dict(_nce, view="content"),
            identity=dict(_nce, view="identity", symmetric=True),
            # Alignment, eq. 5
            pixel=dict(type="l1"),
            perceptual=dict(type="vgg"),
            pyramid=dict(type="pyramid"),
            # Registration, eq. 6
            nmi=dict(type="nmi_barrier"),
            smoothness=dict(type="smoothness"),
            # Eq. 8
            adversarial=dict(type="adversarial", discriminator=dict(type="patchgan")),
        ),
    )
)
