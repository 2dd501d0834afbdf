//! Which pieces a batch moves, drawn as `rucx perftest` draws them.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Shape {
    /// The bytes of an item, a multiple of 8.
    pub(crate) item: usize,
    /// The items that a batch moves.
    pub(crate) batch: usize,
    /// The items in the origin's memory, and in the target's.
    pub(crate) items: [usize; 2],
}

/// For each piece, its offset in the origin's memory and in the target's.
pub(crate) type Batch = Vec<[usize; 2]>;

impl Shape {
    /// The bytes of the origin's memory, and of the target's.
    pub(crate) fn lens(self) -> [usize; 2] {
        self.items.map(|items| items * self.item)
    }

    pub(crate) fn draw(self, rng: &mut Rng) -> Batch {
        let [here, there] = self.items.map(|items| {
            // Where every other item is enough, no two are neighbours.
            let step = if items == 2 * self.batch { 2 } else { 1 };
            let mut indices: Vec<_> = (0..items).step_by(step).collect();
            for place in (0..self.batch).filter(|_| items > self.batch) {
                let other = rng.usize(place..indices.len());
                indices.swap(place, other);
            }
            indices
        });
        let pairs = here.into_iter().zip(there).take(self.batch);
        pairs.map(|(here, there)| [here * self.item, there * self.item]).collect()
    }
}
