"""Starts Python without its imports, which take far longer than a tiny run.

A server imports the libraries once, never `trainer`, and forks a real process for each job. A launcher that was started
so forks its ranks, which are thus its own children. What needs a fresh interpreter gets one: see `start`.
Forked processes share one hash seed, and print nothing that a library says as it is imported.
"""

import atexit
import ctypes
import gc
import importlib.util
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import ModuleType

LIBRARIES = [
    "torch",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.flop_counter",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "accelerate",
    "datasets",
    "peft",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # deepspeed.initialize imports it, and with it all of Inductor
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
]
# Read by the interpreter or by C code as it loads. What Python code reads as it is imported is recorded.
READ_AT_START = ("PYTHON", "OMP_", "MKL_", "MALLOC_", "GLIBC_", "LD_", "LANG", "LC_", "CUDA_", "TORCH_CPP_")
IGNORED = {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_CURRENT_TEST"}  # `_run` applies the first two
# What the command sets before it imports the libraries.
PRESET = dict.fromkeys(("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"), "error")
PRESET |= {"TORCH_CPP_LOG_LEVEL": "error", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "DS_ACCELERATOR": "cpu"}
PRESET |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
ROOM = "ROOM_FOR_A_JOBS_ENVIRONMENT"
_real_fork_exec = subprocess._fork_exec
environment = {}  # the one that the libraries are imported in; conftest.py fills it before any test changes it
_read, _exported = {"TRAINER_VERBOSE"}, {}  # the variables that importing them reads, and sets


class Process:
    """A process that the server forked, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, args, pid, status):
        self.args, self.pid, self._status, self.returncode = args, pid, status, None

    def poll(self, timeout=0):
        if self.returncode is None and self._status.poll(timeout):
            self.returncode = self._status.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(arguments, env, stdout, stderr, cwd=None):
    """As `python *arguments`. None if the job's arguments or variables would have changed what is already imported."""
    gpu = {name: env[name] for name in env if name.startswith("SIMULATED_GPU")}
    if gpu:  # the libraries must be imported with it in place, so each simulated machine has a server of its own
        gpu |= {"PYTHONPATH": env["PYTHONPATH"], "HF_HUB_OFFLINE": env["HF_HUB_OFFLINE"], "DS_ACCELERATOR": "cuda"}
    server, (status, theirs) = _server(**gpu), _pair()
    server.send((arguments, env, str(Path(cwd or ".").absolute())))
    for file in (stdout, stderr, theirs):
        send_handle(server, file.fileno(), None)
    theirs.close()
    pid = status.recv()
    return pid and Process(arguments, pid, status)


def _pair():
    return [Connection(end.detach()) for end in socket.socketpair()]


@cache
def _server(**gpu):
    """It ends when this process does. It is no child of ours, or `trainer.fit` would count its memory."""
    ours, theirs = _pair()
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    env = PRESET | (environment or dict(os.environ)) | {"PYTHONPATH": "", ROOM: "." * 2**16} | gpu
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(command, env=env, pass_fds=[theirs.fileno()], check=True, **quiet)
    theirs.close()
    return ours


def _serve(requests):
    gc.disable()
    del os.environ[ROOM]
    PRESET["DS_ACCELERATOR"] = os.environ["DS_ACCELERATOR"]
    _import_libraries()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        arguments, env, cwd = requests.recv()
        stdout, stderr, status = (recv_handle(requests) for _ in range(3))
        with Connection(status) as status:
            if not _can_fork(arguments, env):
                status.send(None)
            elif not os.fork():  # the keeper, which reports how its child ends
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                requests.close()
                if pid := os.fork():
                    status.send(pid)
                    status.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                    os._exit(0)
                subprocess._fork_exec = _fork_exec
                _become(arguments, _exported | env, cwd, (-1, stdout, stderr))
        os.close(stdout)
        os.close(stderr)


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _import_libraries():
    before, environ = dict(os.environ), type(os.environ)
    get = environ.__getitem__

    def recording(self, name):
        _read.add(name)
        return get(self, name)

    environ.__getitem__ = recording
    for name in LIBRARIES:
        with suppress(ImportError):  # a fork of the project may have dropped it
            importlib.import_module(name)
    environ.__getitem__ = get
    environment.update(os.environ)
    _exported.update(environment.items() - before.items())


def _can_fork(arguments, env):
    changed = {name for name, _ in (PRESET | _exported | env).items() ^ environment.items()} - IGNORED
    first = next((word for word in arguments if word not in ("-P", "-u")), "-")
    own = {module.name for module in pkgutil.iter_modules(env.get("PYTHONPATH", "").split(":"))}
    return (
        (first in ("-m", "-c") or not first.startswith("-"))
        and not any(name in _read or name.startswith(READ_AT_START) for name in changed)
        and not own & sys.modules.keys() - {"trainer", "tests", "sitecustomize"}
    )


def _fork_exec(*call):
    """Under `subprocess.Popen` in a launcher: a rank is forked, and anything else is started as usual."""
    command, _, _, _, cwd, pairs, stdin, _, _, stdout, _, stderr, _, _, _, new_session, *_ = call
    env = dict(os.fsdecode(pair).split("=", 1) for pair in pairs or ())
    is_launched = ("RANK" in env or "deepspeed.launcher.launch" in command) and "RANK" not in os.environ
    if not (command[0] == sys.executable and is_launched and _can_fork(command[1:], env)):
        return _real_fork_exec(*call)
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    if new_session:
        os.setsid()
    _become(list(command[1:]), env, cwd or ".", (stdin, stdout, stderr))


def _become(arguments, env, cwd, streams):
    """Does in a forked process what exec would do, then what Python does from its start to its end."""
    status = 1
    try:
        _forget_parent(streams)
        _set_environment(env)
        os.chdir(cwd)
        _run(arguments)
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _forget_parent(streams):
    gc.freeze()  # its objects must not be collected here, where they would close descriptors that are no longer theirs
    gc.enable()
    _forget_parent.modules = dict(sys.modules)
    ours = ["trainer"] if "SIMULATED_GPU" in os.environ else ["trainer", "tests", "sitecustomize"]
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]
    for finalizer in list(weakref.finalize._registry):  # such as the one that removes the launcher's folder
        finalizer.detach()
    for number, descriptor in enumerate(streams):
        if descriptor != -1:
            os.dup2(descriptor, number)
    # The other files are closed, but their numbers stay taken: at each fork, libuv closes those that were its own.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, nothing}:
        os.dup2(nothing, number, inheritable=False)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()


def _set_environment(env):
    os.environ.clear()
    os.environ |= env
    # Other processes see the block that exec wrote, which the server made large enough.
    first, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    block = b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())
    ctypes.memmove(first, block.ljust(end - first, b"\0"), end - first)


def _run(arguments):
    flags = []
    while arguments[0] in ("-P", "-u", "-m"):
        flags.append(arguments.pop(0))
    is_script = "-m" not in flags and arguments[0] != "-c"
    here = [] if "-P" in flags else [str(Path(arguments[0]).resolve().parent if is_script else Path.cwd())]
    sys.path[:] = [*here, *filter(None, os.environ.get("PYTHONPATH", "").split(":")), *_LIBRARY_PATH]
    sys.argv, sys.dont_write_bytecode = arguments, bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    if "-u" in flags:
        sys.stdout.reconfigure(line_buffering=True)
    importlib.invalidate_caches()
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if "-m" in flags:
        sys.modules.pop(arguments[0], None)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    elif is_script:
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        main = sys.modules["__main__"] = ModuleType("__main__")
        exec(arguments.pop(1), vars(main))


if __name__ == "__main__" and not os.fork():
    _LIBRARY_PATH = list(sys.path)
    with suppress(EOFError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
