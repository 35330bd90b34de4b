"""What can go wrong, sorted by what it means for the verdict."""

import enum


class Outcome(str, enum.Enum):
    """What came of a check, a scenario or a job. Reports store these values."""

    RIGHT = "right"
    WRONG = "wrong"
    KNOWN_DEFECT = "known defect"
    NOT_APPLICABLE = "not applicable"
    COULD_NOT_CHECK = "could not check"
    NOT_RUN = "not run"


class AtfError(Exception):
    """Base of all errors. The message names the cause and is fit to show as it is."""

    def __init__(self, *args: object, cure: str = "", words: str = "") -> None:
        super().__init__(*args)
        self.cure = cure
        """What to do about it, where the cause is known."""
        self.words = words
        """Slurm's own reason, where it gave one."""


class BadInput(AtfError, ValueError):
    """An argument or a file cannot be used."""


class NotApplicable(AtfError):
    """This cluster lacks what a check needs. A test that raises it is skipped."""


class CouldNotCheck(AtfError):
    """Something kept a check from being made. Never a pass, and no verdict on Slurm."""


class Forbidden(CouldNotCheck):
    """The site's policy keeps a job from running: an account, a QOS or a limit."""


class AtUserLimit(Forbidden):
    """A limit of the site on this user holds a job back. atf's own checks skip for it."""


class NotAnswered(CouldNotCheck):
    """One command got no answer from the controller, which may have obeyed it all the same."""


class LaunchBroke(CouldNotCheck):
    """A job or step was neither refused nor run."""


class WorkFolderUnseen(CouldNotCheck):
    """A node cannot use the run's folder."""


class CannotRun(CouldNotCheck):
    """No later check could be made either, so the run stops."""


class ControllerDown(CannotRun):
    """The controller does not answer."""


class Wrong(AtfError, AssertionError):
    """Slurm did not do what it promises."""


class NeverStarts(Wrong):
    """A job or step waits, and nothing that it could be waiting for is in use."""


class Refused(Wrong):
    """Slurm turned down a job or a step. The message quotes its words."""


class Barred(Forbidden, Refused):
    """The site turned a job down. A test may expect that; otherwise it could not check."""


class BarredAtLimit(Barred, AtUserLimit):
    """The site turned a job down for a limit on this user, such as MaxSubmitJobs."""


class Excused(Barred, NotApplicable):
    """The site turned a job down, as it is known to. A test that does not expect it is skipped."""
