from tests.docs.shop import INPUTS, refund_flow

flow, *_ = refund_flow()
inputs = INPUTS
