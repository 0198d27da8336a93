"""Time and peak memory of `vstain register` on two slides, with and without the warped slide.

python tools/benchmarks/register_slide.py FIXED MOVING
"""

import os
import subprocess
import sys
import tempfile
import time


def main(fixed: str, moving: str) -> None:
    for option in ("--no-warp", "--warp"):
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            command = [sys.executable, "-m", "vstain", "register", fixed, moving, out, option]
            _, status, used = os.wait4(subprocess.Popen(command).pid, 0)
            if status:
                sys.exit("The command failed.")
            print(
                f"{option}: {time.perf_counter() - start:.1f} s "
                f"({used.ru_utime + used.ru_stime:.1f} s of CPU), {used.ru_maxrss / 1024:.0f} MB"
            )


if __name__ == "__main__":
    main(*sys.argv[1:3])
