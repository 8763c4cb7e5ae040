import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.e2e


def test_torchs_own_cases():
    cases = Path(__file__).parent / "support" / "torchs_cases.py"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", cases], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-8000:]
