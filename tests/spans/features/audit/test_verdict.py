"""The audit's arithmetic, against whole distributions."""

import pytest
import torch

from vllm_patches.spans.features.audit.verdict import Sampling, Scores, Verdict, chance, divergence


def distribution(seed, noise=0.0):
    generator = torch.Generator().manual_seed(seed)
    logits, change = torch.randn(2, 300, generator=generator, dtype=torch.float64)
    return (4 * logits + noise * change).log_softmax(-1)


def scores(logprobs, token):
    tokens = [token, *logprobs.topk(20).indices.tolist()]
    return Scores(tokens, logprobs[tokens].tolist())


def sampled_from(logprobs, sampling):
    from transformers.generation import logits_process as warpers

    logits = logprobs[None] / sampling.temperature
    logits = warpers.MinPLogitsWarper(sampling.min_p)(None, logits)
    logits = warpers.TopKLogitsWarper(sampling.top_k or 300)(None, logits)
    return warpers.TopPLogitsWarper(sampling.top_p)(None, logits)[0].softmax(-1)


@pytest.mark.parametrize(
    ("sampling", "error"),
    [
        (Sampling(1.0), 1e-5),
        (Sampling(1.5, top_k=7), 1e-5),
        (Sampling(0.7, top_k=20, top_p=0.8), 1e-5),
        (Sampling(1.0, top_p=0.9), 1e-5),
        (Sampling(0.8, min_p=0.05), 1e-5),
        (Sampling(0.7), 2e-3),
    ],
    ids=str,
)
def test_the_chance_of_the_same_token_is_the_overlap_of_the_two_samplers(sampling, error):
    for seed in range(5):
        spliced, exact = distribution(seed, noise=1.0), distribution(seed)
        drawn, wanted = sampled_from(spliced, sampling), sampled_from(exact, sampling)
        mean = 0.0
        for token in drawn.nonzero().flatten().tolist():
            verdict = Verdict(sampling)
            verdict.add(scores(spliced, token), scores(exact, token))
            mean += drawn[token].item() * verdict.same
            found = chance(token, scores(exact, token).by_token(), sampling)
            assert found == pytest.approx(wanted[token].item(), abs=error)
        assert mean == pytest.approx(torch.minimum(drawn, wanted).sum().item(), abs=error)


@pytest.mark.parametrize(("noise", "least_share"), [(0.3, 0.5), (1.0, 0.5), (3.0, 0.0)])
def test_the_divergence_is_a_lower_bound_that_is_close_while_it_is_small(noise, least_share):
    for seed in range(10):
        spliced, exact = distribution(seed, noise), distribution(seed)
        token, whole = int(spliced.argmax()), (exact.exp() * (exact - spliced)).sum().item()
        found = divergence(scores(exact, token).by_token(), scores(spliced, token).by_token())
        assert whole * least_share < found <= whole + 1e-5


def test_a_tie_for_first_place_counts_as_the_same_and_one_loss_is_final():
    verdict = Verdict(Sampling())
    verdict.add(Scores([5, 5, 6], [-0.5, -0.5, -1]), Scores([5, 6, 5], [-0.7, -0.7, -0.7]))
    assert verdict.same == 1
    verdict.add(Scores([5, 5, 6], [-0.5, -0.5, -1]), Scores([5, 6, 5], [-1, -0.5, -1]))
    verdict.add(Scores([5, 5], [-0.5, -0.5]), Scores([5, 5], [-0.5, -0.5]))
    assert (verdict.same, verdict.num_tokens) == (0, 3)
