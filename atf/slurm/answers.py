"""What a command's reply means. Only a refusal says anything about the request."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from atf.errors import AtfError, Barred, LaunchBroke, NotAnswered, Refused, WorkFolderUnseen


class AnswerKind(enum.Enum):
    ACCEPTED = enum.auto()
    REFUSED = enum.auto()
    """Slurm considered the request, and turned it down."""
    FORBIDDEN = enum.auto()
    """So did the site: by an account, a QOS, a limit or a submit filter."""
    NOT_ANSWERED = enum.auto()
    """Whether the controller heard of the request is unknown."""
    FAILED = enum.auto()
    """Anything else, such as a launch that broke or a command that was killed."""


# The line in which a command passes on the controller's decision.
_DECISION = re.compile(
    r"(?:Batch job submission failed|Unable to allocate resources|Job submit/allocate failed"
    r"|[Aa]llocation failure|Unable to create step for job \S+): (.*)"
)
_SILENCE = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted"
    r"|Connection (refused|reset|timed out)|No route to host|Protocol authentication error"
    r"|Communication (connection|shutdown) failure|Message (send|receive) failure"
    r"|Could not establish a configuration source|Unable to establish control(ler)? machine"
    r"|in standby mode|Unexpected missing socket|Rate limit exceeded"
    r"|Transport endpoint is not connected|Resource temporarily unavailable|Broken pipe"
    r"|Unable to create job record|Unexpected message received|Interrupted system call"
    r"|MaxJobCount limit reached|Process is shutting down",
    re.IGNORECASE,
)
NO_SUCH_NODE = "Requested node configuration is not available"
BUSY = "Requested nodes are busy"
INVALID_GRES = "Invalid generic resource (gres) specification"
# The decisions that are about the request. Any other may be about the controller's own state.
_REFUSAL = re.compile(
    rf"{NO_SUCH_NODE}|{BUSY}|specification|More processors requested"
    r"|Memory required by task|Insufficient GRES|unsupported by configured|more threads per core"
    r"|insufficient priority|too fragmented|can not start immediately|Job is in held state"
    r"|Invalid (node name|--nice|mcs_label|time)|dependency|Licenses currently|topology"
    r"|Required nodes lack|Burst Buffer (re|pe)|Only batch jobs|not supported on this system"
    r"|Step limit|more ports than|--batch option|X11 forwarding"
)
_OUT_OF_USE = re.compile(r"Required node not available|partition configuration not available")
# What the commands object to by themselves, before they ask the controller.
_BAD_OPTION = re.compile(
    r"(?:error|fatal): .*(?:[Ii]nvalid (?!auth|job id|cred)|mutually exclusive|(?:is|are) not "
    r"(?:a )?valid|--[\w-]+.* (?:requires?|must|cannot)|unsupported by configured|without --"
    r"|set by two different environment variables|Failed to validate)"
    r"|unrecognized option|--help\" for more information"
)
_FILTER = "A submit filter may have done that: give what it asks for with --atf-job-option, or "
_CURES = {
    r"Invalid account": "Name an account with --atf-account.",
    r"Invalid qos|QOS usage threshold": "Name a QOS with --atf-qos.",
    r"Invalid wckey": "Name one with --atf-job-option=--wckey=KEY.",
    r"[Tt]ime limit (is|spec)": "Name a time with --atf-job-option=--time=MINUTES.",
    r"Access denied to requested reservation": "The reservation must list you, or your account.",
    r"[Rr]eservation": "Check --atf-reservation.",
    r"[Pp]artition": "Choose another with --atf-partition.",
    r"QOS policy": "Try --atf-account, --atf-qos or --atf-partition.",
    r"Un(specified|known) error|permission denied|cli_filter|presently disabled": (
        f"{_FILTER}list the request as refused in the file of --atf-expect."
    ),
}
_SALLOCS_OWN = re.compile(r"salloc: (Relinquishing job|Job allocation \d+ has been revoked)")
_WORK_FOLDER = re.compile(r"gate\.sh|cannot write in the work folder|couldn't chdir")
_BROKEN_LAUNCH = re.compile(r"Task launch for|Application launch failed|Job step aborted")
_SLOW_PROLOG = "\nIf that node's Prolog is slow, make it quicker, or raise BatchStartTimeout."


@dataclass(frozen=True)
class Answer:
    kind: AnswerKind
    reason: str
    """The words that decided the kind. Other lines, such as a submit filter's, are warnings."""
    text: str
    cure: str = ""

    @property
    def is_about_room(self) -> bool:
        """Whether the request was refused, or the nodes that it needs are not open to it."""
        return self.kind is AnswerKind.REFUSED or bool(_OUT_OF_USE.search(self.reason))

    def error(self, what: str) -> AtfError:
        """What to raise for a job or step that got this answer instead of running."""
        said = self.text or "(it gave no reason)"
        if self.kind is AnswerKind.REFUSED:
            return Refused(f"{what} was refused: {said}", words=self.reason)
        if self.kind is AnswerKind.FORBIDDEN:
            text = f"the site does not allow {what}. {self.cure} Slurm said: {said}"
            return Barred(text, cure=self.cure, words=self.reason)
        if self.kind is AnswerKind.NOT_ANSWERED:
            return NotAnswered(f"the controller does not answer about {what}: {said}")
        if _WORK_FOLDER.search(said):
            return WorkFolderUnseen(
                f"{what} cannot use the work folder on its node. Name one that the nodes can read "
                f"and write with --atf-workdir. Slurm said: {said}"
            )
        hint = _SLOW_PROLOG * bool(re.search("Prolog hung|Task launch.*timed out", said))
        return LaunchBroke(f"{what} could not be launched: {said}{hint}")


def read(stderr: str, *, ok: bool = False) -> Answer:
    """The answer of a command that wrote `stderr`. Whatever one says that succeeds is a warning."""
    text = stderr.strip()
    if ok:
        return Answer(AnswerKind.ACCEPTED, "", text)
    lines = [line for line in text.split("\n") if not _SALLOCS_OWN.match(line)] or [""]
    decisions = [match[1].strip() for match in map(_DECISION.search, lines) if match]
    if decisions or "cli_filter plugin terminated" in lines[-1]:
        return _decided((decisions or lines)[-1], text)
    if _BROKEN_LAUNCH.search(text):  # then it is a node that is silent
        return Answer(AnswerKind.FAILED, lines[-1], text)
    if silent := next(filter(_SILENCE.search, lines), None):
        return Answer(AnswerKind.NOT_ANSWERED, silent, text)
    if objection := _BAD_OPTION.search(lines[-1]):
        reason = re.sub(r"^(error|fatal): ", "", lines[-1][objection.start() :])
        return Answer(AnswerKind.REFUSED, reason, text)
    return Answer(AnswerKind.FAILED, lines[-1], text)


def is_unreachable(message: str) -> bool:
    """Whether a command's complaint is about reaching Slurm rather than about the request."""
    return read(message).kind is AnswerKind.NOT_ANSWERED


def _decided(reason: str, text: str) -> Answer:
    if _SILENCE.search(reason):
        return Answer(AnswerKind.NOT_ANSWERED, reason, text)
    # No submit filter sees a step, so there it is the scheduler that gives no reason.
    if reason == "Unspecified error" and "Unable to create step" in text:
        return Answer(AnswerKind.REFUSED, reason, text)
    if cure := next((cure for words, cure in _CURES.items() if re.search(words, reason)), ""):
        return Answer(AnswerKind.FORBIDDEN, reason, text, cure)
    kind = AnswerKind.REFUSED if _REFUSAL.search(reason) else AnswerKind.FAILED
    return Answer(kind, reason, text)
