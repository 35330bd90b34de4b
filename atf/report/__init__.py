"""The result of a run: as terminal lines, JSON, JUnit XML and a page, and compared with another."""
