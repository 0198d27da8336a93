import os
import subprocess
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def bioformats():
    """Read slides with Bio-Formats. Gives each one's pixel size and its levels' RGB planes."""
    jar = os.environ.get("BIOFORMATS_JAR")
    if not jar:
        pytest.skip("needs Java, and BIOFORMATS_JAR set to bioformats_package.jar")

    def read(*paths):
        source = Path(__file__).with_name("ReadBack.java")
        subprocess.run(["java", "-cp", jar, source, *paths], check=True)
        for path in paths:
            series, levels, mpp = Path(f"{path}.txt").read_text().split()
            assert series == "1"
            raw = [np.fromfile(f"{path}.{level}.raw", np.uint8) for level in range(int(levels))]
            yield float(mpp), [planes.reshape(3, -1).T for planes in raw]

    return read
