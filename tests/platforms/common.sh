# Shared by arm.sh and windows.sh. They run in the repository's root, with PYTHON set to an x86 Linux Python
# that has torch and pip. Downloads go to $folder, and are kept for the next run.
LLVMLITE=${LLVMLITE:-0.44.0}
folder=$(realpath -m "build/$name")
mkdir -p "$folder"

require() { # a command, and where it comes from
    command -v "$1" >/dev/null || { echo "$1 is missing. Install $2." >&2; exit 1; }
}

wheels() { # a folder, then pip's arguments. pip would pick the dependencies for this machine, so it picks none.
    local target=$folder/$1
    shift
    [ -d "$target" ] && return
    rm -rf "$target.partial"
    "$PYTHON" -m pip install --quiet --no-deps --no-compile --only-binary :all: --python-version 3.11 \
        --target "$target.partial" "$@"
    mv "$target.partial" "$target"
}

install_packages() { # pip's --platform arguments
    wheels "torch-$TORCH" "$@" "torch==$TORCH" numpy filelock fsspec jinja2 markupsafe "mpmath<1.4" networkx \
        sympy typing-extensions py-cpuinfo tabulate tqdm colorama
    wheels "llvmlite-$LLVMLITE" "$@" "llvmlite==$LLVMLITE"
}

check_and_compare() { # runs the caller's `other_python`
    other_python -m fusestep check
    echo
    PYTHONPATH=src "$PYTHON" tests/platforms/bits.py write "build/$name/bits.pt"
    other_python tests/platforms/bits.py compare "build/$name/bits.pt"
}
