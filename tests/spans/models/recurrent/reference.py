"""What the span cache should compute for a hybrid model, written on `transformers` alone.

Attention is as in any model. A recurrent layer reads each stored document by itself. Of a prompt it reads the
tokens that are computed, in their order, as one sequence: the chain.
"""

import contextlib
import functools
from unittest import mock

import torch

from tests.spans.models.recurrent.passes import chained_passes
from tests.spans.reference import Reference

_MIXERS = ("mamba", "linear_attn", "conv")


class ChainReference(Reference):
    lead_in, effort = 48, 1.0

    def _by_default(self, prompt, spans):
        attend = functools.partial(self._attention_received, prompt)
        return chained_passes(prompt, spans, attend, len(self.anchor), self.effort, self.lead_in)

    @contextlib.contextmanager
    def _laid_out(self, sequence, position, first_pass, end_pass):
        # The entries that a layer reads together, and those among them whose output that gives.
        chains = [((sequence == one).nonzero()[:, 0], sequence == one) for one in sequence.unique()[1:]]
        for number in first_pass[sequence == 0].unique():
            seen = ((sequence == 0) & (first_pass <= number) & (number < end_pass)).nonzero()[:, 0]
            own = (sequence == 0) & (first_pass == number)
            chains += self._chains_of_a_pass(seen[position[seen].argsort()], own, sequence, position)
        layers = self.model.model.layers
        with contextlib.ExitStack() as stack:
            for mixer in filter(None, (getattr(layer, name, None) for layer in layers for name in _MIXERS)):
                chained = functools.partial(_in_chains, mixer.forward, chains)
                stack.enter_context(mock.patch.object(mixer, "forward", chained))
            yield

    def _chains_of_a_pass(self, read, own, sequence, position):
        return [(read, own)]


def _in_chains(forward, chains, hidden_states, **_):
    output = torch.zeros_like(hidden_states)
    for read, own in chains:
        output[:, read[own[read]]] = forward(hidden_states[:, read])[:, own[read]]
    return output
