"""Finds and runs the examples in the Markdown pages."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_INTERPRETERS = {"python": [sys.executable, "-c"], "bash": ["bash", "-euo", "pipefail", "-c"]}


def examples(page, language):
    """The code of each fenced block in this language. `page` is relative to the repository."""
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_example(code, language, replacements):
    """Runs the code with each key of `replacements` replaced by its value. Returns its output."""
    for old, new in replacements.items():
        code = code.replace(old, new)
    result = subprocess.run(
        [*_INTERPRETERS[language], code], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, f"{code}\n{result.stderr}"
    return result.stdout
