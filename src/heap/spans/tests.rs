use core::alloc::Layout;
use core::ptr::NonNull;
use std::alloc::{alloc, dealloc};
use std::vec::Vec;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::Span;
use super::lists::Node;
use super::{Freed, Resized, Spans};
use crate::MisuseKind::{self, Double, Foreign, Interior, WrongSize};
use crate::arena::poison;

/// The tier with the memory of its spans, used as the kernel heap uses it.
struct Tier {
    spans: Spans,
    memory: Vec<(Span, Layout)>,
}

fn layout(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

impl Tier {
    fn new() -> Self {
        Self { spans: Spans::new(), memory: Vec::new() }
    }

    fn grow(&mut self, size: usize) -> Span {
        // SAFETY: the memory is new, and is kept until the tier is dropped.
        let span = unsafe {
            let span = Span::format(NonNull::new(alloc(layout(size, 64))).unwrap(), size);
            self.spans.add(span);
            span
        };
        self.memory.push((span, layout(size, 64)));
        span
    }

    fn span_of(&self, block: NonNull<u8>) -> Span {
        let holds =
            |span: &Span| block.addr().get().wrapping_sub(span.start().addr().get()) < span.size();
        self.memory.iter().map(|&(span, _)| span).find(holds).unwrap()
    }

    fn take(&mut self, size: usize) -> NonNull<u8> {
        self.spans.allocate(layout(size, 8)).unwrap().cast()
    }

    fn free(&mut self, block: NonNull<u8>, size: Option<usize>) -> Result<Freed, MisuseKind> {
        let (span, address) = (self.span_of(block), block.addr().get());
        // SAFETY: the span is ours, and the tests do not use what they free.
        unsafe {
            if let Ok(usable) = self.spans.usable_size(span, address, size) {
                poison::fill(block, usable);
            }
            self.spans.free(span, address, size)
        }
    }

    fn resize(&mut self, block: NonNull<u8>, size: usize) -> Resized {
        let (span, address) = (self.span_of(block), block.addr().get());
        // SAFETY: the span is ours, and the block is live.
        unsafe {
            let old = self.spans.usable_size(span, address, None).unwrap();
            let kept = Spans::usable_size_for(size).min(old);
            poison::fill(block.add(kept), old - kept);
            self.spans.resize(span, address, None, size).unwrap()
        }
    }
}

impl Drop for Tier {
    fn drop(&mut self) {
        for (span, layout) in self.memory.drain(..) {
            // SAFETY: `grow` allocated it so.
            unsafe { dealloc(span.start().as_ptr(), layout) };
        }
    }
}

#[test]
fn churn_over_many_spans_keeps_every_block_and_ends_with_all_spans_empty() {
    let mut rng = TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]);
    let mut below = |bound: usize| rng.next_u32() as usize % bound;
    let mut tier = Tier::new();
    let mut live: Vec<(NonNull<u8>, usize, u8)> = Vec::new();
    for step in 0..if cfg!(miri) { 200 } else { 20_000 } {
        let bound = 1 + below(30_000);
        let size = 1 + below(bound);
        if live.len() < 20 || below(7) < 3 {
            let wanted = layout(size, 1 << below(13));
            let block = tier.spans.allocate(wanted).unwrap_or_else(|| {
                tier.grow(Span::size_for(wanted).unwrap() + 64 * below(2) * below(2000));
                tier.spans.allocate(wanted).unwrap()
            });
            assert_eq!(block.len(), Spans::usable_size_for(size));
            assert_eq!(block.addr().get() % wanted.align(), 0);
            // SAFETY: the block is ours.
            unsafe {
                assert_eq!(poison::first_damage(block.cast(), block.len()), None);
                block.cast::<u8>().write_bytes(step as u8, size);
            }
            live.push((block.cast(), size, step as u8));
        } else {
            let (block, old, fill) = live.swap_remove(below(live.len()));
            // SAFETY: the block is ours, and was filled.
            let bytes = unsafe { NonNull::slice_from_raw_parts(block, old).as_ref() };
            assert!(bytes.iter().all(|&byte| byte == fill));
            if below(4) != 0 {
                let freed = tier.free(block, (step % 2 == 0).then_some(old)).unwrap();
                assert_eq!(freed.size, Spans::usable_size_for(old));
            } else {
                let resized = tier.resize(block, size);
                assert!(resized.new.is_some() || size > old);
                let size = resized.new.map_or(old, |_| size);
                // SAFETY: the block is ours.
                unsafe { block.write_bytes(fill, size) };
                live.push((block, size, fill));
            }
        }
        if step % 200 == 0 {
            tier.spans.validate().unwrap();
            let used = live.iter().map(|&(_, size, _)| Spans::usable_size_for(size)).sum();
            assert_eq!(tier.spans.used(), used);
        }
    }
    for (block, ..) in live {
        tier.free(block, None).unwrap();
    }
    assert_eq!(tier.spans.take_damage(), None);
    assert_eq!(tier.spans.empty_spans(), tier.memory.len());
    assert_eq!(core::iter::from_fn(|| tier.spans.remove_any_empty()).count(), tier.memory.len());
    assert_eq!((tier.spans.held(), tier.spans.free_bytes()), (0, 0));
    assert_eq!(tier.spans.allocate(layout(1, 1)), None);
}

#[test]
fn a_span_reports_its_last_free_and_can_only_then_be_removed() {
    let mut tier = Tier::new();
    let span = tier.grow(16_384);
    let (first, second) = (tier.take(2000), tier.take(3000));
    assert_eq!(tier.free(first, Some(2000)), Ok(Freed { size: 2048, emptied: false }));
    // SAFETY: the span is ours.
    assert!(!unsafe { tier.spans.remove(span) });
    assert_eq!(tier.spans.remove_any_empty(), None);
    assert_eq!(tier.free(second, None), Ok(Freed { size: 3008, emptied: true }));
    // SAFETY: the span is ours.
    assert!(unsafe { tier.spans.remove(span) });
    tier.spans.validate().unwrap();
}

#[test]
fn bad_frees_are_refused_by_kind() {
    let mut tier = Tier::new();
    let span = tier.grow(65_536);
    let (gone, live) = (tier.take(10_000), tier.take(10_000));
    tier.free(gone, None).unwrap();
    let at = |block: NonNull<u8>, bytes| block.map_addr(|address| address.saturating_add(bytes));
    for (block, size, kind) in [
        (gone, None, Double),
        (at(gone, 9000), None, Double),
        (at(live, 8), None, Interior),
        (at(live, 9984), Some(64), Interior),
        (live, Some(9984), WrongSize),
        (live, Some(10_049), WrongSize),
        (span.start(), None, Foreign),
        (at(span.start(), 64), None, Foreign),
    ] {
        assert_eq!(tier.free(block, size), Err(kind));
    }
    assert_eq!(tier.spans.used(), 10_048);
    tier.spans.validate().unwrap();
}

#[test]
fn the_size_for_a_layout_is_enough_up_to_the_largest_span() {
    let sizes = (0..21).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << power >> 1]);
    for size in sizes.take(if cfg!(miri) { 40 } else { usize::MAX }) {
        for align in [1, 128, 4096] {
            let mut tier = Tier::new();
            tier.grow(Span::size_for(layout(size, align)).unwrap());
            assert!(tier.spans.allocate(layout(size, align)).is_some(), "{size} by {align}");
        }
    }
    for huge in [layout(super::MAX_SIZE, 1), layout(1, 1 << (usize::BITS - 2))] {
        let mut tier = Tier::new();
        tier.grow(4096);
        assert_eq!((Span::size_for(huge), tier.spans.allocate(huge)), (None, None));
    }
}

#[test]
fn overwritten_links_fail_validation_and_with_poison_are_repaired() {
    let mut tier = Tier::new();
    tier.grow(16_384);
    let (gone, _live) = (tier.take(2000), tier.take(2000));
    tier.free(gone, None).unwrap();
    // SAFETY: the bytes are in a span that this test owns.
    unsafe { gone.write_bytes(0x11, 16) };
    assert!(tier.spans.validate().is_err());
    if poison::ENABLED {
        assert_eq!(tier.take(2000), gone);
        assert_eq!(tier.spans.take_damage(), Some(gone.addr().get()));
        tier.spans.validate().unwrap();
    }
}

#[test]
fn each_kind_of_damage_fails_validation() {
    /// Gets the first granule and the node of a free chunk of 4 granules, between live ones of 4.
    type Damage = fn(&mut Spans, Span, usize, &mut Node);
    // SAFETY: each tag is in the span.
    let damages: [Damage; 16] = unsafe {
        [
            |spans, _, _, _| spans.used += 64,
            |spans, _, _, _| spans.empty_spans += 1,
            |spans, _, _, _| spans.occupancy.set(spans.occupancy.get() | 1 << 40),
            |spans, _, _, node| {
                spans.heads[usize::from(node.bin)].take();
                spans.occupancy.set(spans.occupancy.get() ^ 1 << node.bin);
            },
            |_, _, _, node| node.bin += 1,
            |_, _, _, node| node.span = node.span.wrapping_add(64),
            |_, _, _, node| node.previous = node,
            |_, _, _, node| node.next = node,
            |_, _, _, node| node.next = (&raw mut *node).wrapping_byte_add(64),
            |_, span, _, _| *span.tag(0) = 1,
            |_, span, _, _| *span.tag(span.body().end) = 1,
            |_, span, free, _| *span.tag(free + 1) = -1,
            |_, span, free, _| *span.tag(free + 3) = 3,
            |_, span, free, _| *span.tag(free + 4) = 0,
            |_, span, free, _| *span.tag(free + 5) = -1,
            |_, span, free, _| *span.tag(free + 7) = 4,
        ]
    };
    for (index, damage) in damages.into_iter().enumerate() {
        let mut tier = Tier::new();
        let span = tier.grow(16_384);
        let [_, gone, _] = [256; 3].map(|size| tier.take(size));
        tier.free(gone, None).unwrap();
        tier.spans.validate().unwrap();
        let granule = (gone.addr().get() - span.start().addr().get()) / 64;
        // SAFETY: a free chunk begins with its node, and only `validate` runs afterwards.
        unsafe { damage(&mut tier.spans, span, granule, gone.cast().as_mut()) };
        assert!(tier.spans.validate().is_err(), "damage {index}");
    }
}
