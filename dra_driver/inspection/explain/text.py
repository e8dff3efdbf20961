"""`explain` as text: one line that says how things stand, then each cause with its fix."""

from collections.abc import Iterator, Sequence

from dra_driver.inspection.explain.view import Explanation
from dra_driver.inspection.page import Page
from dra_driver.inspection.wording import counted

_MOST_DETAILS = 12


def render_explanation(explanation: Explanation, page: Page, *, wide: bool) -> Iterator[str]:
    yield page.paint(f"{explanation.summary}.", "bold")
    for device in explanation.devices:
        yield page.paragraph(device, indent=2)
    for each in explanation.findings:
        details = each.details if wide else _shortened(each.details)
        yield ""
        yield from page.problem(each.reason, each.message, each.remedy, details)
    if explanation.scheduler_message:
        yield ""
        message = explanation.scheduler_message
        # What follows is the same list over again, about the pods that it might have evicted.
        message = message if wide else message.partition(" preemption: ")[0].rstrip(", ")
        yield page.paragraph(message, label="The scheduler says:", tone="dim")
    if explanation.unread:
        yield ""
        yield page.unread(explanation.unread)


def _shortened(details: Sequence[str]) -> Sequence[str]:
    if (hidden := len(details) - _MOST_DETAILS) <= 1:
        return details
    return [*details[:_MOST_DETAILS], f"({counted(hidden, 'more line')} with -o wide)"]
