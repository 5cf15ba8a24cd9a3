"""Up to its first new work, a rehearsal says what the audit of a real resume then says."""

from collections import defaultdict
from contextlib import closing

import pytest

from noetic_otel.rebuild import audit_run, rebuild_run
from noetic_otel.store import open_store
from tests.rehearsal.deploys import ROOT, Deploy, fates
from tests.rehearsal.edits import EDITS, pairs


def compare(folder, seed):
    """For each kind of edit, give what a rehearsal said and what the resume did."""
    made = list(pairs(seed))
    folder.mkdir()
    deploy = Deploy(folder, "\n\n".join(program.source() for _, program in made))
    deploy.run({p.name: (p.name, [0], p.at_first) for _, p in made}, doomed=True)
    deploy.check_out(2)
    before = deploy.notes, deploy.stored_bytes()
    reports = deploy.rehearse("--store", "store.db")
    assert (deploy.notes, deploy.stored_bytes()) == before
    deploy.run({p.name: (p.name, [0], p.on_resume) for _, p in made}, doomed=False)

    with closing(open_store(deploy.store)) as store:
        for edit, program in made:
            report, run = reports[program.name], rebuild_run(store.spans(program.name))
            yield edit, report["verdict"], check(report, run, f"{edit}\n{program.source()}")


def check(report, run, shown):
    findings = audit_run(run).findings
    reruns = {finding.path: finding.cause for finding in findings if finding.kind == "rerun"}
    lost = {finding.path for finding in findings if finding.kind == "discarded"}
    real = sorted((n for n in run.nodes if n.attempt == 2 and n.kind), key=lambda node: node.seq)
    called = [step for step in report["steps"] if step["fate"] not in ("unreached", "discarded")]
    assert called, shown
    for step, node in zip(called, real[: len(called)], strict=True):
        assert step["path"] == node.path, shown
        assert (step["fate"] == "replayed") == (node.outcome == "replayed"), shown
        assert (step["cause"] if step["fate"] == "repeated" else None) == reruns.get(node.path), (
            shown
        )
        if step["fate"] in ("new", "paused"):
            assert (step["fate"] == "paused") == (node.outcome == "paused"), shown
    assert {path for path, _ in fates(report, "discarded")} <= lost, shown

    did = "pauses" if run.status == "paused" else "repeats" if reruns or lost else "replays"
    assert report["verdict"] in (did, "unknown"), shown
    return "discards" if did == "repeats" and not reruns else did


@pytest.mark.slow
def test_one_pair_for_each_kind_of_edit(tmp_path):
    assert [edit for edit, _, _ in compare(tmp_path / "0", 0)] == list(EDITS)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_hundreds_of_pairs_give_the_table_in_the_docs(tmp_path):
    said, did = defaultdict(set), defaultdict(set)
    for seed in range(15):
        for edit, verdict, outcome in compare(tmp_path / str(seed), seed):
            said[edit].add(f"`{verdict}`")
            did[edit].add(outcome)
    rows = [
        f"| {edit} | {' or '.join(sorted(did[edit]))} | {' or '.join(sorted(said[edit]))} |"
        for edit in EDITS
    ]
    page = (ROOT / "docs/guides/audit/rehearsing.md").read_text()
    assert "\n".join(rows) in page, "\n".join(rows)
