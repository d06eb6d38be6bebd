"""Pieces of a job's log, as torch and the launchers print them, and what `explain` makes of them."""

import io

from pytest_accelsmoke.diagnosis.explanation import Explainer

STEPS = "step 7 loss 2.5\nstep 8 loss 2.4\nstep 9 loss 2.3\n"


def explained(*logs):
    explainer = Explainer()
    for index, log in enumerate(logs):
        explainer.add_log(io.BytesIO(log.encode()), f"{index}.log")
    return explainer.explain()


def lead(*logs):
    return explained(*logs).entries[0]


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(error, prefix="", first="<module>", library="torch/nn/modules/module.py"):
    return prefixed(
        prefix,
        "Traceback (most recent call last):\n"
        f'  File "/job/train.py", line 90, in {first}\n    main()\n'
        '  File "/job/data.py", line 58, in load\n    rows = table[name]\n           ~~~~~^^^^^^\n'
        f'  File "/venv/lib/python3.11/site-packages/{library}", line 7, in call\n    return inner()\n{error}',
    )


def timeout(rank, number=9, operation="ALLREDUCE", elements=64, in_group=None):
    return (
        f"[rank{rank}]:[E302 10:00:07.1 ProcessGroupNCCL.cpp:616] [Rank {rank if in_group is None else in_group}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={operation}, "
        f"NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for 600017 milliseconds before timing out.\n"
    )


def torchrun(rank, status=1, host="n07", local_rank=None):
    local_rank = rank if local_rank is None else local_rank
    return (
        f"E0302 10:10:09.5 40 api.py:874] failed (exitcode: {status}) local_rank: {local_rank} (pid: 41) of binary\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "=====\ntrain.py FAILED\n-----\nRoot Cause (first observed failure):\n[0]:\n"
        f"  time      : 2026-03-02_10:10:09\n  host      : {host}\n  rank      : {rank} (local_rank: {local_rank})\n"
        f"  exitcode  : {status} (pid: 41)\n  error_file: <N/A>\n  traceback : To enable traceback see\n=====\n"
    )
