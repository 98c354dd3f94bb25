import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.examples.support.service import PATIENT, Customer, Service


def test_the_ci_job_passes_a_reworded_prompt_and_stops_one_that_pays_less(tmp_path):
    service = Service(tmp_path / "support", PATIENT)
    refunded, curious = Customer(service, 1), Customer(service, 2)
    with service.running():
        for customer in (refunded, curious):
            customer.has_paid_for_a_desk()
            customer.says(f"Where is {customer.order_id}?")
        refunded.says("Please refund it.")
        refunded.gets_a_decision(approved=True, cents=12_000)
        refunded.waits_to_read("We have refunded $120.00")
        service.command("backup --out runs-copy")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def shell(command):
        options = {"cwd": service.folder, "env": service.environment | {"PATH": path}}
        return subprocess.run(command, shell=True, capture_output=True, text=True, **options)

    commit = "git -c user.name=ci -c user.email=ci@localhost commit -qm service"
    assert shell(f"git init -qb main .. && git add *.py && {commit}").returncode == 0

    service.edit("support agent.", "support agent. Be brief.")
    job = shell("sh experiment.sh runs-copy main")
    assert job.returncode == 0 and "3 runs: 3 same" in job.stdout, job.stdout + job.stderr
    assert "tested nothing new" not in job.stdout

    service.edit("Be brief.", "Keep a fee of $5.")
    job = shell("sh experiment.sh runs-copy main")
    assert job.returncode == 1 and "3 runs: 1 changed, 2 same" in job.stdout, job.stdout
    assert "$.cents  25000 → 24500" in job.stdout and "baseline: 3 same" in job.stdout
    reports = service.folder / "reports"
    failed = ElementTree.parse(reports / "experiment.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["chat-c1-web-2"]
    assert "24500" in (reports / "experiment.html").read_text()
    assert service.shop("SELECT cents FROM refunds") == [12_000]
