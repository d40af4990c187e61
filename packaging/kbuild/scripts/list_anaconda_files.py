"""Prints, as JSON, the files of OWNER's packages NAME... Runs where anaconda-client is installed."""

import importlib
import json
import sys


def main() -> None:
    errors = importlib.import_module("binstar_client.errors")
    api = importlib.import_module("binstar_client.utils").get_server_api()
    owner, *names = sys.argv[1:]
    files = []
    for name in names:
        try:
            files += api.package(owner, name).get("files", [])
        except errors.NotFound:
            continue
        except (errors.BinstarError, OSError) as error:
            sys.exit(repr(error))
    json.dump(files, sys.stdout)


if __name__ == "__main__":
    main()
