"""The inputs of `ops.sample`, written by hand."""

from itertools import accumulate

import torch

from fuseplane.backend import Sampling


def make_sampling(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, edits=None):
    """Each setting is one value, or one for each row. `edits` gives each row's {token: (bias, penalty, subtracted)}."""
    edits = edits or [{}] * rows
    generator = torch.Generator().manual_seed(0)

    def column(values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype).expand(rows).contiguous()

    return Sampling(
        temperature=column(temperature),
        top_k=column(top_k, torch.int32),
        top_p=column(top_p),
        min_p=column(min_p),
        keys=torch.randint(-(1 << 63), (1 << 63) - 1, (rows,), generator=generator),
        edit_starts=torch.tensor([0, *accumulate(map(len, edits))], dtype=torch.int32),
        edit_tokens=torch.tensor([token for row in edits for token in row], dtype=torch.int32),
        edit_values=torch.tensor([values for row in edits for values in row.values()], dtype=torch.float32).view(-1, 3),
    )


def assert_drawn_from(tokens, probabilities):
    """No impossible token is drawn, and each count is within five standard deviations."""
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities))
    expected = probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    assert ((counts - expected).abs() <= 5 * (expected * (1 - probabilities)).sqrt() + 2).all()
