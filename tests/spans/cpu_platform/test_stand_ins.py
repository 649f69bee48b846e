"""Each NumPy stand-in leaves the same bytes in every tensor as vLLM's own kernel does when interpreted."""

import importlib
import random
from types import SimpleNamespace

import pytest
import torch

from vllm_patches_cpu.stand_in import StandIn, where_it_fits

pytestmark = pytest.mark.usefixtures("real_vllm")
REQUESTS, TOKENS, VOCABULARY, GROUPS = 9, 400, 7, 3


class Batch:
    """Random arguments. Buffers start full of noise, so that a write too many or too few shows."""

    def __init__(self, seed):
        self.random, self.tensors = random.Random(seed), []
        self.generator = torch.Generator().manual_seed(seed)
        self.rows = (1, REQUESTS)[seed] if seed < 2 else self.random.randint(2, REQUESTS - 1)
        self.requests = self.random.sample(range(REQUESTS), self.rows)
        self.lengths = [self.random.choice([0, 1, 1, 2, 5, 19]) for _ in range(self.rows)]

    def tensor(self, values, dtype=torch.int32):
        """A view into a larger tensor, all of which is compared."""
        values = torch.as_tensor(values)
        self.tensors.append(torch.full((values.numel() + 8,), 1, dtype=dtype))
        return self.tensors[-1][4 : 4 + values.numel()].view(values.shape).copy_(values)

    def noise(self, *shape, below=1000, dtype=torch.int32):
        return self.tensor(torch.randint(below, shape, generator=self.generator), dtype)

    def starts(self, lengths):
        return self.tensor(torch.tensor([0, *lengths]).cumsum(0))

    def mapping(self, padding=False):
        return self.tensor([-1 if padding and self.random.random() < 0.3 else x for x in self.requests])

    def tables(self, widths):
        tables = [self.noise(REQUESTS + 2, width) for width in widths]
        return torch.tensor([table.data_ptr() for table in tables], dtype=torch.uint64)


def prepare_prefill_inputs(b):
    ahead = b.random.choice([1, 3])
    outputs = (b.noise(TOKENS), b.noise(ahead, REQUESTS), REQUESTS, ahead)
    state = (b.noise(REQUESTS, 64), 64, b.noise(REQUESTS, below=12), b.noise(REQUESTS, below=6))
    options = {"BLOCK_SIZE": 8, "LOOKAHEAD_BLOCK": 4}
    return (b.rows,), (*outputs, b.mapping(), b.starts(b.lengths), *state), options


def prepare_pos_seq_lens(b):
    outputs = (b.noise(TOKENS, dtype=torch.int64), b.noise(REQUESTS))
    inputs = (b.mapping(), b.starts(b.lengths), b.noise(REQUESTS), REQUESTS)
    return (b.rows + 1,), (*outputs, *inputs), {"BLOCK_SIZE": 8}


def combine_sampled_and_draft_tokens(b):
    options = b.random.choice([{}, {"NUM_NEW_SAMPLED_TOKENS": 0}, {"NUM_NEW_SAMPLED_TOKENS": 1}])
    logits = [b.random.randint(options.get("NUM_NEW_SAMPLED_TOKENS", 1), 4) for _ in range(b.rows)]
    starts = b.starts([length + count for length, count in zip(b.lengths, logits, strict=True)])
    inputs = (b.noise(TOKENS), b.mapping(), b.noise(REQUESTS, 1, dtype=torch.int64), starts)
    lengths = (b.noise(b.rows, below=9), b.noise(REQUESTS, below=5))
    rest = (b.noise(REQUESTS, 6, dtype=torch.int64)[:, :4], 6, b.starts(logits), b.noise(sum(logits) + 1))
    return (b.rows,), (*inputs, *lengths, *rest), {"BLOCK_SIZE": 4, **options}


def get_num_sampled_and_rejected(b):
    outputs = (b.noise(b.rows, below=4), b.noise(b.rows))
    inputs = (b.noise(b.rows, below=3), b.starts(b.lengths), b.mapping(), b.noise(REQUESTS, below=3))
    kernel = installed()["get_num_sampled_and_rejected"].kernel
    has_option = "IS_SINGLE_TOKEN" in kernel.arg_names
    options = {"IS_SINGLE_TOKEN": b.random.random() < 0.5} if has_option else {}
    return (b.rows,), (*outputs, *inputs), options


def post_update(b):
    counts = b.random.choice([(None, 0), (b.noise(REQUESTS, VOCABULARY), VOCABULARY)])
    starts = b.random.choice([None, b.starts(b.lengths)])
    drafts = b.random.choice([(None, None, 0), (b.noise(b.rows, 2), b.noise(REQUESTS, 2), 2)])
    state = (b.mapping(padding=True), b.noise(REQUESTS), b.noise(REQUESTS, 1, dtype=torch.int64))
    sampled = (b.noise(b.rows, 5, below=VOCABULARY, dtype=torch.int64), 5, b.noise(b.rows, below=5))
    history = (b.noise(REQUESTS, 32), 32, b.noise(REQUESTS, below=20))
    arguments = (*state, *counts, *sampled, b.noise(b.rows, below=3), starts, *history, *drafts)
    return (b.rows,), arguments, {"num_warps": 1}


def apply_write(b):
    widths, several = [40, 30, 50], b.random.random() < 0.5
    output = (b.tables(widths), b.tensor(widths, torch.int64)) if several else (b.noise(REQUESTS, 40), 40)
    writes = (b.mapping(), b.noise(b.rows, below=11), b.noise(TOKENS), b.starts(b.lengths)[1:])
    groups = b.noise(b.rows, below=GROUPS) if several else None
    return (b.rows, 1), (*output, *writes, groups), {"BLOCK_SIZE": 32, "MULTI_GROUP": several}


def gather_block_tables(b):
    widths, real = [12, 20, 11], b.random.choice([0, b.rows, b.rows, b.rows])
    tables = (b.tables(widths), b.tables(widths), b.tensor(widths, torch.int64))
    counts = (b.noise(GROUPS, REQUESTS, below=12), REQUESTS, real)
    windows = (b.noise(REQUESTS, below=40), b.tensor([0, 7, 16]), b.tensor([4, 4, 2]))
    options = {"MASK_SLIDING_WINDOW": b.random.random() < 0.7, "BLOCK_SIZE": 8}
    return (GROUPS, b.rows + b.random.randint(0, 2)), (b.mapping(), *tables, *counts, *windows), options


def compute_slot_mappings(b):
    widths, size = [12, 20, 11], sum(b.lengths) + b.random.choice([0, 13])
    rows = (size, b.mapping(padding=True), b.starts(b.lengths), b.noise(TOKENS, below=40, dtype=torch.int64))
    tables = (b.tables(widths), b.tensor(widths, torch.int64), b.tensor([4, 2, 16]))
    flags = (b.tensor([1, 1, b.random.randrange(2)], torch.bool), b.tensor([1, 0, 1], torch.bool))
    output = (b.noise(GROUPS, TOKENS, dtype=torch.int64), TOKENS, 0)
    options = {"CP_SIZE": b.random.choice([1, 1, 1, 2]), "CP_INTERLEAVE": 1, "PAD_ID": -1}
    return (GROUPS, b.rows + 1), (*rows, *tables, *flags, *output), {"TRITON_BLOCK_SIZE": 32, **options}


def installed():
    from vllm_patches_cpu import kernels

    kernels.install()
    return {
        function.__name__: getattr(
            importlib.import_module(f"vllm.v1.worker.gpu.{module}"), f"_{function.__name__}_kernel"
        )
        for function, module in kernels.STAND_INS.items()
    }


LAUNCHES = [
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    get_num_sampled_and_rejected,
    post_update,
    apply_write,
    gather_block_tables,
    compute_slot_mappings,
]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_stand_in_writes_what_the_kernel_writes(launch):
    import vllm

    stand_in = installed()[launch.__name__]
    if vllm.__version_tuple__[:2] < (0, 33) and not isinstance(stand_in, StandIn):
        pytest.skip("this release's kernel has other parameters, and is interpreted")
    for seed in range(24):
        ours, theirs = Batch(seed), Batch(seed)
        for batch, kernel in ((ours, stand_in), (theirs, stand_in.kernel)):
            grid, args, kwargs = launch(batch)
            kernel[grid](*args, **kwargs)
        torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)


def test_a_grammar_rules_out_what_the_kernel_does():
    from vllm.v1.worker.gpu import structured_outputs

    installed()
    stand_in, generator = structured_outputs._apply_grammar_bitmask_kernel, torch.Generator().manual_seed(0)
    masks = torch.randint(-(2**31), 2**31, (4, 3), generator=generator, dtype=torch.int32)
    # Two masks for the third request, and two for the first, which has one row of logits.
    keys, starts = (
        torch.tensor([4, 5, 0, 1], dtype=torch.int32),
        torch.tensor([0, 1, 2, 4], dtype=torch.int32),
    )
    ours, theirs = torch.zeros(2, 4, 70)
    for logits, kernel in ((ours, stand_in), (theirs, stand_in.kernel)):
        kernel[4, 1](logits, 70, keys, starts, masks, 3, 70, MASK_STRIDE=2, BLOCK_SIZE=8192)
    assert torch.equal(ours, theirs)
    assert ours.isinf().any(1).tolist() == [True, False, True, True]


def test_every_stand_in_is_compared_with_its_kernel():
    assert set(installed()) == {launch.__name__ for launch in LAUNCHES}


def test_a_kernel_with_other_parameters_stays_interpreted():
    def function(grid, tokens, block_size): ...

    same = SimpleNamespace(fn=lambda tokens_ptr, BLOCK_SIZE: None)
    assert isinstance(where_it_fits(function, same), StandIn)
    for other in (lambda BLOCK_SIZE, tokens_ptr: None, lambda tokens_ptr, stride, BLOCK_SIZE: None):
        kernel = SimpleNamespace(fn=other)
        assert where_it_fits(function, kernel) is kernel
