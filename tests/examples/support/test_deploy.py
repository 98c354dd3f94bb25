import subprocess

import affidavit as af
from tests.examples.support.service import PATIENT, Customer, Service
from tests.examples.support.stories import ALREADY, talk_until_stopped
from tests.waiting import eventually

RESTART = ("sh", "-c", "echo restart; read restarted")
"""Has the test restart the service, and waits until it has."""
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def test_a_deploy_strands_no_approval_and_one_that_would_is_stopped(tmp_path):
    service = Service(tmp_path / "support", PATIENT)
    early, late, buyer, leaver, talker = (Customer(service, number) for number in range(1, 6))
    with service.running():
        for customer in (early, late):
            customer.has_paid_for_a_desk()
            assert customer.says(f"Refund {customer.order_id}.")["status"] == "waiting"
        buyer.orders("kettle")
        leaver.orders("desk")
        talk = talk_until_stopped(talker)

        service.edit('VERSION = "1"', 'VERSION = "2"')
        service.edit("cents: int) -> str:", "cents: int, fee: int = 500) -> str:")
        with service.python("deploy.py", *RESTART, **PIPES) as deploy:
            printed, complaints = deploy.communicate(timeout=120)
        assert (deploy.returncode, printed) == (1, "")
        assert all(
            words in complaints for words in ("chat-c1-web-1", "chat-c2-web-1", "Nothing was")
        )
        service.edit(", fee: int = 500", "")

    service.edit("support agent.", "support agent. Be brief.")
    service.edit("    return result.output", "    print('replied')\n    return result.output")
    service.edit("How did you get on with", "Do you like")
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
            again = early.on_the_phone().says(f"Refund {early.order_id}.")
            assert f"shop: {again['reply']}" == ALREADY
            assert service.shop("SELECT cents FROM refunds ORDER BY order_id") == [25_000, 12_000]
            with af.open_sync_runtime(service.store) as runtime:
                turns = [runtime.wait(f"chat-{customer.name}-web-1") for customer in (early, late)]
            # Three of the model's, the look-up and the refund: none was made again.
            assert [(turn.status, turn.spent.calls) for turn in turns] == [("accepted", 5)] * 2

            assert (talker.transcript(), leaver.stock()) == (talk, ["desk"])
            service.command(f"cancel order-{leaver.order_id}")
            eventually(lambda: "order: cancelled" in leaver.ending(), pause_seconds=0.2)
            assert (leaver.stock(), buyer.stock()) == ([], ["kettle"])
            service.command("quota set allowance --usd 5 --period day --per customer")
            eventually(lambda: talker.transcript() == talk + talk[:2], pause_seconds=0.2)
