//! The examples that UCX's package installs, in all their modes.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::libc::SIGKILL;

use super::{Case, Library, Release, TRANSPORTS, Transport, new_port, start};

const HELLO: &[&str] = &["-w", "-f", "-b", "-b -s 1000000", "-w -6", "-b -c"];
/// One side kills itself, and the other must notice.
const FAILURES: &[&str] = &["send", "recv", "keepalive"];
const KINDS: &[&str] = &["stream", "tag", "am"];
/// Debian's example loses count if two active messages come in one `progress`, so `-i` is not first.
const CLIENT_SERVER: &[&str] = &["-s 1000000", "-i 3", "-v 3 -s 70000", "-6"];

pub(super) const HELLO_WORLD: Example = Example { name: "ucp_hello_world", server_flag: "-n" };
pub(super) const CLIENT_AND_SERVER: Example =
    Example { name: "ucp_client_server", server_flag: "-a" };

pub(super) struct Example {
    name: &'static str,
    /// It names the server to the client.
    server_flag: &'static str,
}

impl Example {
    /// The commands of the server and the client, each on its library, and their port.
    pub(super) fn sides(
        &self,
        release: Release,
        libraries: [&Library; 2],
        transport: Transport,
        mode: &str,
    ) -> Result<([Command; 2], u16)> {
        let source = release.examples()?.join(self.name).with_extension("c");
        let (program, port) = (release.compile(self.name, &[source], &[])?, new_port());
        let mut sides = libraries.map(|library| library.command(&program, transport));
        sides.iter_mut().for_each(|side| _ = side.args(format!("{mode} -p {port}").split(' ')));
        sides[1].args([self.server_flag, if mode.contains("-6") { "::1" } else { "127.0.0.1" }]);
        Ok((sides, port))
    }
}

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (release, transport) in
        Release::ALL.into_iter().flat_map(|it| TRANSPORTS.map(|on| (it, on)))
    {
        // The old release is here for its structures, which do not depend on the mode.
        let most = if release == Release::Current { usize::MAX } else { 1 };
        let failures = FAILURES.iter().take(most).map(|failure| format!("-e {failure}"));
        for mode in HELLO.iter().take(most).map(|&mode| mode.to_owned()).chain(failures) {
            let name = format!("hello_world/{release}/{transport}/{mode}");
            cases.push(Case::new(name, move |library| hello(library, release, transport, &mode)));
        }
        let modes = CLIENT_SERVER.iter().take(most);
        for mode in modes.flat_map(|mode| KINDS.iter().map(move |kind| format!("-c {kind} {mode}")))
        {
            let name = format!("client_server/{release}/{transport}/{mode}");
            cases.push(Case::new(name, move |library| {
                client_server(library, release, transport, &mode)
            }));
        }
    }
    cases
}

fn hello(library: &Library, release: Release, transport: Transport, mode: &str) -> Result<()> {
    let ([mut server, mut client], port) =
        HELLO_WORLD.sides(release, [library; 2], transport, mode)?;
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
fn client_server(
    library: &Library,
    release: Release,
    transport: Transport,
    mode: &str,
) -> Result<()> {
    let ([mut server, mut client], port) =
        CLIENT_AND_SERVER.sides(release, [library; 2], transport, mode)?;
    let _server = start(&mut server)?.listening_on(port)?;
    (0..2).try_for_each(|_| library.check(start(&mut client)?.wait()?, transport, 1))
}
