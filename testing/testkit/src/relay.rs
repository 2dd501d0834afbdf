//! A relay of TCP connections that acknowledges bytes at once and passes them on late, as a proxy does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::Host;

const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];
const DELAY: Duration = Duration::from_millis(2);

/// A transparent proxy between two hosts of a [`sandbox`](crate::sandbox). Its threads end with the
/// sandbox.
#[derive(Debug)]
pub struct Relay {
    hosts: [Host; 2],
    /// The network namespace at the other end of each host's veth.
    fronts: [Host; 2],
    throttle: Arc<Throttle>,
}

#[derive(Debug, Default)]
struct Throttle {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// How much each direction of each connection may still pass, if there is a limit.
    allowances: Vec<Option<usize>>,
    held: usize,
}

impl Relay {
    /// Gives the hosts an `eth0` each, at 10.77.0.1 and 10.77.0.2.
    pub fn between(hosts: &[Host; 2]) -> Self {
        let fronts = [0, 1].map(|side| {
            let front = Host::new();
            hosts[side].cable("eth0", &front, "eth0");
            hosts[side].assign("eth0", &format!("{}/24", ADDRESSES[side]));
            front.assign("eth0", &format!("{}/24", ADDRESSES[1 - side]));
            front
        });
        Self { hosts: hosts.clone(), fronts, throttle: Arc::default() }
    }

    /// Starts to relay the ports on which the hosts listen now.
    pub fn open_ports(&mut self) {
        for (side, address) in ADDRESSES.into_iter().enumerate() {
            for port in self.hosts[side].listening_ports() {
                let listener = self.fronts[1 - side].enter(|| TcpListener::bind((address, port)));
                let (front, throttle) = (self.fronts[side].clone(), self.throttle.clone());
                let listener = listener.expect("the port is free");
                thread::spawn(move || {
                    for caller in listener.incoming().flatten() {
                        if let Ok(callee) = front.enter(|| TcpStream::connect((address, port))) {
                            forward(&caller, &callee, &throttle);
                            forward(&callee, &caller, &throttle);
                        }
                    }
                });
            }
        }
    }

    /// Lets each open connection pass `bytes` more in each direction, and holds the rest.
    pub fn pass_only(&self, bytes: usize) {
        self.throttle.lock().allowances.fill(Some(bytes));
    }

    /// Passes on what is held, and all that follows.
    pub fn pass_all(&self) {
        self.throttle.lock().allowances.fill(None);
        self.throttle.opened.notify_all();
    }

    /// The bytes of the pieces that [`pass_only`](Self::pass_only) has stopped.
    pub fn held_bytes(&self) -> usize {
        self.throttle.lock().held
    }
}

impl Throttle {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread of the relay panics")
    }

    /// Waits until `stream` may pass some of `len` bytes, and says how many.
    fn admit(&self, stream: usize, len: usize) -> usize {
        let mut state = self.lock();
        state.held += len;
        state =
            self.opened.wait_while(state, |it| it.allowances[stream] == Some(0)).expect("as above");
        state.held -= len;
        let admitted = state.allowances[stream].map_or(len, |left| left.min(len));
        state.allowances[stream].iter_mut().for_each(|left| *left -= admitted);
        admitted
    }
}

/// Carries one direction of a connection. Reading never waits for writing.
fn forward(from: &TcpStream, to: &TcpStream, throttle: &Arc<Throttle>) {
    let [mut from, mut to] = [from, to].map(|it| it.try_clone().expect("a spare descriptor"));
    to.set_nodelay(true).expect("it is a TCP socket");
    let ((queue, queued), throttle) = (mpsc::channel(), throttle.clone());
    let stream = {
        let allowances = &mut throttle.lock().allowances;
        allowances.push(None);
        allowances.len() - 1
    };
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && queue.send((Instant::now() + DELAY, buffer[..len].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = queued.iter().try_for_each(|(due, piece): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let mut rest = &piece[..];
            while !rest.is_empty() {
                let (admitted, later) = rest.split_at(throttle.admit(stream, rest.len()));
                to.write_all(admitted)?;
                rest = later;
            }
            std::io::Result::Ok(())
        });
        let _ = to.shutdown(Shutdown::Write);
    });
}
