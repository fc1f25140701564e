"""Holds the jobs that wait for other parameters or other ranks, and resumes them.

A job waits by yielding a request. One for a sum over parameters has the `site` of that
sum in the rule's `totals`, which answers it. One for other ranks has the site None, and
its own class answers it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .rule import Rule
from .terms import Group, Steps


class Waiter(NamedTuple):
    group: int
    steps: Steps
    request: Any


class Collectives:
    def __init__(self) -> None:
        self._waiting: list[Waiter] = []

    def start(self, group: int, steps: Steps) -> None:
        """Runs a job of the group with that number, up to its first wait."""
        if self._resume(group, steps, None):
            request = self._waiting[-1].request
            if request.site is None and request.is_due(self._requests_at(None)):
                self._exchange()

    def finish(self, rule: Rule, groups: Sequence[Group], process_group: Any) -> None:
        """Runs every job to its end. `process_group` holds further parameters."""
        for site, total in enumerate(rule.totals):
            self._exchange()
            waiters = self._take(site)
            # A rank with nothing to add must still join the collective.
            if waiters or process_group is not None:
                answers = total.answer(waiters, groups, process_group)
                for waiter, answer in zip(waiters, answers, strict=True):
                    self._resume(waiter.group, waiter.steps, answer)
        self._exchange()

    def _resume(self, group: int, steps: Steps, answer: Any) -> bool:
        """Returns whether the job waits again."""
        try:
            self._waiting.append(Waiter(group, steps, steps.send(answer)))
        except StopIteration:
            return False
        return True

    def _requests_at(self, site: int | None) -> list[Any]:
        return [each.request for each in self._waiting if each.request.site == site]

    def _take(self, site: int | None) -> list[Waiter]:
        waiting = self._waiting
        self._waiting = [each for each in waiting if each.request.site != site]
        return [each for each in waiting if each.request.site == site]

    def _exchange(self) -> None:
        while waiters := self._take(None):
            waiters[0].request.answer_all([waiter.request for waiter in waiters])
            for waiter in waiters:
                self._resume(waiter.group, waiter.steps, None)
