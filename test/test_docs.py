"""The snippets in docs/ that make up a program."""

import re
from pathlib import Path

import pytest
import torch


def test_the_page_for_users_of_liger_kernel():
    pytest.importorskip("transformers")
    page = (Path(__file__).parent.parent / "docs/liger.md").read_text()
    snippets, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert all("assert" in snippet for snippet in snippets)
    torch.manual_seed(0)
    for snippet in snippets:
        exec(snippet, names)
    assert {"z_loss", "accuracy"} <= names.keys()
