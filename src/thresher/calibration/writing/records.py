"""Tables and JSON: a shop's customers, stock and orders, which refer to each other."""

import json
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import count

from thresher.calibration.writing.author import Author, Passage, grammar

Row = dict[str, object]

STATES = "packed", "shipped", "delivered", "returned", "on hold", "cancelled"


def _table(title: str, rows: list[Row], separator: str, question: str) -> Iterator[Passage]:
    yield Passage(f"## {title}\n\n{separator.join(rows[0])}\n")
    for row in rows:
        yield Passage(separator.join(map(str, row.values())) + "\n", question.format(**row))
    yield Passage("\n")


def records(author: Author) -> Iterator[Passage]:
    rules, day = grammar("english"), date(1990, 1, 1) + timedelta(author.randrange(12_000))
    towns = [author.name() for _ in range(20)]
    customers: list[Row] = []
    stock: list[Row] = []
    for part in count(1):
        new: list[Row] = [
            {
                "customer": author.name(),
                "town": author.favourite(towns),
                "trade": author.say(rules, "trade"),
                "phone": author.randrange(2_000_000, 10_000_000),
            }
            for _ in range(author.randint(6, 16))
        ]
        customers += new
        question = "What are the town and the phone number of the customer {customer}?"
        yield from _table(f"New customers, part {part}", new, ",", question)

        new = [
            {
                "article": author.name(),
                "description": author.say(rules, "thing"),
                "price": round(author.lognormvariate(3, 1), 2),
                "shelf": f"{author.choice('ABCDEFGH')}{author.randint(1, 40)}",
            }
            for _ in range(author.randint(6, 16))
        ]
        stock += new
        question = "What does the article {article} cost, and on which shelf is it?"
        yield from _table(f"New stock, part {part}", new, " | ", question)

        yield Passage(f"## Orders, part {part}\n\n")
        indent = author.choice([None, None, 2])
        for _ in range(author.randint(5, 12)):
            day += timedelta(author.randint(0, 1))
            customer, article = author.choice(customers), author.favourite(stock)
            order = {
                "id": author.identifier(8),
                "date": day.isoformat(),
                "customer": {key: customer[key] for key in ("customer", "town")},
                "item": {key: article[key] for key in ("article", "description", "price")},
                "quantity": author.randint(1, 12),
                "state": author.choice(STATES),
                "tracking": author.identifier(10),
            }
            wanted = author.choice(["tracking code", "date and state", "customer and quantity"])
            question = f"Give the {wanted} of the order {order['id']}."
            yield Passage(json.dumps(order, indent=indent) + "\n", question)
        yield Passage("\n")
