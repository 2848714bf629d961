//! Plans the zones and their room for a clean map. There is nowhere to keep a plan yet, so each question is
//! answered by another pass over the map.
#![forbid(unsafe_code)]

use super::config::Bands;
use crate::base::extent::{Extent, Frame, FrameShift};
use crate::frames::alloc::Zones;
use crate::frames::error::InitError;
use crate::frames::meta::{BLOCK, Room, SECTION, ZoneKey};
use crate::map::{Awaits, Region, Span, Spans};
use crate::platform::Platform;

/// Gives the first frames of an extent that the allocator does not have yet.
type FirstHole<'a> = &'a dyn Fn(Extent) -> Option<Extent>;

/// The part of a map whose metadata is to lie in one piece of memory.
pub(super) struct Plan<'a> {
    spans: Spans<'a>,
    shift: FrameShift,
    part: Extent,
    bands: &'a Bands,
    first_hole: FirstHole<'a>,
}

impl<'a> Plan<'a> {
    /// For all of a sorted map.
    pub(super) fn new(
        sorted: &'a [Region],
        shift: FrameShift,
        bands: &'a Bands,
        first_hole: FirstHole<'a>,
    ) -> Self {
        Self { spans: Spans::new(sorted, shift), shift, part: Extent::ALL, bands, first_hole }
    }

    /// Takes the next of `spans` that lies in the part, as far as it does.
    #[inline(never)]
    fn next_span(&self, spans: &mut Spans<'_>) -> Option<(Extent, Span)> {
        let spans = spans.map(|span| (span.extent(self.shift), span));
        let near = spans.take_while(|(extent, _)| extent.start < self.part.end);
        near.map(|(extent, span)| (extent.clip(self.part), span)).find(|it| !it.0.is_empty())
    }

    /// How many spans there are, and the frames of the first.
    fn count_and_first(&self) -> (usize, Option<Extent>) {
        let (mut spans, mut count, mut first) = (self.spans.clone(), 0, None);
        while let Some((extent, _)) = self.next_span(&mut spans) {
            (count, first) = (count + 1, first.or(Some(extent)));
        }
        (count, first)
    }

    /// Shows `visit` the RAM that is new, in ascending order, in pieces that each lie in one zone.
    #[inline(never)]
    pub(super) fn for_each_piece(&self, visit: &mut dyn FnMut(Extent, ZoneKey, Awaits)) {
        let mut spans = self.spans.clone();
        while let Some((mut extent, span)) = self.next_span(&mut spans) {
            while let Some(new) = (self.first_hole)(extent) {
                let (bands_above, limit) = self.bands.above(new.start);
                extent.start = new.end.min(limit);
                let key = ZoneKey::new(span.node, span.capabilities, bands_above);
                visit(Extent::new(new.start, extent.start), key, span.awaits);
            }
        }
    }

    /// Of the zones that get new RAM, the first after `done`. With it come the extent of that RAM, and the room
    /// that its metadata needs.
    pub(super) fn zone_after(&self, done: Option<ZoneKey>) -> Option<(ZoneKey, Extent, Room)> {
        let (mut first, mut needs_stand_in) = (None::<(ZoneKey, Extent, Room)>, false);
        self.for_each_piece(&mut |piece, key, _| {
            if Some(key) > done && first.is_none_or(|it| key < it.0) {
                (first, needs_stand_in) = (Some((key, Extent::EMPTY, Room::default())), false);
            }
            if let Some((_, all, room)) = first.as_mut().filter(|it| it.0 == key) {
                // What the piece shares with the one before has been counted.
                let count = |size| {
                    piece.end.0.div_ceil(size)
                        - (piece.start.0 / size).max(all.end.0.div_ceil(size))
                };
                (room.records, room.sections) =
                    (room.records + count(BLOCK), room.sections + count(SECTION));
                needs_stand_in |= piece.len() >= SECTION;
                *all = all.hull(piece);
            }
        });
        first.map(|(key, all, room)| {
            (key, all, Room { sections: room.sections + needs_stand_in as usize, ..room })
        })
    }

    /// Narrows the part to about half its spans, or half of its only one. False if it cannot.
    pub(super) fn halve(&mut self) -> bool {
        let (count, Some(first)) = self.count_and_first() else { return false };
        if count > 1 {
            self.keep_spans(count / 2);
            return true;
        }
        let middle = (first.start + first.len() / 2).block().start;
        (middle > first.start).then(|| self.part.end = middle).is_some()
    }

    /// Moves on to the next part, with twice as many spans as this one. False at the map's end.
    pub(super) fn advance(&mut self) -> bool {
        let (count, _) = self.count_and_first();
        self.part = Extent::new(self.part.end, Frame::END);
        let is_done = |span: Span| span.extent(self.shift).end <= self.part.start;
        while self.spans.clone().next().is_some_and(is_done) {
            self.spans.next();
        }
        self.keep_spans(2 * count)
    }

    /// Says whether there are any.
    fn keep_spans(&mut self, count: usize) -> bool {
        let extents = self.spans.clone().map(|it| it.extent(self.shift));
        let mut spans = extents.filter(|it| it.end > self.part.start);
        let has_any = spans.next().is_some();
        self.part.end = spans.nth(count.max(1) - 1).map_or(self.part.end, |it| it.start);
        has_any
    }
}

/// What one pass over a sorted map finds.
#[derive(Default)]
pub(crate) struct Survey {
    extent: Extent,
    pub(crate) frames: usize,
    /// Those that wait for nothing.
    pub(crate) usable: usize,
}

impl Survey {
    #[inline(never)]
    pub(crate) fn of<P: Platform>(sorted: &[Region]) -> Self {
        Spans::new(sorted, Zones::<P>::SHIFT).fold(Self::default(), |all, span| {
            let extent = span.extent(Zones::<P>::SHIFT);
            let usable = all.usable + if span.awaits.is_empty() { extent.len() } else { 0 };
            Self { extent: all.extent.hull(extent), frames: all.frames + extent.len(), usable }
        })
    }

    /// From the lowest frame to the highest, unless there are too many.
    pub(crate) fn checked(&self) -> Result<Extent, InitError> {
        let fits = self.frames as u64 <= 1 << 40 && self.extent.end < Frame::END;
        if fits { Ok(self.extent) } else { Err(InitError::TooMuchMemory) }
    }
}
