"""What every place that takes packages must do, and the part that all upload hosts share."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

from kbuild import progress
from kbuild.errors import KbuildError, MachineError
from kbuild.findings import Finding
from kbuild.process import CommandError
from kbuild.publish.packages import Package, allowance_for
from kbuild.settings import Settings
from kbuild.target import Format

State = Literal["new", "present", "different"]

_ATTEMPTS = 3
# As twine, gh and anaconda-client each report it.
_HTTP_STATUS = re.compile(r"""(?:\bHTTP(?:Error:)? |status code: |['"], )([45]\d\d)\b""")


def state_of(published_hash: str | None, own_hash: str) -> State:
    return "new" if published_hash is None else "present" if published_hash == own_hash else "different"


def conflict(package: Package, destination: str) -> Finding:
    evidence = f"{destination} already has {package.file_name}, with different bytes."
    fix = "A published file is never replaced. Raise the project's version and build again."
    return Finding("already-published", "error", evidence, fix)


class Destination(ABC):
    formats: ClassVar[tuple[Format, ...]] = ("wheel", "conda")

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings

    def select(self, packages: Sequence[Package]) -> list[Package]:
        """Those that it takes, in the form in which it takes them."""
        return [package for package in packages if package.format in self.formats]

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        """Why these cannot go here, as far as is known without contacting anything."""
        return []

    @abstractmethod
    def survey(self, packages: Sequence[Package]) -> list[State]:
        """How each package compares with what is there. Changes nothing."""

    @abstractmethod
    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        """Add the new packages, and finish whatever an interrupted run left undone."""


class Host(Destination):
    """A service that takes uploads. It cannot show labels, so it refuses what would carry one."""

    # The variables that hold its credentials.
    credentials: ClassVar[str]

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        findings = []
        for package in packages:
            for label in package.labels:
                if (allowance := allowance_for(label)) not in self.settings.publish.allow:
                    cure = "Build with --portable" if allowance == "non-manylinux" else "Run `kbuild test`"
                    where = " on a GPU" if "GPU" in label else ""
                    fix = f"{cure}{where}, or upload it as it is with `--allow {allowance}`."
                    evidence = f"{package.file_name} is {label}, so it does not go to {self.name}."
                    findings.append(Finding(f"{allowance}-artifact", "error", evidence, fix))
        return findings

    @abstractmethod
    def upload(self, packages: Sequence[Package]) -> None:
        """Run the host's client, which raises `CommandError`."""

    def explain(self, error: CommandError) -> KbuildError:
        """The error to show for a client's failure. Only a `MachineError` is worth another attempt."""
        match = _HTTP_STATUS.search(error.output)
        status = int(match[1]) if match else 0
        if status in (401, 403):
            return KbuildError(f"{self.name} refused the credentials. Check {self.credentials}.\n{error}")
        if 400 <= status < 500 and status not in (408, 429):
            return KbuildError(f"{self.name} refused the request.\n{error}")
        return MachineError(f"Could not finish with {self.name}. Run it again to resume.\n{error}")

    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        pending = [package for package, state in zip(packages, states, strict=True) if state == "new"]
        attempt = 0
        while pending:
            attempt += 1
            failure = None
            try:
                self.upload(pending)
            except CommandError as error:
                failure = self.explain(error)
                if not isinstance(failure, MachineError):
                    raise failure from error
                time.sleep(attempt)
            # A dropped connection may have lost only the reply, so the host is asked what arrived.
            arrived = list(zip(pending, self.survey(pending), strict=True))
            if wrong := [conflict(package, self.name) for package, state in arrived if state == "different"]:
                raise KbuildError(f"{self.name} does not hold what was sent.", findings=wrong)
            if not failure:
                return
            pending = [package for package, state in arrived if state == "new"]
            if pending and attempt == _ATTEMPTS:
                raise failure
            progress.note(f"the connection to {self.name} broke, with {len(pending)} left to send")
