"""Time `fast-2` updates with whichever copy of the package comes first on the path.

    python update_worker.py PRECISION DROPOUT GRADIENTS.safetensors

For each line of input it makes one update, and prints its processor seconds and how far the
process's peak memory has grown. It writes the first update's losses and gradients to the file.
"""

import json
import sys
import time
from dataclasses import replace
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

import sudoku_interp as si
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer


def main(precision: Any, dropout: str, gradients: str) -> None:
    torch.set_num_threads(1)
    recipe = replace(si.RECIPES["fast-2"], dropout=float(dropout), hidden_singles=2000)
    settings = Settings(si.CONDITIONS["digits-unpadded"], recipe, 100, precision)
    trainer, process = Trainer(settings, torch.device("cpu")), psutil.Process()
    before = process.memory_info().rss
    for _ in sys.stdin:
        start = time.process_time()
        trainer.update()
        seconds = time.process_time() - start
        if trainer.done == 1:
            found: Any = {name: w.grad for name, w in trainer.model.named_parameters()}
            losses = torch.stack([each[0] for each in trainer._losses.values()])
            save_file({"loss": losses, **found}, gradients)
            del found
        # The allocator is set never to give memory back, so the present size is the peak.
        print(json.dumps([seconds, (process.memory_info().rss - before) / 1e6]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
