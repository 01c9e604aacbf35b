from tests.cli import shop


async def test_a_dead_letter_names_the_line_that_failed():
    async with shop.make() as runtime:
        stock = runtime.entity(shop.Inventory, "tea")
        await stock.send(shop.Inventory.spoil, "mould")
        await stock.ask(shop.Inventory.add, 0)
        [letter] = runtime.dead_letters()
    assert f"(raised at {shop.__file__}:" in letter.reason
