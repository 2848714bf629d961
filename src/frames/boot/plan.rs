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

/// A section that does not exist yet.
#[derive(Clone, Copy)]
pub(super) struct Planned {
    pub(super) extent: Extent,
    pub(super) key: ZoneKey,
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

    /// The new sections, in ascending order.
    pub(super) fn sections(&self) -> impl Iterator<Item = Planned> {
        let mut spans = self.new_spans();
        let mut left = spans.next();
        iter::from_fn(move || {
            let mut section: Option<Planned> = None;
            while let Some(span) = &mut left {
                let (depth, limit) = self.bands.above(span.extent.start);
                let key = ZoneKey::new(span.node, span.capabilities, depth);
                let piece = Extent::new(span.extent.start, span.extent.end.min(limit));
                match &mut section {
                    None => section = Some(Planned { extent: piece, key }),
                    Some(it) if it.key == key && self.bridges(it.extent.end, piece.start) => {
                        it.extent.end = piece.end;
                    }
                    Some(_) => break,
                }
                span.extent.start = piece.end;
                if span.extent.is_empty() {
                    left = spans.next();
                }
            }
            section
        })
    }

    fn bridges(&self, from: Frame, to: Frame) -> bool {
        to - from <= BRIDGED && (self.existing)(from).is_none_or(|covered| covered.start >= to)
    }

    /// Each key that new sections have, once.
    pub(super) fn zones(&self) -> impl Iterator<Item = ZoneKey> {
        let above = |done| self.sections().map(|it| it.key).filter(|&key| Some(key) > done).min();
        iter::successors(above(None), move |&done| above(Some(done)))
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

    /// Moves on to the next part, with up to `times` as many spans as this one. False at the map's end.
    pub(super) fn advance(&mut self, times: u64) -> bool {
        let count = self.spans().count();
        self.part = Extent::new(self.part.end, Frame::END);
        while self.spans.clone().next().is_some_and(|span| span.extent.end <= self.part.start) {
            self.spans.next();
        }
        self.keep_spans(count * times.clamp(1, 2) as usize);
        self.spans().next().is_some()
    }

    fn keep_spans(&mut self, count: usize) {
        let first_dropped = self.spans().nth(count.max(1));
        self.part.end = first_dropped.map_or(self.part.end, |span| span.extent.start);
    }
}
