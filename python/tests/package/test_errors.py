"""Wrong arguments, and the classes of exceptions."""

import pickle

import pytest

import rucx


@pytest.mark.parametrize(
    ("ours", "builtin"),
    [
        (rucx.TimeoutError, TimeoutError),
        (rucx.ConnectionError, ConnectionError),
        (rucx.RejectedError, PermissionError),
        (rucx.InvalidArgumentError, ValueError),
        (rucx.TruncatedError, ValueError),
        (rucx.CanceledError, Exception),
        (rucx.UnsupportedError, NotImplementedError),
        (rucx.ResourceError, OSError),
        (rucx.OutOfMemoryError, MemoryError),
        (rucx.ForkError, RuntimeError),
    ],
)
def test_an_exception_fits_pythons_own_and_crosses_processes(ours, builtin):
    error = pickle.loads(pickle.dumps(ours("the cause", "Status")))
    assert type(error) is ours
    assert isinstance(error, builtin) and isinstance(error, rucx.Error)
    assert (str(error), error.status) == ("the cause", "Status")


@pytest.mark.parametrize(
    ("call", "expected", "cause"),
    [
        (lambda _: rucx.Worker(settings={"TSL": "tcp"}), ValueError, "TSL"),
        (
            lambda _: rucx.Worker(settings={"FAILURE_TIMEOUT": "soon"}),
            ValueError,
            "soon",
        ),
        (lambda worker: worker.connect(b"no address"), ValueError, "address"),
        (lambda worker: worker.listen("127.0.0.1"), ValueError, "port"),
        (lambda worker: worker.allocate(1 << 60), MemoryError, "cannot allocate"),
        (lambda worker: worker.allocate(8, access="x"), ValueError, "access"),
        (lambda worker: worker.probe().wait("1"), TypeError, "seconds"),
        (lambda worker: worker.probe().wait(float("nan")), ValueError, "NaN"),
        (lambda worker: worker.probe(-1), OverflowError, "negative"),
    ],
)
def test_a_wrong_argument_names_its_cause(worker, call, expected, cause):
    with pytest.raises(expected, match=cause):
        call(worker)


def test_a_port_in_use_is_an_os_error(worker):
    with (
        worker.listen("127.0.0.1:0") as listener,
        pytest.raises(OSError, match="in use"),
    ):
        worker.listen(listener.address)
