"""Whether the plans for LoRA can be believed: predicted against measured memory, on the stand-in GPU.

Usage: python bench/frozen.py DATA_FOLDER [device] [host] [export]

device  The card's peak over a whole run of one step, in each frozen dtype. The stand-in has no context and no
        fragmentation, so the prediction leaves out the allowance for them.
host    The peak while two ranks load with memory.shard=full, beyond the idle processes and their cards' bytes,
        which the stand-in keeps on the host. A page that both ranks have mapped counts once.
export  The peak of `samestep export`, beyond the same command for a tiny model.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from samestep.configs.load import dump, load
from samestep.trainer.run import config_loop
from samestep.trainer.run.setup import at_work, prepare
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import torchrun_mesh
from samestep.trainer.step.rendezvous import join
from samestep.trainer.tasks import create_task

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ON_STAND_IN = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[1] / "tests/standin"),
    "STANDIN_BYTES": str(2**34),
}
_SAMESTEP = [sys.executable, "-m", "samestep"]
_MIB = 2**20


def random_model(folder: Path, width: int, layers: int, vocabulary: int) -> Path:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_SMALL).save_pretrained(folder)
    return folder


def job(data: Path, scratch: Path, model: Path | str, *overrides: str) -> str:
    settings = {
        "task": "causal_lm",
        "model": {"name": str(model), "lora": {"rank": 16, "merge": False}},
        "data": {"train": str(data / "dolly/train.jsonl"), "input": ["instruction", "context"], "target": "response"},
        "batch": {"size": 2, "micro": 1},
        "run": {"dir": tempfile.mkdtemp(dir=scratch), "steps": 1},
        "wandb": {"mode": "disabled"},
    }
    config = load(settings, ["data={max_length: 256, max_rows: {train: 64}}", "device=cuda", *overrides])
    (file := config.run.folder.with_suffix(".yaml")).write_text(dump(config))
    return str(file)


def device(data: Path, scratch: Path, large: Path) -> None:
    print("| Model | `frozen_dtype` | Predicted MiB | Measured MiB | Error |\n|---|---|---|---|---|")
    for name, model in ("SmolLM2-135M-Instruct", _SMALL), ("random, 1.2B", large):
        for dtype in "fp32", "bf16", "fp16", "nf4":
            precision = "fp16" if dtype == "fp16" else "bf16"
            file = job(data, scratch, model, f"model.frozen_dtype={dtype}", f"precision={precision}")
            plan = json.loads(subprocess.check_output([*_SAMESTEP, "check", file, "--json"], env=_ON_STAND_IN))
            subprocess.run([*_SAMESTEP, "train", file], env=_ON_STAND_IN, check=True, stdout=sys.stderr)
            measured = json.loads((load(file).run.folder / "metrics.jsonl").read_text())["memory/peak_bytes"]
            predicted = plan["peak_bytes"] - plan["memory"]["runtime"]
            cells = f"{predicted / _MIB:,.0f} | {measured / _MIB:,.0f} | {predicted / measured - 1:+.1%}"
            print(f"| {name} | {dtype} | {cells} |", flush=True)


def host(data: Path, scratch: Path, large: Path) -> None:
    file, stored = job(data, scratch, large, "memory.shard=full"), (large / "model.safetensors").stat().st_size
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*torchrun, __file__, "--load", file], env=_ON_STAND_IN, check=True)
    series = [json.loads(Path(f"{file}.{rank}").read_text()) for rank in (0, 1)]
    moments = sorted(moment for own in series for moment, _ in own)
    peak = max(sum(next((size for at, size in reversed(own) if at <= now), 0) for own in series) for now in moments)
    print(f"Loading on 2 ranks: {peak / _MIB:,.0f} MiB, {peak / stored:.2f} times the stored {stored / _MIB:,.0f} MiB")


def load_on_rank(file: str) -> None:
    """Sample this rank's share of host memory until its model is in place."""
    import peft  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401

    config, place = load(file), torchrun_mesh()
    assert place is not None
    mesh, samples = join(place, "cuda"), list[tuple[float, int]]()
    sources = prepare(task := create_task(config), ["train"], mesh)

    def in_use() -> int:
        return int(psutil.Process().memory_full_info().pss) - devices.allocated_bytes(mesh.device)

    def sample(idle: int) -> None:
        while True:
            samples.append((time.time(), in_use() - idle))
            time.sleep(0.02)

    def end(*_: Any) -> None:
        Path(f"{file}.{mesh.rank}").write_text(json.dumps(samples[:]))
        mesh.barrier()
        os._exit(0)

    threading.Thread(target=sample, args=[in_use()], daemon=True).start()
    config_loop.Optimizer = end  # type: ignore[attr-defined, assignment]
    with at_work(config, mesh, StopRequest()), config_loop.training(task, sources, mesh, StopRequest()):
        pass


def export(data: Path, scratch: Path, large: Path) -> None:
    def peak(model: Path, dtype: str) -> tuple[int, int]:
        few = "data={max_length: 8, max_rows: {train: 2}}", "device=cpu", "model.frozen_dtype=bf16"
        file = job(data, scratch, model, "model.lora.merge=true", f"model.export_dtype={dtype}", *few)
        subprocess.run([*_SAMESTEP, "train", file], check=True, stdout=sys.stderr)
        target = Path(tempfile.mkdtemp(dir=scratch))
        process = subprocess.Popen([*_SAMESTEP, "export", load(file).run.dir, "--to", target], stdout=sys.stderr)
        most = 0
        while process.poll() is None:  # ru_maxrss would start from this process's own peak
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            most = 1024 * int(found[1]) if found else most
            time.sleep(0.05)
        return most, (target / "model.safetensors").stat().st_size

    idle, _ = peak(random_model(scratch / "tiny", 64, 1, 49_152), "fp32")
    for dtype in "bf16", "fp32":
        used, size = peak(large, dtype)
        print(f"Export in {dtype}: {(used - idle) / _MIB:,.0f} MiB for a model of {size / _MIB:,.0f} MiB", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--load":
        load_on_rank(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        large = random_model(Path(folder, "large"), 2048, 16, 128_256)  # the shape of Llama 3.2 1B
        parts = {"device": device, "host": host, "export": export}
        for name in sys.argv[2:] or parts:
            parts[name](Path(sys.argv[1]).absolute(), Path(folder), large)
