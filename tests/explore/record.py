"""Rewrites this release's rows of atf/defects/seen.csv: `python -m tests.explore.record`.

Each wrong answer is put down to the defect that it resembles, so read the difference before you
commit it. What resembles none is printed, and needs a record first.
"""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from atf.defects import resembling, seen
from atf.defects.case import Case
from atf.explore import commands
from atf.explore.combinations import SITES, fixed_set
from atf.explore.driver import driving
from atf.sandbox import programs


def observe(site, version):
    found = []
    with driving(SITES[site].shape) as driver:
        for operation in fixed_set(site, version):
            typed = commands.as_typed(operation)
            for violation in driver.perform(operation).violations:
                like, answer = resembling(violation, (), version), Case(violation, ()).answer
                found.append(seen.Sighting(like and like.id, site, typed, answer))
    return found


def write(version, found):
    rows = {each: {*releases} - {version} for each, releases in seen.sightings().items()}
    for each in found:
        rows.setdefault(each, set()).add(version)
    with seen.FILE.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["releases", *seen.Sighting._fields])
        for each in sorted(filter(rows.get, rows)):
            table.writerow([" ".join(map(str, sorted(rows[each]))), *each])


if __name__ == "__main__":
    release = programs.provide().version
    sites = [name for name, site in SITES.items() if site.suits(release)]
    with ThreadPoolExecutor(4) as pool:  # they mostly wait
        found = {each for rows in pool.map(observe, sites, repeat(release)) for each in rows}
    write(release, [each for each in found if each.defect])
    new = [f"{each.site}: {each.request}\n    {each.answer}" for each in found if not each.defect]
    sys.exit("\n".join(sorted(new)) or 0)
