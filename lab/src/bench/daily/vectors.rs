//! `vec-growth`: vectors that start at 8 bytes and double, as `Vec::push` makes them.

use std::alloc::Layout;
use std::ptr::NonNull;

use fastrand::Rng;
use framewright::Bytes;

use super::{SEED, STEPS};
use crate::bench::heap::Heap;
use crate::bench::timing::{Lane, Outcome, time};

/// Finished vectors that each thread keeps, so that new ones grow among old ones.
const KEPT: usize = 64;
const FIRST_SIZE: u32 = 8;

/// Gives the vector in `slot` this many bytes. The first size drops the old vector and starts anew.
#[derive(Clone, Copy)]
struct Step {
    slot: u32,
    size: u32,
}

/// The steps of each thread.
pub struct Vectors(Vec<Vec<Step>>);

impl Vectors {
    /// Each vector ends at an eighth, a quarter, a half or all of `longest`. `together` of them grow
    /// by turns, which leaves less room to grow in place.
    pub fn new(longest: Bytes, together: usize, threads: u32) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let thread = |_| {
            let (mut steps, mut slots) = (Vec::new(), Vec::from_iter(0..KEPT as u32));
            while steps.len() < STEPS as usize {
                rng.shuffle(&mut slots);
                let end = |&slot| (slot, longest.get() as u32 >> rng.u32(..4));
                let ends: Vec<_> = slots[..together].iter().map(end).collect();
                for size in (FIRST_SIZE.ilog2()..=longest.get().ilog2()).map(|power| 1 << power) {
                    let growing = ends.iter().filter(|&&(_, end)| size <= end);
                    steps.extend(growing.map(|&(slot, _)| Step { slot, size }));
                }
            }
            steps
        };
        Self((0..threads).map(thread).collect())
    }

    /// The time of one step.
    pub fn play(heap: &mut dyn Heap, Self(steps): &Self, lane: Lane<'_>) -> Outcome {
        // SAFETY: `new` makes only powers of two that fit in 32 bits.
        let layout = |size: u32| unsafe { Layout::from_size_align_unchecked(size as usize, 8) };
        let mut kept: [Option<(NonNull<u8>, u32)>; KEPT] = [None; KEPT];
        let steps = lane.ready(&steps[lane.index][..]);
        let figure = time(steps.len(), || {
            lane.deadline.each(steps, |&Step { slot, size }| {
                let slot = &mut kept[slot as usize];
                // SAFETY: an entry is a live block with its size, and is replaced at once. The
                // write is to the new block's last byte.
                unsafe {
                    let block = match slot.take() {
                        Some((old, old_size)) if size > FIRST_SIZE => {
                            heap.resize(old, layout(old_size), layout(size))?
                        }
                        Some((old, old_size)) => {
                            heap.free(old, layout(old_size));
                            heap.alloc(layout(size))?
                        }
                        None => heap.alloc(layout(size))?,
                    };
                    block.add(size as usize - 1).write_volatile(1);
                    *slot = Some((block, size));
                }
                Some(())
            })
        })?;
        for (block, size) in kept.into_iter().flatten() {
            // SAFETY: each entry is live, and visited once.
            unsafe { heap.free(block, layout(size)) };
        }
        Ok(figure)
    }
}

#[cfg(test)]
mod tests {
    use framewright::KIB;

    use super::*;

    #[test]
    fn every_step_starts_a_vector_or_doubles_one() {
        let mut sizes = [0; KEPT];
        for &Step { slot, size } in &Vectors::new(8 * KIB, 4, 1).0[0] {
            let old = std::mem::replace(&mut sizes[slot as usize], size);
            let finished = [0, 1024, 2048, 4096, 8192].contains(&old);
            assert!(size == 2 * old || size == FIRST_SIZE && finished, "{old} to {size}");
        }
    }
}
