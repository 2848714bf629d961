//! The medium tier: one arena a node, over spans of frames that come and go with demand.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::spans::{Span, Spans};
use super::{Resized, TierStats};
use crate::Corruption;
use crate::arena::poison;
use crate::frames::{Effort, Errand, Frames};
use crate::platform::Platform;
use crate::slab::{Carver, Label, Nodes, Use};
use crate::sync::{Lock, Padded};
use crate::{Bytes, MisuseKind};

const LARGEST_SPAN: usize = 2 << 20;
/// Empty spans that a node keeps, so that a load that hovers at a span's edge does not thrash.
const MOST_EMPTY: usize = 1;

struct Shelf {
    spans: Spans,
    /// Whether a span was empty at the last tick.
    had_empty: bool,
}

pub(super) struct Medium<P> {
    shelves: &'static [Padded<Lock<Shelf>>],
    nodes: Nodes,
    /// Spans double up to this many bytes. One live chunk pins a span, so it is a small share of RAM.
    span_limit: usize,
    platform: PhantomData<P>,
}

impl<P: Platform> Medium<P> {
    pub(super) fn room(nodes: usize) -> usize {
        Carver::room::<Padded<Lock<Shelf>>>(nodes)
    }

    pub(super) fn new(nodes: Nodes, ram: usize, carver: &mut Carver) -> Self {
        let shelf =
            |_: &mut Carver| Padded(Lock::new(Shelf { spans: Spans::new(), had_empty: false }));
        let span_limit = 1 << (ram / 64).clamp(4 * P::FRAME_SIZE, LARGEST_SPAN).ilog2();
        Self {
            shelves: carver.table(nodes.count(), shelf),
            nodes,
            span_limit,
            platform: PhantomData,
        }
    }

    /// Runs `work` under the shelf's lock, then reports any damage that the arena came across.
    #[inline(always)]
    fn with<R>(&self, frames: &Frames<P>, shelf: usize, work: impl FnOnce(&mut Spans) -> R) -> R {
        let (result, damage) = self.shelves[shelf].with::<P, _>(
            #[inline(always)]
            |Shelf { spans, .. }| {
                (work(spans), if poison::ENABLED { spans.take_damage() } else { None })
            },
        );
        report_damage(frames, damage);
        result
    }

    #[inline]
    fn take(&self, frames: &Frames<P>, shelf: usize, layout: Layout) -> Option<NonNull<[u8]>> {
        let block = self.with(frames, shelf, |spans| spans.allocate(layout))?;
        // SAFETY: free chunks hold the pattern, and this one is now ours.
        report_damage(frames, unsafe { poison::first_damage(block.cast(), block.len()) });
        Some(block)
    }

    /// From this node's spans, or from a new one if the pool has the frames at hand.
    #[inline]
    pub(super) fn alloc(&self, frames: &Frames<P>, layout: Layout) -> Option<NonNull<[u8]>> {
        let home = self.nodes.home::<P>();
        self.take(frames, home, layout).or_else(|| self.grow(frames, home, layout))
    }

    pub(super) fn alloc_without_growing(
        &self,
        frames: &Frames<P>,
        layout: Layout,
    ) -> Option<NonNull<[u8]>> {
        let mut shelves = self.nodes.starting_at(self.nodes.home::<P>());
        shelves.find_map(|shelf| self.take(frames, shelf, layout))
    }

    #[cold]
    #[inline(never)]
    fn grow(&self, frames: &Frames<P>, home: usize, layout: Layout) -> Option<NonNull<[u8]>> {
        let least = Span::size_for(layout)?.div_ceil(P::FRAME_SIZE);
        let held = self.with(frames, home, |spans| spans.held());
        let wanted = held.max(4 * layout.size()).next_power_of_two().min(self.span_limit);
        let mut count = (wanted / P::FRAME_SIZE).max(least);
        let (node, label) = (self.nodes.preference(home), Label::new(Use::Span, home));
        let start = loop {
            match frames.take_tagged(count, Spans::GRANULE, node, Effort::Quick, |i| label.tag(i)) {
                Some(start) => break start,
                None if count == least => return None,
                None => count = (count / 4).max(least),
            }
        };
        let shelf = self.nodes.shelf_at(frames, start.addr().get());
        if shelf != home {
            // This node is full. The one that the frames came from may have room without them.
            if let Some(block) = self.take(frames, shelf, layout) {
                // SAFETY: just taken, and never used.
                unsafe { frames.give_tagged(start, count) };
                return Some(block);
            }
            for index in 0..count {
                let tag = Label::new(Use::Span, shelf).tag(index);
                // SAFETY: the frame is one of those just taken.
                unsafe { frames.retag(start.add(index * P::FRAME_SIZE), tag) };
            }
        }
        // SAFETY: the frames are ours, aligned to a granule, and at least the size that it asked for.
        let span = unsafe { Span::format(start, count * P::FRAME_SIZE) };
        let block = self.with(frames, shelf, |spans| {
            // SAFETY: the span is fresh, and stays until it has been removed again.
            unsafe { spans.add(span) };
            spans.allocate(layout)
        })?;
        // SAFETY: as in `take`.
        report_damage(frames, unsafe { poison::first_damage(block.cast(), block.len()) });
        Some(block)
    }

    /// # Safety
    /// `label` is that of the span frame at `address`, and the block is the caller's.
    pub(super) unsafe fn usable_size(
        &self,
        frames: &Frames<P>,
        label: Label,
        address: usize,
        size: Option<usize>,
    ) -> Result<usize, MisuseKind> {
        // SAFETY: the label names the span, and the shelf that it was added to.
        self.with(frames, label.shelf(), |spans| unsafe {
            spans.usable_size(span_at(frames, label, address), address, size)
        })
    }

    /// Fills what lies past the first `kept` bytes of the block, outside the lock.
    ///
    /// # Safety
    /// As for [`Medium::usable_size`], and the user has finished with those bytes.
    #[inline(always)]
    unsafe fn poison_past(
        &self,
        frames: &Frames<P>,
        label: Label,
        address: usize,
        size: Option<usize>,
        kept: usize,
    ) -> Result<(), MisuseKind> {
        if poison::ENABLED {
            // SAFETY: the caller's promise; the bytes are inside the block just checked.
            unsafe {
                let usable = self.usable_size(frames, label, address, size)?;
                if kept < usable {
                    poison::fill(pointer(frames, address + kept), usable - kept);
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Medium::usable_size`], and the user has finished with the block.
    #[inline]
    pub(super) unsafe fn free(
        &self,
        frames: &Frames<P>,
        label: Label,
        address: usize,
        size: Option<usize>,
    ) -> Result<(), MisuseKind> {
        // SAFETY: the label names the span and its shelf; a span that was removed is ours alone.
        unsafe {
            self.poison_past(frames, label, address, size, 0)?;
            let span = span_at(frames, label, address);
            let removed = self.with(frames, label.shelf(), |spans| {
                let emptied = spans.free(span, address, size)?.emptied;
                Ok(emptied && spans.empty_spans() > MOST_EMPTY && spans.remove(span))
            })?;
            if removed {
                release(frames, span);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Medium::usable_size`], and the user has finished with any bytes past `new_size`.
    #[inline]
    pub(super) unsafe fn resize(
        &self,
        frames: &Frames<P>,
        label: Label,
        address: usize,
        size: Option<usize>,
        new_size: usize,
    ) -> Result<Resized, MisuseKind> {
        // SAFETY: the label names the span and its shelf; bytes gained were free, so hold the pattern.
        unsafe {
            self.poison_past(frames, label, address, size, Spans::usable_size_for(new_size))?;
            let span = span_at(frames, label, address);
            let resize = |spans: &mut Spans| spans.resize(span, address, size, new_size);
            let super::spans::Resized { old, new } = self.with(frames, label.shelf(), resize)?;
            if let Some(new) = new.filter(|&new| new > old) {
                report_damage(
                    frames,
                    poison::first_damage(pointer(frames, address + old), new - old),
                );
            }
            Ok(Resized { old, new })
        }
    }

    pub(super) fn run(&self, frames: &Frames<P>, errand: Errand) {
        for shelf in self.shelves {
            let take_empty = |shelf: &mut Shelf| match errand {
                Errand::DrainCpu(_) => None,
                Errand::Drain => shelf.spans.remove_any_empty(),
                Errand::Tick => {
                    let idle = shelf.had_empty.then(|| shelf.spans.remove_any_empty()).flatten();
                    shelf.had_empty = shelf.spans.empty_spans() != 0;
                    idle
                }
            };
            while let Some(span) = shelf.with::<P, _>(take_empty) {
                // SAFETY: just removed.
                unsafe { release(frames, span) };
                if matches!(errand, Errand::Tick) {
                    break;
                }
            }
        }
    }

    pub(super) fn stats(&self) -> TierStats {
        let (mut used, mut free, mut held) = (0, 0, 0);
        for shelf in self.shelves {
            shelf.with::<P, _>(|Shelf { spans, .. }| {
                used += spans.used();
                free += spans.free_bytes();
                held += spans.held();
            });
        }
        let overhead = Bytes::of(held - used - free);
        TierStats { used: Bytes::of(used), free: Bytes::of(free), overhead }
    }

    pub(super) fn validate(&self) -> Result<(), Corruption> {
        let mut shelves = self.shelves.iter();
        shelves.try_for_each(|shelf| shelf.with::<P, _>(|it| it.spans.validate()))
    }
}

/// # Safety
/// `address` is in a tagged run.
#[inline(always)]
unsafe fn pointer<P: Platform>(frames: &Frames<P>, address: usize) -> NonNull<u8> {
    // SAFETY: no tagged run holds address 0.
    unsafe { NonNull::new_unchecked(frames.pointer(address)) }
}

/// # Safety
/// `label` is that of the span frame at `address`.
#[inline(always)]
unsafe fn span_at<P: Platform>(frames: &Frames<P>, label: Label, address: usize) -> Span {
    // SAFETY: the label counts frames from the start of a formatted span.
    unsafe { Span::at(pointer(frames, address - label.offset_in_span::<P>(address))) }
}

/// # Safety
/// `span` has been removed from its arena.
#[cold]
unsafe fn release<P: Platform>(frames: &Frames<P>, span: Span) {
    // SAFETY: this is the run that `grow` took, and nothing uses it.
    unsafe { frames.give_tagged(span.start(), span.size() / P::FRAME_SIZE) };
}

#[inline(always)]
fn report_damage<P: Platform>(frames: &Frames<P>, damage: Option<usize>) {
    if let Some(address) = damage {
        frames.report(MisuseKind::WriteAfterFree.at(address as u64));
    }
}
