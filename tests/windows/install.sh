#!/usr/bin/env bash
# Makes a Windows Python with wholestep's dependencies under Wine: bash tests/windows/install.sh FOLDER PYTHON
# FOLDER/python then runs it on this checkout. It needs wine, x86_64-w64-mingw32-gcc and micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$2
rm -rf "$1/windows" "$1/prefix"
mkdir -p "$1"
folder=$(cd "$1" && pwd)

micromamba create --yes --quiet --prefix "$folder/windows" --platform win-64 --channel conda-forge python=3.11

install() {
  "$python" -m pip install --quiet --disable-pip-version-check --target "$folder/windows/Lib/site-packages" \
    --platform win_amd64 --python-version 3.11 --only-binary=:all: --no-compile --no-warn-conflicts "$@"
}

# pip reads the markers of requirements for this system. So the packages that only Windows needs are named here, and so
# are those that PyTorch needs, which would otherwise ask for CUDA.
"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$folder" "$root"
install "$(ls -t "$folder"/wholestep-*.whl | head -1)[plot]" hypothesis pytest pytest-timeout pytest-xdist \
  colorama tzdata sympy networkx jinja2 fsspec
install --no-deps torch==2.13.0

# Extensions that are written in Rust load this library, which Wine 8 lacks.
x86_64-w64-mingw32-gcc -shared -x c - -o "$folder/windows/bcryptprimitives.dll" -ladvapi32 <<'SOURCE'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG length);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T length) { return SystemFunction036(buffer, length); }
SOURCE

# The overrides choose Microsoft's C runtime, which came with Python, and keep Wine from asking for Mono and Gecko.
# The output goes through pipes, because Wine gives Python an invalid handle for a file.
cat >"$folder/python" <<SCRIPT
#!/usr/bin/env bash
export WINEPREFIX=$(printf %q "$folder/prefix") WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml="
export WINEPATH=$(printf %q "Z:$folder/windows/Library/bin") PYTHONPATH=$(printf %q "Z:$root/src;Z:$root")
unset PYTHONDONTWRITEBYTECODE  # each module is compiled when it is first imported
export KMP_AFFINITY=disabled  # PyTorch would otherwise ask for the NUMA layout, which Wine 8 cannot give
set -o pipefail
wine $(printf %q "$folder/windows/python.exe") "\$@" 2> >(cat >&2) | cat
SCRIPT
chmod +x "$folder/python"
"$folder/python" -c "import wholestep" </dev/null
