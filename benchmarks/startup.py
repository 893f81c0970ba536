"""How soon the light commands answer: python benchmarks/startup.py"""

import sys

from common import REWARDCLI, ROOT, fastest, target

if __name__ == "__main__":
    torch = fastest(7, sys.executable, "-c", "import torch").seconds
    print(f"import torch: {torch:.2f} s")
    for words in (["--help"], ["detect", ROOT / "fixtures/nanogpt/data/shakespeare_char"]):
        seconds = fastest(7, *REWARDCLI, *words).seconds
        target(f"{words[0]} ({seconds:.2f} s) over import torch", seconds / torch, most=0.333)
