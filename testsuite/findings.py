"""What a check has found on each of many nodes, and the one outcome that follows."""

import contextlib
from collections import defaultdict

from atf import CouldNotCheck, NotApplicable, Wrong
from atf.cluster.left_out import LeftOut, Obstacle
from atf.errors import AtUserLimit, CannotRun, WorkFolderUnseen
from atf.slurm import hostlist

from .support import all_gpus


class Findings:
    def __init__(self, cluster):
        self._provider, self._observed = cluster.provider, cluster.history.observed
        self._is_right = self._observed.is_right
        self._wrong, self._unchecked, self._skipped = [], [], []

    def judge(self, node, gpu, complaints):
        for complaint in complaints:
            self.blame(node, [gpu], complaint)
        self._is_right.setdefault((node.name, gpu), True)

    def blame(self, node, gpus, complaint):
        """`gpus` are those that the complaint is evidence against, which may be none."""
        place = f"{node} GPU {','.join(map(str, gpus))}" if gpus else node
        self._wrong.append((node.name, f"{place}: {complaint}"))
        self._is_right.update({(node.name, gpu): False for gpu in gpus})

    def could_not_check(self, node, reason):
        self._unchecked.append((node.name, reason))

    def pass_over(self, node, left_out):
        """Says, by GPU, why those that get no judgement have none."""
        self._observed.passed_over.update({(node.name, gpu): why for gpu, why in left_out.items()})

    @contextlib.contextmanager
    def visiting(self, node):
        """What goes wrong inside is about the node as a whole, and says nothing against a GPU."""
        try:
            yield
        except CannotRun:
            raise
        except (NotApplicable, AtUserLimit) as error:
            self._skipped.append(error)
            if isinstance(error, CouldNotCheck):  # the site turned the job down, as it is known to
                why = LeftOut(Obstacle.OUT_OF_REACH, f"takes no such job: {error}")
                self.pass_over(node, dict.fromkeys(all_gpus(node), why))
        except CouldNotCheck as error:
            self.could_not_check(node, error)
        except Wrong as error:
            self.blame(node, [], error)

    def checkpoint(self):
        """A function that forgets what is found of a node from now on."""
        lengths = [(entries, len(entries)) for entries in (self._wrong, self._unchecked)]
        was_right = dict(self._is_right)

        def forget(node):
            for entries, old in lengths:
                entries[old:] = [entry for entry in entries[old:] if entry[0] != node.name]
            for place in ((node.name, gpu) for gpu in all_gpus(node)):
                self._is_right.pop(place, None)
                if place in was_right:
                    self._is_right[place] = was_right[place]

        return forget

    def conclude(self):
        __tracebackhide__ = True
        provider, by_reason = self._provider, defaultdict(list)
        for name, reason in self._unchecked:
            node = provider.inventory.nodes[name]
            if isinstance(reason, WorkFolderUnseen) and provider.has_run_a_job:
                provider.blame_for_work_folder(node)
            else:
                by_reason[str(reason)].append(name)
            for gpu in all_gpus(node):
                self._observed.passed_over.pop((name, gpu), None)
        for place in self._is_right:
            self._observed.passed_over.pop(place, None)
        unchecked = [f"{hostlist.compress(at)}: {why}" for why, at in by_reason.items()]
        self._observed.blamed.update(name for name, _ in self._wrong)
        if self._wrong:
            texts = [text for _, text in self._wrong]
            raise Wrong("\n".join(texts + [f"could not check {at}" for at in unchecked]))
        if unchecked:
            raise CouldNotCheck("\n".join(unchecked))
        if not self._is_right and self._skipped:
            raise self._skipped[0]
        if not self._is_right:
            raise NotApplicable("no GPU that this check needs is free now")
