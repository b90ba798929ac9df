"""Contents for the tensors that decide a kernel's branches or addresses. The verifier knows no others."""

import torch

SHORT_SAMPLES = 2  # Of one token each, at the start of a packed batch.


def table_for(name, call):
    """None for an operand that holds only data."""
    spec = call.tensors[call.names.index(name)]
    index = torch.arange(int(spec.numel()))
    match name:
        case "target" | "labels" if not spec.dtype.is_floating_point:
            return (7 * index % 40).to(spec.dtype)
        case "row_mask" if spec.dtype == torch.bool:
            return index != 2
        case "row_mask":  # Ranks. The verifier fails on the negative one of a false row.
            return index
        case "cu_seqlens":  # The last sample has all the other tokens.
            tokens = int(call.tensors[0].shape[1])
            return torch.cat([index[:-1].clamp(max=SHORT_SAMPLES), torch.tensor([tokens])]).to(spec.dtype)
        case "first":
            return index.to(spec.dtype)
        case "strays":
            return torch.ones(len(index), dtype=spec.dtype)
    return None
