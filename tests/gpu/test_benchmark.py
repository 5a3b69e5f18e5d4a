import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import SYNTHETIC

SCRIPT = Path(__file__).parents[2] / "bench/gpu.py"


@pytest.mark.long
def test_the_gpu_benchmark_measures_every_workload_without_a_network(stand_ins):
    command = [sys.executable, SCRIPT, "--tiny", "--steps=2"]
    result = subprocess.run(command, env=os.environ | stand_ins.variables, capture_output=True, text=True, timeout=230)
    assert result.returncode == 0, result.stderr
    header, _, *rows = (line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("|"))
    assert [row[0] for row in rows] == list(SYNTHETIC)
    assert all(0 < float(row[header.index("Times the tuned Trainer")]) < math.inf for row in rows)
