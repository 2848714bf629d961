//! Plans the sections and zones for a clean map. There is nowhere to keep a plan yet, so each question is
//! answered by another pass over the map.
#![forbid(unsafe_code)]

use core::iter;

use super::config::Bands;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::ZoneKey;
use crate::map::{Span, Spans};

/// A hole up to this long gets descriptors, which is cheaper than another section.
const BRIDGED: u64 = 64;

/// The part of a map whose metadata is to lie in one piece of memory.
#[derive(Clone)]
pub(super) struct Plan<'a> {
    pub(super) spans: Spans<'a>,
    pub(super) part: Extent,
    pub(super) bands: &'a Bands,
    /// The lowest existing section that ends after a frame.
    pub(super) existing: &'a dyn Fn(Frame) -> Option<Extent>,
}

impl Plan<'_> {
    /// The spans, as far as they lie in the part.
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        let (mut spans, part) = (self.spans.clone(), self.part);
        iter::from_fn(move || {
            let span = spans.find(|span| span.extent.end > part.start)?;
            let extent = span.extent.clip(part);
            (!extent.is_empty()).then_some(Span { extent, ..span })
        })
    }

    /// The parts of the spans that no section covers yet.
    pub(super) fn new_spans(&self) -> impl Iterator<Item = Span> {
        let (mut spans, mut left) = (self.spans(), None::<Span>);
        iter::from_fn(move || {
            loop {
                let span = left.filter(|span| !span.extent.is_empty()).or_else(|| spans.next())?;
                let covered =
                    (self.existing)(span.extent.start).unwrap_or(Extent::at(Frame::END, 0));
                left = Some(Span { extent: Extent::new(covered.end, span.extent.end), ..span });
                let extent = Extent::new(span.extent.start, span.extent.end.min(covered.start));
                if !extent.is_empty() {
                    return Some(Span { extent, ..span });
                }
            }
        })
    }

    /// Shows `visit` the new sections, in ascending order.
    #[inline(never)]
    pub(super) fn for_each_section(&self, visit: &mut dyn FnMut(Extent, ZoneKey)) {
        let mut open = None::<(Extent, ZoneKey)>;
        for Span { mut extent, node, capabilities, .. } in self.new_spans() {
            while !extent.is_empty() {
                let (bands_above, limit) = self.bands.above(extent.start);
                let (piece, key) = (
                    Extent::new(extent.start, extent.end.min(limit)),
                    ZoneKey::new(node, capabilities, bands_above),
                );
                match &mut open {
                    Some((section, own))
                        if *own == key && self.bridges(section.end, piece.start) =>
                    {
                        section.end = piece.end
                    }
                    _ => open
                        .replace((piece, key))
                        .into_iter()
                        .for_each(|(done, key)| visit(done, key)),
                }
                extent.start = piece.end;
            }
        }
        open.into_iter().for_each(|(last, key)| visit(last, key));
    }

    fn bridges(&self, from: Frame, to: Frame) -> bool {
        to - from <= BRIDGED && (self.existing)(from).is_none_or(|covered| covered.start >= to)
    }

    /// The lowest key above `done` that a new section has.
    pub(super) fn key_above(&self, done: Option<ZoneKey>) -> Option<ZoneKey> {
        let mut lowest = None;
        self.for_each_section(&mut |_, key| {
            if Some(key) > done && lowest.is_none_or(|lowest| key < lowest) {
                lowest = Some(key);
            }
        });
        lowest
    }

    /// Narrows the part to about half its spans, or half of its only one. False if it cannot.
    pub(super) fn halve(&mut self) -> bool {
        let count = self.spans().count();
        if count > 1 {
            self.keep_spans(count / 2);
            return true;
        }
        let Some(Span { extent, .. }) = self.spans().next() else { return false };
        self.part.end = (extent.start + extent.len() / 2).block().start;
        self.part.end > extent.start
    }

    /// Moves on to the next part, with as many spans as this one, or `twice` as many. False at the map's end.
    pub(super) fn advance(&mut self, twice: bool) -> bool {
        let count = self.spans().count();
        self.part = Extent::new(self.part.end, Frame::END);
        while self.spans.clone().next().is_some_and(|span| span.extent.end <= self.part.start) {
            self.spans.next();
        }
        self.keep_spans(count << u8::from(twice));
        self.spans().next().is_some()
    }

    fn keep_spans(&mut self, count: usize) {
        let first_dropped = self.spans().nth(count.max(1));
        self.part.end = first_dropped.map_or(self.part.end, |span| span.extent.start);
    }
}
