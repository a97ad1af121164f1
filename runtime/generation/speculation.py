"""Guesses tokens ahead, from the text so far or with the model's draft layer, when that measures faster."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from time import perf_counter

from runtime.bundle.ports import VERIFY_WIDTH
from runtime.engine.drafter import Drafter
from runtime.engine.runner import Call, Runner

_LONGEST_MATCH = 8
_MIN_GAIN, _MIN_CHANCE = 0.1, 0.1
_FORGET_AFTER = 2000
"""Plain steps in a row, after which wider calls are measured anew."""
_START_CREDIT, _MAX_CREDIT, _CREDIT_PER_TOKEN = 3.0, 8.0, 0.015
_LEAP = 0
"""Stands for a width in the record of times: a token of a leap, which is the quickest way without guesses."""
_Kind = tuple[str, int]


class Speculator:
    """All costs and gains are in plain decoding steps.

    Each guess has a kind (how long its match was, or how sure the draft layer was), and each kind a record of being
    right. Guesses are verified as far as their expected gain beats the measured cost of the wider call. The draft
    layer costs time before its guesses are known, so it runs on credit: what it has saved, plus 1.5% of plain
    steps. Out of credit, it rests until a later reply, because its cache then lacks the rest of this one.
    """

    def __init__(self, runner: Runner, drafter: Drafter | None, clock: Callable[[], float] = perf_counter) -> None:
        self.runner, self.drafter, self._clock = runner, drafter, clock
        self._began = self._proposed = 0.0
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=8))
        """Recent times of a call, by its width. The least counts, as the others hold noise."""
        self._records: dict[_Kind, tuple[float, float]] = {}
        self._kinds: list[_Kind] = []
        self._text = ""
        """The tokens as characters, for `str.rfind`."""
        self._credit, self.drafting, self._drafted, self._bindings = _START_CREDIT, False, False, 0
        self._yardstick = 1
        self._streak = 0
        """How many calls in a row were plain, if positive, or wide, if negative."""

    def start(self, prompt: Sequence[int], leaps: bool) -> None:
        """If the reply `leaps` where nothing is guessed, that is what guesses must beat."""
        self._text, self._yardstick = "".join(map(chr, prompt)), _LEAP if leaps else 1
        ready = self.drafter is not None and (not leaps or len(self._seconds[_LEAP]) >= 3)
        self.drafting = ready and (self.drafting or self._credit >= _START_CREDIT)

    def propose(self, call: Call, new: Sequence[int], limit: int) -> list[int]:
        """Up to `limit` guesses at what follows the `new` tokens, which `call` gave."""
        self._began = self._clock()
        guesses = self._propose(call, new, limit)
        self._proposed = self._clock()
        return guesses

    def _propose(self, call: Call, new: Sequence[int], limit: int) -> list[int]:
        self._text += "".join(map(chr, new))
        limit, self._kinds, self._drafted = min(limit, VERIFY_WIDTH - 1), [], False
        if drafter := self.drafter if self.drafting else None:
            drafter.follow(call, new[-1])
        if len(self._seconds[self._yardstick]) < 3 or self._streak < -32 or limit < 1:  # plain steps are the yardstick
            return []
        tokens, kinds = self._look_up(limit)
        length, gain = self._best_length(kinds)
        if drafter and gain < 2:
            self._drafted, drafted = True, self._draft(drafter, limit)
            if (alternative := self._best_length(drafted[1]))[1] > gain:
                (tokens, kinds), (length, gain) = drafted, alternative
        self._kinds = kinds[:length]
        return tokens[:length]

    def observe(self, accepted: int) -> None:
        """Learns from the call that verified the last proposal, of which `accepted` tokens were right."""
        guess_seconds, call_seconds = self._proposed - self._began, self._clock() - self._proposed
        for index, kind in enumerate(self._kinds[: accepted + 1]):
            right, tried = self._record(kind)
            self._records[kind] = 0.98 * right + (index < accepted), 0.98 * tried + 1
        width = self.runner.width_for(len(self._kinds) + 1)
        self._streak = max(self._streak, 0) + 1 if width == 1 else min(self._streak, 0) - 1
        if not self._learn(width, call_seconds):
            return
        if self.drafting:
            counts = self._drafted if width > 1 else self._yardstick == _LEAP
            saved = 1 + accepted - call_seconds / self._plain if counts else 0
            self._credit = min(self._credit + saved - guess_seconds / self._plain, _MAX_CREDIT)
            self.drafting = self._credit > 0
        else:
            self._credit += _CREDIT_PER_TOKEN

    def observe_leap(self, tokens: int) -> None:
        """Learns from a leap that followed an empty proposal."""
        self._streak = max(self._streak, 0) + 1
        self._credit += _CREDIT_PER_TOKEN * tokens
        self._learn(_LEAP, (self._clock() - self._proposed) / tokens)

    def _learn(self, width: int, seconds: float) -> bool:
        """Returns whether the call can be weighed against the yardstick."""
        if self._streak % _FORGET_AFTER == 0:
            for wide in [known for known in self._seconds if known > 1]:
                del self._seconds[wide]
        if self._bindings != self.runner.graphs.bindings:  # this round also compiled a graph
            self._bindings = self.runner.graphs.bindings
            return False
        self._seconds[width].append(seconds)
        return True

    @property
    def _plain(self) -> float:
        return max(min(self._seconds[self._yardstick]), 1e-6)

    def _look_up(self, limit: int) -> tuple[list[int], list[_Kind]]:
        """What followed the latest earlier occurrence of the longest ending of the text."""
        text, matched, end = self._text, 0, len(self._text) - 1
        while matched < min(_LONGEST_MATCH, len(text)) and (at := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = at + matched
        following = (text[end : end + limit] * limit)[:limit] if matched else ""
        return list(map(ord, following)), [("match", min(matched + i, _LONGEST_MATCH)) for i in range(len(following))]

    def _draft(self, drafter: Drafter, limit: int) -> tuple[list[int], list[_Kind]]:
        tokens, kinds, chance = list[int](), list[_Kind](), 1.0
        while True:
            token, confidence = drafter.guess()
            if not confidence > 0:
                return tokens, kinds
            tokens.append(token)
            kinds.append(("draft", min(int(8 * confidence), 7)))
            chance *= self._chance(kinds[-1])
            if len(tokens) == limit or chance < 0.5:
                return tokens, kinds
            drafter.follow_guess(tokens[-1])

    def _record(self, kind: _Kind) -> tuple[float, float]:
        """How often guesses of a kind were right and tried. It starts as four made-up tries at about level / 9."""
        return self._records.get(kind, (4 * (kind[1] + (kind[0] == "draft")) / 9, 4.0))

    def _chance(self, kind: _Kind) -> float:
        right, tried = self._record(kind)
        return right / tried

    def _best_length(self, kinds: Sequence[_Kind]) -> tuple[int, float]:
        """How many guesses to verify, and the expected gain."""
        best, chance, expected = (0, _MIN_GAIN), 1.0, 1.0
        for length, kind in enumerate(kinds, 1):
            if (chance := chance * self._chance(kind)) < _MIN_CHANCE:
                break
            expected += chance
            if (gain := expected - self._cost(self.runner.width_for(length + 1), length)) > best[1]:
                best = length, gain
        return best

    def _cost(self, width: int, guesses: int) -> float:
        """What a call of this width measured, or else a straight line through the nearest that did."""
        measured = [known for known, times in self._seconds.items() if known > 1 and len(times) >= 2]
        if not measured:
            return 1.2 + 0.2 * guesses
        nearest = min(measured, key=lambda known: abs(known - width))
        return 1 + (min(self._seconds[nearest]) / self._plain - 1) * (width - 1) / (nearest - 1)
