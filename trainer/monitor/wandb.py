"""Logs to wandb. It never prompts, and a wandb error never ends a run."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import wandb

from trainer import recipe
from trainer.config import Config
from trainer.core import secrets, terminal
from trainer.core.errors import first_line
from trainer.planner.plan import Plan

CHART = "memory/measured_and_predicted"
VARIABLES = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}  # needed before wandb.Settings apply


class Wandb:
    def __init__(self, config: Config, plan: Plan, run_id: str, logged: int) -> None:
        """Starts or resumes a wandb run. `logged` is the last step that wandb has; `log` skips the steps up to it."""
        self.config, self.plan, self.logged = config, plan, logged
        self.run: Any = None
        self.is_lost = False  # it started, and then failed to log a step
        self._cleanup = ExitStack()
        offline_id = run_id
        mode = "disabled"  # stays so if wandb fails to read its settings below
        with self._warning_on_error():
            self._cleanup.enter_context(_session())
            own = wandb.setup().settings  # from WANDB_* variables, `wandb offline` and `wandb login --host`
            mode = own.mode if config.wandb.mode == "auto" else config.wandb.mode
            if mode in ("online", "run") and _has_login(own.base_url):
                offline_id += "-offline"  # if going online fails, wandb refuses the same id for the offline run
                self.run = self._start("online", run_id)
                self.logged = self.run.step - 1  # ask the server, since a kill loses the steps that were still buffered
        if mode != "disabled" and self.run is None:
            with self._warning_on_error():
                self.run = self._start("offline", offline_id)

    def log(self, metrics: dict[str, Any], chart: Path | None = None) -> None:
        if self.run is not None and metrics["step"] > self.logged:
            with self._warning_on_error():
                self.run.log(metrics | _image(chart), step=metrics["step"], commit=True)
                self.logged = metrics["step"]
            self.is_lost = self.run is None

    def close(self, failed: bool, chart: Path | None = None) -> None:
        with self._cleanup, self._warning_on_error():
            if self.run is not None:
                self.run.summary.update(_image(chart))  # `log` would use up the step number that a resume needs
                self.run.finish(exit_code=int(failed))

    def _start(self, mode: Any, run_id: str) -> wandb.Run:
        output, names, own = Path(self.config.output), self.config.wandb, wandb.setup().settings
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=30,
            finish_timeout=60,
            # Do not upload the command line or the git diff, since they can hold API keys.
            x_disable_meta=True,
            disable_git=True,
            save_code=False,
        )
        run = wandb.init(
            project=names.project if "project" in names.model_fields_set else own.project or names.project,
            entity=names.entity,
            name=names.name or own.run_name or output.name,
            id=run_id,
            resume="allow",  # needed offline too, or `wandb sync` would overwrite the steps before a resume
            dir=output,
            mode=mode,
            config=recipe.resolved(self.config) | {"planned": secrets.mask(self.plan.to_dict())},
            reinit="create_new",
            settings=settings,
        )
        sync = f"offline. To upload it: wandb login && wandb sync {shlex.quote(str(output))}/wandb/offline-run-*"
        terminal.say(f"wandb: {run.url if mode == 'online' else sync}")
        return run

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            terminal.warn(f"wandb failed: {first_line(error)}. Training goes on, into metrics.jsonl.")


def logged_in() -> bool:
    """Whether wandb has credentials for its server. It neither contacts the server nor prompts the user."""
    with suppress(Exception), _session():  # a malformed API key counts as not logged in
        return _has_login(wandb.setup().settings.base_url)
    return False


def own_mode() -> str:
    """Returns the mode in wandb's own settings, which `wandb.mode: auto` follows."""
    with suppress(Exception), _session():
        return wandb.setup().settings.mode
    return "disabled"


def _has_login(server: str) -> bool:
    """Looks for credentials. `wandb.login` would rewrite the user's settings, and returns False if a run is open."""
    from wandb.sdk.lib import wbauth  # not public: tests/monitor/test_wandb.py fails if it changes

    found = wbauth.authenticate_session(host=server, source="lean-trainer", prompt=False, update_session=False)
    return found is not None


@contextmanager
def _session() -> Iterator[None]:
    """Sets VARIABLES for the block. On exit it stops wandb's service, unless the caller of `fit` is using it."""
    was_running = "WANDB_SERVICE" in os.environ
    added = VARIABLES.keys() - os.environ.keys()
    os.environ |= {name: VARIABLES[name] for name in added}
    try:
        yield
    finally:
        if "WANDB_SERVICE" in os.environ and not was_running and wandb.run is None:
            with suppress(Exception, SystemExit):  # teardown calls sys.exit if the service has died
                wandb.teardown()
        for name in added:
            os.environ.pop(name, None)


def _image(chart: Path | None) -> dict[str, Any]:
    """Wraps the plot as an Image. A native wandb chart is an artifact, which is stored outside the run folder."""
    return {CHART: wandb.Image(str(chart))} if chart else {}
