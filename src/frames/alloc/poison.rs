//! With the `poison` or the `debug` feature, a mapped frame that the kernel frees is filled with a pattern, which is
//! checked when the frame is allocated again. Without them nothing here does anything.
//!
//! Not every free frame holds the pattern: some were never used, and some were zeroed. So a poisoned frame is
//! marked by a signature at its start, middle and end, and any one of those that survives is enough.

use core::ptr::NonNull;

use super::zones::Zones;
use crate::PhysAddr;
use crate::base::extent::Extent;
use crate::base::poison::{IN_FRAMES, PATTERN, first_other};
use crate::frames::meta::Owned;
use crate::platform::Platform;

/// Each mapped frame of `run`, with its bytes and its signature; without the feature, none.
#[inline]
fn mapped<P: Platform>(zones: &Zones<P>, run: Extent) -> impl Iterator<Item = (NonNull<u8>, u64)> {
    let frames = if IN_FRAMES { run.below(zones.ceiling()) } else { Extent::EMPTY }.frames();
    frames.filter_map(|frame| {
        Some((NonNull::new(zones.pointer_to(frame))?, frame.0 as u64 ^ 0xdfdf_f4ee_dfdf_dfdf))
    })
}

const fn places<P: Platform>() -> [usize; 3] {
    [0, P::FRAME_SIZE / 2, P::FRAME_SIZE - size_of::<u64>()]
}

#[inline]
pub(crate) fn fill<P: Platform>(zones: &Zones<P>, run: &Owned) {
    #[cfg(feature = "debug")]
    zones.note_freer(run.extent());
    for (bytes, signature) in mapped(zones, run.extent()) {
        // SAFETY: the frame is mapped and aligned, and nobody else uses an `Owned`.
        unsafe {
            bytes.write_bytes(PATTERN, P::FRAME_SIZE);
            places::<P>().into_iter().for_each(|at| bytes.add(at).cast().write(signature));
        }
    }
}

/// Takes the signatures off the frames of a run, and gives the first address that was written while free.
#[inline]
pub(crate) fn check<P: Platform>(zones: &Zones<P>, run: &Owned) -> Option<PhysAddr> {
    let mut first = None;
    for (bytes, signature) in mapped(zones, run.extent()) {
        let mut is_poisoned = false;
        // SAFETY: the frame is mapped and aligned, and nobody else uses an `Owned`. The read is volatile, because the
        // program may never have written this RAM.
        unsafe {
            for place in places::<P>().map(|at| bytes.add(at)) {
                if place.cast::<u64>().read_volatile() == signature {
                    place.write_bytes(PATTERN, size_of::<u64>());
                    is_poisoned = true;
                }
            }
            first = first
                .or(is_poisoned.then(|| first_other::<PATTERN>(bytes, P::FRAME_SIZE)).flatten());
        }
    }
    first.map(|address| zones.to_physical(address))
}
