"""TensorBoard, Weights & Biases and MLflow behind one interface. Steps are environment steps."""

import json
import os
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from a2c_ppo_acktr.core.secrets import recorded_command
from a2c_ppo_acktr.runs.ownership import EVENTS, EVENTS_SUFFIX

Row = Mapping[str, float]
Batch = Sequence[tuple[float, Row]]  # with the time of each

SECONDS_TO_FINISH = 60.0
SUPERSEDED = "superseded"  # the status of a tracker's run that another has replaced
_EXPERIMENT = "a2c-ppo-acktr"
_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


class TrackedRun(NamedTuple):
    folder: Path
    settings: Mapping[str, Any]
    env_steps: int  # at which this process starts
    run_id: str | None  # these two are from an earlier process, if one used this tracker
    sent: int | None


class Client(ABC):
    run_id: str | None = None
    sent: int  # the last step that the tracker has

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None:
        """Start the tracker's run, or take it up again."""

    @abstractmethod
    def send(self, batch: Batch) -> None: ...

    @abstractmethod
    def close(self, status: str) -> None: ...


class _TensorBoard(Client):
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        has_events = any(run.folder.glob(EVENTS))
        sent = run.env_steps if run.sent is None else run.sent
        self.sent = min(sent, run.env_steps) if has_events else 0
        # Hides what a run logged between its checkpoint and its crash.
        purge = self.sent + 1 if has_events else None
        self._writer: Any = SummaryWriter(
            run.folder, purge_step=purge, filename_suffix=EVENTS_SUFFIX
        )
        lines = (f"    {name} = {json.dumps(value)}" for name, value in run.settings.items())
        self._writer.add_text("settings", "\n".join(lines), self.sent + has_events)

    def send(self, batch: Batch) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        for when, row in batch:  # one event for a row: ``add_scalar`` costs as much for each cell
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
            self._writer.file_writer.add_summary(Summary(value=values), int(row["env_steps"]), when)
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()


class _WeightsAndBiases(Client):
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        start = partial(
            wandb.init,
            name=os.environ.get("WANDB_NAME", str(run.folder)),
            dir=os.environ.get("WANDB_DIR", run.folder),
            config=dict(run.settings),
            allow_val_change=True,
            reinit="create_new",  # the user's script may have a run of its own
            settings=wandb.Settings(
                console="off",  # or it would replace stdout and stderr
                finish_timeout=0.9 * SECONDS_TO_FINISH,  # or its exit hook would wait for ever
                finish_timeout_raises=True,
                x_disable_meta=recorded_command() != sys.argv,  # it holds the command line
            ),
        )
        try:
            self._run = start(id=run.run_id, resume="allow" if run.run_id else None)
        except wandb.errors.CommError:
            if not run.run_id:
                raise
            self._run = start()  # the server refuses the id of a run that was deleted there
        self.run_id = self._run.id
        # The server knows best, since an upload may not have outlived the crash.
        offline_sent = (run.sent or 0) if self.run_id == run.run_id else 0
        self.sent = offline_sent if self._run.offline else self._run.step - 1

    def send(self, batch: Batch) -> None:
        for _, row in batch:
            self._run.log(dict(row), step=int(row["env_steps"]), commit=True)

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status == "failed"))


class _MLflow(Client):
    def __init__(self, run: TrackedRun) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # it is for results
        # Beside an old mlruns folder, MLflow would choose its file store and then refuse it.
        uri = None if mlflow.is_tracking_uri_set() else f"sqlite:///{Path('mlflow.db').absolute()}"
        self._client = client = mlflow.MlflowClient(uri)  # not the active run, which is the user's
        found = self._find(run.run_id) or client.create_run(
            self._experiment(), run_name=str(run.folder)
        )
        self.run_id = self._id = found.info.run_id
        self.sent = int(found.data.metrics.get("env_steps", 0))
        client.update_run(self._id, status="RUNNING")
        known = found.data.params
        texts = {name: _as_parameter(value) for name, value in run.settings.items()}
        client.log_batch(
            self._id,
            params=[Param(name, text) for name, text in texts.items() if name not in known],
            tags=[  # a parameter cannot change
                RunTag(f"resumed.{name}", text)
                for name, text in texts.items()
                if known.get(name, text) != text
            ],
        )

    def _find(self, run_id: str | None) -> Any:
        """None if it was deleted, or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            found = run_id and self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _EXPERIMENT)
        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # another run of a suite may have just made it
            if found := self._client.get_experiment_by_name(name):
                return str(found.experiment_id)
            raise

    def send(self, batch: Batch) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_as_metric_name(name), float(value), int(when * 1000), int(row["env_steps"]))
            for when, row in batch
            for name, value in row.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _MLFLOW_STATUS.get(status, "KILLED"))
        if status == SUPERSEDED:
            self._client.delete_run(self._id)  # MLflow keeps it among its deleted runs


def _as_parameter(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:6000]


def _as_metric_name(name: str) -> str:
    """MLflow refuses a whole batch for one odd name. The checksum keeps mended names apart."""
    if len(name) <= 250 and re.fullmatch(r"\w[\w.: -]*(/\w[\w.: -]*)*", name):
        return name
    return re.sub(r"\W", "_", name)[:240] + f"_{zlib.crc32(ascii(name).encode()):08x}"


CLIENTS: dict[str, type[Client]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "mlflow": _MLflow,
}
