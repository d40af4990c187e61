# Sourced by `quickstart` and `test`: installs kbuild from this checkout into .venv, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' ||
    { echo "kbuild needs Python 3.11.4 or newer. Name one in PYTHON." >&2; exit 3; }
  "$python" -m venv --clear .venv
fi
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
pip install --quiet "pip>=25.1"
pip install --quiet --editable .

# The release that the suite is built and measured with unless told otherwise.
TORCH=2.13
