"""Many-shot prompts: messages with made-up labels, which only the examples explain."""

from collections.abc import Iterator

from thresher.calibration.writing.author import Author, Passage, grammar


def many_shot(author: Author) -> Iterator[Passage]:
    rules = grammar("english")
    # A label stands for a wish and a kind of goods, so that each has few examples.
    labels = {
        (wish, goods): author.name().lower() for wish in rules["wishes"] for goods in rules["goods"]
    }
    classes = list(labels)

    def message(wish: str, goods: str) -> str:
        request = author.say(rules["wishes"], wish, goods=author.say(rules["goods"], goods))
        return author.say(rules, "message", request=request, name=author.name())

    yield Passage("Each message below is followed by the label that it was filed under.\n\n")
    while True:
        chosen = author.choice(classes)
        yield Passage(
            f"Message: {message(*chosen)}\nLabel: {labels[chosen]}\n\n",
            f'Which label fits this message? "{message(*chosen)}"',
        )
