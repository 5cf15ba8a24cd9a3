"""A refund that waits for approval in one process, and finishes in another.

    python examples/refund.py          # pauses, and exits
    noetic-otel pending                # shows what is asked
    noetic-otel approve ID
    noetic-otel resume refund-1042     # or run this file again, or leave it to a worker

However often it is resumed, refunds.log gets one line.
"""

from dataclasses import dataclass

from noetic_otel import RunPaused, Runtime, current_run, step


@dataclass
class Refund:
    order_id: int
    cents: int


@step
def assess(order_id: int) -> Refund:
    """Stands for the costly part, such as an agent reading the complaint. A resume replays it."""
    print(f"Assessing order {order_id}.")
    return Refund(order_id, cents=24_000)


@step(idempotent=False, needs_approval=lambda refund: refund.cents > 10_000)
def pay_back(refund: Refund) -> str:
    # A real payment provider takes the key too, and can then tell you whether the call arrived.
    key = current_run().idempotency_key
    with open("refunds.log", "a") as bank:
        bank.write(f"{key} {refund.order_id} {refund.cents}\n")
    return f"re_{key[:8]}"


@step
def handle_complaint(order_id: int) -> str:
    refund = assess(order_id)
    return f"Refunded ${refund.cents / 100:.2f} as {pay_back(refund)}."


if __name__ == "__main__":
    with Runtime() as runtime:
        try:
            print(runtime.run_sync(handle_complaint, 1042, run_id="refund-1042"))
        except RunPaused as pause:
            for request_id in pause.request_ids:
                print(f"The refund waits. To allow it: noetic-otel approve {request_id}")
