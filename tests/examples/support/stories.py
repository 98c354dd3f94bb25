"""Conversations. Each plays itself out, and gives the ending that it must have."""

SORRY = "shop: I'm sorry, but I can't refund that."
ASKED = "staff: Refund $250.00 on order A-1?"
ALREADY = "shop: That order has a refund already, paid or awaiting approval."
USED_UP = "You have reached today's limit. We have your message, and will answer it tomorrow."
ESSAY = "Well, " * 3_000


def purchase(customer, item, price):
    customer.orders(item)
    assert customer.stock() == [item]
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
    customer.on_the_phone().says(f"Refund {customer.order_id}.")
    return [
        *bought,
        "customer: Refund it.",
        "shop: We have refunded $49.00 on order A-1.",
        "customer: Refund it.",
        ALREADY,
        "phone, customer: Refund A-1.",
        f"phone, {ALREADY}",
        "order: paid",
        "stock: kettle",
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
        "stock: desk",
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


def another_conversation_gets_no_second_refund_before_the_approval_or_after(customer):
    customer.has_paid_for_a_desk()
    phone, refund = customer.on_the_phone(), f"Refund {customer.order_id}."
    customer.says(refund)
    phone.says(refund)
    customer.gets_a_decision(approved=True, cents=12_000)
    customer.waits_to_read("refunded")
    phone.says(refund)
    return [
        "customer: Refund A-1.",
        "shop: We have refunded $120.00 on order A-1.",
        *["phone, customer: Refund A-1.", f"phone, {ALREADY}"] * 2,
        ASKED,
        "order: paid",
        "refund: 12000",
    ]


def talk_until_stopped(customer):
    """Gives the transcript. A model call that a kill cuts is charged, so its length may vary."""
    for answered in range(30):
        if (answer := customer.says(ESSAY))["status"] != "accepted":
            assert answered and answer == {"status": "waiting", "reply": USED_UP}
            return [f"customer: {ESSAY}", "shop: Which of your orders is this about?"] * answered
    raise AssertionError("The allowance never ran out.")


def a_customer_past_the_allowance_is_told_so_and_can_still_order(customer):
    talk = talk_until_stopped(customer)
    phone = customer.on_the_phone()
    # More than the web's last turn reserved, and less than a whole allowance.
    assert phone.says(ESSAY * (len(talk) // 2 + 2))["reply"] == USED_UP
    return [*talk, *purchase(customer, "kettle", "$49.00"), "order: paid", "stock: kettle"]


def an_order_that_cannot_be_filled_is_cancelled(customer):
    assert customer.orders("lamp") == {"status": "failed"}
    customer.link()
    return [
        "customer: I order a lamp, as A-1.",
        "shop: I'm sorry, but the lamp is sold out.",
        "staff: A run ended as failed: affidavit show order-A-1",
        "order: cancelled",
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


def an_unpaid_order_is_cancelled_restocked_and_never_refunded(customer):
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
    another_conversation_gets_no_second_refund_before_the_approval_or_after,
    a_customer_past_the_allowance_is_told_so_and_can_still_order,
    an_order_that_cannot_be_filled_is_cancelled,
    a_denied_refund_still_gets_a_reply,
]
UNANSWERED = [
    a_refund_that_no_one_approves_expires,
    an_unpaid_order_is_cancelled_restocked_and_never_refunded,
]
