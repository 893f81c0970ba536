"""Real torchrun, on 127.0.0.1."""

import json
import subprocess
import sys
import time

import pytest
from helpers import bins, free_port, save_checkpoint

pytestmark = pytest.mark.slow

FLAGS = "--model tiny.pt --data data/shakespeare_char --max-blocks 100 --memory 200kB --threads 1"

# Runs the program, noting which rank saves each unit; on the first attempt, rank 1 may die.
WATCHED = """
import os, signal, sys
from unittest.mock import patch
from rewardcli.cli.app import main
from rewardcli.dataset.work import Work
from rewardcli.services.prepare import ranks

save, saved = Work.save, []

def noted(self, unit, x):
    if os.path.exists("doomed") and os.environ["RANK"] == "1" and len(saved) == 3:
        os.remove("doomed")
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, unit, x)
    saved.append(unit)
    with open("units.log", "a") as log:
        print(os.environ["RANK"], unit.split, unit.start, file=log)

with patch.object(Work, "save", noted), patch.object(ranks, "_PATIENCE_SECONDS", 5):
    main()
"""


@pytest.fixture
def alone(cli, workspace):
    save_checkpoint("tiny.pt")
    (workspace / "watched.py").write_text(WATCHED)
    cli("prepare", *FLAGS.split(), "--output-dir", "alone")
    return bins("alone")


def torchrun(launch, port, flags=""):
    words = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} {launch}"
    words += f" prepare {FLAGS} --output-dir shared --json {flags}"
    return subprocess.Popen([sys.executable, *words.split()], stdout=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.terminate()


def saved_units(workspace):
    return [line.split(" ", 1) for line in (workspace / "units.log").read_text().splitlines()]


def test_two_ranks(alone):
    [(output, status)] = finish(torchrun("--nproc-per-node 2 -m rewardcli", free_port()))
    report = json.loads(output)  # one object, from rank 0
    assert (status, report["ranks"], report["samples"]["train"]) == (0, 2, 1000)
    assert bins("shared") == alone


def test_two_ranks_write_the_same_documents(cli, workspace):
    save_checkpoint("tiny.pt")
    flags = "--per-document --tokenization ids --tokenizer-option end_of_text=0"  # a line each
    flags += " --minutes 600"  # so that rank 1 must take the job's size from rank 0
    cli("prepare", *FLAGS.split(), *flags.split(), "--output-dir", "alone")
    [(output, status)] = finish(torchrun("--nproc-per-node 2 -m rewardcli", free_port(), flags))
    assert (status, json.loads(output)["ranks"]) == (0, 2)
    assert "train_spans.bin" in bins("shared") and bins("shared") == bins("alone")


def test_two_nodes_share_the_units(alone, workspace):
    port = free_port()
    nodes = [torchrun(f"--nnodes 2 --node-rank {rank} watched.py", port) for rank in (0, 1)]
    assert [status for _, status in finish(*nodes)] == [0, 0]
    ranks, units = zip(*saved_units(workspace), strict=True)
    assert set(ranks) == {"0", "1"}
    assert len(units) == len(set(units))
    assert bins("shared") == alone


def test_a_killed_rank_costs_only_the_units_in_flight(alone, workspace):
    (workspace / "doomed").touch()
    [(output, status)] = finish(
        torchrun("--nproc-per-node 2 --max-restarts 1 watched.py", free_port())
    )
    report = json.loads(output[output.rindex('{\n  "output_dir"') :])
    assert status == 0
    assert not (workspace / "doomed").exists()
    assert 0 < report["resumed_samples"] < 2000
    units = [unit for _, unit in saved_units(workspace)]
    assert len(units) == len(set(units))
    assert bins("shared") == alone


def test_one_process_continues_what_two_ranks_began(alone, workspace, cli):
    (workspace / "doomed").touch()
    [(_, status)] = finish(torchrun("--nproc-per-node 2 watched.py", free_port()))
    assert status != 0
    report = cli("prepare", *FLAGS.split(), "--output-dir", "shared", "--json").json
    assert 0 < report["resumed_samples"] < 2000
    assert bins("shared") == alone


def test_rank_0_takes_over_from_a_node_that_died(alone, workspace):
    (workspace / "doomed").touch()
    port = free_port()
    nodes = [torchrun(f"--nnodes 2 --node-rank {rank} watched.py", port) for rank in (0, 1)]
    try:
        while not (workspace / "shared/train_metadata.txt").exists():
            assert nodes[0].poll() is None
            time.sleep(0.1)
    finally:
        for node in nodes:
            node.terminate()  # torchrun itself would wait minutes for the dead node
        finish(*nodes)
    assert not (workspace / "doomed").exists()
    assert bins("shared") == alone


def test_a_refusal_on_rank_0_fails_every_node(alone):
    port, flags = free_port(), "--output-dir alone --seed 1"
    launch = "--nnodes 2 --node-rank {} -m rewardcli"
    results = finish(*(torchrun(launch.format(rank), port, flags) for rank in (0, 1)))
    assert all(status for _, status in results)
    assert "--seed was 42" in json.loads(results[0][0])["error"]["message"]
