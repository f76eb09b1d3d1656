#!/bin/bash
# Runs `check` on Arm Linux under qemu, and compares its bits with this machine's.
set -euo pipefail
name=arm
TORCH=${TORCH:-2.10.0} # the last whose Arm wheel is a small build for the CPU alone
source tests/platforms/common.sh
require qemu-aarch64-static "Debian's qemu-user-static"

# Debian's arm64 Python. apt gets lists and a cache of its own, so it needs no root and installs nothing.
root=$folder/root
if [ ! -d "$root" ]; then
    mkdir -p "$folder"/apt/{lists,archives}/partial
    touch "$folder/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$folder"/apt/archives/*.deb; do dpkg -x "$package" "$root.partial"; done
    mv "$root.partial" "$root"
    rm -r "$folder/apt"
fi
install_packages --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64

# The emulated Python takes this script for its own executable, so that it can start child processes.
cat >"$folder/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$root" -0 "$folder/python" "$root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"

other_python() {
    PYTHONHOME=$root/usr PYTHONPATH=src:$folder/torch-$TORCH:$folder/llvmlite-$LLVMLITE "$folder/python" "$@"
}
check_and_compare
