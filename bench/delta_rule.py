"""Gated DeltaNet-2 in PyTorch, for float64 and mild decays. Tensors are [H,T,width]."""

import torch

CHUNK = 64


def gdn2(given: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the final state."""
    key, state, outputs = given["key"], given["initial_state"], []
    rows = given["query"] * key.shape[-1] ** -0.5, key, given["erase"] * key, given["write"] * given["value"]
    for q, k, erased, news, log in zip(*(x.split(CHUNK, 1) for x in (*rows, given["log_decay"])), strict=True):
        since = log.cumsum(1)
        faded_keys = k[:, None] * (since[:, :, None] - since[:, None]).clamp(max=0).exp()
        links, scores = ((x[:, :, None] * faded_keys).sum(-1).tril() for x in (erased, q))
        updates = torch.linalg.solve_triangular(
            links.tril(-1), news - erased * since.exp() @ state, upper=False, unitriangular=True
        )
        outputs.append(q * since.exp() @ state + scores @ updates)
        state = since[:, -1, :, None].exp() * state + faded_keys[:, -1].mT @ updates
    return torch.cat(outputs, 1), state
