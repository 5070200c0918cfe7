"""What a vocabulary costs to load, and whether encoding stays linear on text with no word breaks.

python -m benchmarks.tokenizer FILE.gguf
"""

import re
import sys
import time
from pathlib import Path

from nexamux.text.tokenizer import load_tokenizer
from nexamux.weights.file import ModelFile

UNBROKEN = {
    "a": "a",
    "A": "A",
    "CJK": "日本語",
    "spaces": " ",
    "newlines": "\n",
    "digits": "12",
    "tags": "<|",
}
LENGTHS = (50_000, 200_000)


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(path: Path) -> None:
    file = ModelFile(path)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = resident_mib("VmRSS"), time.process_time()
    tokenizer = load_tokenizer(file)
    seconds, tables = time.process_time() - started, tokenizer.nbytes / 2**20
    after, peak = resident_mib("VmRSS") - before, resident_mib("VmHWM") - before
    print(f"{tokenizer.size} tokens: {seconds:.2f} s; {tables:.1f} MiB; RSS +{after:.0f}, +{peak:.0f} MiB")
    for name, unit in UNBROKEN.items():
        costs = []
        for length in LENGTHS:
            started = time.process_time()
            tokenizer.encode(unit * (length // len(unit)))
            costs.append(f"{(time.process_time() - started) / length * 1e6:.1f} µs at {length:,}")
        print(f"  {name}, a character: {', '.join(costs)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
