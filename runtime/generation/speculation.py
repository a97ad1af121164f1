"""Guesses tokens ahead, from the text so far or with the model's draft layer, where that promises a gain."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.bundle.ports import VERIFY_WIDTH
from runtime.engine.drafter import Drafter, Leaning
from runtime.engine.pace import Costs
from runtime.engine.runner import Call, Runner
from runtime.generation.guesses import Guesses, Leaf

_LONGEST_MATCH = 32
_MIN_GAIN, _MIN_CHANCE = 0.1, 0.1
_NEXT_GUESS = 0.5
"""A chain of guesses goes on while it is at least this likely to be right."""
_START_CREDIT, _MAX_CREDIT = 3.0, 8.0
_GOOD_DRAFT = 0.8
"""The share of right guesses with which a draft layer must pay, to be tried at all."""
_TRUST = {"draft": 0.9, "redraft": 0.55}
"""In the draft layer's confidence, at first. It is less where the layer has read a guess of its own."""
_Kind = tuple[str, int]
_LEAVES = "leaves", 5
"""The kind of all leaves for the place of a wrong guess, taken together."""


class _Proposal(NamedTuple):
    guesses: Guesses = Guesses()
    kinds: Sequence[_Kind] = ()
    """Of the chain."""


class Speculator:
    """All costs and gains are in tokens of the quickest way without guesses.

    Each guess has a kind (how long its match was, or how sure the draft layer was), and each kind a record of being
    right. Guesses are verified as far as their expected gain beats the cost of the wider call. The draft layer costs
    time before its guesses are known, so it runs on credit: a few steps, and what it has saved. Out of credit, it
    rests until the next reply.

    A wider call rounds differently. So that a request always gets the same reply, each reply starts without records,
    and no clock is read.
    """

    def __init__(self, runner: Runner, drafter: Drafter | None, costs: Costs) -> None:
        self.runner, self.drafter, self._costs = runner, drafter, costs
        self.longest_match = _LONGEST_MATCH
        """At 0, only the draft layer guesses."""

    def start(self, prompt: Sequence[int], leaps: bool, leaning: Leaning) -> None:
        """Comes before each reply. If it `leaps` where nothing is guessed, that is what guesses must beat."""
        self._unit, self._leaning = self._costs.leap if leaps else 1, leaning
        self._text = "".join(chr(max(0, key)) for key in prompt)
        """The tokens as characters, for `str.rfind`."""
        self._records: dict[_Kind, tuple[float, float]] = {}
        self._prompt_length, self._proposal = len(prompt), _Proposal()
        self._credit, self._drafted = _START_CREDIT, False
        self.drafting = self.drafter is not None and any(
            sum(_GOOD_DRAFT**depth for depth in range(guesses + 1)) > self._cost(guesses) + guesses * self._guess_cost
            for guesses in range(1, VERIFY_WIDTH)
        )
        if self.drafter and self.drafting:
            self.drafter.start()

    def propose(self, call: Call, reply: Sequence[int], unread: int, limit: int) -> Guesses:
        """Up to `limit` guesses at what follows the `reply`, whose last `unread` tokens `call` did not commit."""
        self._text += "".join(map(chr, reply[len(self._text) - self._prompt_length :]))
        limit, self._proposal, self._drafted = min(limit, VERIFY_WIDTH - unread), _Proposal(), False
        if drafter := self.drafter if self.drafting else None:
            drafter.follow(call, *reply[-unread:])
        if limit < 1:
            return Guesses()
        proposal, gain = self._best_part(self._look_up(self._text, limit))
        if drafter and gain < 2:
            drafted = self._draft(drafter, limit)
            self._credit -= len(drafted.kinds) * self._guess_cost
            if (alternative := self._best_part(drafted))[1] > gain:
                proposal, gain = alternative
            self._drafted = True
        self._proposal = proposal
        return Guesses(chain := proposal.guesses.chain, proposal.guesses.leaves[: limit - len(chain)])

    def would_guess(self, new: Sequence[int]) -> bool:
        """Whether the text suggests what follows, if these tokens come next."""
        return self._best_part(self._look_up(self._text + "".join(map(chr, new)), VERIFY_WIDTH - 1))[1] > _MIN_GAIN

    def observe(self, right: list[int]) -> None:
        """Learns from the call that verified the last proposal, of which these tokens were `right`."""
        guesses, kinds = self._proposal
        for place, (token, kind) in enumerate(zip(guesses.chain, kinds, strict=True)):
            self._note(kind, hit := right[place : place + 1] == [token])
            if not hit:
                if guesses.leaves:
                    self._note(_LEAVES, len(right) > place)
                break
        if self._drafted:
            self._credit = min(self._credit + 1 + len(right) - self._cost(len(kinds)), _MAX_CREDIT)
            self.drafting = self._credit > 0

    @property
    def _guess_cost(self) -> float:
        return self._costs.guess / self._unit

    def _cost(self, guesses: int) -> float:
        return self._costs.call(self.runner.width_for(guesses + 1)) / self._unit

    def _look_up(self, text: str, limit: int) -> _Proposal:
        """What followed the latest earlier occurrence of the longest ending of the text."""
        matched, end, longest = 0, len(text) - 1, min(self.longest_match, len(text))
        while matched < longest and (at := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = at + matched
        following = (text[end : end + limit] * limit)[:limit] if matched else ""
        kinds = [("match", _level(matched + i)) for i in range(len(following))]
        return _Proposal(Guesses(list(map(ord, following))), kinds)

    def _draft(self, drafter: Drafter, limit: int) -> _Proposal:
        """The likeliest leaves come first."""
        chain, kinds, leaves, chance = list[int](), list[_Kind](), dict[Leaf, float](), 1.0
        while True:
            (token, confidence), *others = drafter.guess(self._leaning)
            if not confidence > 0:
                break
            if self.runner.takes_leaves:
                leaves |= {Leaf(len(chain), other): chance * share for other, share in others}
            chain.append(token)
            kinds.append(("redraft" if kinds else "draft", min(int(8 * confidence), 7)))
            chance *= self._chance(kinds[-1])
            if len(chain) == limit or chance < _NEXT_GUESS:
                break
            drafter.follow_guess(token)
        return _Proposal(Guesses(chain, sorted(leaves, key=leaves.__getitem__, reverse=True)), kinds)

    def _note(self, kind: _Kind, hit: bool) -> None:
        right, tried = self._record(kind)
        self._records[kind] = 0.98 * right + hit, 0.98 * tried + 1

    def _record(self, kind: _Kind) -> tuple[float, float]:
        """How often guesses of a kind were right and tried. It starts as four made-up tries."""
        return self._records.get(kind, (4 * _first_chance(*kind), 4.0))

    def _chance(self, kind: _Kind) -> float:
        right, tried = self._record(kind)
        return right / tried

    def _best_part(self, proposal: _Proposal) -> tuple[_Proposal, float]:
        """As much of it as is best to verify, and the expected gain."""
        guesses, kinds = proposal
        rescue = self._chance(_LEAVES) if guesses.leaves else 0
        best, best_gain, chance, expected = 0, _MIN_GAIN, 1.0, 1.0
        for length, kind in enumerate(kinds, 1):
            before, chance = chance, chance * self._chance(kind)
            if (step := chance + (before - chance) * rescue) < _MIN_CHANCE:
                break
            expected += step
            if (gain := expected - self._cost(length)) > best_gain:
                best, best_gain = length, gain
        return _Proposal(guesses.first(best), kinds[:best]), best_gain


def _first_chance(name: str, level: int) -> float:
    if name in _TRUST:
        return _TRUST[name] * (level + 0.5) / 8
    return level / 9 if level <= 8 else 1 - 0.5 / level


def _level(matched: int) -> int:
    """Long matches share a record with all up to the next power of two."""
    return matched if matched < 8 else min(1 << matched.bit_length() - 1, _LONGEST_MATCH)
