//! Which tier a request belongs to, and how many bytes it gets.
#![forbid(unsafe_code)]

use core::alloc::Layout;

use super::chunk_class::round_up;
use super::span::{GRANULE, granules_for};
use crate::platform::Platform;
use crate::slab::Class;

pub(super) enum Route {
    Slot(Class),
    Chunk,
    Run,
}

/// From this size on, rounding up to frames wastes at most a thirty-second, or a chunk would take too
/// much of a span.
pub(super) const fn smallest_run<P: Platform>() -> usize {
    if P::FRAME_SIZE <= 4096 { 32 * P::FRAME_SIZE } else { 256 * 1024 }
}

impl Route {
    #[inline]
    pub(super) fn of<P: Platform>(layout: Layout) -> Self {
        if let Some(class) = Class::of(layout) {
            return Self::Slot(class);
        }
        let is_run = layout.size() >= smallest_run::<P>()
            || layout.align() >= P::FRAME_SIZE
            || (granules_for(layout.size()) * GRANULE).is_multiple_of(P::FRAME_SIZE);
        if is_run { Self::Run } else { Self::Chunk }
    }
}

/// The granules that `layout` needs, if there is a magazine for such chunks.
#[inline(always)]
pub(super) fn cached_len<P: Platform>(layout: Layout) -> Option<usize> {
    let sizes = Class::LARGEST + 1..smallest_run::<P>().min(128 << 10);
    let is_cached = P::CPU_CACHES && sizes.contains(&layout.size()) && layout.align() <= GRANULE;
    is_cached.then(|| granules_for(layout.size()))
}

/// The frames in a run of `size` bytes.
#[inline]
pub(super) fn frames_for<P: Platform>(size: usize) -> usize {
    size.div_ceil(P::FRAME_SIZE).max(1)
}

/// The fewest granules in a chunk for `layout`. A small block gets its whole class there too, so that
/// [`usable_size_for`] holds in whichever tier it lands.
#[inline]
pub(super) fn chunk_len(layout: Layout) -> usize {
    granules_for(Class::of(layout).map_or(layout.size(), Class::size))
}

/// The fewest usable bytes that a successful request for `layout` gets.
#[inline]
pub(crate) fn usable_size_for<P: Platform>(layout: Layout) -> usize {
    match Route::of::<P>(layout) {
        _ if layout.size() == 0 => 0,
        Route::Slot(class) => class.size(),
        Route::Chunk => round_up(granules_for(layout.size())) * GRANULE,
        Route::Run => frames_for::<P>(layout.size()) * P::FRAME_SIZE,
    }
}
