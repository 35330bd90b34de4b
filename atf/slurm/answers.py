"""What a command's reply means. Only a refusal says anything about the request."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from atf.errors import AtfError, Barred, CouldNotCheck, NotAnswered, Refused, WorkFolderUnseen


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
    r"|Slurm backup controller in standby|Unexpected missing socket|Rate limit exceeded"
    r"|Transport endpoint is not connected|Resource temporarily unavailable|Broken pipe"
    r"|Unable to create job record|Unexpected message received|Interrupted system call",
    re.IGNORECASE,
)
_BREAKDOWN = re.compile(
    r"already completing|Invalid job id|Job has already finished|Job is pending execution"
    r"|I/O error|Error generating job credential|Slurm internal error|Incompatible versions"
    r"|Plugin initialization failed|Prolog|Insane message|authentication|No error|Success"
    r"|Error configuring interconnect|Required node not available|Job is current suspended"
)
# What the commands object to by themselves, before they ask the controller.
_BAD_OPTION = re.compile(
    r"(?:error|fatal): .*(?:[Ii]nvalid (?!auth|job id|cred)|mutually exclusive|(?:is|are) not "
    r"(?:a )?valid|--[\w-]+.* (?:requires?|must|cannot)|unsupported by configured|without --)"
    r"|unrecognized option|--help\" for more information"
)
_FILTER = "A submit filter may have done that: give what it asks for with --atf-job-option, or "
_CURES = {
    r"Invalid account": "Name an account with --atf-account.",
    r"Invalid qos|QOS usage threshold": "Name a QOS with --atf-qos.",
    r"Invalid wckey": "Name one with --atf-job-option=--wckey=KEY.",
    r"time limit is invalid": "Name a time with --atf-job-option=--time=MINUTES.",
    r"Access denied to requested reservation": "The reservation must list you, or your account.",
    r"[Rr]eservation": "Check --atf-reservation.",
    r"[Pp]artition": "Choose another with --atf-partition.",
    r"QOS policy": "Try --atf-account, --atf-qos or --atf-partition.",
    r"Unspecified error|permission denied|cli_filter|presently disabled": (
        f"{_FILTER}list the request as refused in the file of --atf-expect."
    ),
}
_WORK_FOLDER = re.compile(r"gate\.sh|cannot write in the work folder|couldn't chdir")
_BROKEN_LAUNCH = re.compile(r"Task launch for|Application launch failed|Job step aborted")


@dataclass(frozen=True)
class Answer:
    kind: AnswerKind
    reason: str
    """The words that decided the kind. Other lines, such as a submit filter's, are warnings."""
    text: str
    cure: str = ""

    def error(self, what: str) -> AtfError:
        """What to raise for a job or step that got this answer instead of running."""
        said = self.text or "(it gave no reason)"
        if self.kind is AnswerKind.REFUSED:
            return Refused(f"{what} was refused: {said}")
        if self.kind is AnswerKind.FORBIDDEN:
            return Barred(f"the site does not allow {what}. {self.cure} Slurm said: {said}")
        if self.kind is AnswerKind.NOT_ANSWERED:
            return NotAnswered(f"the controller does not answer about {what}: {said}")
        if _WORK_FOLDER.search(said):
            return WorkFolderUnseen(
                f"{what} cannot use the work folder on its node. Name one that the nodes can read "
                f"and write with --atf-workdir. Slurm said: {said}"
            )
        return CouldNotCheck(f"{what} could not be launched: {said}")


def read(stderr: str, *, ok: bool = False) -> Answer:
    """The answer of a command that wrote `stderr`. Whatever one says that succeeds is a warning."""
    text = stderr.strip()
    if ok:
        return Answer(AnswerKind.ACCEPTED, "", text)
    lines = text.split("\n")
    decisions = [match[1].strip() for match in map(_DECISION.search, lines) if match]
    if decisions or "cli_filter plugin terminated" in lines[-1]:
        return _decided((decisions or lines)[-1], text)
    if _BROKEN_LAUNCH.search(text):  # then it is a node that is silent
        return Answer(AnswerKind.FAILED, lines[-1], text)
    if silent := next(filter(_SILENCE.search, lines), None):
        return Answer(AnswerKind.NOT_ANSWERED, silent, text)
    return Answer(
        AnswerKind.REFUSED if _BAD_OPTION.search(lines[-1]) else AnswerKind.FAILED, lines[-1], text
    )


def is_unreachable(message: str) -> bool:
    """Whether a command's complaint is about reaching Slurm rather than about the request."""
    return read(message).kind is AnswerKind.NOT_ANSWERED


def _decided(reason: str, text: str) -> Answer:
    if _SILENCE.search(reason):
        return Answer(AnswerKind.NOT_ANSWERED, reason, text)
    if _BREAKDOWN.search(reason):
        return Answer(AnswerKind.FAILED, reason, text)
    cure = next((cure for words, cure in _CURES.items() if re.search(words, reason)), "")
    return Answer(AnswerKind.FORBIDDEN if cure else AnswerKind.REFUSED, reason, text, cure)
