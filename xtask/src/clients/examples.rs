//! The examples that UCX's package installs, in all their modes.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::libc::SIGKILL;

use super::{Case, Library, TRANSPORTS, Transport, compile, new_port, prefix, start};
use crate::install::Peer;

const HELLO: &[&str] = &["-w", "-f", "-b", "-b -s 1000000", "-w -6", "-b -c"];
/// One side kills itself, and the other must notice.
const FAILURES: &[&str] = &["send", "recv", "keepalive"];
const KINDS: &[&str] = &["stream", "tag", "am"];
const CLIENT_SERVER: &[&str] = &["-i 3", "-s 1000000", "-v 3 -s 70000", "-6"];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for transport in TRANSPORTS {
        for mode in HELLO {
            cases.push(Case::new(format!("hello_world/{transport}/{mode}"), move |library| {
                hello(library, transport, mode)
            }));
        }
        for failure in FAILURES {
            let mode = format!("-e {failure}");
            cases.push(Case::new(format!("hello_world/{transport}/{mode}"), move |library| {
                hello(library, transport, &mode)
            }));
        }
        for mode in KINDS
            .iter()
            .flat_map(|kind| CLIENT_SERVER.iter().map(move |mode| format!("-c {kind} {mode}")))
        {
            cases.push(Case::new(format!("client_server/{transport}/{mode}"), move |library| {
                client_server(library, transport, &mode)
            }));
        }
    }
    cases
}

/// The commands of the server and the client, and their port. `flag` names the server to the client.
fn sides(
    library: &Library,
    transport: Transport,
    name: &str,
    mode: &str,
    flag: &str,
) -> Result<([Command; 2], u16)> {
    let source = prefix(Peer::Ompi)?.join(format!("share/ucx/examples/{name}.c"));
    let (program, port) = (compile(name, &[source], &[])?, new_port());
    let mut sides = [(); 2].map(|()| library.command(&program, transport));
    sides.iter_mut().for_each(|side| _ = side.args(format!("{mode} -p {port}").split(' ')));
    sides[1].args([flag, if mode.contains("-6") { "::1" } else { "127.0.0.1" }]);
    Ok((sides, port))
}

fn hello(library: &Library, transport: Transport, mode: &str) -> Result<()> {
    let ([mut server, mut client], port) =
        sides(library, transport, "ucp_hello_world", mode, "-n")?;
    let server = start(&mut server)?.listening_on(port)?;
    let (client, server) = (start(&mut client)?.wait()?, server.wait()?);
    let (survivor, victim) = match mode {
        "-e send" => (client, server),
        "-e recv" | "-e keepalive" => (server, client),
        _ => {
            return [client, server]
                .into_iter()
                .try_for_each(|side| library.check(side, transport, 1));
        }
    };
    ensure!(
        victim.status.signal() == Some(SIGKILL),
        "one side should have killed itself: {}",
        victim.stderr
    );
    // The example's exit status does not say whether that went as planned.
    let output = survivor.stdout + &survivor.stderr;
    let has_noticed =
        output.contains("failure handler called") || output.contains("unable to send");
    ensure!(
        has_noticed && survivor.status.code().is_some(),
        "the other side did not cope: {output}"
    );
    ensure!(
        matches!(library, Library::Ucx) || output.contains("traffic over"),
        "rucx was not in use: {output}"
    );
    Ok(())
}

/// The server never ends, and serves a second client only if the first went well.
fn client_server(library: &Library, transport: Transport, mode: &str) -> Result<()> {
    let ([mut server, mut client], port) =
        sides(library, transport, "ucp_client_server", mode, "-a")?;
    let _server = start(&mut server)?.listening_on(port)?;
    (0..2).try_for_each(|_| library.check(start(&mut client)?.wait()?, transport, 1))
}
