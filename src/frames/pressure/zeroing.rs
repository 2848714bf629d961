//! Zeroes free frames while a CPU is idle, so that zeroed requests can skip the work.
//!
//! Each zone notes the range of blocks in which frames have been freed. A pass covers that range from the
//! top down, first the split blocks and then the whole ones, and goes on where the last call stopped.

use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{Zone, Zones};
use crate::frames::meta::{FreeMap, Kind, Lifetime, Section};
use crate::frames::zone::Pool;
use crate::platform::Platform;

/// How many blocks are looked at under one hold of a lock.
const STRIDE: u64 = 64;

enum Step<'a> {
    /// The free frames of this block, which had that kind, are out of the pool, to be zeroed.
    Borrowed(&'a Section, Frame, Kind, FreeMap),
    LookFurther,
    ZoneIsDone,
    /// The next block has more free frames than the caller wants zeroed.
    OverBudget,
}

/// Zeroes up to `most` frames, and returns how many.
pub(crate) fn zero_idle<P: Platform>(zones: &Zones<P>, most: u64) -> u64 {
    let mut done = 0;
    for zone in zones.zones() {
        // One pass may be half done, so a call makes at most two.
        let mut passes = 0;
        while passes < 2 {
            match zone.with_pool(|pool| next_step(zones, zone, pool, most - done, &mut passes)) {
                Step::Borrowed(section, base, kind, map) => {
                    for free in map.extents(base) {
                        // SAFETY: the frames are mapped, and out of the pool.
                        unsafe {
                            zones
                                .pointer_to(free.start)
                                .write_bytes(0, free.len() as usize * P::FRAME_SIZE)
                        };
                    }
                    zone.with_pool(|pool| pool.free_zeroed(section, base, kind, &map));
                    done += u64::from(map.count());
                }
                Step::LookFurther => {}
                Step::ZoneIsDone => break,
                Step::OverBudget => return done,
            }
        }
    }
    done
}

fn next_step<'a, P: Platform>(
    zones: &'a Zones<P>,
    zone: &Zone<P>,
    pool: &mut Pool<'_>,
    most: u64,
    passes: &mut u32,
) -> Step<'a> {
    let ceiling = zones.ceiling();
    let [split, whole] = *pool.left_to_zero(ceiling);
    let (phase, mut left) = if split.is_empty() { (1, whole) } else { (0, split) };
    if left.is_empty() {
        return Step::ZoneIsDone;
    }
    let mut step = Step::LookFurther;
    for _ in 0..STRIDE {
        let Some(section) = zones.section_below(left.end).filter(|it| it.extent().end > left.start)
        else {
            left = Extent::EMPTY;
            break;
        };
        let frames = (left.end.min(section.extent().end) - 1).block().clip(section.extent());
        // Only a block that is mapped to its end can be marked as clean.
        if section.key() != zone.key() {
            left.end = section.extent().start;
        } else if frames.end <= ceiling && needs_zeroing(pool, section, frames.start, phase == 1) {
            let (base, map) = (frames.start.block().start, pool.free_map(section, frames.start));
            if u64::from(map.count()) > most {
                step = Step::OverBudget;
                break;
            }
            left.end = frames.start;
            if u64::from(map.count()) > zone.counts().spare(false) {
                // They belong to the emergency reserve for now.
                pool.note_dirty(frames);
            } else {
                step = Step::Borrowed(section, base, section.kind(base), map);
                map.extents(base)
                    .for_each(|free| _ = pool.alloc_exact(section, free, Lifetime::Unmovable));
                break;
            }
        } else {
            left.end = frames.start;
        }
        if left.is_empty() {
            break;
        }
    }
    pool.left_to_zero(ceiling)[phase] = left;
    *passes += u32::from(phase == 1 && left.is_empty());
    step
}

fn needs_zeroing(pool: &mut Pool<'_>, section: &Section, frame: Frame, whole: bool) -> bool {
    let kind = section.kind(frame);
    match pool.split_block(section, frame) {
        // A full block has no dirty free frame. Marking it clean makes its next free note it.
        Some(block) if block.free == 0 => {
            block.clean = true;
            false
        }
        Some(block) => !whole && !block.clean,
        None => whole && kind.is_free() && !kind.is_clean(),
    }
}
