"""What several tests of checkpoint share."""

from pathlib import Path

FORMAT_1 = Path(__file__).with_name("format_1")
