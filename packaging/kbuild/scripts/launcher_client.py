"""What CC, CXX and nvcc run: `launcher_client.py FOLDER ROLE ARGUMENT...` hands the call to the launcher.

It starts once per compiler call, so it imports only built-in modules.
"""

import _socket
import marshal
import posix
import sys


def main() -> None:
    folder, role, *arguments = sys.argv[1:]
    connection = _socket.socket(_socket.AF_UNIX)
    # A socket's own path may have only 107 bytes.
    connection.connect(f"/proc/self/fd/{posix.open(folder, posix.O_PATH)}/socket")
    connection.sendall(marshal.dumps((role, arguments, posix.getcwd(), dict(posix.environ))))
    connection.shutdown(_socket.SHUT_WR)
    answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    command, variables, status, output, errors = marshal.loads(answer)
    if command:
        posix.execve(command[0], command, variables)
    sys.stdout.buffer.write(output)
    sys.stderr.buffer.write(errors)
    sys.exit(status)


if __name__ == "__main__":
    main()
