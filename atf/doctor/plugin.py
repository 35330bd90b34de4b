"""Its work is in atf/report/findings.py."""
