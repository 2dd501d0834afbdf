//! A child process, and the socket on which it and its parent exchange lines of JSON.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) struct Channel(BufReader<UnixStream>);

/// This program in another role. It is killed when this value is dropped.
pub(crate) struct Child {
    process: process::Child,
    pub(crate) channel: Channel,
}

impl Child {
    pub(crate) fn spawn(role: &str) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        let process = command.args(["--role", role]).stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { process, channel: Channel(BufReader::new(ours)) })
    }

    /// Adds to `error` how the child ended, if it crashed.
    pub(crate) fn explain(&mut self, error: Error) -> Error {
        // Its socket closes a moment before its status is there.
        std::thread::sleep(Duration::from_millis(100));
        match self.process.try_wait() {
            Ok(Some(status)) if !status.success() => error.context(status),
            _ => error,
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Channel {
    /// The child's end. The child does not outlive its parent.
    pub(crate) fn to_parent() -> Result<Self> {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(Self(BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into())))
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Ok(self.0.get_ref().set_read_timeout(Some(timeout))?)
    }

    /// Sends a value, or an error that the other side's `receive` then fails with.
    pub(crate) fn send(&mut self, message: Result<impl Serialize>) -> Result<()> {
        let line = serde_json::to_string(&message.map_err(|error| format!("{error:#}")))? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(0) => bail!("the other process ended"),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("it took too long"),
            read => read?,
        };
        serde_json::from_str::<Result<T, String>>(&line)?.map_err(Error::msg)
    }

    /// Sends a request, and waits for the reply.
    pub(crate) fn exchange_for<T: DeserializeOwned>(
        &mut self,
        question: impl Serialize,
    ) -> Result<T> {
        self.send(Ok(question))?;
        self.receive()
    }

    /// Exchanges a small value with the other side, which makes the same call.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: T) -> Result<T> {
        self.exchange_for(ours)
    }
}
