//! Reads a device's asynchronous events on the async thread, and passes each to the workers that
//! it concerns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rucx_ucs::{AsyncContext, Interest, Result, Watch};

use super::device::{Device, DeviceEvent, Subject};
use super::queues::Queues;
use crate::Signaller;
use crate::sync::lock;

/// The events that wait for one interface.
#[derive(Debug)]
pub(crate) struct Inbox {
    has_events: AtomicBool,
    events: Mutex<Vec<DeviceEvent>>,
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
        let mut events = lock(&self.events);
        self.has_events.store(false, Ordering::Relaxed);
        std::mem::take(&mut events)
    }

    fn offer(&self, subject: Subject, event: &DeviceEvent) {
        let concerned = match subject {
            Subject::Nobody => false,
            Subject::Device => true,
            Subject::Port(port) => port == self.port,
            Subject::Queue(queue) => self.queues.contains(&queue),
        };
        let mut events = lock(&self.events);
        // A flapping port must not fill the inbox of a worker that makes no progress.
        let of_port = |event: &DeviceEvent| matches!(event, DeviceEvent::PortChanged);
        if concerned && !(of_port(event) && events.iter().any(of_port)) {
            events.push(event.clone());
            self.has_events.store(true, Ordering::Relaxed);
            self.worker.signal();
        }
    }
}

#[derive(Debug)]
pub(super) struct Monitor {
    inboxes: Arc<Mutex<Vec<Weak<Inbox>>>>,
    _watch: Watch,
}

impl Monitor {
    pub(super) fn start(device: &Arc<Device>, events: &AsyncContext) -> Result<Self> {
        let inboxes = Arc::<Mutex<Vec<Weak<Inbox>>>>::default();
        let (source, audience) = (Arc::clone(device), Arc::clone(&inboxes));
        let watch = events.watch(Arc::clone(device), Interest::Read, move || {
            while let Some((subject, event)) = source.next_event() {
                for inbox in lock(&audience).iter().filter_map(Weak::upgrade) {
                    inbox.offer(subject, &event);
                }
            }
        })?;
        Ok(Self { inboxes, _watch: watch })
    }

    pub(super) fn subscribe(&self, queues: &Queues, port: u8, worker: Signaller) -> Arc<Inbox> {
        let (has_events, events) = Default::default();
        let inbox =
            Arc::new(Inbox { has_events, events, port, queues: queues.addresses(), worker });
        let mut inboxes = lock(&self.inboxes);
        inboxes.retain(|inbox| inbox.strong_count() > 0);
        inboxes.push(Arc::downgrade(&inbox));
        inbox
    }
}
