//! One program to run, here or in the guest, and what it printed.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::paths;

const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

/// How a job's result is counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A program that is one test, and passes by exiting with 0.
    Program,
    /// A test harness, which says how many passed.
    Harness,
    /// A test harness that is to run exactly these tests.
    Named(Vec<String>),
}

#[derive(Clone, Debug)]
pub(super) struct Job {
    pub(super) name: String,
    pub(super) kind: Kind,
    pub(super) program: PathBuf,
    pub(super) arguments: Vec<String>,
    pub(super) variables: Vec<(String, String)>,
    pub(super) folder: PathBuf,
}

impl Job {
    /// A job with no arguments, which starts in the workspace's top folder.
    pub(super) fn new(name: impl Into<String>, kind: Kind, program: impl AsRef<Path>) -> Self {
        Self {
            name: name.into(),
            kind,
            program: program.as_ref().into(),
            arguments: Vec::new(),
            variables: Vec::new(),
            folder: paths::root().into(),
        }
    }

    pub(super) fn args(mut self, arguments: impl IntoIterator<Item: Into<String>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub(super) fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.variables.push((name.to_owned(), value.into()));
        self
    }

    /// The same job, cut down to `tests` if it is a harness.
    pub(super) fn only(&self, tests: Vec<String>) -> Self {
        if self.kind == Kind::Program {
            return self.clone();
        }
        let arguments = ["--exact".to_owned()].into_iter().chain(tests.clone()).collect();
        Self { kind: Kind::Named(tests), arguments, ..self.clone() }
    }

    pub(super) fn run(&self) -> Output {
        println!("---- {}", self.name);
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(self.variables.clone()).current_dir(&self.folder);
        Output::of(&mut command, TIME_LIMIT)
    }
}

/// What a program printed, and how it ended.
#[derive(Debug, Default)]
pub(super) struct Output {
    pub(super) stdout: String,
    pub(super) stderr: String,
    /// What went wrong, unless it exited with 0.
    pub(super) failure: Option<String>,
}

impl Output {
    /// Runs `command`, showing its output as it comes, and kills it after `limit`.
    pub(super) fn of(command: &mut Command, limit: Duration) -> Self {
        let mut output = Self::default();
        if let Err(error) = output.collect(command, Instant::now() + limit) {
            output.failure = Some(error.to_string());
        }
        output
    }

    fn collect(&mut self, command: &mut Command, deadline: Instant) -> anyhow::Result<()> {
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (sender, lines) = mpsc::channel();
        forward(child.stdout.take().expect("it is piped"), Stream::Out, sender.clone());
        forward(child.stderr.take().expect("it is piped"), Stream::Err, sender);
        let status = loop {
            match lines.recv_timeout(Duration::from_secs(1)) {
                Ok((Stream::Out, line)) => {
                    println!("{line}");
                    self.stdout.extend([&line, "\n"]);
                }
                Ok((Stream::Err, line)) => {
                    eprintln!("{line}");
                    self.stderr.extend([&line, "\n"]);
                }
                // A stray descendant may hold the pipes open, so their end is not awaited.
                Err(_) => match child.try_wait()? {
                    Some(status) => break status,
                    None => thread::sleep(Duration::from_millis(5)),
                },
            }
            if Instant::now() > deadline {
                child.kill()?;
                child.wait()?;
                anyhow::bail!("killed for taking too long");
            }
        };
        anyhow::ensure!(status.success(), "{status}");
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Stream {
    Out,
    Err,
}

fn forward(pipe: impl Read + Send + 'static, stream: Stream, to: mpsc::Sender<(Stream, String)>) {
    thread::spawn(move || {
        let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| to.send((stream, String::from_utf8_lossy(&line).into_owned())))
    });
}
