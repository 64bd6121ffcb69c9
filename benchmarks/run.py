"""Run us and each peer on the same weights, inputs and threads."""

import argparse
import json
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import doors
import edges
import methods
import steps
import sweeps
import torch
import transfers
from timing import Row

import sudoku_interp as si
from sudoku_interp.model.devices import resolve_device
from sudoku_interp.storage.files import write_bytes

PARTS = {
    "sweeps": sweeps.compare_sweeps,
    "training": steps.compare_training,
    "generation": steps.compare_generation,
    "solve": steps.compare_solve,
    "transfers": transfers.count_transfers,
    "edges": edges.compare_edges,
    "paths": sweeps.compare_paths,
    "growth": sweeps.growth,
    "doors": doors.compare_doors,
    "localise": doors.time_localise,
    "methods": methods.compare_methods,
}
WITH_TARGETS = ("sweeps", "training", "generation", "solve", "edges")


def store(file: Path, machine: dict[str, Any], rows: list[tuple[str, Row]]) -> None:
    """Write these rows in place of the file's earlier rows of the same parts."""
    new = [{"part": part, **asdict(row)} for part, row in rows]
    others = PARTS.keys() - {part for part, _ in rows}
    earlier = json.loads(file.read_text())["rows"] if file.exists() else []
    found = [row for row in earlier if row.get("part") in others] + new
    found.sort(key=lambda row: list(PARTS).index(row["part"]))
    write_bytes(file, (json.dumps({"machine": machine, "rows": found}, indent=1) + "\n").encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may repeat")
    parser.add_argument("--quick", action="store_true", help="the targets only, on smaller samples")
    parser.add_argument("--tiny", action="store_true", help="a check that it runs, not a measure")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, help="a JSON file, whose other parts are kept")
    args = parser.parse_args()
    try:
        device = resolve_device(args.device)
    except si.InputError as error:
        parser.error(str(error))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    machine = {
        "device": name,
        "vector unit": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "matrix-multiply GFLOP/s": round(sweeps.matmul_rate(device) / 1e9),
    }
    print(json.dumps(machine))
    rows: list[tuple[str, Row]] = []
    for part in args.only or (WITH_TARGETS if args.quick else PARTS):
        for row in PARTS[part](device, "tiny" if args.tiny else "quick" if args.quick else "full"):
            # The targets were set on a CPU.
            if args.tiny or device.type != "cpu":
                row.target = None
            verdict = f" (target {row.target}x: {'MISSED' if row.missed else 'met'})" * bool(
                row.target
            )
            print(row.name + (f": {row.ratio:.2f}x{verdict}" if row.ratio else ""))
            print(f"    {json.dumps(row.details)}", flush=True)
            rows.append((part, row))
            if args.out:
                store(args.out, machine, rows)
    if missed := [row.name for _, row in rows if row.missed]:
        raise SystemExit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
