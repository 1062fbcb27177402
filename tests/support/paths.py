"""Places in the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).parent
FIXTURES = SUPPORT.parent / "fixtures"
ROOT = SUPPORT.parents[1]
