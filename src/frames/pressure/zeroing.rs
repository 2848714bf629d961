//! Zeroes free frames while a CPU is idle, so that zeroed requests can skip the work.
//!
//! Each zone notes the range of blocks in which frames have come back to its pool. A pass covers that range from the
//! top down, first the split blocks and then the whole ones, and goes on where the last call stopped.

use crate::base::extent::Frame;
use crate::frames::alloc::{Zone, Zones};
use crate::frames::meta::{BLOCK, FreeMap, Kind, Owned, Role, SECTION};
use crate::frames::zone::Pool;
use crate::platform::Platform;

/// How many blocks are looked at under one hold of a lock.
const STRIDE: usize = 64;

enum Step {
    /// The free frames of the block that starts here, which had that kind, are allocated, to be zeroed.
    Borrowed(Frame, Kind, FreeMap),
    LookFurther,
    ZoneIsDone,
    /// The next block has more free frames than the caller wants zeroed.
    OverBudget,
}

/// Zeroes up to `most` frames, and returns how many.
pub(crate) fn zero_idle<P: Platform>(zones: &Zones<P>, most: usize) -> usize {
    let mut done = 0;
    for zone in zones.zones() {
        // One pass may be half done, so a call makes at most two.
        let (mut passes, mut is_settled) = (0, false);
        while passes < 2 {
            match zones
                .with_pool(zone, |pool| next_step(zones, zone, pool, most - done, &mut passes))
            {
                Step::Borrowed(base, kind, map) => {
                    for free in map.extents(base) {
                        // SAFETY: the frames are mapped, and this call has allocated them.
                        unsafe {
                            zones.pointer_to(free.start).write_bytes(0, free.len() * P::FRAME_SIZE)
                        };
                    }
                    // SAFETY: `next_step` allocated them as these extents, and they are no longer used.
                    zones.with_pool(zone, |pool| unsafe { give_back(pool, base, kind, &map) });
                    done += map.count() as usize;
                }
                Step::LookFurther => {}
                Step::ZoneIsDone
                    if !core::mem::replace(&mut is_settled, true) && zones.settle(zone) => {}
                Step::ZoneIsDone => break,
                Step::OverBudget => return done,
            }
        }
    }
    done
}

fn next_step<P: Platform>(
    zones: &Zones<P>,
    zone: &Zone<P>,
    pool: &mut Pool<'_>,
    most: usize,
    passes: &mut u32,
) -> Step {
    let ceiling = zones.ceiling();
    let [split, whole] = *pool.left_to_zero(ceiling);
    let (phase, left) = if split.is_empty() { (1, whole) } else { (0, split) };
    if left.is_empty() {
        return Step::ZoneIsDone;
    }
    let (mut left, mut step) = (left.below(ceiling + (BLOCK - 1)), Step::LookFurther);
    for _ in 0..STRIDE {
        if left.is_empty() {
            break;
        }
        let (base, kind) = ((left.end - 1).block().start, pool.blocks.kind(left.end - 1));
        let block = pool.own_block(base).filter(|it| it.role() == Role::Filed && it.counted() > 0);
        let is_dirty = match block {
            Some(block) => phase == 0 && block.clean.get() == 0,
            None => phase == 1 && kind.is_free() && !kind.is_clean(),
        };
        let map = if is_dirty { pool.free_map(base) } else { FreeMap::EMPTY };
        // Only a block whose free frames are all mapped can be marked as clean.
        if map.extents(base).last().is_some_and(|it| it.end <= ceiling) {
            if map.count() as usize > most {
                step = Step::OverBudget;
                break;
            } else if borrow(pool, base, &map) {
                (left.end, step) = (base, Step::Borrowed(base, kind, map));
                break;
            }
            // They belong to the emergency reserve for now.
            pool.note_dirty(base.block());
        }
        let section = Frame(base.0 / SECTION * SECTION);
        let (key, end) = zones.table.key_at(section);
        left.end = if key != zone.key() && end >= base.block().end { section } else { base };
    }
    pool.left_to_zero(ceiling)[phase] = left;
    *passes += u32::from(phase == 1 && left.is_empty());
    step
}

/// Allocates all the free frames of a block, and keeps a split one in the pool until they are back.
fn borrow(pool: &mut Pool<'_>, base: Frame, map: &FreeMap) -> bool {
    match pool.own_block(base) {
        Some(block) => pool.borrow_all(block, map),
        None => pool.borrow(base.block()).map(Owned::hand_out).is_some(),
    }
}

/// # Safety
///
/// `borrow` took these frames from a block of that kind, and nothing uses them.
unsafe fn give_back(pool: &mut Pool<'_>, base: Frame, kind: Kind, map: &FreeMap) {
    // SAFETY: each extent is marked as one run, and is the caller's.
    let mut runs = map.extents(base).map(|it| unsafe { Owned::new(it, true) });
    match pool.own_block(base) {
        Some(block) => pool.return_zeroed(block, runs),
        None => pool.without_dirtying(|pool| {
            runs.by_ref().for_each(|run| pool.free_whole(run));
            // A whole block keeps its age.
            pool.blocks.change_kinds(base.block(), |_| kind.cleaned());
        }),
    }
}
