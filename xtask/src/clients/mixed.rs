//! Jobs in which only some processes run on rucx. They must fail, and rucx must say why.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::examples::{CLIENT_AND_SERVER, Example, HELLO_WORLD};
use super::{Case, Library, PEERS, Release, Transport, folder, mpi, start};
use crate::install::Peer;
use crate::isolated::{Ended, tail};

const CAUSE: &str = "rucx cannot talk to UCX itself";

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case("address_of_ucx", |rucx| client_of_ucx(rucx, &HELLO_WORLD, "-b")),
        case("listener_of_ucx", |rucx| client_of_ucx(rucx, &CLIENT_AND_SERVER, "-c tag")),
        case("caller_on_ucx", server_of_ucx),
    ];
    cases.extend(PEERS.map(|peer| case(peer.name(), move |rucx| ranks(rucx, peer))));
    cases
}

fn case(name: &str, run: impl Fn(&Library) -> Result<()> + 'static) -> Case {
    Case::new(format!("mixed/{name}"), run)
}

fn expect_failure(ended: &Ended, cause: &str) -> Result<()> {
    ensure!(
        !ended.status.success() && ended.stderr.contains(cause),
        "it should have failed with `{cause}` ({}): {}",
        ended.status,
        tail(&ended.stderr)
    );
    Ok(())
}

fn client_of_ucx(rucx: &Library, example: &Example, mode: &str) -> Result<()> {
    let ([mut server, mut client], port) =
        example.sides(Release::Current, [&Library::Ucx, rucx], Transport::Tcp, mode)?;
    let _server = start(&mut server)?.listening_on(port)?;
    // UCX's listener waits in silence for the rest of what it takes for a request.
    client.env_remove("RUCX_LOG_LEVEL").env("RUCX_CONNECT_TIMEOUT", "3s");
    expect_failure(&start(&mut client)?.wait()?, CAUSE)
}

fn server_of_ucx(rucx: &Library) -> Result<()> {
    let ([mut server, mut client], port) = CLIENT_AND_SERVER.sides(
        Release::Current,
        [rucx, &Library::Ucx],
        Transport::Tcp,
        "-c tag",
    )?;
    let server = start(server.env_remove("RUCX_LOG_LEVEL"))?.listening_on(port)?;
    expect_failure(&start(&mut client)?.wait()?, "")?;
    server.signal(Signal::SIGKILL);
    expect_failure(&server.wait()?, "of rucx's protocol; it is another program")
}

fn ranks(rucx: &Library, peer: Peer) -> Result<()> {
    let python = peer.prefix()?.join("bin/python");
    let pid_of_ucx = folder().join(format!("mixed-{}.pid", std::process::id()));
    let variables = rucx.variables(Transport::Tcp).into_iter();
    let mut launcher = mpi::launcher(peer, 2)?;
    launcher.args(["-n", "1", "sh", "-c", KILL_OTHER_ON_FAILURE]).arg(&pid_of_ucx).arg("env");
    launcher.args(variables.map(|(name, it)| format!("{name}={}", it.display())));
    launcher.arg(&python).args(["-m", "mpi4py", "-c", SEND]);
    // Given our address, UCX would abort the job, perhaps before rucx has spoken.
    launcher.env("UCX_HANDLE_ERRORS", "freeze");
    launcher.args([":", "-n", "1", "sh", "-c", RECORD_PID]).arg(&pid_of_ucx);
    launcher.arg(&python).args(["-m", "mpi4py", "-c", RECEIVE]);
    let ended = start(&mut launcher)?.wait();
    let _ = std::fs::remove_file(pid_of_ucx);
    expect_failure(&ended?, CAUSE)
}

const RECORD_PID: &str = r#"echo $$ >"$0"; exec "$@""#;
/// MPICH's launcher sometimes leaves the frozen rank alone, and then never ends.
const KILL_OTHER_ON_FAILURE: &str = r#""$@" || { kill -KILL "$(cat "$0")"; exit 1; }"#;
const SEND: &str = "from mpi4py import MPI; MPI.COMM_WORLD.send(0, 1)";
const RECEIVE: &str = "from mpi4py import MPI; MPI.COMM_WORLD.recv()";
