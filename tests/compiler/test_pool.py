"""The pool of threads alone, under ThreadSanitizer."""

import subprocess

import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import find_target
from netkiln.files import write_files

from support import require
from support.compiling import fixed_addresses, run
from support.small_networks import tiny

pytestmark = pytest.mark.slow

# Each share reads what its neighbour wrote in the round before. The pauses let workers fall asleep.
PROGRAM = """
#include <stdio.h>
#include <unistd.h>
#include "net_pool.h"

static int cells[2][8], round_now, racing, shared;

static void task(void *argument, int index) {
    cells[round_now % 2][index] = cells[1 - round_now % 2][(index + 1) % *(int *)argument] + 1;
    if (racing) usleep(1000), shared++;
}

int main(int argc, char **argv) {
    static net_pool pool;
    racing = argc > 1;
    for (int threads = 1; threads <= 4; threads++) {
        if (net_pool_start(&pool, threads)) return 1;
        for (int round = 0, count = 5; round < 50; round++, round_now++) {
            if (round % 25 == 24) usleep(100000);
            pool.threads.parallel_for(pool.threads.state, count, task, &count);
        }
        net_pool_stop(&pool);
    }
    for (int index = 0; index < 5; index++) printf("%d ", cells[1][index]);
}
"""


def test_every_share_runs_once_and_only_a_task_that_races_is_reported(tmp_path):
    require("clang")
    write_files(tmp_path, emit_artifact(make_plan(netkiln.load(tiny()), find_target("portable")), "net").files)
    (tmp_path / "main.c").write_text(PROGRAM)
    run("clang", "-O1", "-fsanitize=thread", "-pthread", "main.c", "net_pool.c", "-o", "main", cwd=tmp_path)
    command = [*fixed_addresses(), tmp_path / "main"]
    assert run(*command).stdout == "200 " * 5
    assert "data race" in subprocess.run([*command, "race"], capture_output=True, text=True).stderr
