"""Dialogue: a team's meetings, which keep coming back to jobs that were handed out earlier."""

from collections.abc import Iterator
from itertools import count

from thresher.calibration.writing.author import Author, Passage, grammar


def dialogue(author: Author) -> Iterator[Passage]:
    rules, team = grammar("english"), [author.name() for _ in range(9)]
    jobs: list[dict[str, object]] = []
    for meeting in count(1):
        present = author.sample(team, author.randint(3, 6))
        yield Passage(f"Meeting {meeting}. Present: {', '.join(present)}.\n\n")
        for _ in range(author.randint(4, 9)):
            one, other = author.sample(present, 2)
            if is_new := not jobs or author.random() < 0.4:
                job: dict[str, object] = {
                    "client": author.name(),
                    "job": author.say(rules, "job"),
                    "owner": other,
                    "price": author.randrange(120, 9000, 5),
                    "due": f"{author.say(rules, 'month')} {author.randint(1, 28)}",
                }
                jobs.append(job)
            else:
                job = author.favourite(jobs[::-1])
            steps = ["offer", "accept"] if is_new else ["ask", "report"]
            steps += ["remark", "reply"] * author.randint(0, 2)
            lines = (
                f"{(one, other)[turn % 2]}: {author.say(rules, step, other=other, **job)}\n"
                for turn, step in enumerate(steps)
            )
            question = author.say(rules, "job_question", **job) if is_new else ""
            yield Passage("".join(lines), question)
        yield Passage("\n")
