"""A host with no event loop, such as a WSGI app: its threads share one runtime.

python examples/hosts/threaded_host.py
"""

from concurrent.futures import ThreadPoolExecutor

import affidavit as af


@af.tool(effect="write")
def send_invoice(order_id: str) -> str:
    print(f"sending the invoice for {order_id}")
    return f"invoice for {order_id}"


flow = af.Flow("invoice", budget=af.Budget(seconds=30, calls=1))


@flow.step(tools=[send_invoice])
def invoice(order_id: str) -> str:
    return send_invoice(order_id)


def handle(runtime: af.SyncRuntime, order_id: str) -> str:
    # With an id, a request that comes twice joins its first run, and sends nothing more.
    run = runtime.run(flow, {"order_id": order_id}, run_id=f"invoice-{order_id}")
    return f"{order_id}: {run.status}"


def main() -> None:
    with ThreadPoolExecutor(4) as threads, af.open_sync_runtime() as runtime:
        runtime.resume_all(flow)  # Whatever a crash or Ctrl-C left open.
        requests = [threads.submit(handle, runtime, order) for order in ("A-1", "A-2", "A-1")]
        responses = [request.result() for request in requests]
    print("\n".join(responses))


if __name__ == "__main__":
    main()
