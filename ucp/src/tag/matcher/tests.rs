//! Both queues against a plain list.

use rucx_testkit::{Rng, for_seeds};
use rucx_ucs::table::{Id, Table};

use super::chains::VACANT;
use super::{Expected, Pattern, Unexpected};

fn random_pattern(rng: &mut Rng) -> Pattern {
    let mask = [u64::MAX, u64::MAX, u64::MAX, 0xff, 0x0f, 0xf0, 0][rng.usize(..7)];
    Pattern { tag: rng.u64(..200), mask, source: rng.u64(..3) }
}

/// A program passes this id when it receives the null message of a probe that found nothing.
#[test]
fn the_id_of_nothing_is_not_taken_for_a_vacant_node() {
    let (mut queue, mut ids) = (Unexpected::default(), Table::default());
    let [first, second] = [ids.insert(()), ids.insert(())];
    queue.push(first, 1, 1, 1);
    queue.push(second, 2, 1, 2);
    assert!(queue.remove(first) && !queue.remove(VACANT.id));
    assert_eq!(queue.find(VACANT.pattern), Some(second));
    assert!(queue.remove(second) && queue.find(VACANT.pattern).is_none());
}

#[test]
fn posted_receives_match_like_a_list() {
    for_seeds(20, |rng| {
        let (mut queue, mut ids) = (Expected::default(), Table::default());
        let mut list: Vec<(Id, Pattern)> = Vec::new();
        for _ in 0..1500 {
            let (step, pattern) = (rng.u8(..8), random_pattern(rng));
            let (tag, source) = (pattern.tag, pattern.source + 1);
            if step < 5 {
                let id = ids.insert(());
                list.push((id, pattern));
                queue.post(id, pattern);
            } else if step < 7 {
                let position = list.iter().position(|entry| entry.1.accepts(tag, source));
                let expected = position.map(|position| list.remove(position).0);
                assert_eq!(queue.take(tag, source, |id| id), expected);
                expected.map(|id| ids.remove(id));
            } else if !list.is_empty() {
                let (id, _) = list.remove(rng.usize(..list.len()));
                assert!(queue.remove(id, |id| id).is_some() && queue.remove(id, |id| id).is_none());
                ids.remove(id);
            }
            assert_eq!(queue.is_empty(), list.is_empty());
        }
    });
}

#[test]
fn waiting_messages_match_like_a_list() {
    for_seeds(20, |rng| {
        let (mut queue, mut ids) = (Unexpected::default(), Table::default());
        let mut list: Vec<(Id, u64, u64, u64)> = Vec::new();
        for step in 0..3000 {
            // The queue runs empty now and then, after which it is indexed anew.
            if step % 1000 == 999 {
                list.drain(..).for_each(|(id, ..)| assert!(queue.remove(id)));
            }
            let pattern = random_pattern(rng);
            if rng.u8(..3) > 0 {
                let id = ids.insert(());
                list.push((id, pattern.tag, pattern.source + 1, step));
                queue.push(id, pattern.tag, pattern.source + 1, step);
                continue;
            }
            // A message that a cancelled receive puts back has its old place.
            if let Some(&(id, tag, source, order)) = rng.choice(&list) {
                assert!(queue.remove(id) && !queue.contains(id));
                queue.insert(id, tag, source, order);
            }
            let position = list.iter().position(|entry| pattern.accepts(entry.1, entry.2));
            let expected = position.map(|position| list.remove(position).0);
            assert_eq!(queue.find(pattern), expected);
            if let Some(id) = expected {
                assert!(queue.remove(id) && !queue.remove(id));
                ids.remove(id);
            }
        }
    });
}
