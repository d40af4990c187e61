"""Receives the wrappers' calls on a socket in a private folder, and answers each in its own thread."""

import marshal
import os
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kbuild.errors import KbuildError
from kbuild.launcher.call import Call, Result


class Handover(NamedTuple):
    """A command that the wrapper becomes, keeping its streams."""

    command: list[str]
    variables: dict[str, str]


Handler = Callable[[Call], Result | Handover]


def _answer(connection: socket.socket, handle: Handler) -> None:
    with connection, connection.makefile("rb") as stream:
        try:
            role, arguments, cwd, encoded = marshal.loads(stream.read())
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in encoded.items()}
            answer = handle(Call.parse(role, arguments, Path(cwd), variables))
        except (KbuildError, OSError, EOFError) as error:
            answer = Result(1, errors=os.fsencode(f"kbuild: error: {error}\n"))
        except Exception:
            answer = Result(1, errors=os.fsencode(traceback.format_exc()))
        reply = (*answer, 0, b"", b"") if isinstance(answer, Handover) else ([], {}, *answer)
        with suppress(OSError):  # The build was stopped.
            connection.sendall(marshal.dumps(reply))


@contextmanager
def serving(folder: Path, handle: Handler) -> Iterator[None]:
    folder.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        descriptor = os.open(folder, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{descriptor}/socket")
        finally:
            os.close(descriptor)
        listener.listen(socket.SOMAXCONN)

        def accept() -> None:
            with suppress(OSError):
                while True:
                    threading.Thread(target=_answer, args=(listener.accept()[0], handle), daemon=True).start()

        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()
            (folder / "socket").unlink()
