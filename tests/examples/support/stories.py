"""Conversations. Each plays itself out, and gives the ending that it must have."""

SORRY = "shop: I'm sorry, but I can't refund that."
ASKED = "staff: Refund $250.00 on order A-1?"


def purchase(customer, item, price):
    customer.orders(item)
    customer.pays()
    customer.pays()
    customer.waits_to_read("How did")
    return [
        f"customer: I order a {item}, as A-1.",
        f"shop: Please pay {price}.",
        "shop: Order A-1 is paid.",
        f"shop: How did you get on with the {item}?",
    ]


def a_small_refund_is_paid_at_once_and_only_once(customer):
    bought = purchase(customer, "kettle", "$49.00")
    assert customer.says("Refund it.")["reply"].startswith("We have refunded")
    customer.says("Refund it.")
    return [
        *bought,
        "customer: Refund it.",
        "shop: We have refunded $49.00 on order A-1.",
        "customer: Refund it.",
        "shop: Order A-1 has been refunded already.",
        "order: paid",
        "refund: 4900",
    ]


def the_customer_talks_on_while_a_large_refund_waits(customer):
    bought = purchase(customer, "desk", "$250.00")
    assert customer.says("Refund it.") == {"status": "waiting", "reply": None}
    customer.says("Any news?")
    customer.gets_a_decision(approved=True)
    customer.waits_to_read("refunded")
    return [
        *bought,
        "customer: Any news?",
        "shop: Your desk, order A-1, is paid.",
        "customer: Refund it.",
        "shop: We have refunded $250.00 on order A-1.",
        ASKED,
        "order: paid",
        "refund: 25000",
    ]


def an_approver_can_lower_a_refund_but_not_raise_it(customer):
    customer.has_paid_for_a_desk()
    customer.says(f"Refund {customer.order_id}.")
    customer.gets_a_decision(approved=True, cents=120_000)
    customer.gets_a_decision(1, approved=True, cents=12_000)
    customer.waits_to_read("refunded")
    return [
        "customer: Refund A-1.",
        "shop: We have refunded $120.00 on order A-1.",
        ASKED,
        f"{ASKED} The last answer was refused: "
        "guard 'within_what_was_paid' refused the edit: $250.00 was paid.",
        "order: paid",
        "refund: 12000",
    ]


def a_denied_refund_still_gets_a_reply(customer):
    customer.has_paid_for_a_desk()
    customer.says(f"Refund {customer.order_id}.")
    customer.gets_a_decision(approved=False, reason="it arrived whole")
    customer.waits_to_read(SORRY)
    return ["customer: Refund A-1.", SORRY, ASKED, "order: paid"]


def a_refund_that_no_one_approves_expires(customer):
    customer.has_paid_for_a_desk()
    customer.says(f"Refund {customer.order_id}.")
    customer.waits_to_read(SORRY)
    customer.link()
    return ["customer: Refund A-1.", SORRY, ASKED, "order: paid"]


def an_unpaid_order_is_cancelled_and_never_refunded(customer):
    customer.orders("kettle")
    customer.waits_to_read("cancelled")
    customer.says("Refund it.")
    return [
        "customer: I order a kettle, as A-1.",
        "shop: Please pay $49.00.",
        "shop: Order A-1 is cancelled.",
        "customer: Refund it.",
        SORRY,
        "order: cancelled",
    ]


ANSWERED = [
    a_small_refund_is_paid_at_once_and_only_once,
    the_customer_talks_on_while_a_large_refund_waits,
    an_approver_can_lower_a_refund_but_not_raise_it,
    a_denied_refund_still_gets_a_reply,
]
UNANSWERED = [
    a_refund_that_no_one_approves_expires,
    an_unpaid_order_is_cancelled_and_never_refunded,
]
