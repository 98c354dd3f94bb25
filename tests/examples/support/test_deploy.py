import subprocess

import affidavit as af
from tests.examples.support.service import PATIENT, Customer, Service

RESTART = ("sh", "-c", "echo restart; read restarted")
"""Has the test restart the service, and waits until it has."""
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def edit(service, old, new):
    path = service.folder / "flows.py"
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def test_a_deploy_strands_no_approval_and_one_that_would_is_stopped(tmp_path):
    service = Service(tmp_path / "support", PATIENT)
    early, late, buyer = (Customer(service, number) for number in (1, 2, 3))
    with service.running():
        for customer in (early, late):
            customer.has_paid_for_a_desk()
            assert customer.says(f"Refund {customer.order_id}.")["status"] == "waiting"
        buyer.orders("kettle")

        edit(service, 'VERSION = "1"', 'VERSION = "2"')
        edit(service, "cents: int) -> str:", "cents: int, fee: int = 500) -> str:")
        with service.python("deploy.py", *RESTART, **PIPES) as deploy:
            printed, complaints = deploy.communicate(timeout=120)
        assert (deploy.returncode, printed) == (1, "")
        assert all(words in complaints for words in ("chat-c1-1", "chat-c2-1", "Nothing was"))
        edit(service, ", fee: int = 500", "")

    edit(service, "support agent.", "support agent. Be brief.")
    edit(service, "    return result.output", "    print('replied')\n    return result.output")
    edit(service, "How did you get on with", "Do you like")
    with service.python("deploy.py", *RESTART, **PIPES) as deploy:
        assert deploy.stdout.readline() == "restart\n", deploy.stderr.read()
        with service.running():
            # These reach the new code before their runs have been moved to it.
            early.gets_a_decision(approved=True)
            buyer.pays()
            assert deploy.communicate("\n", timeout=120) == ("Deployed.\n", "")
            late.gets_a_decision(approved=True, cents=12_000)

            early.waits_to_read("We have refunded $250.00")
            late.waits_to_read("We have refunded $120.00")
            buyer.waits_to_read("Do you like the kettle?")
            assert service.shop("SELECT cents FROM refunds ORDER BY order_id") == [25_000, 12_000]
            with af.open_sync_runtime(service.store) as runtime:
                turns = [runtime.wait(f"chat-{customer.name}-1") for customer in (early, late)]
            # Three of the model's, the look-up and the refund: none was made again.
            assert [(turn.status, turn.spent.calls) for turn in turns] == [("accepted", 5)] * 2
