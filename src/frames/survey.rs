//! Plans the zones and stretches for a clean map, by passing over it as often as needed.
#![forbid(unsafe_code)]

use core::{iter, mem};

use super::config::Bands;
use super::table::ZoneKey;
use crate::extent::{Extent, Frame};
use crate::map::{Span, Spans};

/// A hole up to this long gets descriptors, which is cheaper than another stretch.
const BRIDGED: u64 = 64;

/// The part of a map that one segment is to describe.
#[derive(Clone)]
pub(super) struct Survey<'a> {
    pub(super) spans: Spans<'a>,
    pub(super) window: Extent,
    pub(super) bands: &'a Bands,
    /// The lowest existing stretch that ends after a frame.
    pub(super) existing: &'a dyn Fn(Frame) -> Option<Extent>,
}

/// A stretch to be.
#[derive(Clone, Copy)]
pub(super) struct Planned {
    pub(super) extent: Extent,
    pub(super) key: ZoneKey,
}

impl Survey<'_> {
    /// The spans, cut to the window.
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        let (mut spans, window) = (self.spans.clone(), self.window);
        iter::from_fn(move || {
            let span = spans.find(|span| span.extent.end > window.start)?;
            let extent = span.extent.clip(window);
            (!extent.is_empty()).then_some(Span { extent, ..span })
        })
    }

    /// The parts of the spans that no stretch covers yet.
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

    /// The new stretches, in ascending order.
    pub(super) fn stretches(&self) -> impl Iterator<Item = Planned> {
        let mut spans = self.new_spans();
        let mut left = spans.next();
        iter::from_fn(move || {
            let mut stretch: Option<Planned> = None;
            while let Some(span) = &mut left {
                let (depth, limit) = self.bands.above(span.extent.start);
                let key = ZoneKey::new(span.node, span.capabilities, depth);
                let piece = Extent::new(span.extent.start, span.extent.end.min(limit));
                match &mut stretch {
                    None => stretch = Some(Planned { extent: piece, key }),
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
            stretch
        })
    }

    fn bridges(&self, from: Frame, to: Frame) -> bool {
        to - from <= BRIDGED && (self.existing)(from).is_none_or(|covered| covered.start >= to)
    }

    /// The keys of the new zones, in order of preference.
    pub(super) fn zones(&self) -> impl Iterator<Item = ZoneKey> {
        let (mut found, mut next) = (self.keys_above(None), 0);
        iter::from_fn(move || {
            if next == found.len() {
                (found, next) = (self.keys_above(found[next - 1]), 0);
            }
            let key = found[next]?;
            next += 1;
            Some(key)
        })
    }

    /// The lowest keys above `floor` in ascending order: as many as most machines have, in one pass.
    fn keys_above(&self, floor: Option<ZoneKey>) -> [Option<ZoneKey>; 4] {
        let mut found = [None; 4];
        for key in self.stretches().map(|it| it.key).filter(|&key| Some(key) > floor) {
            let mut carried = Some(key);
            for place in &mut found {
                match (*place, carried) {
                    (Some(lower), Some(key)) if lower < key => {}
                    _ if *place == carried => break,
                    _ => carried = mem::replace(place, carried),
                }
            }
        }
        found
    }

    /// Narrows the window to about half its spans, or half of its only one. False if it cannot.
    pub(super) fn halve(&mut self) -> bool {
        let count = self.spans().count();
        if count > 1 {
            self.keep_spans(count / 2);
            return true;
        }
        let Some(Span { extent, .. }) = self.spans().next() else { return false };
        self.window.end = (extent.start + extent.len() / 2).block().start;
        self.window.end > extent.start
    }

    /// Moves on to what follows the window, and takes so many `times` its spans. False at the map's end.
    pub(super) fn advance(&mut self, times: u64) -> bool {
        let count = self.spans().count();
        self.window = Extent::new(self.window.end, Frame::END);
        while self.spans.clone().next().is_some_and(|span| span.extent.end <= self.window.start) {
            self.spans.next();
        }
        self.keep_spans(count * times.clamp(1, 2) as usize);
        self.spans().next().is_some()
    }

    fn keep_spans(&mut self, count: usize) {
        let first_dropped = self.spans().nth(count.max(1));
        self.window.end = first_dropped.map_or(self.window.end, |span| span.extent.start);
    }
}
