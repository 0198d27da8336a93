"""The model card."""

import json
import re

from vstain import catalogue
from vstain.info import ModelInfo, ModelSpec

_CARD = """\
---
library_name: vstain
pipeline_tag: image-to-image
tags: {tags}
---

# Virtual {marker} stain from H&E

**Research use only.** The output is a prediction, not a measurement. It can show staining that
the tissue does not have, and it must not inform a diagnosis or a treatment.

```python
import vstain

model = vstain.from_pretrained("path/to/this/folder")  # or this repo's name on the Hub
ihc = model.stain("he.png")
```

| | |
|---|---|
{facts}

## Measured figures

{figures}
"""


def _text(value: object) -> str:
    """A user's words as plain text in a Markdown table."""
    return re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", " ".join(str(value).split()))


def model_card(spec: ModelSpec, info: ModelInfo) -> str:
    entry = catalogue.methods().get(info.method)
    facts = {
        "Method": f"{entry.name} ({entry.paper})" if entry else info.method,
        "Components": ", ".join(f"{slot}: {part['type']}" for slot, part in spec if part),
        "Marker": info.marker or "not stated",
        "Training data": info.data or "not stated",
        "Licence": info.licence or "not stated; the terms of the training data apply",
        "Pixel size of the training tiles": f"{info.mpp:g} µm/px" if info.mpp else "not stated",
        "Tiles shrunk by": f"{info.downsample:g}",
        "Tile size after shrinking": f"{info.tile_size} px",
        "Training steps": info.steps or "none: the weights are random",
    }
    scores = dict(info.validation)
    figures = "None."
    if count := scores.pop("n", 0):
        figures = (
            f"On {count:g} validation pairs at the network's scale, stained from the H&E alone "
            "and compared with the IHC of each pair.\n\n| Metric | Value |\n|---|---|\n"
        ) + "\n".join(f"| {_text(name)} | {value:.4g} |" for name, value in scores.items())
    return _CARD.format(
        tags=json.dumps(["virtual-staining", "pathology", info.method]),
        marker=_text(info.marker or "IHC"),
        facts="\n".join(f"| {name} | {_text(value)} |" for name, value in facts.items()),
        figures=figures,
    )
