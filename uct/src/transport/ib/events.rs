//! Reads a device's asynchronous events on the async thread, and passes each to the workers that
//! it concerns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crossbeam::queue::SegQueue;
use rucx_ucs::{AsyncContext, Interest, Result, Watch};

use super::device::{Device, DeviceEvent, EventTarget};
use super::queues::Queues;
use crate::Signaller;
use crate::sync::lock;

/// The events that wait for one interface.
#[derive(Debug)]
pub(crate) struct Inbox {
    /// Set after each push, so that `progress` checks the queue with one load.
    has_events: AtomicBool,
    events: SegQueue<DeviceEvent>,
    /// Whether a `PortChanged` is queued. A flapping port must not fill the queue of a worker that
    /// makes no progress.
    has_port_change: AtomicBool,
    port: u8,
    queues: [usize; 3],
    worker: Signaller,
}

impl Inbox {
    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        self.has_events.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<DeviceEvent> {
        self.has_events.swap(false, Ordering::SeqCst);
        let events = Vec::from_iter(std::iter::from_fn(|| self.events.pop()));
        // A change that is dropped before this point still precedes the caller's query of the port.
        if events.iter().any(is_port_change) {
            self.has_port_change.swap(false, Ordering::SeqCst);
        }
        events
    }

    fn offer(&self, target: EventTarget, event: &DeviceEvent) {
        let concerned = match target {
            EventTarget::Nobody => false,
            EventTarget::Device => true,
            EventTarget::Port(port) => port == self.port,
            EventTarget::Queue(queue) => self.queues.contains(&queue),
        };
        let is_repeat =
            || is_port_change(event) && self.has_port_change.swap(true, Ordering::SeqCst);
        if concerned && !is_repeat() {
            self.events.push(event.clone());
            self.has_events.store(true, Ordering::SeqCst);
            self.worker.signal();
        }
    }
}

fn is_port_change(event: &DeviceEvent) -> bool {
    matches!(event, DeviceEvent::PortChanged)
}

#[derive(Debug)]
pub(super) struct Monitor {
    inboxes: Arc<Mutex<Vec<Weak<Inbox>>>>,
    _watch: Watch,
}

impl Monitor {
    pub(super) fn start(device: &Arc<Device>, events: &AsyncContext) -> Result<Self> {
        let inboxes = Arc::<Mutex<Vec<Weak<Inbox>>>>::default();
        let (source, subscribers) = (Arc::clone(device), Arc::clone(&inboxes));
        let watch = events.watch(Arc::clone(device), Interest::Read, move || {
            while let Some((target, event)) = source.next_event() {
                for inbox in lock(&subscribers).iter().filter_map(Weak::upgrade) {
                    inbox.offer(target, &event);
                }
            }
        })?;
        Ok(Self { inboxes, _watch: watch })
    }

    pub(super) fn subscribe(&self, queues: &Queues, port: u8, worker: Signaller) -> Arc<Inbox> {
        let (has_events, events, has_port_change) = Default::default();
        let inbox = Arc::new(Inbox {
            has_events,
            events,
            has_port_change,
            port,
            queues: queues.addresses(),
            worker,
        });
        let mut inboxes = lock(&self.inboxes);
        inboxes.retain(|inbox| inbox.strong_count() > 0);
        inboxes.push(Arc::downgrade(&inbox));
        inbox
    }
}
