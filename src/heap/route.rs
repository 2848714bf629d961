//! Which tier a request belongs to, and how many bytes it gets.
#![forbid(unsafe_code)]

use core::alloc::Layout;

use super::spans::Spans;
use crate::platform::Platform;
use crate::slab::Class;

pub(super) enum Route {
    Slot(Class),
    Chunk,
    Run,
}

impl Route {
    /// From here on, rounding up to frames wastes at most a thirty-second, or a chunk would take too
    /// much of a span.
    const fn smallest_run<P: Platform>() -> usize {
        if P::FRAME_SIZE <= 4096 { 32 * P::FRAME_SIZE } else { 256 * 1024 }
    }

    #[inline]
    pub(super) fn of<P: Platform>(layout: Layout) -> Self {
        if let Some(class) = Class::of(layout) {
            return Self::Slot(class);
        }
        let is_run = layout.size() >= Self::smallest_run::<P>()
            || layout.align() >= P::FRAME_SIZE
            || Spans::usable_size_for(layout.size()).is_multiple_of(P::FRAME_SIZE);
        if is_run { Self::Run } else { Self::Chunk }
    }
}

/// The frames in a run of `size` bytes.
#[inline]
pub(super) fn frames_for<P: Platform>(size: usize) -> usize {
    size.div_ceil(P::FRAME_SIZE).max(1)
}

/// What a chunk is asked for. A small block gets its whole class there too, so that
/// [`usable_size_for`] holds in whichever tier it lands.
#[inline]
pub(super) fn chunk_size(layout: Layout) -> usize {
    Class::of(layout).map_or(layout.size().max(1), Class::size)
}

/// The fewest usable bytes that a successful request for `layout` gets.
#[inline]
pub(crate) fn usable_size_for<P: Platform>(layout: Layout) -> usize {
    match Route::of::<P>(layout) {
        _ if layout.size() == 0 => 0,
        Route::Slot(class) => class.size(),
        Route::Chunk => Spans::usable_size_for(layout.size()),
        Route::Run => frames_for::<P>(layout.size()) * P::FRAME_SIZE,
    }
}
