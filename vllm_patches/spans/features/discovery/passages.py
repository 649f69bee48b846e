"""From a prompt's matches to its passages: stretches that should be whole documents or messages.

A match is rarely a document as it stands. It reaches into the neighbours as far as they happen to agree, it
holds two documents if they were neighbours before, and boilerplate matches although it is only a part of one:

    prompt     | header  text A | header  text B | header  new text |
    matches    [---------------------]
                             [------------------------]
                                                 [-----]
    passages       [---------------] [--------------] [----]

So the prompt is cut only where one match gives way to another, since both sides have then been seen apart. An
edge found in that way is firm. Passages are handed on from prompt to prompt, and one with firm edges stays as
it is whatever its neighbours are. One without, like the last header above, grows once its document comes
again.
"""

import bisect
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from vllm_patches.spans.features.discovery.boundaries import Boundaries, Level
from vllm_patches.spans.features.discovery.history import Match, Passage
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.question import USUAL_TOKENS

MIN_TOKENS = 48
# Between two documents there may be this many tokens that change, such as a number or a score.
_MAX_SEPARATOR = 24
# How far a match is taken to reach, by chance, into the text before it and into the text after it. Documents
# begin alike more often than they end alike, and a title must not be cut off.
_START_REACH, _END_REACH = 6, 32
# Two documents that were neighbours are told from one with paragraphs by having at least this share of the
# usual length each.
_SHARE_OF_USUAL_LENGTH = 0.6
# How many of the matches that start near another's end are looked at.
_MAX_SUCCESSORS = 4


def settle(
    matches: Sequence[Match], inherited: Sequence[Passage], boundaries: Boundaries, first: int
) -> list[Passage]:
    """The passages, in order and without overlap.

    `matches` are in order, and `inherited` are the passages of earlier prompts within them. The text before
    `first` needs no spans, since it continues an earlier prompt.
    """
    junctions = sorted(_junctions(matches, boundaries))
    partings = [boundaries.first_strongest(low, high) for high, low in junctions if low <= high]
    cutter = _Cutter(_known_passages(inherited, sorted(partings)), boundaries)
    outer = _outermost(matches)
    cuts = partings + [first] * any(one.start <= first - MIN_TOKENS and one.start == 0 for one in outer)
    pieces = list(cutter.pieces(outer, cuts))
    # If the prompt's very end has been sent before, the question is somewhere in the last piece.
    ending = pieces.pop() if pieces and any(one.end == boundaries.num_tokens for one in matches) else None
    passages = [passage for piece in pieces for passage in cutter.passages_in(*piece)]
    if ending:
        passages += cutter.passages_before_question(*ending, first)
    places = sorted(place for junction in junctions for place in junction)
    passages = [_with_firm_edges(passage, places, boundaries) for passage in passages]
    return _neighbours_parted(passages, {passage[:2] for passage in inherited}, boundaries)


def _outermost(matches: Sequence[Match]) -> list[Match]:
    """Without those that lie within a longer one, or nearly so."""
    outer: list[Match] = []
    for match in matches:
        while outer and match.start < outer[-1].start + _END_REACH and _length(match) > _length(outer[-1]):
            outer.pop()
        if not outer or match.end > outer[-1].end + _END_REACH:
            outer.append(match)
    return outer


def _length(one: Match | Passage) -> int:
    return one.end - one.start


def _junctions(matches: Sequence[Match], boundaries: Boundaries) -> Iterator[Interval]:
    """Where one match ends, and where another starts, for the pairs that seem to be two documents."""
    starts = [match.start for match in matches]
    for left in matches:
        index = bisect.bisect_left(starts, max(left.end - MIN_TOKENS, left.start + _END_REACH))
        for right in matches[index : index + _MAX_SUCCESSORS]:
            low, high = sorted((left.end, right.start))
            is_next = right.start <= left.end + _MAX_SEPARATOR and right.end >= left.end + _END_REACH
            # Such a pair is one earlier text with a few tokens changed, as are two copies of a form.
            is_edit = left.resumes and right.start > left.end
            if is_next and not is_edit and boundaries.level(low - 2 * _START_REACH, high + 2) >= Level.MARKUP:
                yield left.end, right.start


def _known_passages(inherited: Sequence[Passage], partings: Sequence[int]) -> list[Passage]:
    """Without those that have turned out to be two documents. Of two that overlap, the longer stays."""
    known: list[Passage] = []
    for passage in sorted(inherited):
        low, high = (
            bisect.bisect(partings, place) for place in (passage.start + _END_REACH, passage.end - _END_REACH)
        )
        if low < high:
            continue
        if known and known[-1][:2] == passage[:2]:
            known[-1] = passage._replace(firm_end=passage.firm_end or known[-1].firm_end)
        elif not known or known[-1].end <= passage.start:
            known.append(passage)
        elif _length(passage) > _length(known[-1]):
            known[-1] = passage
    return known


class _Cutter:
    """Cuts matches into passages, and never through a known passage."""

    def __init__(self, known: Sequence[Passage], boundaries: Boundaries) -> None:
        self._known, self._boundaries = known, boundaries
        self._starts, self._ends = [passage.start for passage in known], [passage.end for passage in known]

    def pieces(self, outer: Sequence[Match], cuts: Sequence[int]) -> Iterator[Interval]:
        """The matches without overlap, and cut at firm edges and at `cuts`."""
        firm = [passage.start for passage in self._known if passage.firm_start]
        firm += [passage.end for passage in self._known if passage.firm_end]
        cuts = sorted({*firm, *(cut for cut in cuts if not self._around(cut))})
        start = 0
        for match, following in itertools.zip_longest(outer, outer[1:]):
            start, end = max(start, match.start), match.end
            if following and following.start < end:
                end = self._cut_in_overlap(max(following.start, start), end)
            inside = cuts[bisect.bisect_right(cuts, start) : bisect.bisect_left(cuts, end)]
            yield from itertools.pairwise([start, *inside, end])
            start = end

    def passages_in(self, start: int, end: int) -> list[Passage]:
        if end - start < MIN_TOKENS:
            return []
        if same := self._same_as_known(start, end):
            return same
        return [
            passage
            for message in self._messages(start, end)
            for passage in self._same_as_known(*message) or self._trimmed(*message)
        ]

    def passages_before_question(self, start: int, end: int, first: int) -> list[Passage]:
        """A new passage is made of the last message only if it is most of what has to be computed."""
        passages = self.passages_in(start, end)
        question = self._boundaries.num_tokens - USUAL_TOKENS
        if not passages or passages[-1] in self._known or passages[-1].end <= question:
            return passages
        last = passages.pop()
        if known := self._within(last.start, end):
            return passages + known
        is_most = 2 * (end - last.start) > end - first
        return passages + self._trimmed(last.start, question) if is_most else passages

    def _cut_in_overlap(self, low: int, high: int) -> int:
        """A long overlap is the end of one document and the start of the next, so its middle is preferred."""
        level = self._boundaries.level(low, high)
        cuts: list[int] = []
        for place in self._boundaries.inside(low - 1, high + 1, level):
            if not cuts or place >= cuts[-1] + MIN_TOKENS:
                cuts.append(place)
        cut = cuts[(len(cuts) - 1) // 2]
        if passage := self._around(cut):
            if passage.end <= high and (passage.firm_end or passage.end <= cut + _END_REACH):
                return passage.end
            if passage.start >= low and (passage.firm_start or passage.start >= cut - _END_REACH):
                return passage.start
        return cut

    def _messages(self, start: int, end: int) -> Iterator[Interval]:
        """Each long message by itself, and short ones together until they are long enough."""
        cuts = [cut for cut in self._boundaries.inside(start, end, Level.MESSAGE) if not self._around(cut)]
        for low, high in itertools.pairwise([start, *cuts, end]):
            if high - low >= MIN_TOKENS:
                yield start, low
                yield low, high
                start = high
            elif high - start >= 2 * MIN_TOKENS:
                yield start, high
                start = high
        yield start, end

    def _same_as_known(self, start: int, end: int) -> list[Passage]:
        """The known passages in a piece, if it has too little else to be a longer document."""
        known = self._within(start, end)
        is_same = known and max(known[0].start - start, end - known[-1].end) < MIN_TOKENS
        return known if is_same and len(known) == 1 else []

    def _trimmed(self, start: int, end: int) -> list[Passage]:
        if end - start < MIN_TOKENS:
            return []
        boundaries = self._boundaries
        start = boundaries.first_strongest(start, start + _START_REACH, Level.MARKUP)
        # A match lacks a document's last token where that has merged with what followed it last time.
        if boundaries.level(end + 1, end + 1) < Level.LINE:
            end = boundaries.last_strongest(end - _END_REACH, end, Level.LINE)
        start, end = boundaries.text_within(start, end)
        return [Passage(start, end)] if end - start >= MIN_TOKENS else []

    def _within(self, start: int, end: int) -> list[Passage]:
        return list(
            self._known[bisect.bisect_left(self._starts, start) : bisect.bisect_right(self._ends, end)]
        )

    def _around(self, place: int) -> Passage | None:
        index = bisect.bisect_left(self._starts, place) - 1
        return self._known[index] if index >= 0 and place < self._ends[index] else None


def _with_firm_edges(passage: Passage, junctions: Sequence[int], boundaries: Boundaries) -> Passage:
    def is_firm(edge: int) -> bool:
        low, high = (
            bisect.bisect_left(junctions, edge - _END_REACH),
            bisect.bisect(junctions, edge + _END_REACH),
        )
        return low < high or boundaries.level(edge - _START_REACH, edge + 1) == Level.MESSAGE

    return Passage(
        passage.start,
        passage.end,
        passage.firm_start or is_firm(passage.start),
        passage.firm_end or is_firm(passage.end),
    )


def _neighbours_parted(
    passages: list[Passage], known: set[Interval], boundaries: Boundaries
) -> list[Passage]:
    """Cut a new passage at the separator that stands between this prompt's documents, if few have one
    inside."""
    separators = [
        boundaries.level(left.end, right.start)
        for left, right in itertools.pairwise(passages)
        if left.firm_end and right.firm_start and right.start - left.end <= 2 * _MAX_SEPARATOR
    ]
    level = min((level for level in separators if level >= Level.LINE), default=Level.MESSAGE)
    if level == Level.MESSAGE or all(passage[:2] in known for passage in passages):
        return passages
    cuts = [boundaries.inside(passage.start, passage.end, level) for passage in passages]
    # Where documents begin alike, as with a file's name, that beginning is a part of the separator.
    ((opening, count),) = Counter(boundaries.opening(passage.start) for passage in passages).most_common(1)
    if 2 * count > len(passages):
        cuts = [[cut for cut in inside if boundaries.opening(cut) == opening] for inside in cuts]
    lengths = [
        passage.end - passage.start for passage, inside in zip(passages, cuts, strict=True) if not inside
    ]
    if 2 * len(lengths) < len(passages):
        return passages
    shortest = max(MIN_TOKENS, _SHARE_OF_USUAL_LENGTH * statistics.median(lengths))
    parted = []
    for passage, inside in zip(passages, cuts, strict=True):
        edges = [passage.start]
        for cut in () if passage[:2] in known else inside:
            if min(cut - edges[-1], passage.end - cut) >= shortest:
                edges.append(cut)
        if len(edges) == 1:
            parted.append(passage)
            continue
        for start, end in itertools.pairwise([*edges, passage.end]):
            firm = passage.firm_start and start == passage.start, passage.firm_end and end == passage.end
            parted.append(Passage(*boundaries.text_within(start, end), *firm))
    return [passage for passage in parted if _length(passage) >= MIN_TOKENS]
