"""Run every feature under random faults, then check the guarantees. Exits with 1 if one was broken."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from .driver import Plan, run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--seconds", type=float, default=30, help="how long the faults go on (default: 30)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    plan = Plan(**vars(parser.parse_args()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the disk is unmounted all the same.
    folder = Path(tempfile.mkdtemp(prefix="walq-chaos-"))
    folder.chmod(0o755)  # PostgreSQL runs as another user.
    print(f"{plan.backend}, {plan.seconds:g} s, seed {plan.seed}, in {folder}", flush=True)

    report = run(plan, folder)
    print(f"{report.jobs:,} jobs, {report.runs:,} runs, {report.faults.total():,} faults")
    for counts in (report.faults, report.excused):
        for name, count in sorted(counts.items()):
            print(f"{count:8,} {name.replace('_', ' ')}")
    for remark in report.remarks:
        print(remark)
    shown = Counter()
    for kind, detail in report.violations:
        shown[kind] += 1
        if shown[kind] <= 5:
            print(f"VIOLATION, {kind}: {detail}")
    if shown:
        print(f"violations: {dict(shown)}; the ledger and the logs are kept in {folder}")
        return 1
    print("no violation")
    shutil.rmtree(folder)
    return 0


sys.exit(main())
