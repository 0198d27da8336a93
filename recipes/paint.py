"""PAINT at the paper's size, for any set of registered pairs."""

method = "paint"

_tokenizer = dict(type="vq", width=128, vocabulary=4096, scales=[8, 9, 10, 11, 12, 13, 14, 15, 16])
model = dict(
    source_tokenizer=_tokenizer,
    translator=dict(type="unet", width=128, dropout=0.5),
    head=dict(type="var", width=512, depth=8, heads=8),
    target_tokenizer=_tokenizer,
)

data = dict(resize=256, crop=256)

_adversarial = dict(type="adversarial", weight=0.3, discriminator=dict(type="multiscale_patchgan"))


def _tokenizer_stage(side: str) -> dict:
    """Eq. 4. The feature term is the tokenizer's own loss."""
    view = f"{side}_reconstruction"
    return dict(
        train={f"{side}_tokenizer": 1},
        epochs=120,
        batch_size=8,
        optimizer=dict(lr=1e-4, betas=(0.5, 0.9)),
        losses=dict(
            pixel=dict(type="l1", view=view),
            perceptual=dict(type="lpips", view=view),
            adversarial=dict(_adversarial, view=view),
        ),
    )


stages = dict(
    he_tokenizer=_tokenizer_stage("source"),
    ihc_tokenizer=_tokenizer_stage("target"),
    # Eq. 8
    translator=dict(
        train=dict(translator=1),
        epochs=30,
        batch_size=8,
        optimizer=dict(lr=1e-4, betas=(0.9, 0.95)),
        losses=dict(lsa=dict(type="l1", view="latent"), isa=dict(type="l1", weight=3)),
    ),
    # Eq. 11. The cross-entropy is the head's own loss.
    head=dict(
        train=dict(head=1, decoder=1),
        epochs=200,
        batch_size=8,
        optimizer=dict(lr=1e-4, betas=(0.9, 0.95), clip=2),
        schedule=dict(warmup=0.02),
        losses=dict(pixel=dict(type="l1"), adversarial=_adversarial),
        time_share=2,
    ),
)
