"""Train across two network namespaces, as across two machines, and then kill one of them.

    sudo python benchmarks/hosts.py

Needs Linux and iproute2. The namespaces are joined only to each other, and are removed at the end.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import inputs
import psutil
from kills import MODEL, updates_made, write_logs

HOSTS = {f"upweight-{os.getpid()}-{rank}": f"192.0.2.{rank + 1}" for rank in range(2)}
LINK = "link0"
TOLERANCE, PATIENCE = 1e-3, 60


def ip(command: str, check: bool = True) -> None:
    subprocess.run(["ip", *command.split()], check=check)


@contextmanager
def two_hosts() -> Iterator[None]:
    first, second = HOSTS
    try:
        for name in HOSTS:
            ip(f"netns add {name}")
        ip(f"link add {LINK} netns {first} type veth peer name {LINK} netns {second}")
        for name, address in HOSTS.items():
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
        yield
    finally:
        for name in HOSTS:
            ip(f"netns delete {name}", check=False)


def training(out: Path, steps: int) -> list[str]:
    options = "--method dpo --device cpu --dtype float32 --batch-size 4 --lr 2e-4 --no-chat"
    options += " --val none --test none"
    places = ["--model", inputs.local(MODEL), "--data", str(out.parent / "logs.jsonl")]
    return [
        "-m",
        "upweight",
        "train",
        *options.split(),
        *places,
        f"--steps={steps}",
        f"--out={out}",
    ]


def launch(command: list[str]) -> list[subprocess.Popen[bytes]]:
    head = next(iter(HOSTS.values()))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "HF_HUB_OFFLINE": "1"}
    environment["OMP_NUM_THREADS"] = "1"
    places = ([f"--node-rank={rank}", f"--master-addr={head}"] for rank in range(len(HOSTS)))
    return [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *torchrun, *place, *command], env=environment
        )
        for name, place in zip(HOSTS, places, strict=True)
    ]


def figures(out: Path) -> list[float]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if "loss" in row for name in ("loss", "grad_norm")]


def agrees(alone: Path, parallel: str) -> bool:
    out = alone.with_name(parallel)
    statuses = [host.wait() for host in launch([*training(out, 8), f"--parallel={parallel}"])]
    if any(statuses):
        sys.exit(f"{parallel} failed.")
    pairs = zip(figures(alone), figures(out), strict=True)
    gap = max(abs(other / one - 1) for one, other in pairs)
    print(f"{parallel}: loss and gradient norm are within {gap:.0e} of one process's.", flush=True)
    return gap < TOLERANCE


def ends_promptly(out: Path) -> bool:
    first, second = launch(training(out, 10_000))
    while updates_made(out) < 3:
        if first.poll() is not None:
            sys.exit("The run failed before the kill.")
        time.sleep(0.1)
    launcher = psutil.Process(second.pid)
    for process in [launcher, *launcher.children(recursive=True)]:
        process.kill()
    killed = time.monotonic()
    try:
        status = first.wait(PATIENCE)
    finally:
        first.terminate()
    print(f"The other host ended after {time.monotonic() - killed:.1f} s, with status {status}.")
    return status != 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, two_hosts():
        write_logs(Path(scratch, "logs.jsonl"))
        alone = Path(scratch, "alone")
        subprocess.run([sys.executable, *training(alone, 8)], check=True)
        passed = [agrees(alone, parallel) for parallel in ("ddp", "fsdp")]
        passed.append(ends_promptly(Path(scratch, "killed")))
    sys.exit(not all(passed))
