"""The simulation of a hybrid model. A state is a signature of all that it has read, and fills its block."""

from tests.spans.models.recurrent.passes import chained_passes
from tests.spans.passes import TURNS
from tests.spans.simulation import ANCHOR, BLOCK, SHORTEST, Simulation, _scores, _slot
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.kv.moves import moves

LEAD_IN = 1


class ChainSimulation(Simulation):
    def __init__(self, scheduler):
        super().__init__(scheduler)
        sizes = block_sizes_of(scheduler)
        self.recurrent, (self.attending,) = sizes.recurrent, [lane.group for lane in sizes.lanes]
        self.runner.execute = self._moving_states(self.runner.execute)

    def expect(self, request, spans, gap):
        tokens, salt = list(request.prompt_token_ids), request.cache_salt

        def attend(spans, passes, stage):
            signatures = self._signatures(tokens, salt, spans, passes)
            return _scores(signatures, stage.probe.question_start, stage.end)

        if spans and gap is None:
            spans, passes = chained_passes(tokens, spans, attend, len(ANCHOR), 1.0, LEAD_IN, TURNS)
        else:
            parts = [range(max(start + gap, 1), min(end, len(tokens) - 1)) for start, end in spans]
            spliced = {p for part in parts if len(part) >= max(SHORTEST, len(ANCHOR) + 1) for p in part}
            passes = [{p: token for p, token in enumerate(tokens) if p not in spliced}]
        signatures = self._signatures(tokens, salt, spans, passes)
        for _ in range(request.max_tokens):
            signatures.append(_sign(signatures[-1] % 500, salt, signatures, signatures[-1]))
        self.expected[request.request_id], self.salts[request.request_id] = signatures, salt

    def _signatures(self, tokens, salt, spans, passes):
        signatures, state = [None] * len(tokens), 0
        for start, end in spans:
            source = []
            for token in ANCHOR + tokens[start:end]:
                source.append(_sign(token, salt, source, source[-1] if source else 0))
            signatures[start:end] = source[len(ANCHOR) :]
        for position, token in sorted(passes[0].items()):
            state = signatures[position] = _sign(token, salt, signatures[:position], state)
        return signatures

    def _moving_states(self, execute):
        """As vLLM does: first the step's copies, and then each row's state to the place of its last token."""

        def run(output):
            copies = output.kv_cache_block_copies or ()
            assert {source for source, _ in copies}.isdisjoint(target for _, target in copies)
            for source, target in copies:
                self._copy(source, target)
            output = execute(output)
            for name, count in output.num_scheduled_tokens.items():
                row = self.rows[name]
                first, last = (row["at"] - 1) // BLOCK, (row["at"] + count - 1) // BLOCK
                for table in (row["tables"][group] for group in self.recurrent if row["at"]):
                    if table[first] != table[last]:
                        self._copy(table[first], table[last])
            return output

        return run

    def _copy(self, source, target):
        assert source and target, "the null block has no state"
        self.slots |= {target * BLOCK + n: self.slots[source * BLOCK + n] for n in range(BLOCK)}

    def _splice(self, steps):
        group = self.attending
        for batch in moves(steps, BLOCK):
            columns = (batch.shifts, batch.sources(group), batch.targets(group))
            for shift, source, target in zip(*(column.tolist() for column in columns), strict=True):
                assert self.slots[source][0] == group
                self.slots[target] = (group, self.slots[source][1] + shift, self.slots[source][2])

    def _question_table(self, step):
        return step.block_ids[self.attending]

    def _forward(self, name, count, invalid):
        row, state = self.rows[name], 0
        blocks = {group: row["tables"][group][(row["at"] + count - 1) // BLOCK] for group in self.recurrent}
        assert all(blocks.values())
        if row["at"]:
            found = {
                (group, self.slots[block * BLOCK + n])
                for group, block in blocks.items()
                for n in range(BLOCK)
            }
            assert all(held[:2] == (group, "state") for group, held in found)
            (state,) = {held[2] for _, held in found}
        for _ in range(count):
            earlier = self._earlier(name, self.attending, 10**9)
            state = _sign(row["tokens"][row["at"]], self.salts[row["owner"]], earlier, state)
            self.slots[_slot(row["tables"][self.attending], row["at"])] = (self.attending, row["at"], state)
            row["at"] += 1
        for group, block in blocks.items():
            self.slots |= dict.fromkeys(range(block * BLOCK, (block + 1) * BLOCK), (group, "state", state))
        if row["at"] < len(row["tokens"]):
            return []
        assert state == self.expected[name][row["at"] - 1], f"{name} read the wrong KV or state"
        row["tokens"].append(state % 500)
        return row["tokens"][-1:]


def _sign(token, salt, earlier, state):
    return hash((token, salt, tuple(earlier), state))
