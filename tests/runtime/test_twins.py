"""Concurrent calls that only an ignored argument tells apart."""

import functools
import gc
import weakref

import anyio
import pytest

from noetic_otel import step
from tests.support.lab import gather

WARNING = "differ only in an ignored argument"


class Shop:
    @step(ignore=["self"])
    async def price(self, item: str = "tea") -> int:
        return id(self)

    def get(self):
        pass


@step(ignore=["client"])
async def fetch(url: str, **options: object) -> str:
    return url


@step(ignore=["self"], replay_key=lambda self: str(id(self)))
async def keyed(self) -> None:
    pass


A, B = Shop(), Shop()


async def in_turn():
    await A.price()
    await B.price()


async def short_lived():
    """The second instance is likely to get the address of the first."""
    await Shop().price()


def fetching(*clients):
    return [functools.partial(fetch, "url", client=client) for client in clients]


def pricing(*pairs):
    return [functools.partial(shop.price, item) for shop, item in pairs]


CALLS = {
    "two instances": (True, [A.price, B.price, A.price]),
    "other calls in between": (True, pricing((A, "x"), (A, "y"), (B, "x"), (B, "y"))),
    "short-lived instances": (True, [short_lived, short_lived]),
    "two dicts": (True, fetching({"region": "eu"}, {"region": "us"})),
    "two strings": (True, fetching("eu", "us")),
    "one instance": (False, [A.price, A.price]),
    "one client": (False, fetching(A, A)),
    "one dict": (False, fetching(*[{}] * 2)),
    "one bound method": (False, fetching(A.get, A.get)),
    "equal strings": (False, fetching("eu-west", "-".join(["eu", "west"]))),
    "other arguments": (False, pricing((A, "x"), (B, "y"))),
    "one task": (False, [in_turn]),
    "replay keys": (False, [functools.partial(keyed, shop) for shop in (A, B)]),
}


@pytest.mark.parametrize("case", CALLS)
def test_only_calls_that_could_swap_values_get_a_warning(each, caplog, case):
    warns, calls = CALLS[case]

    @step
    async def main():
        await in_turn()
        await gather(*calls)

    each.run(main)
    assert caplog.text.count(WARNING) == warns


def test_the_check_keeps_no_argument_alive(lab):
    @step
    async def main():
        shop = Shop()
        held = weakref.ref(shop)
        await gather(shop.price)
        del shop
        await anyio.sleep(0)
        gc.collect()
        return held() is None

    assert lab.run(main)


def test_the_swap_that_it_warns_of(lab, caplog):
    shops = [A, B]

    @step
    async def main():
        prices = await gather(*(shop.price for shop in shops))
        if shops[0] is A:
            shops.reverse()
            raise ConnectionError
        return dict(zip(shops, prices, strict=True))[A]

    with pytest.raises(ConnectionError):
        lab.run(main)
    assert WARNING in caplog.text
    assert lab.run(main) == id(B)
