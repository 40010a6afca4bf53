import copy

import pytest
import tiny
import torch
import transformers

from upweight.engine.kernels import norm


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
@pytest.mark.parametrize("compiler", [None, "inductor"], ids=["as_on_a_cpu", "as_on_cuda"])
def test_fused_norms_equal_each_architectures_own(architecture, compiler, kernels, tmp_path):
    kernels(compiler=compiler)
    model = transformers.AutoModel.from_pretrained(tiny.save(tmp_path, architecture))
    norms = (m for m in model.modules() if "Norm" in type(m).__name__ and hasattr(m, "weight"))
    for layer in {type(m): m for m in norms}.values():
        layer.weight.data.normal_()
        fused = copy.deepcopy(layer.requires_grad_(False))
        norm.fuse_norms(fused)
        assert ("forward" in vars(fused)) == (type(layer).__name__ in norm._NORMS)
        # Small inputs, so that epsilon counts.
        x = (torch.randn(2, 3, len(layer.weight)) * 3e-3).requires_grad_()
        upstream = torch.randn_like(x)
        ours, theirs = ((y, torch.autograd.grad(y, x, upstream)) for y in (fused(x), layer(x)))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    assert not norm._normalize._has_failed
