"""Loads a model and runs its jobs, until the engine's end of the socket closes."""

from multiprocessing.connection import Connection

from tokenmill.engine.child import run_as_child
from tokenmill.errors import TokenmillError
from tokenmill.openvino.messages import Ended, Ready, Setup
from tokenmill.openvino.worker.faults import explain, send_traceback
from tokenmill.openvino.worker.runtime import import_openvino


def main(connection: Connection) -> None:
    setup: Setup = connection.recv()
    try:
        import_openvino()
        from tokenmill.openvino.worker.opening import VERSION, open_pipeline

        pipeline = open_pipeline(setup, connection)
    except Exception as error:
        if not isinstance(error, TokenmillError | RuntimeError):  # OpenVINO refuses a model with a RuntimeError
            send_traceback(connection, error)
        connection.send(Ended(f"OpenVINO cannot load {setup.model.folder}: {explain(error)}"))
        return
    connection.send(Ready(VERSION))
    try:
        pipeline.serve()
    except Exception as error:  # a step that failed leaves the pipeline in no known state
        send_traceback(connection, error)
        connection.send(Ended(f"OpenVINO failed: {explain(error)}"))


if __name__ == "__main__":
    run_as_child(main)
