"""The real libraries, with no network: W&B offline, and MLflow on a file of its own."""

import json
import struct
import sys
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from a2c_ppo_acktr import Run, UsageError, resume
from a2c_ppo_acktr.runs import trackers
from a2c_ppo_acktr.runs.tracker_clients import CLIENTS
from tests.support.runs import progress, read_json, tiny_config, tiny_run

STEPS = [64, 128, 192, 256, 320, 384]
LONG = {"num_env_steps": 384, "save_interval": 2, "log_interval": 1}
ODD = "=gain (%)"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": tmp_path for kind in ("CONFIG", "CACHE", "DATA")}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    for name in ("WANDB_DIR", "WANDB_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


class Gain:
    """Logs from the third update on, and fails in the one that it is given."""

    fatal = None

    def on_update(self, run, update):
        if update.update == self.fatal:
            raise ZeroDivisionError
        if update.update >= 3:
            run.log({ODD: update.update})


def crash_and_resume(tracker, rescale=False, **changes):
    """The checkpoint is of update 2, and update 3 is logged twice."""
    callback = Gain()
    callback.fatal = 4
    config = tiny_config(log_dir="run", tracker=[tracker], **LONG)
    with pytest.raises(Exception, match="ZeroDivision|^$"), Run(config, None, [callback]) as run:
        list(run)
    assert len(progress("run")) == 3
    if rescale:  # so that update 3 comes out otherwise
        state = torch.load(path := "run/checkpoints/update-000000000002.pt")
        for name, weight in state["policies"]["agent"]["weights"].items():
            weight *= 2 if name.startswith("critic") else 1
        torch.save(state, path)
    resume("run", callbacks=[Gain()], **changes)


def losses():
    return pytest.approx([float(row["value_loss"]) for row in progress("run")], rel=1e-5)


def board():
    return EventAccumulator("run").Reload()


def test_tensorboard_shows_each_step_once():
    crash_and_resume("tensorboard")
    events = board()
    assert [each.step for each in events.Scalars("value_loss")] == STEPS
    assert [each.value for each in events.Scalars("value_loss")] == losses()
    assert [each.value for each in events.Scalars(ODD)] == [3, 4, 5, 6]
    assert b"ppo_epoch = 2" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]


def test_mlflow_has_one_run_with_each_step_once():
    from mlflow import MlflowClient

    crash_and_resume("mlflow", keep_checkpoints=9)
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("a2c-ppo-acktr").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "value_loss"), key=lambda m: m.step)
    assert [each.step for each in history] == STEPS and [m.value for m in history] == losses()
    assert [value for name, value in run.data.metrics.items() if "gain" in name] == [6]
    assert (run.info.status, run.data.params["ppo_epoch"]) == ("FINISHED", "2")
    assert run.data.tags["resumed.keep_checkpoints"] == "9"


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) in range(1, 7):
            place += left
        _, size, kind = struct.unpack_from("<IHB", data, place)
        record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


def test_wandb_has_one_run_with_each_step_once():
    def as_dict(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    crash_and_resume("wandb")
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {run.run_id for run in runs} == {read_json("run/trackers.json")["wandb"]["id"]}
    assert as_dict(runs[0].config.update)["ppo_epoch"] == 2
    logged = [record.history for record in records if record.HasField("history")]
    rows = [as_dict(history.item) for history in logged]
    assert [history.step.num for history in logged] == STEPS
    assert [row["value_loss"] for row in rows] == losses() and rows[-1][ODD] == 6


def mlflow_histories():
    """The losses of each MLflow run that is not deleted."""
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("a2c-ppo-acktr").experiment_id])
    histories = (client.get_metric_history(run.info.run_id, "value_loss") for run in runs)
    return [[m.value for m in sorted(each, key=lambda m: m.step)] for each in histories]


def wandb_histories():
    """The losses of the W&B run that the folder now names."""
    files = Path("run/wandb").glob(
        f"offline-run-*-{read_json('run/trackers.json')['wandb']['id']}/*.wandb"
    )
    items = [item for path in sorted(files) for r in wandb_records(path) for item in r.history.item]
    return [[json.loads(i.value_json) for i in items if "value_loss" in (i.key, *i.nested_key)]]


@pytest.mark.parametrize(
    ("tracker", "histories"), [("mlflow", mlflow_histories), ("wandb", wandb_histories)]
)
def test_after_an_inexact_resume_the_tracker_agrees_with_the_log(tracker, histories):
    crash_and_resume(tracker, rescale=True)
    assert histories() == [losses()]


def test_mlflow_logs_to_its_database_beside_an_old_file_store(monkeypatch):
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("name: Default")
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        tiny_run("run", tracker=["mlflow"], **LONG)
    assert mlflow_histories() == [losses()]


def test_wandb_gets_a_new_run_with_all_rows_when_the_server_has_deleted_the_old(monkeypatch):
    import wandb

    def init(real=wandb.init, **options):
        assert 0 < options["settings"].finish_timeout < trackers.SECONDS_TO_FINISH
        if options.get("id"):
            raise wandb.errors.CommError("409: the run was created and deleted")
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    crash_and_resume("wandb")
    assert wandb_histories() == [losses()]


def test_a_missing_library_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UsageError, match=r"--tracker mlflow needs the 'mlflow' extra"):
        tiny_run("run", tracker=["tensorboard", "mlflow"])
    assert not Path("run").exists()


def test_a_tracker_that_cannot_start_is_named_once_and_the_others_go_on(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")
    assert tiny_run("run", tracker=["mlflow", "tensorboard"], **LONG).status == "finished"
    assert caplog.text.count("--tracker mlflow failed") == 1
    assert [each.step for each in board().Scalars("lr")] == STEPS


@pytest.mark.parametrize("hangs", [False, True])
def test_a_tracker_that_fails_later_gets_the_rest_from_a_resume(hangs, monkeypatch, caplog):
    released = threading.Event()

    def send(*_):
        released.wait(None if hangs else 0)
        raise OSError("the server has gone")

    with monkeypatch.context() as patch:
        patch.setattr(CLIENTS["tensorboard"], "send", send)
        patch.setattr(trackers, "SECONDS_TO_FINISH", 0.1 if hangs else 60)
        assert tiny_run("run", tensorboard=True, log_interval=1).status == "finished"
        released.set()
    resume("run", num_env_steps=384)
    assert caplog.text.count("--tracker tensorboard failed") == 1
    assert [each.step for each in board().Scalars("lr")] == STEPS
