#!/usr/bin/env bash
# Sets up .venv on first use, then runs `python -m trainer`. See ./launch.sh --help.
set -euo pipefail
root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
venv=$root/.venv

# The torch build for this machine: cpu, cu126, or default (the newest CUDA).
torch_build() {
    local cards
    cards=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) || cards=
    if [ -z "$cards" ]; then
        echo cpu
    # CUDA 13 has no kernels below capability 7.5 (a V100 is 7.0), and needs driver 580.
    elif awk -F, '$1 + 0 < 7.5 || $2 + 0 < 580 { old = 1 } END { exit !old }' <<<"$cards"; then
        echo cu126
    else
        echo default
    fi
}

install() {
    local build=$1 torch pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    echo "Installing into $venv (torch build: $build). This happens once and takes a few minutes."
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "python3 must be 3.11 or newer.")'
    # Starting afresh, from pip's cache, leaves nothing half written by an interrupted install.
    python3 -m venv --clear "$venv"
    torch=$(grep '^torch==' "$root/requirements.txt")
    if [ "$build" = cpu ]; then
        "${pip[@]}" --retries 0 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "$torch" 2>/dev/null ||
            echo "PyTorch's index of CPU builds is out of reach; taking the build that pip finds."
    elif [ "$build" != default ]; then
        "${pip[@]}" --index-url "https://download.pytorch.org/whl/$build" "$torch"
    fi
    "${pip[@]}" --requirement "$root/requirements.txt"
}

if [ -z "${TRAINER_PYTHON:-}" ]; then
    (
        flock 9
        read -r had_build had_pins 2>/dev/null <"$venv/installed" || had_build= had_pins=
        build=${TRAINER_TORCH:-$(torch_build)}
        # A CUDA build also serves a login node that shares the checkout and has no card.
        if [ "$build" = cpu ] && [ -z "${TRAINER_TORCH:-}" ]; then build=${had_build:-cpu}; fi
        pins=$(cksum <"$root/requirements.txt")
        if [ "$had_build $had_pins" != "$build $pins" ]; then
            install "$build" >&2
            echo "$build $pins" >"$venv/installed"
        fi
    ) 9>"$root/.venv.lock"
fi
python=${TRAINER_PYTHON:-$venv/bin/python}

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
# -P: a trainer.py in the working directory must not hide this package.
exec "$python" -P -m trainer "$@"
