"""A run as one page, `report.html`, made from the files in its folder alone. Imports no torch."""

from lockstep.rl.run.report.page import REPORT, write_report

__all__ = ["REPORT", "write_report"]
