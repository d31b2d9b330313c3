"""Make sample.ark and sample.expected.ark with Kaldi's programs."""

import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np

RATE = 16000

with tempfile.TemporaryDirectory() as folder:
    lines = []
    for number, seconds in enumerate((0.5, 0.8, 0.3), 1):
        time = np.arange(int(seconds * RATE)) / RATE
        noise = np.random.default_rng(number).normal(0, 100, len(time))
        samples = 8000 * np.sin(2 * np.pi * (200 * number + 3000 * time) * time) + noise
        with wave.open(f"{folder}/{number}.wav", "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(samples.astype("<i2").tobytes())
        lines.append(f"utt_{number:03} {folder}/{number}.wav\n")
    Path(folder, "wav.scp").write_text("".join(lines))
    for command in (
        ["compute-mfcc-feats", "--dither=0", f"scp:{folder}/wav.scp", f"ark:{folder}/plain.ark"],
        ["copy-feats", "--compress", f"ark:{folder}/plain.ark", "ark:sample.ark"],
        ["copy-feats", "ark:sample.ark", "ark:sample.expected.ark"],
    ):
        subprocess.run(command, check=True, cwd=Path(__file__).parent)
