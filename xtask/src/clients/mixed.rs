//! Jobs in which only some processes run on rucx. Connecting must fail with an error on either side,
//! and rucx must say why.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::examples::{CLIENT_AND_SERVER, Example, HELLO_WORLD};
use super::{Case, Library, PEERS, Release, Transport, mpi, start};
use crate::install::Peer;
use crate::isolated::{Ended, tail};
use crate::paths;

const CAUSE: &str = "rucx cannot talk to UCX itself";

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case("address_of_ucx", |rucx| client_of_ucx(rucx, &HELLO_WORLD, "-b")),
        case("listener_of_ucx", |rucx| client_of_ucx(rucx, &CLIENT_AND_SERVER, "-c tag")),
        case("caller_on_ucx", server_of_ucx),
        case("address_of_rucx/nixl", agent_on_ucx).needing(Peer::Xfer),
    ];
    cases.extend(Release::ALL.map(|release| {
        case(&format!("address_of_rucx/{release}"), move |rucx| worker_on_ucx(rucx, release))
    }));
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

fn worker_on_ucx(rucx: &Library, release: Release) -> Result<()> {
    let source = paths::root().join("capi/tests/mixed/address.c");
    let program = release.compile("address", &[source], &[])?;
    let address = start(&mut rucx.command(&program, Transport::Tcp))?.finish()?;
    // Each of these changes how UCX reads an address.
    let settings = [
        ("UCX_ADDRESS_VERSION", "v1"),
        ("UCX_ADDRESS_VERSION", "v2"),
        ("UCX_ADDRESS_DEBUG_INFO", "y"),
        ("UCX_UNIFIED_MODE", "y"),
    ];
    for (name, value) in settings {
        let mut ucx = Library::Ucx.command(&program, Transport::Shm);
        let output = start(ucx.arg(&address).env(name, value))?.finish()?;
        let unreachable = output.lines().filter(|&line| line == "status -6").count();
        ensure!(unreachable == 2, "with {name}={value}, UCX did not find it unreachable: {output}");
    }
    Ok(())
}

/// NIXL's wheel has a UCX of its own.
fn agent_on_ucx(rucx: &Library) -> Result<()> {
    let agent = |library: &Library| {
        let mut python = library.command(Peer::Xfer.prefix()?.join("bin/python"), Transport::Tcp);
        python.arg(paths::root().join("capi/tests/mixed/agent.py"));
        python.envs([("UCX_NET_DEVICES", "lo"), ("NIXL_LOG_LEVEL", "ERROR")]);
        anyhow::Ok(python)
    };
    let metadata = start(&mut agent(rucx)?)?.finish()?;
    let metadata = metadata.lines().last().unwrap_or_default();
    let output = start(agent(&Library::Ucx)?.arg(metadata))?.finish()?;
    ensure!(output.lines().any(|line| line == "refused"), "NIXL took the metadata: {output}");
    Ok(())
}

fn ranks(rucx: &Library, peer: Peer) -> Result<()> {
    let python = peer.prefix()?.join("bin/python");
    let variables = rucx.variables(Transport::Tcp).into_iter();
    let mut launcher = mpi::launcher(&Library::Ucx, peer, Transport::Tcp, 2)?;
    launcher.envs(mpi::ALL_THROUGH_UCX);
    launcher.args(["-n", "1", "env"]);
    launcher.args(variables.map(|(name, it)| format!("{name}={}", it.display())));
    launcher.arg(&python).args(["-m", "mpi4py", "-c", SEND]);
    launcher.args([":", "-n", "1"]).arg(&python).args(["-m", "mpi4py", "-c", RECEIVE]);
    let mut ended = start(&mut launcher)?.wait()?;
    // The first rank to fail ends the job, perhaps before the other has spoken.
    ended.stderr += &ended.stdout;
    expect_failure(&ended, CAUSE).or_else(|_| expect_failure(&ended, "is unreachable"))
}

const SEND: &str = "from mpi4py import MPI; MPI.COMM_WORLD.send(0, 1)";
const RECEIVE: &str = "from mpi4py import MPI; MPI.COMM_WORLD.recv()";
