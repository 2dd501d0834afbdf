//! Matches the user's tagged messages with receives. No I/O happens here.
//!
//! A message goes to the oldest receive that accepts it, and a receive takes the oldest message.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use crate::worker::Envelope;

pub(super) struct Matcher<R, M> {
    /// Each with the sender that it asks for, if any.
    posted: Queues<(Option<usize>, R)>,
    unexpected: Queues<(Envelope, M)>,
}

/// By tag, oldest first. No queue is empty.
struct Queues<T>(BTreeMap<u64, VecDeque<T>>);

impl<T> Queues<T> {
    fn take(&mut self, tag: u64, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let Entry::Occupied(mut queue) = self.0.entry(tag) else { return None };
        let index = queue.get().iter().position(is_wanted)?;
        let taken = queue.get_mut().remove(index);
        if queue.get().is_empty() {
            queue.remove();
        }
        taken
    }
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        Self { posted: Queues(BTreeMap::new()), unexpected: Queues(BTreeMap::new()) }
    }
}

impl<R, M> Matcher<R, M> {
    /// The message that a new receive gets.
    pub(super) fn take_message(&mut self, tag: u64, from: Option<usize>) -> Option<(Envelope, M)> {
        self.unexpected.take(tag, |(envelope, _)| accepts(from, envelope))
    }

    /// Keeps a receive for which there is no message.
    pub(super) fn post(&mut self, tag: u64, from: Option<usize>, receive: R) {
        self.posted.0.entry(tag).or_default().push_back((from, receive));
    }

    /// The receive that gets a new message.
    pub(super) fn take_receive(&mut self, envelope: &Envelope) -> Option<R> {
        Some(self.posted.take(envelope.tag, |(from, _)| accepts(*from, envelope))?.1)
    }

    /// Keeps a message for which there is no receive, in the order of the serials.
    pub(super) fn keep(&mut self, envelope: Envelope, message: M) {
        let queue = self.unexpected.0.entry(envelope.tag).or_default();
        let index = queue.partition_point(|(other, _)| other.serial < envelope.serial);
        queue.insert(index, (envelope, message));
    }

    /// Removes one posted receive.
    pub(super) fn cancel(&mut self, tag: u64, is_it: impl Fn(&R) -> bool) -> Option<R> {
        Some(self.posted.take(tag, |(_, receive)| is_it(receive))?.1)
    }

    /// Removes the posted receives whose choice of sender is `is_selected`.
    pub(super) fn cancel_from(&mut self, is_selected: impl Fn(Option<usize>) -> bool) -> Vec<R> {
        let mut selected = Vec::new();
        self.posted.0.retain(|_, queue| {
            let (removed, kept): (VecDeque<_>, _) =
                queue.drain(..).partition(|(from, _)| is_selected(*from));
            selected.extend(removed.into_iter().map(|(_, receive)| receive));
            *queue = kept;
            !queue.is_empty()
        });
        selected
    }

    pub(super) fn posted(&self) -> impl Iterator<Item = &R> {
        self.posted.0.values().flatten().map(|(_, receive)| receive)
    }

    /// Removes every message.
    pub(super) fn take_messages(&mut self) -> impl Iterator<Item = M> + use<R, M> {
        std::mem::take(&mut self.unexpected.0).into_values().flatten().map(|(_, message)| message)
    }
}

fn accepts(from: Option<usize>, envelope: &Envelope) -> bool {
    from.is_none_or(|from| from == envelope.sender)
}
