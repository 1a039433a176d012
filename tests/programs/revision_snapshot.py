"""Refresh revision_snapshot.json.

python -m tests.programs.revision_snapshot            # record the cases of unreleased revisions
python -m tests.programs.revision_snapshot --release  # then mark every revision as released

A case whose revisions have all been released is never recorded again.
"""

import json
import logging
import os
import sys
import tomllib
from pathlib import Path

from tests.helpers import ROOT
from tests.programs.revision_cases import make_cases, record_case
from thinktwice.programs.revisions import get_revisions

SNAPSHOT_PATH = Path(__file__).with_suffix(".json")


def get_version():
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def is_released(snapshot, revisions):
    released = snapshot["released_revisions"]
    return all(revision <= released.get(key, 0) for key, revision in revisions.items())


def refresh_snapshot(snapshot, cases):
    """Record `cases` in `snapshot`, or exit if a released one has changed."""
    changed_names = []
    for name, (program, variant) in cases.items():
        revisions = get_revisions(program)
        recording = {"revisions": revisions, **record_case(program, variant)}
        if is_released(snapshot, revisions) and snapshot["cases"].get(name, recording) != recording:
            changed_names.append(name)
        else:
            snapshot["cases"][name] = recording
    if changed_names:
        sys.exit(
            f"These cases changed under a released revision: {', '.join(changed_names)}. Undo "
            "the change, or raise the revision in thinktwice/programs/revisions.py."
        )


def main():
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    logging.disable(logging.WARNING)
    snapshot = json.loads(SNAPSHOT_PATH.read_bytes())
    refresh_snapshot(snapshot, make_cases())
    if "--release" in sys.argv:
        snapshot["release"] = get_version()
        for case in snapshot["cases"].values():
            snapshot["released_revisions"] |= case["revisions"]
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1, sort_keys=True) + "\n", "utf-8")


if __name__ == "__main__":
    main()
